"""Tabular Q-learning (Watkins 1989)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from matinee.agents.base import Agent
from matinee.config import EpsilonGreedySettings, Task, setting
from matinee.config.settings import SettingValues
from matinee.replay.spec import DataSpec, Transitions
from matinee.spaces import Spaces

if TYPE_CHECKING:
    from torch import nn

    from matinee.learner.algorithm import Algorithm
    from matinee.policy.batch_policy import BatchPolicy
    from matinee.policy.networks import Network


@dataclass(frozen=True)
class QLearningSettings(EpsilonGreedySettings):
    network: Literal["table"] = setting("table", "A Q-value for each state and action.", fixed=True)

    def find_errors(self, task: Task) -> Iterator[str]:
        yield from super().find_errors(task)
        if not task.countable:
            yield "a table needs discrete observations, with at most 10 million states; use --algo dqn"
        if self.learning_rate > 1:
            yield "Q-learning's learning_rate must be at most 1"


class QLearningAgent(Agent[QLearningSettings]):
    settings_type = QLearningSettings
    supports_gpu = False
    supports_trace = True

    def get_defaults(self, task: Task, given: SettingValues) -> SettingValues:
        steps = given.get("steps", 1_000_000)
        values = dict(
            steps=steps, learning_rate=0.3, learning_rate_decay=0.002, epsilon_end=0.2,
            epsilon_steps=max(1, steps // 2), segment_steps=64,
        )  # fmt: skip
        if "learning_rate" in given:
            values.update(learning_rate_decay=1)
        if given.get("trace"):
            values.update(lanes=1, segment_steps=1)
        return values

    def get_data_spec(self, settings: QLearningSettings, task: Task) -> DataSpec:
        return DataSpec(Transitions(dtype="float64"))

    def build_network(self, spaces: Spaces, settings: QLearningSettings, torso: "nn.Module | None") -> "Network":
        from matinee.agents.q_learning.algorithm import Table

        return Table(spaces)

    def build_policy(self, network: "Network", settings: QLearningSettings, *, evaluation: bool) -> "BatchPolicy":
        from matinee.policy.exploration import EpsilonGreedyPolicy

        return EpsilonGreedyPolicy(network, settings, evaluation)

    def build_algorithm(self, network: "Network", settings: QLearningSettings) -> "Algorithm":
        from matinee.agents.q_learning.algorithm import QLearning

        return QLearning(network, settings)
