"""A whole agent in one file: its own setting, head, exploration, loss and metrics.

It learns a categorical distribution of returns (C51, Bellemare et al. 2017), and explores by Boltzmann sampling.

matinee train CartPole-v1 --algo examples.boltzmann_agent:BoltzmannAgent --temperature 0.5
"""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from matinee.agents import Agent
from matinee.config import NetworkSettings, ReplaySettings, Task, setting
from matinee.learner.algorithm import GradientAlgorithm, Loss
from matinee.losses import mask_actions
from matinee.policy.batch_policy import BatchPolicy, Selection, State
from matinee.policy.exploration import sample_categorical
from matinee.policy.networks import DeepNetwork
from matinee.replay import Batch, DataSpec, Transitions
from matinee.spaces import Spaces


@dataclass(frozen=True)
class Settings(ReplaySettings, NetworkSettings):
    temperature: float = setting(0.5, "Actions are sampled from softmax(Q / temperature).", low=1e-6)
    max_return: float = setting(100.0, "The return distribution's support is 0 to this.", low=1, fixed=True)


class CategoricalNetwork(DeepNetwork):
    def __init__(self, spaces: Spaces, settings: Settings, torso: nn.Module | None, atom_count: int = 51) -> None:
        def build_head(feature_count: int) -> nn.Module:
            logits = nn.Linear(feature_count, spaces.actions * atom_count)
            return nn.Sequential(logits, nn.Unflatten(1, (spaces.actions, atom_count)), nn.LogSoftmax(2))

        super().__init__(spaces, settings, torso, build_head)
        self.register_buffer("atoms", torch.linspace(0, settings.max_return, atom_count))

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values [B, actions]. `predict` gives the head's log-probabilities [B, actions, atoms]."""
        return self.predict(observations).exp() @ self.atoms


class BoltzmannPolicy(BatchPolicy):
    output_names = ("q_values",)

    def __init__(self, network: CategoricalNetwork, temperature: float) -> None:
        super().__init__(network)
        self.temperature = temperature

    def select_actions(self, observations: np.ndarray, masks: np.ndarray | None, state: State) -> Selection:
        return sample_categorical(self.run_network(observations, state) / self.temperature, masks, self.random)


class C51(GradientAlgorithm):
    def __init__(self, network: CategoricalNetwork, config: Settings) -> None:
        super().__init__(network, config)
        self.target = copy.deepcopy(network).freeze()

    def loss(self, batch: Batch) -> Loss:
        atoms, rows = self.network.atoms, torch.arange(len(batch.actions), device=self.device)
        with torch.no_grad():
            next_probs = self.target.predict(batch.next_observations).exp()
            next_q = mask_actions(next_probs @ atoms, batch.next_masks)
            returns = (batch.rewards[:, None] + batch.discounts[:, None] * atoms).clamp(atoms[0], atoms[-1])
            projection = (1 - (returns[:, :, None] - atoms).abs() / atoms[1]).clamp(min=0)
            targets = (next_probs[rows, next_q.argmax(1), :, None] * projection).sum(1)
        log_probs = self.network.predict(batch.observations)[rows, batch.actions]
        errors, probs = -(targets * log_probs).sum(1), log_probs.detach().exp()
        q = probs @ atoms
        metrics = {"q_value": q, "return_std": (probs * (atoms - q[:, None]).square()).sum(1).sqrt()}
        return Loss((errors if batch.weights is None else errors * batch.weights).mean(), metrics, errors)

    def after_update(self, updates: int) -> None:
        if updates % 50 == 0:
            self.target.load_state_dict(self.network.state_dict())


class BoltzmannAgent(Agent):
    settings_type = Settings

    def get_defaults(self, task: Task, given: dict) -> dict:
        return dict(steps=100_000, n_step=5, batch=128, learning_rate=2e-3, learning_rate_decay=0.02)

    def get_data_spec(self, settings: Settings, task: Task) -> DataSpec:
        return DataSpec(Transitions(settings.n_step), replay=settings)

    def build_network(self, spaces: Spaces, settings: Settings, torso: nn.Module | None) -> CategoricalNetwork:
        return CategoricalNetwork(spaces, settings, torso)

    def build_policy(self, network: CategoricalNetwork, settings: Settings, *, evaluation: bool) -> BatchPolicy:
        return BoltzmannPolicy(network, 1e-6 if evaluation else settings.temperature)

    def build_algorithm(self, network: CategoricalNetwork, settings: Settings) -> C51:
        return C51(network, settings)
