"""A new algorithm in one file, on Matinee's actors, replay, checkpoints and metrics.

Expected Sarsa learns the values of the ε-greedy policy that plays, where DQN learns those of the greedy one.
"""

import copy

import torch

import matinee
from matinee.config import Config
from matinee.learner.algorithm import GradientAlgorithm, Loss
from matinee.policy.networks import DeepNetwork
from matinee.replay import Batch

EPSILON = 0.05


class ExpectedSarsa(GradientAlgorithm):
    def __init__(self, network: DeepNetwork, config: Config) -> None:
        super().__init__(network, config)
        self.target = copy.deepcopy(network).freeze()  # Submodules and buffers go into checkpoints.

    def loss(self, batch: Batch) -> Loss:
        q = self.network(batch.observations).gather(1, batch.actions[:, None])[:, 0]
        with torch.no_grad():
            next_q = self.target(batch.next_observations)
            expected = (1 - EPSILON) * next_q.amax(1) + EPSILON * next_q.mean(1)
        errors = q - (batch.rewards + batch.discounts * expected)
        weights = 1 if batch.weights is None else batch.weights
        # The loss to minimize, a number to show as q_value, and the errors that set priorities.
        return Loss((weights * errors.square()).mean() / 2, q.mean(), errors)

    def after_update(self, updates: int) -> None:
        if updates % self.config.target_period == 0:
            self.target.load_state_dict(self.network.state_dict())


if __name__ == "__main__":
    policy, history = matinee.train("CartPole-v1", algorithm=ExpectedSarsa, epsilon_end=EPSILON, steps=30_000)
    print(matinee.evaluate(history.folder))
