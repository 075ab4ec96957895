"""Dueling, noisy layers and implicit quantiles."""

import math

import numpy as np
import pytest
import torch

from matinee.agents.dqn import DQNAgent
from matinee.agents.dqn.settings import DQNSettings
from matinee.networks.heads import NoisyLinear
from matinee.policy.policy import Policy
from matinee.spaces import Part, Spaces

VECTOR = Spaces((Part((), (3,), "float32"),), 4)


def test_dueling_q_values_average_to_the_states_value():
    network, observations = DQNAgent().create_network(VECTOR, DQNSettings(dueling=True)), torch.eye(3)
    values = network.torso(network.inputs(observations)) @ network.head.weight[0] + network.head.bias[0]
    torch.testing.assert_close(network(observations).mean(1), values)


def test_factorized_noise_has_the_variance_of_its_definition():
    """E[f(ε)²] = E|ε| = √(2/π), and each deviation starts at 0.5 / √4."""
    torch.manual_seed(0)
    layer, inputs, moment = NoisyLinear(4, 50), torch.tensor([1.0, 2, 0, 0]), math.sqrt(2 / math.pi)
    with torch.no_grad():
        noise = torch.stack([layer(inputs) for _ in range(3000)]) - (layer.weight @ inputs + layer.bias)
    assert noise.square().mean().item() == pytest.approx(0.25**2 * moment * (5 * moment + 1), rel=0.05)


@pytest.mark.parametrize("settings", [{"noisy": True}, {"head": "iqn"}])
@pytest.mark.parametrize(("evaluation", "distinct_count"), [(False, 5), (True, 1)])
def test_actors_sample_noise_and_evaluation_is_deterministic(settings, evaluation, distinct_count):
    agent, config = DQNAgent(), DQNSettings(**settings)
    policy = Policy(agent.create_policy(agent.create_network(VECTOR, config), config, 0, evaluation))
    assert len({policy.q_values(np.ones(3)).tobytes() for _ in range(5)}) == distinct_count
