"""Munchausen targets and the quantile loss, against explicit arithmetic."""

import math

import gymnasium
import pytest
import torch

import matinee
from matinee import losses


def test_the_quantile_loss_and_its_gradient_follow_the_definition():
    quantiles = torch.tensor([[0.0, 2.0]], requires_grad=True)
    loss = losses.compute_quantile_loss(quantiles, torch.tensor([[0.25, 0.75]]), torch.tensor([[0.5, 5.0, -2.0]]))
    loss.sum().backward()
    # The errors are 0.5, 5 and -2 for the first quantile, and -1.5, 3 and -4 for the second.
    first, second = 0.25 * 0.125 + 0.25 * 4.5 + 0.75 * 1.5, 0.25 * 1 + 0.75 * 2.5 + 0.25 * 3.5
    assert loss.item() == pytest.approx((first + second) / 3)
    assert quantiles.grad[0].tolist() == pytest.approx([(-0.125 - 0.25 + 0.75) / 3, (0.25 - 0.75 + 0.25) / 3])


def test_the_soft_value_is_the_log_sum_exp_of_the_allowed_actions_even_for_large_values():
    q, masks = torch.tensor([[1000.0, -1000, 1000, 2000]]), torch.tensor([[True, True, True, False]])
    value = losses.compute_soft_value(q[:, :, None], losses.compute_log_policy(q, masks, 0.03), 0.03)
    assert value.item() == pytest.approx(1000 + 0.03 * math.log(2), abs=1e-3)


class BernoulliRewardEnv(gymnasium.Env):
    """The reward is 10 with probability 0.25, and otherwise 0."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 10.0 * (self.np_random.random() < 0.25), True, False, {}


def test_iqn_learns_the_distribution_of_returns(tmp_path):
    settings = dict(serial=True, head="iqn", quantiles=10, calibrate=False, hidden=32, steps=6000, learning_rate=0.01)
    network = matinee.train(BernoulliRewardEnv, out=tmp_path, **settings).policy.network
    values = network.predict(torch.zeros(1, 1))
    fractions, quantiles = values.fractions[0], values.quantiles[0, 0]
    # The Huber loss biases each quantile by up to 1.
    assert quantiles[fractions < 0.7].abs().max() < 1.5 and (quantiles[fractions > 0.8] - 10).abs().max() < 1.5
