"""Settings of the parts that agents share. An agent's settings class inherits the groups of the parts that it uses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from matinee.config.fields import TINY, setting
from matinee.config.settings import Config, SettingValues
from matinee.config.task import Task

IMAGE_NETWORKS = ("small", "medium", "nature", "resnet")


@dataclass(frozen=True)
class NetworkSettings(Config):
    """For `DeepNetwork` and `GradientAlgorithm`."""

    network: Literal["mlp", "small", "medium", "nature", "resnet", "custom"] = setting(
        "mlp", "The torso. small, medium, nature and resnet take images. custom is a Python module.", fixed=True
    )
    resnet_width: int = setting(1, "Multiplies resnet's 16, 32 and 32 channels.", 1, 16, fixed=True)
    spectral_norm: bool = setting(False, "Spectral normalization of resnet's residual convolutions.", fixed=True)
    pooled_size: int = setting(0, "Max-pool resnet's output to this side length. 0 does not pool.", 0, 64, fixed=True)
    hidden: int = setting(128, "Width of the hidden linear layers.", 1, 16_384, fixed=True)
    calibrate: bool = setting(True, "Normalize inputs and values by the statistics of the first steps.", fixed=True)
    frame_changes: bool = setting(
        False, "small and medium take Atari's newest frame and the differences between frames.", fixed=True
    )
    optimizer: Literal["adam", "soap", "rmsprop", "sgd"] = setting(
        "adam", "soap is Adam in the eigenbases of each layer's gradients.", fixed=True
    )
    adam_momentum: float = setting(0.9, "β₁ of Adam and SOAP.", 0, 0.999)
    optimizer_epsilon: float = setting(1e-8, "The ε in the denominator of Adam, SOAP and RMSProp.", TINY, 1)
    max_gradient_norm: float = setting(0.0, "Clip the gradient to this norm. 0 does not clip.", 0)
    average_updates: int = setting(
        0, "Save the weights' moving average over this many updates as the policy. 0 saves the latest.", 0
    )

    @classmethod
    def complete_defaults(cls, defaults: SettingValues, task: Task, given: SettingValues) -> dict[str, Any]:
        return ({"network": "small"} if task.images else {}) | super().complete_defaults(defaults, task, given)

    def find_errors(self, task: Task) -> Iterator[str]:
        yield from super().find_errors(task)
        if self.network in IMAGE_NETWORKS and not task.images:
            yield f"the network {self.network} takes images of 20 x 20 or more; use --network mlp"

    def estimate_weight_count(self, input_size: int) -> int:
        return self.hidden * (self.hidden + input_size) if self.network == "mlp" else 0


@dataclass(frozen=True)
class EpsilonGreedySettings(Config):
    """For `EpsilonGreedyPolicy`."""

    exploration: Literal["decay", "exponential", "ladder"] = setting(
        "decay", "ε's schedule. decay is linear. ladder is constant, at 0.4^(1+7i/(N-1)) in environment i of N."
    )
    epsilon_start: float = setting(1.0, "The initial ε.", 0, 1)
    epsilon_end: float = setting(0.01, "The final ε.", 0, 1)
    epsilon_steps: int = setting(20_000, "Steps over which ε decays: the time constant, if it is exponential.", 1)
    epsilon_span: float = setting(1.0, "Under 1, the fraction of the budget after which ε is 0.", 0, 1)
    longest_repeat: int = setting(1, "The most steps that a random action is repeated, while ε > 0.2.", 1, 10_000)
    eval_epsilon: float = setting(0.0, "ε in evaluation.", 0, 1)

    @classmethod
    def complete_defaults(cls, defaults: SettingValues, task: Task, given: SettingValues) -> dict[str, Any]:
        return ({"eval_epsilon": 0.01} if task.atari else {}) | super().complete_defaults(defaults, task, given)


@dataclass(frozen=True)
class ReplaySettings(Config):
    """For a `DataSpec` with a replay."""

    capacity: int = setting(100_000, "Transitions in the replay (buffer_size).", 1, 1e10)
    warmup: int = setting(1000, "Steps before the first update (learning_starts). ε is 1 during them.", 0)
    batch: int = setting(64, "Samples in an update (batch_size).", 1, 65_536)
    samples_per_step: float = setting(8.0, "Samples learned from for each step (the replay ratio).", 1e-3, 1e4)
    n_step: int = setting(1, "Rewards summed before bootstrapping.", 1, 100, fixed=True)
    prioritized: bool = setting(False, "Sample in proportion to the TD error.")
    priority_alpha: float = setting(0.5, "The exponent on errors.", 0, 2)
    priority_beta: float = setting(0.4, "The exponent on importance weights.", 0, 1)
    save_replay: bool = setting(True, "Keep the replay on disk, for resume and for refilling Redis.", effect="none")

    @classmethod
    def complete_defaults(cls, defaults: SettingValues, task: Task, given: SettingValues) -> dict[str, Any]:
        warmup = min(defaults.get("warmup", cls.warmup), given.get("capacity", math.inf))
        return super().complete_defaults(defaults, task, given) | {"warmup": warmup}

    def find_errors(self, task: Task) -> Iterator[str]:
        yield from super().find_errors(task)
        for name in ("warmup", "batch"):
            if getattr(self, name) > self.capacity:
                yield f"{name} ({getattr(self, name):,}) must not exceed capacity ({self.capacity:,})"
