"""Deep Q-learning (Mnih et al. 2015), with its usual extensions as switches."""

from typing import TYPE_CHECKING

from matinee.agents.base import Agent
from matinee.agents.dqn.settings import PAPER_PRESETS, DQNSettings, get_preset
from matinee.config import Task
from matinee.config.settings import SettingValues
from matinee.replay.spec import DataSpec, Transitions
from matinee.spaces import Spaces

if TYPE_CHECKING:
    from torch import nn

    from matinee.agents.dqn.network import QNetwork
    from matinee.learner.algorithm import Algorithm
    from matinee.policy.batch_policy import BatchPolicy
    from matinee.policy.networks import Network


class DQNAgent(Agent[DQNSettings]):
    settings_type = DQNSettings
    presets = ("fast", *PAPER_PRESETS)

    def get_defaults(self, task: Task, given: SettingValues) -> SettingValues:
        return get_preset(given.get("preset", "fast"), task, given.get("steps"))

    def get_data_spec(self, settings: DQNSettings, task: Task) -> DataSpec:
        return DataSpec(Transitions(settings.n_step), replay=settings)

    def build_network(self, spaces: Spaces, settings: DQNSettings, torso: "nn.Module | None") -> "Network":
        from matinee.agents.dqn.network import QNetwork

        return QNetwork(spaces, settings, torso)

    def build_policy(self, network: "Network", settings: DQNSettings, *, evaluation: bool) -> "BatchPolicy":
        from matinee.policy.exploration import EpsilonGreedyPolicy

        return EpsilonGreedyPolicy(network, settings, evaluation)

    def build_algorithm(self, network: "QNetwork", settings: DQNSettings) -> "Algorithm":
        from matinee.agents.dqn.algorithm import DQN

        return DQN(network, settings)
