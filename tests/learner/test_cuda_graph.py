import copy
from contextlib import closing

import numpy as np
import pytest
import torch
from counting_env import SMALL_BTR, create_counting_job, open_store, play_segments
from recorded_graphs import NoGraphs, RecordedGraphs, get_captured_update, open_gpu_dataset
from user_agents import MemoryDQN

from matinee.agents.dqn.algorithm import DQN
from matinee.agents.reinforce.algorithm import Reinforce
from matinee.learner.algorithm import Loss
from matinee.learner.cuda_graph import StaticBatchUpdate
from matinee.learner.devices import move_batch
from matinee.learner.learner import create_update
from matinee.replay.batches import get_trajectories, map_columns
from matinee.replay.reader import SegmentReader

ROUND_COUNT, UPDATES_PER_ROUND = 4, 7
replay_locations = pytest.mark.parametrize(
    "is_on_device", [True, False], ids=["replay on the device", "replay on the host"]
)


def train_dqn(graphs, job=None, is_on_device=True, algorithm=DQN):
    """Between rounds of updates the replay grows, the learning rate decays and the target network is synchronized.

    Returns the `CapturedUpdate`, and one vector of the final weights and each round's mean metrics.
    """
    job = job or create_counting_job(prioritized=True)
    torch.manual_seed(0)
    store, metrics = open_store(job), []
    actor, dqn = job.build_actor(store, 0, 0), algorithm(job.build_network(), job.config)
    dqn.optimizer.rate = torch.tensor(0.0)  # As on CUDA.
    with closing(open_gpu_dataset(job.data_spec, store, dqn, is_on_device)) as dataset:
        update = create_update(dqn, dataset, graphs)
        for round_index in range(ROUND_COUNT):
            play_segments(actor, 1)
            dataset.poll(store.get_status(), 0, 0)
            dqn.set_learning_rate(1e-3 / (1 + round_index))
            dqn.after_update(0)
            for update_index in range(UPDATES_PER_ROUND):
                update()
                dqn.run_periodic_updates(UPDATES_PER_ROUND * round_index + update_index + 1)
            metrics += dqn.metric_totals.take_means().values()
    weights = [value.flatten() for value in dqn.network.state_dict().values()]
    return get_captured_update(update), torch.cat([*weights, torch.tensor(metrics, dtype=torch.float64)])


@replay_locations
@pytest.mark.parametrize(
    "settings",
    [
        dict(optimizer="sgd", target_network=False),
        dict(optimizer="soap", stacked=True),
        dict(optimizer="rmsprop"),
        dict(stacked=True, masked=True, prioritized=True, double=True, dueling=True, max_gradient_norm=1.0),
        dict(SMALL_BTR, stacked=True, masked=True, batch=2),
    ],
    ids=["sgd", "soap", "rmsprop", "all extensions", "btr"],
)
def test_replays_learn_exactly_the_weights_of_eager_updates(is_on_device, settings):
    job, graphs = create_counting_job(capacity=1000, **settings), RecordedGraphs()
    captured, results = train_dqn(graphs, job, is_on_device)
    assert (graphs.captures, captured.failed) == (1, False)
    assert torch.equal(results, train_dqn(NoGraphs(), job, is_on_device)[1])


@replay_locations
def test_a_captured_update_reads_the_extras_of_each_new_batch(is_on_device):
    class ExtrasDQN(MemoryDQN):
        def loss(self, batch):
            value, metrics, errors = super().loss(batch._replace(rewards=batch.extras["memory"][:, 1]))
            return Loss(value, {"step_error": metrics["step_error"]}, errors)

    job, graphs = create_counting_job(algo="user_agents:MemoryAgent", prioritized=True), RecordedGraphs()
    captured, results = train_dqn(graphs, job, is_on_device, ExtrasDQN)
    assert (graphs.captures, captured.failed) == (1, False)
    assert torch.equal(results, train_dqn(NoGraphs(), job, is_on_device, ExtrasDQN)[1])
    step_errors = results[-2 * ROUND_COUNT :: 2]
    assert step_errors.tolist() == [0] * ROUND_COUNT


@replay_locations
def test_a_metrics_mean_counts_each_warm_up_checked_and_replayed_update_once(is_on_device):
    class UpdateCountingDQN(DQN):
        def __init__(self, network, config):
            super().__init__(network, config)
            self.register_buffer("update_count", torch.zeros(()))

        def loss(self, batch):
            return super().loss(batch)._replace(gauge={"update_count": self.update_count.add_(1)})

    captured, results = train_dqn(RecordedGraphs(), is_on_device=is_on_device, algorithm=UpdateCountingDQN)
    assert not captured.failed
    # The means of 1 to 7, 8 to 14, 15 to 21 and 22 to 28. Each is followed by the mean loss.
    assert results[-2 * ROUND_COUNT :: 2].tolist() == [4, 11, 18, 25]


def test_the_update_is_captured_again_when_the_storage_is_reallocated():
    job, graphs = create_counting_job(stacked=True, capacity=45), RecordedGraphs()
    captured, results = train_dqn(graphs, job)
    assert graphs.captures > 1 and not captured.failed
    assert torch.equal(results, train_dqn(NoGraphs(), job)[1])


def test_the_check_does_not_depend_on_the_random_numbers_that_a_loss_draws():
    class RewardDropoutDQN(DQN):
        def loss(self, batch):
            return super().loss(batch._replace(rewards=torch.nn.functional.dropout(batch.rewards * 100, 0.5)))

    captured, results = train_dqn(RecordedGraphs(), algorithm=RewardDropoutDQN)
    assert not captured.failed
    assert torch.equal(results, train_dqn(NoGraphs(), algorithm=RewardDropoutDQN)[1])


class ScaleInLossDQN(DQN):
    def __init__(self, network, config):
        super().__init__(network, config)
        self.scale = 1.0

    def loss(self, batch):
        self.decay_scale()
        return super().loss(batch._replace(rewards=batch.rewards * self.scale))

    def decay_scale(self):
        self.scale *= 0.99


class TensorRebindingDQN(ScaleInLossDQN):
    def decay_scale(self):
        self.scale = torch.as_tensor(self.scale) * 0.99


class ScheduledScaleDQN(ScaleInLossDQN):
    def decay_scale(self):
        pass

    def after_update(self, updates):
        self.scale *= 0.99


@pytest.mark.parametrize("algorithm", [ScaleInLossDQN, TensorRebindingDQN, ScheduledScaleDQN])
def test_python_state_that_a_graph_would_freeze_is_reported_and_the_update_runs_eagerly(caplog, algorithm):
    captured, results = train_dqn(RecordedGraphs(), algorithm=algorithm)
    assert captured.failed and f"{algorithm.__name__}.scale" in caplog.text
    assert torch.equal(results, train_dqn(NoGraphs(), algorithm=algorithm)[1])


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_on_policy_batches_of_a_repeated_size_are_captured_and_others_run_eagerly(optimizer):
    job = create_counting_job(algo="reinforce", horizon=2, optimizer=optimizer, stacked=True, masked=True, max_lag=20)
    store = open_store(job, consumed_steps=0)
    store.set(job.build_network().to_bytes(), version=0)
    play_segments(job.build_actor(store, 0, 0), 12)
    segments = [get_trajectories(decoded, job.layout) for decoded in SegmentReader(store, job.layout).read()]
    double_batch = map_columns(lambda *columns: np.concatenate(columns), *segments[:2])
    batches = [*segments[:9], double_batch, *segments[9:], *segments]
    graphs = RecordedGraphs()
    captured, eager = (Reinforce(job.build_network(), job.config) for _ in range(2))
    update = StaticBatchUpdate(captured, graphs)
    for updates, rows in enumerate(batches, 1):
        update(move_batch(copy.deepcopy(rows), captured.device))
        eager.run_update(move_batch(rows, eager.device))
        for algorithm in (captured, eager):
            algorithm.run_periodic_updates(updates)
    assert (graphs.captures, update.captured.failed) == (1, False)
    torch.testing.assert_close(captured.state_dict(), eager.state_dict(), atol=0, rtol=0)
    assert captured.metric_totals.take_means() == eager.metric_totals.take_means()


def test_an_update_that_cannot_be_captured_runs_eagerly_with_a_warning(caplog):
    class SynchronizingDQN(DQN):
        def loss(self, batch):
            batch.rewards.sum().item()
            return super().loss(batch)

    graphs = RecordedGraphs()
    captured, results = train_dqn(graphs, algorithm=SynchronizingDQN)
    assert (graphs.captures, captured.failed) == (1, True)
    assert ["could not be captured" in message and "eagerly" in message for message in caplog.messages] == [True]
    assert torch.equal(results, train_dqn(NoGraphs())[1])


@pytest.mark.parametrize("fault", ["no step", "oversized step", "NaN", "wrong TD errors"])
def test_a_graph_that_disagrees_with_the_eager_update_is_rolled_back_and_discarded(caplog, fault):
    class FaultyGraphs(NoGraphs):
        def capture(self, update):
            parameters = list(update.__self__._algorithm.network.parameters())

            def replay():
                originals = [parameter.detach().clone() for parameter in parameters]
                errors = update()
                for parameter, original in zip(parameters, originals, strict=True):
                    parameter.data.lerp_(original, {"no step": 1, "oversized step": -2, "NaN": torch.nan}.get(fault, 0))
                return errors * (-1 if fault == "wrong TD errors" else 1)

            return replay

    captured, results = train_dqn(FaultyGraphs())
    assert captured.failed
    assert ["disagrees with the eager update" in message for message in caplog.messages] == [True]
    assert torch.equal(results, train_dqn(NoGraphs())[1])
