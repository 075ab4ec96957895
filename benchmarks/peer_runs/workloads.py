"""The workloads that every library is given, and a timer for them. The peers' environment has no Matinee."""

import time
from dataclasses import dataclass

import ale_py
import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from torch import nn

gymnasium.register_envs(ale_py)

BATCH, STEPS_PER_UPDATE, TARGET_UPDATES, LEARNING_RATE, GAMMA, EPSILON = 32, 4, 2500, 1e-4, 0.99, 0.1
CAPACITY, WARMUP = 100_000, 1000
TIMING_WARM_UP_SECONDS = 2


@dataclass(frozen=True)
class Workload:
    env: str
    hidden: int
    convolutions: tuple[tuple[int, int, int], ...] = ()
    """(filters, size, stride)"""
    normalized: bool = False

    def build_torso(self) -> nn.Module:
        """For images."""
        torso, channels, side = nn.Sequential(), 4, 84
        for filters, size, stride in self.convolutions:
            torso.extend([nn.Conv2d(channels, filters, size, stride), nn.ReLU()])
            channels, side = filters, (side - size) // stride + 1
        torso.extend([nn.Flatten(), nn.Linear(channels * side**2, self.hidden)])
        return torso.extend([nn.LayerNorm(self.hidden)] * self.normalized + [nn.ReLU()])

    def build_network(self, actions: int) -> nn.Module:
        if self.convolutions:
            return nn.Sequential(self.build_torso(), nn.Linear(self.hidden, actions))
        width = self.hidden
        return nn.Sequential(
            nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, actions)
        )

    def make_env(self) -> gymnasium.Env:
        env = gymnasium.make(self.env)
        return FrameStackObservation(AtariPreprocessing(env), 4) if self.convolutions else env


WORKLOADS = {
    "nature": Workload("PongNoFrameskip-v4", 512, ((32, 8, 4), (64, 4, 2), (64, 3, 1))),
    "small": Workload("PongNoFrameskip-v4", 256, ((16, 4, 4), (32, 4, 2), (32, 3, 2)), normalized=True),
    "mlp": Workload("CartPole-v1", 64),
}


class ThroughputTimer:
    """Times steps from shortly after the warm-up, so that no library is charged for its start-up."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._samples: list[tuple[float, int]] = []

    def is_finished(self, steps: int) -> bool:
        """Prints the steps per second when it returns True."""
        now, samples = time.perf_counter(), self._samples
        if steps > WARMUP and (not samples or (len(samples) == 1 and now > samples[0][0] + TIMING_WARM_UP_SECONDS)):
            samples.append((now, steps))
        is_finished = len(samples) == 2 and now > samples[1][0] + self._seconds
        if is_finished:
            print((steps - samples[1][1]) / (now - samples[1][0]))
        return is_finished
