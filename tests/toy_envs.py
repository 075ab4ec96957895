"""Small environments with known answers, registered on import."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Forever(gymnasium.Env):
    """The same reward at every step, and it never terminates."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

    def __init__(self, reward=1.0, delay=0.0):
        self.reward, self.delay = reward, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        return 0, self.reward, False, False, {}


class SingleInstance(Forever):
    instance_count = 0

    def __init__(self):
        if SingleInstance.instance_count:
            raise RuntimeError("one at a time")
        SingleInstance.instance_count += 1
        super().__init__()

    def close(self):
        SingleInstance.instance_count -= 1


class PaysForEachStep(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 1


def create_image_encoding(shape, dtype=np.uint8, high=255):
    def encode(bit):
        image = np.zeros(shape, dtype)
        image[bit * 8 : bit * 8 + 8, :8] = high
        return image

    return spaces.Box(0, high, shape, dtype), encode


ENCODINGS = {
    "offset": (spaces.Discrete(2, start=-7), lambda bit: bit - 7),
    "multi": (spaces.MultiDiscrete([3, 2], start=[1, 4]), lambda bit: np.array([3, 4 + bit])),
    "binary": (spaces.MultiBinary(2), lambda bit: np.array([1, bit], np.int8)),
    "tuple": (spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]), lambda bit: (2, bit)),
    "dict": (
        spaces.Dict(far=spaces.Box(0, 1e4, (1,)), inner=spaces.Tuple([spaces.Discrete(2)])),
        lambda bit: {"inner": (0,), "far": np.array([5000 + 2000 * bit], np.float32)},
    ),
    "grid": (spaces.Box(0, 1, (2, 3), np.float64), lambda bit: np.full((2, 3), float(bit))),
    "colour": create_image_encoding((45, 50, 3)),
    "grey": create_image_encoding((24, 24), np.float32, 1.0),
}


class Echo(gymnasium.Env):
    """One step: action 5 + the bit that the observation shows earns 1."""

    action_space = spaces.Discrete(2, start=5)

    def __init__(self, encoding="offset"):
        self.observation_space, self.encode = ENCODINGS[encoding]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.encode(self.bit), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.encode(self.bit), float(action == 5 + self.bit), True, False, {}


gymnasium.register("Forever-v0", Forever)
gymnasium.register("ForeverLimited-v0", Forever, max_episode_steps=5)
gymnasium.register("SingleInstance-v0", SingleInstance, max_episode_steps=5)
gymnasium.register("Echo-v0", Echo)
