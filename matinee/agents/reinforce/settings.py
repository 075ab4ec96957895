"""REINFORCE's settings and preset."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from matinee.config import Config, NetworkSettings, Task, setting
from matinee.config.settings import SettingValues

MAX_HORIZON = 10_000


@dataclass(frozen=True)
class ReinforceSettings(NetworkSettings):
    returns: Literal["to-go", "episode"] = setting(
        "to-go", "Weight each action by the rewards after it, or by its whole episode's."
    )
    discount_gradient: bool = setting(False, "Multiply step t's reward-to-go term by γ^t.")
    horizon: int = setting(
        0, "Truncate returns this many steps past their segment. 0 plays whole episodes.", 0, MAX_HORIZON
    )
    baseline: Literal["none", "mean", "value"] = setting(
        "value", "What is subtracted from the return: nothing, a running mean or a learned value."
    )
    value_weight: float = setting(0.5, "The weight of the learned baseline's loss (vf_coef).", 0)
    standardize: bool = setting(True, "Normalize each update's advantages to mean 0 and standard deviation 1.")
    entropy_bonus: float = setting(0.0, "The weight of the policy's entropy (ent_coef).", 0)

    def find_errors(self, task: Task) -> Iterator[str]:
        yield from super().find_errors(task)
        if self.horizon and _needs_whole_episodes(vars(self)):
            yield "--returns episode, --discount-gradient and --max-lag 0 need whole episodes: use --horizon 0"
        if self.returns == "episode" and self.discount_gradient:
            yield "an episode's return already includes γ^t: use --discount-gradient with --returns to-go"


def _needs_whole_episodes(values: SettingValues) -> bool:
    return values.get("returns") == "episode" or values.get("discount_gradient") or values.get("max_lag") == 0


def get_fast_preset(task: Task, given: SettingValues) -> SettingValues:
    if task.images:
        values = dict(
            steps=1_500_000, network="small", hidden=256, gamma=0.95, segment_steps=16, entropy_bonus=0.005,
            optimizer="soap", learning_rate=1.5e-3, learning_rate_decay=0.2, learning_rate_span=0.7, adam_momentum=0.7,
            value_weight=2, max_gradient_norm=0.5, max_lag=1,
        )  # fmt: skip
    else:
        # With a larger value_weight, the baseline's gradient dominates the policy's in the shared layers.
        values = dict(
            steps=1_000_000, lanes=8, hidden=64, learning_rate=5e-3, learning_rate_decay=0.02, entropy_bonus=0.002,
            value_weight=0.01, max_lag=0,
        )  # fmt: skip
    gamma = given.get("gamma", task.gamma or values.get("gamma", Config.gamma))
    if (task.images or not task.time_limited) and not _needs_whole_episodes(given) and gamma < 1:
        # Rewards past this horizon have a discount under 0.05.
        horizon = math.ceil(math.log(0.05) / math.log(max(gamma, 0.01)))
        values.update(horizon=min(horizon, MAX_HORIZON), max_lag=1)
    elif given.get("horizon"):
        values.update(max_lag=1)
    return values
