"""Actors and a learner are interleaved at random in one process: they keep the replay ratio, and never deadlock."""

import random
import time
import uuid
from contextlib import closing
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from counting_env import (
    State,
    assert_complete_and_ordered,
    assert_true_transitions,
    create_counting_job,
    open_store,
    play_segments,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from recorded_graphs import RecordedGraphs, open_gpu_dataset

from matinee.errors import RunError
from matinee.learner import learner as learner_module
from matinee.learner.algorithm import Algorithm, UpdateResult
from matinee.learner.learner import create_update
from matinee.replay.reader import BackgroundSegmentReader
from matinee.replay.redis_store import RedisStore
from matinee.replay.store import Status


class NoOpAlgorithm(Algorithm):
    def update(self, batch):
        return UpdateResult({})


def create_no_op_job(**changes):
    return replace(create_counting_job(**{"calibrate": False} | changes), algorithm=NoOpAlgorithm)


def run_until(limit, store, learner, actors, seed=0, timeout_seconds=0):
    """Returns the learner's metrics. No progress for 6 rounds and for `timeout_seconds` counts as a deadlock."""
    store.set(limit=limit, actors=len(actors))
    generator, idle_rounds, progressed_at = random.Random(seed), 0, time.monotonic()
    while (status := store.get_status()).steps < limit or status.consumed_steps < status.steps:
        workers = generator.sample([learner, *actors], len(actors) + 1)
        if any([worker.step() for worker in workers for _ in range(generator.choice([1, 1, 20]))]):
            idle_rounds, progressed_at = 0, time.monotonic()
        idle_rounds += 1
        assert idle_rounds < 6 or time.monotonic() < progressed_at + timeout_seconds, f"deadlock at {status}"
    return learner.collect_metrics()


def build_workers(job, store=None, actor_count=1, snapshot=None, generation=0):
    """The store, the learner and the actors."""
    store = store or open_store(job, consumed_steps=job.config.warmup if job.data_spec.replay else 0)
    learner = job.build_learner(store, snapshot)
    return store, learner, [job.build_actor(store, index, generation + index) for index in range(actor_count)]


@settings(max_examples=60)
@given(
    capacity=st.integers(1, 40), warmup_fraction=st.sampled_from([0, 0.5, 1]), batch=st.integers(1, 40),
    ratio=st.sampled_from([0.001, 0.78, 1, 3]), max_lag=st.integers(0, 2), env_count=st.integers(1, 3),
    segment_steps=st.integers(1, 9), actor_count=st.integers(1, 3), seed=st.integers(0, 9),
)  # fmt: skip
@example(
    capacity=1, warmup_fraction=1, batch=1, ratio=3, max_lag=0, env_count=1, segment_steps=1, actor_count=1, seed=0
)
@example(
    capacity=31, warmup_fraction=1, batch=1, ratio=3, max_lag=0, env_count=3, segment_steps=5, actor_count=1, seed=0
)
def test_any_settings_end_with_the_sample_count_that_the_replay_ratio_requires(
    capacity, warmup_fraction, batch, ratio, max_lag, env_count, segment_steps, actor_count, seed
):
    warmup, batch = int(capacity * warmup_fraction), min(batch, capacity)
    job = create_no_op_job(
        capacity=capacity, warmup=warmup, batch=batch, samples_per_step=ratio, max_lag=max_lag, lanes=env_count,
        segment_steps=segment_steps,
    )  # fmt: skip
    store, *workers = build_workers(job, actor_count=actor_count)
    samples = run_until(70, store, *workers, seed)["samples"]
    assert -1e-6 <= (store.get_status().steps - warmup) * ratio - samples <= batch + 1e-6


@pytest.mark.parametrize("actor_count", [1, 8])
def test_actors_never_lead_the_learner_by_more_than_their_window(actor_count):
    store, learner, actors = build_workers(create_no_op_job(max_lag=1), actor_count=actor_count)
    for _ in range(100):
        for actor in actors:
            while actor.step():
                pass
        learner.step()
        status = store.get_status()
        assert status.steps - status.consumed_steps <= actor_count * 2 * 15
    assert learner.updates > 50


@pytest.mark.parametrize("warmup", [0, 30, 100])
def test_a_segment_skipped_in_the_warm_up_extends_the_warm_up(warmup):
    store, *workers = build_workers(create_no_op_job(warmup=warmup, max_lag=0, samples_per_step=8))
    store.append("another", 0, b"malformed", 45)
    workers[0].step()
    metrics = run_until(300, store, *workers)
    assert (metrics["skipped"], metrics["samples"]) == (1, 8 * (300 - 45 - max(warmup, 1)))


def test_a_resumed_run_with_a_longer_warm_up_finishes_it_first():
    job = create_no_op_job(warmup=15, capacity=500, max_lag=0)
    store, learner, actors = build_workers(job)
    samples_before = run_until(75, store, learner, actors)["samples"]
    resumed = build_workers(
        create_no_op_job(warmup=200, capacity=500, max_lag=0), store, snapshot=learner.create_snapshot(), generation=1
    )
    assert run_until(300, *resumed)["samples"] == samples_before + 2 * (300 - 200)


def test_a_learner_that_finds_the_replay_lost_warms_up_again():
    job = create_no_op_job(max_lag=0)
    store, learner, actors = build_workers(job)
    samples_before = run_until(90, store, learner, actors)["samples"]
    store.create(job.layout, Status(steps=90, consumed_steps=90), [])
    restarted = job.build_learner(store, learner.create_snapshot())
    assert run_until(180, store, restarted, actors)["samples"] == samples_before + 2 * (90 - 30)


def test_a_learner_restarted_from_an_old_snapshot_catches_up_by_only_one_window():
    job = create_no_op_job(max_lag=0)
    store, learner, actors = build_workers(job)
    samples_before, old_snapshot = run_until(60, store, learner, actors)["samples"], learner.create_snapshot()
    run_until(600, store, learner, actors)
    samples_after = run_until(660, store, job.build_learner(store, old_snapshot), actors)["samples"]
    assert samples_after - samples_before == pytest.approx(2 * (60 + 2 * 15), abs=8)


@pytest.mark.parametrize("steps", [0, 75, 200], ids=["emptied", "fewer steps", "more steps"])
@pytest.mark.parametrize("algo", ["dqn", "reinforce"])
def test_workers_continue_after_the_store_is_rebuilt(algo, steps):
    job = create_no_op_job(algo=algo, max_lag=0)
    store, *workers = build_workers(job)
    updates_before = run_until(100, store, *workers)["updates"]
    store.create(job.layout, Status(steps=steps, consumed_steps=steps), [])
    assert run_until(300, store, *workers)["updates"] > updates_before
    assert store.get_weights()[0] == workers[0].updates


@pytest.mark.parametrize("actor_count", [1, 3])
@pytest.mark.parametrize("horizon, max_lag", [(0, 0), (0, 1), (4, 1)])
def test_a_queue_dataset_gives_each_step_once_and_in_order(horizon, max_lag, actor_count):
    states = []

    class RecordingAlgorithm(Algorithm):
        def update(self, batch):
            states.extend(map(State.decode, batch.observations.numpy()))
            return UpdateResult({})

    job = replace(create_no_op_job(algo="reinforce", horizon=horizon, max_lag=max_lag), algorithm=RecordingAlgorithm)
    store, *workers = build_workers(job, actor_count=actor_count)
    assert run_until(300, store, *workers)["samples"] == len(states) == store.get_status().steps
    assert_complete_and_ordered(states)


def test_a_queue_dataset_without_lag_drops_a_segment_from_older_weights():
    job = create_no_op_job(algo="reinforce", max_lag=0)
    store, learner, (fast_actor, slow_actor) = build_workers(job, actor_count=2)
    learner.step()
    slow_actor.step()
    play_segments(fast_actor, 1)
    while not learner.step():
        pass
    learned_steps = store.get_status().steps
    play_segments(slow_actor, 1)
    assert [learner.step() for _ in range(3)] == [False] * 3
    status = store.get_status()
    assert learner.collect_metrics()["samples"] == learned_steps < status.consumed_steps == status.steps


@pytest.fixture(params=["replay on the device", "replay on the host"])
def gpu_learner_store(request, monkeypatch, redis_url):
    """A Redis store. Learners get the dataset, the threads and the captured update of a GPU, but run on the CPU."""

    def open_dataset(algorithm, data_spec, store, samples, priorities):
        return open_gpu_dataset(data_spec, store, algorithm, is_on_device=request.param == "replay on the device")

    monkeypatch.setattr(learner_module, "open_dataset", open_dataset)
    monkeypatch.setattr(
        learner_module,
        "create_update",
        lambda algorithm, dataset, _: create_update(algorithm, dataset, RecordedGraphs()),
    )
    store = RedisStore(redis_url, uuid.uuid4().hex)
    yield store
    store.delete()


def test_a_gpu_learners_threads_keep_the_replay_ratio_and_publish_the_final_weights(gpu_learner_store):
    job = create_counting_job(serial=False, prioritized=True, learning_rate_decay=1)
    store, learner, actors = build_workers(job, open_store(job, gpu_learner_store, consumed_steps=30), actor_count=2)
    with closing(learner):
        assert isinstance(learner._dataset.reader, BackgroundSegmentReader)
        samples = run_until(300, store, learner, actors, timeout_seconds=20)["samples"]
        assert samples == (store.get_status().steps - 30) * 2 // 8 * 8
        while store.get_status().version != learner.updates:
            learner.step()
        snapshot = learner.create_snapshot()
        assert store.get_weights()[1] == snapshot.network
        assert len(safetensors.torch.load(snapshot.learner)["replay.values"].unique()) > 10
        assert_true_transitions(learner._dataset._sample_now(50), 0.5, 3)


@pytest.mark.timeout(60)
def test_a_gpu_learner_does_not_publish_weights_that_are_not_finite(gpu_learner_store):
    job = create_counting_job(serial=False)
    store, learner, actors = build_workers(job, open_store(job, gpu_learner_store, consumed_steps=30))
    learner._algorithm.network.head.bias.data.fill_(torch.nan)
    with closing(learner), pytest.raises(RunError, match="non-finite"):
        while True:
            actors[0].step()
            learner.step()
    assert store.get_status().version == -1


def test_actors_get_the_latest_weights_though_their_average_is_saved():
    store, learner, actors = build_workers(create_counting_job(steps=300, average_updates=50))
    run_until(360, store, learner, actors)
    learner.step()
    assert store.get_weights()[1] == learner._algorithm.network.to_bytes() != learner.create_snapshot().network
