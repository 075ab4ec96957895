"""Small environments and runs for the tests of results and of the Python API."""

import json
from contextlib import contextmanager

import gymnasium
import numpy as np

from matinee.agents import load_agent
from matinee.run.backends.local_ray import start_local_ray
from matinee.run.storage.description import Description
from matinee.run.storage.run_directory import RunDirectory

QUICK = dict(serial=True, steps=256, lanes=2, warmup=64, batch=16, samples_per_step=1, hidden=16, capacity=1000)
QUICK_TABULAR = dict(algo="q-learning", serial=True, steps=256, lanes=2)
"""For long evaluations: a table's lookup costs less than a network's forward pass."""


class Bandit(gymnasium.Env):
    """Random observations from any space. Episodes last one step, and the last action has reward 1."""

    def __init__(self, observation_space=None, start=0):
        self.observation_space = observation_space or gymnasium.spaces.Box(0, 1, (2,))
        self.action_space = gymnasium.spaces.Discrete(3, start=start)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), float(action == self.action_space.start + 2), True, False, {}


class FadeInEnv(gymnasium.Env):
    """Reward 1 per step for `length` steps. Renders a grey level that increases by 10 per step."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None, length=11, fps=4):
        self.render_mode, self.length = render_mode, length
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, 1.0, self.step_count == self.length, False, {}

    def render(self):
        return np.full((301, 257, 3), 10 * self.step_count, np.uint8) if self.render_mode else None


def write_run(path, scores, finished=True, **settings):
    """A run's directory whose log has these scores, 2 s and 100 steps apart."""
    path.mkdir(parents=True)
    directory = RunDirectory(path)
    config = load_agent(settings.get("algo", "dqn")).settings_type(**{"env": "CartPole-v1"} | settings)
    directory.write_description(config, Description())
    for line, score in enumerate(scores, 1):
        directory.append_record({"seconds": 2.0 * line, "steps": 100 * line, "score": score, "loss": 1 / line})
    if finished:
        directory.write_text("summary.json", json.dumps({"stopped_by": "steps"}))
    return path


@contextmanager
def start_user_ray(cpus=2):
    """Start Ray as a user's program would, but on loopback only, and yield its address."""
    with start_local_ray(cpus):
        import ray

        yield ray.get_runtime_context().gcs_address
