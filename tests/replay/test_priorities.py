import numpy as np
import pytest
import torch
from counting_env import create_counting_job, open_store, play_segments

from matinee.learner.devices import DeviceArrays
from matinee.replay.arrays import Arrays
from matinee.replay.priorities import Priorities
from matinee.replay.reader import SegmentReader
from matinee.replay.sampler import Sampler


@pytest.fixture(params=["numpy", "tensors"])
def arrays(request):
    torch.manual_seed(0)
    return Arrays(0) if request.param == "numpy" else DeviceArrays(torch.device("cpu"))


def create_sampler_and_actor(arrays, capacity=4):
    """The sampler holds four transitions, with the TD errors 1, -4, 9 and -16."""
    job = create_counting_job(lanes=1, segment_steps=2, capacity=capacity)
    store = open_store(job)
    actor, sampler = job.build_actor(store, 0, 0), Sampler(SegmentReader(store, job.layout), arrays, alpha=0.5, beta=1)
    play_segments(actor, 2)
    sampler.refresh()
    batch = sampler.sample(100)
    sampler.update_priorities(batch, arrays.upload(np.array([1, -4, 9, -16], np.float32))[batch.ids])
    return sampler, actor


def measure_frequencies(sampler):
    ids, counts = np.unique(np.asarray(sampler.sample(40_000).ids), return_counts=True)
    return dict(zip(ids.tolist(), counts / 40_000, strict=True))


def test_probabilities_and_weights_follow_the_paper(arrays):
    sampler, _ = create_sampler_and_actor(arrays, capacity=300)
    assert measure_frequencies(sampler) == pytest.approx({0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4}, abs=0.01)
    batch = sampler.sample(200)
    assert batch.weights.tolist() == pytest.approx([1 / (step_id + 1) for step_id in batch.ids.tolist()])


def test_a_new_transition_gets_the_highest_priority_and_a_stale_update_of_its_slot_is_ignored(arrays):
    sampler, actor = create_sampler_and_actor(arrays)
    stale_batch = sampler.sample(100)
    play_segments(actor, 1)
    sampler.refresh()
    sampler.update_priorities(stale_batch, stale_batch.rewards * 0 + 1)
    assert measure_frequencies(sampler) == pytest.approx({2: 0.1, 3: 0.1, 4: 0.4, 5: 0.4}, abs=0.01)


@pytest.mark.parametrize("error", [np.nan, np.inf, -np.inf])
def test_a_non_finite_error_leaves_priorities_unchanged(arrays, error):
    sampler, _ = create_sampler_and_actor(arrays)
    batch = sampler.sample(100)
    sampler.update_priorities(batch, batch.rewards * 0 + error)
    assert measure_frequencies(sampler) == pytest.approx({0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4}, abs=0.01)


def test_saved_priorities_are_restored_to_their_transitions_in_other_slots(arrays):
    sampler, actor = create_sampler_and_actor(arrays)
    saved = sampler.save_priorities()
    play_segments(actor, 1)
    resumed = Sampler(SegmentReader(actor._store, sampler.layout), arrays, alpha=0.5)
    resumed.refresh()
    resumed.load_priorities(saved)
    assert measure_frequencies(resumed) == pytest.approx({2: 3 / 15, 3: 4 / 15, 4: 4 / 15, 5: 4 / 15}, abs=0.01)


def test_an_empty_slot_is_never_drawn_after_a_million_extreme_updates(arrays):
    random, filled_slots = np.random.default_rng(0), np.r_[0:100, 130:200, 600:650]
    priorities = Priorities(1000, 2.0, arrays)
    for start, stop in ((0, 100), (130, 200), (600, 650)):
        priorities.admit(start, stop)
    for _ in range(250):
        slots = priorities.draw(4000)
        assert np.isin(np.asarray(slots), filled_slots).all()
        errors = 10 ** random.uniform(-38, 38, 4000) * random.choice([1, -1, 0, np.nan, np.inf], 4000)
        updated_slots = arrays.upload(random.choice(filled_slots, 4000))
        priorities.update(updated_slots, arrays.upload(errors.astype(np.float32)), slots >= 0)
    assert np.isfinite(np.asarray(arrays.cast(priorities.values, "float32"))).all()
