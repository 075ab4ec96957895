"""REINFORCE (Williams 1992): the gradient of each action's log-probability, weighted by its return."""

from typing import TYPE_CHECKING

from matinee.agents.base import Agent
from matinee.agents.reinforce.settings import ReinforceSettings, get_fast_preset
from matinee.config import Task
from matinee.config.settings import SettingValues
from matinee.replay.spec import ArraySpec, DataSpec, Episodes
from matinee.spaces import Spaces

if TYPE_CHECKING:
    from torch import nn

    from matinee.learner.algorithm import Algorithm
    from matinee.policy.batch_policy import BatchPolicy
    from matinee.policy.networks import Network, PolicyNetwork


class ReinforceAgent(Agent[ReinforceSettings]):
    settings_type = ReinforceSettings

    def get_defaults(self, task: Task, given: SettingValues) -> SettingValues:
        return get_fast_preset(task, given)

    def get_data_spec(self, settings: ReinforceSettings, task: Task) -> DataSpec:
        return DataSpec(Episodes(settings.horizon), extras={"log_probs": ArraySpec()})

    def build_network(self, spaces: Spaces, settings: ReinforceSettings, torso: "nn.Module | None") -> "Network":
        from matinee.policy.networks import PolicyNetwork

        return PolicyNetwork(spaces, settings, torso)

    def build_policy(self, network: "Network", settings: ReinforceSettings, *, evaluation: bool) -> "BatchPolicy":
        from matinee.policy.exploration import CategoricalPolicy

        return CategoricalPolicy(network)

    def build_algorithm(self, network: "PolicyNetwork", settings: ReinforceSettings) -> "Algorithm":
        from matinee.agents.reinforce.algorithm import Reinforce

        return Reinforce(network, settings)
