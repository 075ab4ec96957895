import math

import pytest
import safetensors.torch
import torch

from matinee.agents.dqn import DQNAgent
from matinee.agents.dqn.algorithm import DQN
from matinee.agents.dqn.settings import DQNSettings
from matinee.networks.heads import ActionValues
from matinee.policy.networks import Network, serialize_tensors
from matinee.replay import Batch
from matinee.spaces import Part, Spaces


class TableQNetwork(Network):
    def __init__(self, rows):
        super().__init__(spaces=None)
        self.q = torch.nn.Parameter(torch.tensor(rows))
        self.register_buffer("value_scale", torch.ones(()))

    def forward(self, states):
        return self.q[states]

    def predict(self, states):
        return ActionValues(self(states))


def build_dqn(**settings):
    """In the next state, the online network prefers action 0 and the target action 1."""
    dqn = DQN(TableQNetwork([[1.0, 3.0], [2.0, 6.0]]), DQNSettings(**settings))
    dqn.network.q.data[1] = torch.tensor([10.0, 4.0])
    return dqn


def create_transition(**fields):
    return Batch(*map(torch.tensor, ([0], [0], [1.0], [1], [0.5])), **fields)


@pytest.mark.parametrize(
    ("settings", "target"),
    [({}, 1 + 0.5 * 6), ({"double": True}, 1 + 0.5 * 2), ({"target_network": False}, 1 + 0.5 * 10),
     ({"action_gap": 0.5}, 1 + 0.5 * 6 - 0.5 * (3 - 1))],
)  # fmt: skip
def test_each_setting_gives_its_target_and_no_gradient_flows_through_it(settings, target):
    dqn = build_dqn(loss="squared", **settings)
    dqn.loss(create_transition()).value.backward()
    assert dqn.network.q.grad.tolist() == [[1 - target, 0], [0, 0]]


def test_munchausen_adds_the_clipped_log_policy_and_bootstraps_from_the_soft_value():
    for tau, bonus in [(10, -1), (0.5, -1), (0.5, -0.5 * math.log(1 + math.exp(-4)))]:
        batch = create_transition() if bonus == -1 else create_transition()._replace(actions=torch.tensor([1]))
        target = 1 + 0.9 * bonus + 0.5 * tau * math.log(math.exp(2 / tau) + math.exp(6 / tau))
        errors = build_dqn(munchausen_alpha=0.9, munchausen_tau=tau).loss(batch).errors
        assert errors.item() == pytest.approx((1 if bonus == -1 else 3) - target, abs=1e-5)


def test_the_target_ignores_actions_that_are_not_allowed():
    assert build_dqn().loss(create_transition(next_masks=torch.tensor([[True, False]]))).errors.item() == 1 - (
        1 + 0.5 * 2
    )


def test_huber_loss_is_linear_past_one_and_weighted():
    assert build_dqn().loss(create_transition(weights=torch.tensor([0.1]))).value.item() == pytest.approx(
        0.1 * (3 - 0.5)
    )


def test_sgd_moves_by_the_learning_rate_times_the_error():
    dqn = build_dqn(optimizer="sgd", loss="squared")
    dqn.set_learning_rate(0.25)
    dqn.update(create_transition())
    assert dqn.network.q[0, 0].item() == 1 + 0.25 * 3


def test_the_target_network_is_synchronized_at_each_multiple_of_an_odd_period():
    dqn, synced = build_dqn(target_period=501), []
    for updates in range(1, 1100):
        dqn.network.q.data += 1
        dqn.after_update(updates)
        synced += [updates] * torch.equal(dqn.target.q, dqn.network.q)
    assert synced == [501, 1002]


def test_the_saved_policy_is_a_moving_average():
    dqn = build_dqn(average_updates=16)
    dqn.run_periodic_updates(1000)
    assert dqn.get_trained_network().q[1].tolist() == [2 + (10 - 2) / 4, 6 + (4 - 6) / 4]


@pytest.mark.parametrize("optimizer", ["adam", "soap", "rmsprop", "sgd"])
def test_a_restored_algorithm_continues_exactly_as_the_original(optimizer):
    spaces = Spaces((Part((), (2, 40, 40), "uint8"),), 2)
    config = DQNSettings(network="small", hidden=8, optimizer=optimizer, average_updates=8, target_period=3)
    images = torch.randint(0, 256, (4, 2, 40, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    batch = Batch(images, torch.tensor([0, 1, 0, 1]), torch.ones(4), images.flip(0), torch.full((4,), 0.9))

    def run_updates(dqn, first_update):
        for updates in range(first_update, first_update + 5):
            dqn.update(batch)
            dqn.run_periodic_updates(updates)
            dqn.after_update(updates)

    original = DQN(DQNAgent().create_network(spaces, config), config)
    run_updates(original, 96)
    network = DQNAgent().create_network(spaces, config)
    network.load_bytes(original.get_trained_network().to_bytes())
    restored = DQN(network, config)
    restored.load_tensors(safetensors.torch.load(serialize_tensors(original.get_tensors())))
    run_updates(original, 116)
    run_updates(restored, 116)
    torch.testing.assert_close(restored.state_dict(), original.state_dict(), atol=0, rtol=0)
