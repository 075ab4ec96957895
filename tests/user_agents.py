"""Agents as a user writes them, and environments for them."""

from dataclasses import dataclass
from typing import Literal

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from matinee.agents import Agent
from matinee.agents.dqn import DQNAgent
from matinee.agents.dqn.algorithm import DQN
from matinee.agents.dqn.network import QNetwork
from matinee.agents.dqn.settings import DQNSettings
from matinee.config import NetworkSettings, setting
from matinee.learner.algorithm import GradientAlgorithm, Loss
from matinee.policy.batch_policy import BatchPolicy, Selection
from matinee.policy.networks import DeepNetwork
from matinee.replay import ArraySpec, DataSpec, Transitions

ACTION_SPACES = {
    "Box": spaces.Box(np.array([-1, 0], np.float32), np.array([1, 3], np.float32)),
    "MultiDiscrete": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, -1], [10, 0]]),
    "MultiBinary": spaces.MultiBinary(3),
}


class ActionEchoEnv(gymnasium.Env):
    """Observes the previous action. The reward is highest where each element of the action is 0.5."""

    def __init__(self, kind="Box"):
        self.action_space = ACTION_SPACES[kind]
        self.observation_space = spaces.Box(-20, 20, (int(np.prod(self.action_space.shape)),))

    def reset(self, *, seed=None, options=None):
        self._step_count = 0
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        assert action in self.action_space and action.dtype == self.action_space.dtype, action
        self._step_count += 1
        return (
            action.ravel().astype(np.float32),
            -float(np.square(action - 0.5).sum()),
            self._step_count == 3,
            False,
            {},
        )


gymnasium.register("ActionEcho-v0", ActionEchoEnv)


@dataclass(frozen=True)
class PPOSettings(NetworkSettings):
    epochs: int = setting(4, "Passes over each rollout.", 1, 100)
    noise: float = 0.3
    hidden: int = 16


class GaussianPolicy(BatchPolicy):
    """The network's outputs are the state's value, and then the action's mean."""

    def __init__(self, network, deviation):
        super().__init__(network)
        self._deviation = deviation

    def select_actions(self, observations, masks, state):
        outputs = self.run_network(observations, state)
        noise = self.random.standard_normal(outputs[:, 1:].shape)
        extras = {"log_probs": -0.5 * np.square(noise).sum(1), "values": outputs[:, 0]}
        return Selection(outputs[:, 1:] + self._deviation * noise, extras)


class PPO(GradientAlgorithm):
    def update(self, batch):
        with torch.no_grad():
            next_values = self.network(batch.next_observations)[:, 0]
        advantages = batch.rewards + batch.discounts * next_values - batch.extras["values"]
        for row in reversed(range(len(advantages) - 1)):
            advantages[row] += 0.5 * batch.discounts[row] * ~batch.is_last[row] * advantages[row + 1]
        first, *_ = [super(PPO, self).update(batch._replace(prepared=advantages)) for _ in range(self.config.epochs)]
        return first

    def loss(self, batch):
        outputs, advantages = self.network(batch.observations), batch.prepared
        log_probs = -0.5 * ((batch.actions - outputs[:, 1:]) / self.config.noise).square().sum(1)
        ratios, centred = (log_probs - batch.extras["log_probs"]).exp(), advantages - advantages.mean()
        value_loss = (outputs[:, 0] - batch.extras["values"] - advantages).square()
        objective = torch.minimum(ratios * centred, ratios.clamp(0.8, 1.2) * centred)
        return Loss((0.1 * value_loss - objective).mean(), {"ratio error": (ratios - 1).abs(), "undefined": torch.nan})


class PPOAgent(Agent):
    settings_type = PPOSettings
    action_spaces = ("Box",)

    def get_defaults(self, task, given):
        return dict(max_lag=0, segment_steps=8, calibrate=False, learning_rate=1e-2)

    def get_data_spec(self, settings, task):
        return DataSpec(Transitions(), extras={"log_probs": ArraySpec(), "values": ArraySpec()})

    def build_network(self, spaces, settings, torso):
        return DeepNetwork(spaces, settings, torso, lambda size: nn.Linear(size, 1 + spaces.actions))

    def build_policy(self, network, settings, *, evaluation):
        return GaussianPolicy(network, 0 if evaluation else settings.noise)

    def build_algorithm(self, network, settings):
        return PPO(network, settings)


class UniformPolicy(BatchPolicy):
    def select_actions(self, observations, masks, state):
        low, high = self.spaces.action_space.bounds
        shape = (len(observations), *low.shape)
        is_box = self.spaces.action_space.kind == "Box"
        return Selection(
            self.random.uniform(-5, 5, shape) if is_box else self.random.integers(high - low + 1, size=shape)
        )


class UniformAgent(DQNAgent):
    """Only for acting."""

    action_spaces = tuple(ACTION_SPACES)

    def build_policy(self, network, settings, *, evaluation):
        return UniformPolicy(network)


@dataclass(frozen=True)
class MemorySettings(DQNSettings):
    increments: tuple[float, ...] = setting((1.0, 2.0), "What each step adds to the memory.", 0, 10, fixed=True)
    style: Literal["plain", "fancy"] = setting("plain", "Changes nothing.", effect="none")
    verbose: bool = False


class MemoryNetwork(QNetwork):
    """A recurrent state that counts the episode's steps."""

    def __init__(self, spaces, settings, torso):
        super().__init__(spaces, settings, torso)
        self.register_buffer("increments", torch.tensor(settings.increments))

    def forward(self, observations, memory=None):
        q = super().forward(observations)
        return q if memory is None else (q, memory + self.increments)


class MemoryPolicy(BatchPolicy):
    output_names, state_inputs = ("q_values", "next_memory"), ("memory",)

    def create_state(self, batch_size):
        return {"memory": np.zeros((batch_size, len(self.network.increments)), np.float32)}

    def select_actions(self, observations, masks, state):
        q, memory = self.run_network(observations, state)
        scores = self.random.random(q.shape) + (0 if masks is None else masks)
        return Selection(scores.argmax(1), {"memory": state["memory"]}, {"memory": memory})

    def collect_metrics(self, state):
        return {"memory_size": state["memory"].shape[1]}


class MemoryDQN(DQN):
    def loss(self, batch):
        value, metrics, errors = super().loss(batch)
        step_error = batch.extras["memory"][:, 0] / self.network.increments[0] - batch.observations[:, 2]
        return Loss(value, metrics | {"step_error": step_error.abs(), "train/batch size": len(errors)}, errors)


class MemoryAgent(DQNAgent):
    """For counting_env, in whose observations element 2 is the episode's step count."""

    settings_type = MemorySettings

    def get_data_spec(self, settings, task):
        extras = {"memory": ArraySpec((len(settings.increments),))}
        return DataSpec(Transitions(settings.n_step), replay=settings, extras=extras)

    def build_network(self, spaces, settings, torso):
        return MemoryNetwork(spaces, settings, torso)

    def build_policy(self, network, settings, *, evaluation):
        return MemoryPolicy(network)

    def build_algorithm(self, network, settings):
        return MemoryDQN(network, settings)
