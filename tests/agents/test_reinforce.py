"""A problem of two steps and two actions, whose four trajectories give the exact mean of any estimator."""

from itertools import product

import pytest
import torch

from matinee.agents.reinforce.algorithm import Reinforce
from matinee.agents.reinforce.settings import ReinforceSettings
from matinee.networks.heads import PolicyOutputs
from matinee.policy.networks import Network
from matinee.replay.batches import Trajectories, map_columns

GAMMA = 0.5
FIRST_REWARD = torch.tensor([1.0, -2.0])
SECOND_REWARD = torch.tensor([[3.0, 0.0], [5.0, 11.0]])


class TablePolicyNetwork(Network):
    """State 0 is the start, and action a leads to state 1 + a."""

    def __init__(self):
        super().__init__(spaces=None)
        self.logits = torch.nn.Parameter(torch.tensor([[0.3, -0.2], [0.5, 0.1], [-0.4, 0.4]]))
        self.values = torch.nn.Parameter(torch.tensor([2.0, -1.0, 7.0]))
        self.register_buffer("value_scale", torch.ones(()))

    def predict(self, states):
        return PolicyOutputs(self.logits[states], self.values[states])


def create_trajectory(first_action, second_action, policy):
    states, actions = torch.tensor([0, 1 + first_action]), torch.tensor([first_action, second_action])
    second_reward = SECOND_REWARD[first_action, second_action]
    returns = torch.stack([FIRST_REWARD[first_action] + GAMMA * second_reward, second_reward])
    return Trajectories(states, actions, returns, torch.tensor([0, 1]), {"log_probs": policy[states, actions].log()})


def accumulate_mean_gradient(trajectory_count=1, behaviour_policy=None, **settings):
    """Returns the network, whose gradients are the expectation over all batches of `trajectory_count` trajectories."""
    network = TablePolicyNetwork()
    reinforce = Reinforce(network, ReinforceSettings(gamma=GAMMA, standardize=False, **settings))
    policy = network.logits.detach().softmax(1) if behaviour_policy is None else behaviour_policy
    trajectories = [create_trajectory(*actions, policy) for actions in product((0, 1), repeat=2)]
    for parts in product(trajectories, repeat=trajectory_count):
        batch = map_columns(lambda *columns: torch.cat(columns), *parts)
        reinforce.mean_return.fill_(4.0)
        (-reinforce.loss(batch).value * batch.log_probs.sum().exp()).backward()
    return network


def compute_analytic_gradient():
    logits = TablePolicyNetwork().logits
    policy = logits.softmax(1)
    (policy[0] @ (FIRST_REWARD + GAMMA * (policy[1:] * SECOND_REWARD).sum(1))).backward()
    return logits.grad


@pytest.mark.parametrize("trajectory_count", [1, 2])
@pytest.mark.parametrize("baseline", ["none", "mean", "value"])
@pytest.mark.parametrize("estimator", [{"returns": "episode"}, {"discount_gradient": True}, {}])
def test_the_mean_gradient_is_the_analytic_one(estimator, baseline, trajectory_count):
    # Without its γ^t factor, the second step's part of the gradient is 1/γ times as large.
    expected = compute_analytic_gradient() * (1 if estimator else torch.tensor([[1], [1 / GAMMA], [1 / GAMMA]]))
    torch.testing.assert_close(
        accumulate_mean_gradient(trajectory_count, baseline=baseline, **estimator).logits.grad, expected
    )


def test_no_policy_gradient_reaches_the_baseline():
    assert not accumulate_mean_gradient(baseline="value", value_weight=0).values.grad.any()


def test_the_baseline_moves_towards_the_return():
    policy = TablePolicyNetwork().logits.detach().softmax(1)
    expected = policy[0, 1] * (policy[2] @ SECOND_REWARD[1] - 7)
    torch.testing.assert_close(accumulate_mean_gradient(baseline="value", value_weight=0.5).values.grad[2], expected)


def test_importance_ratios_correct_for_an_older_behaviour_policy():
    behaviour_policy = TablePolicyNetwork().logits.detach().softmax(1)
    behaviour_policy[1:] = 0.5
    gradient = accumulate_mean_gradient(behaviour_policy=behaviour_policy, discount_gradient=True).logits.grad
    torch.testing.assert_close(gradient[1:], compute_analytic_gradient()[1:])


def test_the_entropy_bonus_adds_the_entropys_gradient():
    logits = TablePolicyNetwork().logits
    torch.distributions.Categorical(logits=logits[0]).entropy().backward()
    difference = accumulate_mean_gradient(entropy_bonus=0.5).logits.grad - accumulate_mean_gradient().logits.grad
    torch.testing.assert_close(difference[0], 0.5 * logits.grad[0])
