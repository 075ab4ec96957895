"""Environments whose mean score is known for every policy, and environments that misbehave."""

import os
import random
import socket
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Geometric(gymnasium.Env):
    """Ends each step with probability 1 / mean_length, whatever the action."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, reward=1.0, mean_length=20):
        self.reward, self.mean_length = reward, mean_length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.reward, self.np_random.random() * self.mean_length < 1, False, {}


class Faulty(Geometric):
    def __init__(self, fault, after_steps=0):
        super().__init__()
        self.fault, self.steps_left = fault, after_steps

    def step(self, action):
        self.steps_left -= 1
        match self.fault if self.steps_left < 0 else None:
            case "print":
                print("from Python" * 100)
                os.write(1, b"from native code\n")
            case "hang":
                time.sleep(1e6)
            case "exit":
                sys.exit(0)
        return super().step(action)


class HoldsPort(Geometric):
    def __init__(self, port):
        super().__init__()
        self.server = socket.create_server(("127.0.0.1", port))

    def close(self):
        self.server.close()


class Noise(gymnasium.Env):
    """Images that do not compress."""

    observation_space, action_space = spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(2)

    def __init__(self, blank_reset=False):
        self.blank_reset = blank_reset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0] * (not self.blank_reset), {}

    def step(self, action):
        return self.np_random.integers(256, size=(64, 64, 3), dtype=np.uint8), float(action), False, False, {}


class GlobalGenerators(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return random.randrange(3), {}

    def step(self, action):
        return 0, action * np.random.normal(), True, False, {}


gymnasium.register("Geometric-v0", Geometric)
gymnasium.register("Faulty-v0", Faulty)
gymnasium.register("HoldsPort-v0", HoldsPort)
gymnasium.register("Noise-v0", Noise, max_episode_steps=50)
