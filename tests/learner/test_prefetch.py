import pytest
import torch
from counting_env import assert_true_transitions, create_counting_job, open_store, play_segments
from recorded_graphs import NoGraphs

from matinee.learner.algorithm import Algorithm, UpdateResult
from matinee.learner.cuda_graph import StaticBatchUpdate
from matinee.learner.prefetch import Prefetcher
from matinee.replay.arrays import Arrays
from matinee.replay.reader import SegmentReader
from matinee.replay.sampler import Sampler
from matinee.replay.storage import CompressedStepStorage

JOB = create_counting_job(stacked=True, masked=True, capacity=45)


@pytest.fixture
def pipeline(monkeypatch):
    """An actor, a prioritized sampler of compressed frames, and its prefetcher."""
    monkeypatch.setattr("matinee.replay.sampler.is_kept_decoded", lambda layout: False)
    store = open_store(JOB)
    actor, sampler = JOB.build_actor(store, 0, 0), Sampler(SegmentReader(store, JOB.layout), Arrays(0), alpha=1)
    assert isinstance(sampler.storage, CompressedStepStorage)
    play_segments(actor, 3)
    sampler.refresh()
    prefetcher = Prefetcher(sampler, 16, torch.device("cpu"))
    with prefetcher.thread:
        yield actor, sampler, prefetcher


def test_new_valid_transitions_arrive_in_the_same_tensors_while_the_replay_is_overwritten(pipeline):
    actor, sampler, prefetcher = pipeline
    addresses, batches = set(), set()

    class RecordingAlgorithm(Algorithm):
        def update(self, batch):
            batches.add(tuple(assert_true_transitions(batch, 0.5, 3)))
            addresses.add(tuple(column.data_ptr() for column in batch if isinstance(column, torch.Tensor)))
            return UpdateResult({})

    update = StaticBatchUpdate(RecordingAlgorithm(JOB.build_network(), JOB.config), NoGraphs())
    update(prefetcher.sample())  # The static tensors are those of the second batch.
    addresses.clear()
    batches.clear()
    for _ in range(8):
        update(prefetcher.sample())
        play_segments(actor, 1)
        prefetcher.wait_for_prefetch()
        sampler.refresh()
    assert (len(batches), len(addresses)) == (8, 1)


def test_errors_set_their_own_transitions_priorities_although_their_tensor_is_reused(pipeline):
    _, sampler, prefetcher = pipeline
    errors, sampled_ids = torch.zeros(16), set()
    for _ in range(5):
        batch = prefetcher.sample()
        sampled_ids.update(batch.ids.tolist())
        prefetcher.update_priorities(errors.copy_(batch.ids + 2))
        errors.zero_()
    prefetcher.wait_for_prefetch()
    expected = [step_id + 2 if step_id in sampled_ids else 1 for step_id in range(45)]
    assert sampler.save_priorities()["values"].tolist() == expected


def test_an_exception_on_the_prefetch_thread_is_raised_in_the_caller(pipeline):
    *_, prefetcher = pipeline
    prefetcher.sample()
    prefetcher.update_priorities(torch.zeros(3))
    with pytest.raises(ValueError, match="broadcast"):
        prefetcher.wait_for_prefetch()
