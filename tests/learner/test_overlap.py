"""A CPU learner's prefetch thread changes the order of computations, but not their results."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from counting_env import assert_true_transitions, create_counting_job, open_store, play_segments

from matinee.agents.dqn import DQNAgent
from matinee.agents.dqn.algorithm import DQN
from matinee.agents.dqn.settings import DQNSettings
from matinee.learner.learner import create_update, open_dataset
from matinee.replay import Batch
from matinee.spaces import Part, Spaces


@pytest.mark.parametrize(
    ("precision", "side", "tolerance"), [("fp32", 84, 1e-6), ("fp32", 40, 1e-6), ("bf16", 44, 1e-3)]
)
def test_shared_work_gives_the_gradients_and_steps_of_plain_autograd(precision, side, tolerance):
    spaces = Spaces((Part((), (4, side, side), "uint8"),), 2)
    config = DQNSettings(
        network="nature", hidden=16, double=True, precision=precision, optimizer="sgd", learning_rate=0.1
    )
    images = torch.randint(0, 256, (4, *spaces.shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    batch = Batch(images, torch.tensor([0, 1, 0, 1]), torch.ones(4), images.flip(0), torch.full((4,), 0.9))
    reference, shared = (DQN(DQNAgent().create_network(spaces, config), config) for _ in range(2))
    with ThreadPoolExecutor(1) as thread:
        shared.share_work(thread)
        for _ in range(3):
            reference.update(batch)
            shared.update(batch._replace(prepared=shared.prepare(batch)))
    for expected, actual in zip(reference.network.parameters(), shared.network.parameters(), strict=True):
        assert expected.grad.any()
        torch.testing.assert_close((actual.grad, actual), (expected.grad, expected), atol=tolerance, rtol=tolerance)


def test_prefetched_batches_are_valid_and_hold_the_target_networks_values(monkeypatch):
    job = create_counting_job(stacked=True, prioritized=True)
    store, batches = open_store(job), []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    loss = DQN.loss
    monkeypatch.setattr(DQN, "loss", lambda self, batch: batches.append(batch) or loss(self, batch))
    dqn, actor = DQN(job.build_network(), job.config), job.build_actor(store, 0, 0)
    with closing(open_dataset(dqn, job.data_spec, store, 0, {})) as dataset:
        update = create_update(dqn, dataset, None)
        for _ in range(20):  # Fills the replay's capacity three times.
            play_segments(actor, 1)
            dataset.poll(store.get_status(), 0, 0)
            update()
    assert len({tuple(batch.ids.tolist()) for batch in batches}) == 20
    for batch in batches:
        assert_true_transitions(batch, 0.5, 3)
        torch.testing.assert_close(batch.prepared.q, dqn.target(batch.next_observations))
    assert dataset.sampler.priorities.values[:100].std() > 0


@pytest.mark.parametrize(
    ("settings", "thread_count", "expected"),
    [
        (dict(stacked=True), 1, True),
        (dict(stacked=True), 2, False),
        (dict(stacked=False), 1, False),
        (dict(stacked=True, noisy=True), 1, False),
        (dict(stacked=True, head="iqn"), 1, False),
        (dict(stacked=True, noisy=True, serial=False), 1, True),
    ],
)
def test_a_single_threaded_learner_prefetches_images_unless_a_serial_run_would_not_repeat(
    monkeypatch, settings, thread_count, expected
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    job = create_counting_job(**settings)
    with closing(open_dataset(job.build_algorithm()[0], job.data_spec, open_store(job), 0, {})) as dataset:
        assert (dataset.prefetcher is not None) == expected
