"""An environment that is quick to learn. A file in $FAULT_DIRECTORY injects the fault that it is named after."""

import ctypes
import math
import os
import time
from contextlib import suppress
from pathlib import Path

import gymnasium

ENV = "run.fault_injection_env:FaultInjection-v0"
EPISODE_STEPS = 10


class FaultInjectionEnv(gymnasium.Env):
    """Reward 1 if the action is the parity of a random digit. A random policy scores 5, and the optimal one 10."""

    observation_space = gymnasium.spaces.Discrete(10)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, step_seconds=0.0):
        self.step_seconds = step_seconds
        self.fault_directory = Path(os.environ["FAULT_DIRECTORY"]) if "FAULT_DIRECTORY" in os.environ else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed and self.fault_directory:
            with (self.fault_directory / "seeds").open("a") as seeds:
                print(seed, file=seeds)
        self.digit = int(self.np_random.integers(10))
        return self.digit, {}

    def step(self, action):
        if self.step_seconds:  # Even sleep(0) costs more than the rest of a step.
            time.sleep(self.step_seconds)
        reward = float(action == self.digit % 2)
        if self.fault_directory:
            with suppress(FileNotFoundError):  # Another actor took the "hang" file first.
                reward = self.apply_faults({path.name for path in self.fault_directory.iterdir()}, reward)
        self.digit = int(self.np_random.integers(10))
        return self.digit, reward, False, False, {}

    def apply_faults(self, faults, reward):
        if "hang" in faults:
            (self.fault_directory / "hang").rename(self.fault_directory / f"hung-{os.getpid()}")
            time.sleep(3600)
        if "raise" in faults:
            raise ValueError("injected fault")
        if "crash" in faults:
            ctypes.string_at(0)
        return reward * math.pow(10, 38) if "overflow" in faults else reward


gymnasium.register("FaultInjection-v0", FaultInjectionEnv, max_episode_steps=EPISODE_STEPS)
