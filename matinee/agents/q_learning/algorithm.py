"""The table of Q-values, and its update, one transition at a time."""

import math
from itertools import compress

import torch
from torch import Tensor

from matinee.learner.algorithm import Algorithm, UpdateResult
from matinee.policy.networks import Network
from matinee.replay.batches import Batch
from matinee.spaces import Spaces


class Table(Network):
    values: Tensor
    strides: Tensor
    starts: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        classes = spaces.classes
        strides = [math.prod(classes[index + 1 :]) for index in range(len(classes))]
        self.register_buffer("strides", torch.tensor(strides), persistent=False)
        self.register_buffer("starts", torch.tensor(spaces.starts), persistent=False)
        self.register_buffer("values", torch.zeros(math.prod(classes), spaces.actions, dtype=torch.float64))

    def find_rows(self, observations: Tensor) -> Tensor:
        return ((observations.reshape(observations.shape[0], -1).long() - self.starts) * self.strides).sum(1)

    def forward(self, observations: Tensor) -> Tensor:
        return self.values[self.find_rows(observations)]


class QLearning(Algorithm):
    network: Table

    def update(self, batch: Batch) -> UpdateResult:
        table, alpha = self.network, self.learning_rate
        states, next_states = (
            table.find_rows(batch.observations).tolist(),
            table.find_rows(batch.next_observations).tolist(),
        )
        # For one transition at a time, Python lists are ten times as fast as arrays.
        rows = list({*states, *next_states})
        q = dict(zip(rows, table.values[rows].tolist(), strict=True))
        masks = [None] * len(states) if batch.next_masks is None else batch.next_masks.tolist()
        columns = states, batch.actions.tolist(), batch.rewards.tolist(), next_states, batch.discounts.tolist(), masks
        loss_sum = value_sum = 0.0
        for s, a, r, s2, discount, mask in zip(*columns, strict=True):
            best = max(q[s2] if mask is None else compress(q[s2], mask))
            old = q[s][a]
            error = r + discount * best - old
            q[s][a] = old + alpha * error
            loss_sum, value_sum = loss_sum + 0.5 * error * error, value_sum + old
            if self.config.trace:
                print(
                    f"Q({table.spaces.get_state_name(s)}, {table.spaces.get_action_name(a)})"
                    f" <- {old:g} + {alpha:g} * ({r:g} + {discount:g} * {best:g} - {old:g}) = {q[s][a]:g}"
                    f"   s' = {table.spaces.get_state_name(s2)}"
                )
        table.values[rows] = torch.tensor(list(q.values()), dtype=torch.float64)
        return UpdateResult({"loss": loss_sum / len(states), "q_value": value_sum / len(states)})
