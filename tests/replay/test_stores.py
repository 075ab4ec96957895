"""Both stores pass the same tests; the last few are about Redis alone."""

import pickle
import threading
from dataclasses import replace

import pytest
import redis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from matinee.replay import redis_store as redis_module
from matinee.replay.redis_store import RedisStore
from matinee.replay.segment import Layout
from matinee.replay.spec import ArraySpec
from matinee.replay.store import READ_COUNT, Entry, Episode, EpisodeReport, Status, StoreUnavailable

LAYOUT = Layout((2, 3), "uint8", stack=4, actions=5, capacity=10, gamma=0.5, n_step=3, masked=True)


def create_run(store, **status):
    store.create(LAYOUT, Status(**status), [])
    return store


def test_a_store_returns_its_layout(store):
    assert create_run(store).get_layout() == LAYOUT


def test_a_stored_layout_keeps_its_action_spec_and_extras(store):
    layout = replace(
        LAYOUT, action=ArraySpec((2, 3)), extras={"memory": ArraySpec((4,)), "option": ArraySpec((), "int8")}
    )
    store.create(layout, Status(), [])
    assert store.get_layout() == layout


def test_a_retried_write_is_stored_once(store):
    create_run(store)
    assert [store.append("a", 0, b"first", 3, EpisodeReport(1, 0, [Episode(1.5, 3)])) for _ in range(2)] == [3, 3]
    assert store.append("b", 0, b"another writer's", 2) == 5
    assert store.append("a", 0, b"first", 3, EpisodeReport(1, 0, [Episode(1.5, 3)])) == 5
    assert store.read(0) == [(3, b"first"), (5, b"another writer's")]
    assert (store.get_status().episodes, store.get_recent_episodes()) == (1, [(1.5, 3)])


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(sizes=st.lists(st.integers(1, 14), min_size=1, max_size=20), consumed_steps=st.integers(0, 200))
def test_a_store_drops_only_what_is_both_past_capacity_and_consumed(store, sizes, consumed_steps):
    create_run(store, consumed_steps=consumed_steps)
    entries = []
    for sequence, size in enumerate(sizes):
        entries.append(Entry(sum(sizes[: sequence + 1]), b"xy" * size))
        assert store.append("a", sequence, entries[-1].data, size) == entries[-1].end
    kept = [entry for entry in entries if entry.end > sum(sizes) - 10 or entry.end > consumed_steps]
    held_bytes, status = sum(len(entry.data) for entry in kept), store.get_status()
    assert (store.read(0), status.held_bytes, status.held_steps) == (kept, held_bytes, held_bytes // 2)


def test_a_read_returns_at_most_read_count_entries_after_a_step_count(store):
    create_run(store, consumed_steps=0)
    for sequence in range(50):
        store.append("a", sequence, b"", 2)
    assert [entry.end for entry in store.read(5)] == list(range(6, 6 + 2 * READ_COUNT, 2))
    assert (store.read(98), store.read(100), store.read(100, wait_seconds=0.001)) == ([(100, b"")], [], [])


def test_segments_are_refused_once_the_limit_is_reached(store):
    create_run(store, limit=5)
    assert [store.append("a", sequence, b"", 3) for sequence in range(3)] == [3, 6, 6]


def test_counts_stay_exact_past_a_trillion_steps(store):
    create_run(store, steps=10**15)
    assert [store.append("a", sequence, b"x", 7) for sequence in range(3)][-1] == 10**15 + 21
    assert store.read(0) == [(10**15 + 14, b"x"), (10**15 + 21, b"x")]


def test_every_episode_is_counted_and_each_actors_latest_window_is_kept(store):
    first, second, third, fourth = ([Episode(number / 3, number)] for number in range(4))
    create_run(store, actors=2).append("a", 0, b"", 1, EpisodeReport(40, 0, first))
    assert store.get_recent_episodes() == []
    store.append("b", 0, b"", 1, EpisodeReport(2, 1, second))
    store.append("a", 1, b"", 1, EpisodeReport(2, 0, third))
    store.append("a", 2, b"", 1, EpisodeReport(1))
    assert (store.get_status().episodes, sorted(store.get_recent_episodes())) == (45, second + third)
    store.append("c", 0, b"", 1, EpisodeReport(1, 2, fourth))  # Actor 1 has left.
    assert sorted(store.get_recent_episodes()) == third + fourth


def test_weights_are_returned_with_their_version(store):
    create_run(store).set(b"\x00weights", version=7, consumed_steps=3)
    assert store.get_weights() == (7, b"\x00weights")
    assert store.get_status() == Status(version=7, consumed_steps=3, weights_bytes=8)


def test_a_recreated_store_continues_from_the_given_status_and_entries(store):
    create_run(store).append("a", 0, b"discarded", 50)
    status = Status(steps=20, episodes=4)
    store.create(LAYOUT, status, iter([Entry(14, b"ab"), Entry(18, b"cde")]))
    assert store.get_status() == replace(status, held_steps=8, held_bytes=5)
    assert store.append("a", 0, b"f", 5) == 25
    assert (store.read(0), store.get_status().held_steps) == ([(18, b"cde"), (25, b"f")], 9)


def test_two_runs_on_one_redis_are_isolated(redis_store, redis_url):
    other = create_run(RedisStore(redis_url, "another run"))
    create_run(redis_store).append("a", 0, b"mine", 1)
    assert (other.read(0), other.append("a", 0, b"theirs", 2)) == ([], 2)
    other.delete()
    assert pickle.loads(pickle.dumps(redis_store)).read(0) == [(1, b"mine")]


def test_a_run_that_redis_has_lost_is_unavailable_and_not_partially_recreated(redis_store):
    create_run(redis_store).delete()
    for call in (
        redis_store.get_status,
        lambda: redis_store.append("a", 0, b"", 1),
        lambda: redis_store.set(consumed_steps=1),
    ):
        with pytest.raises(StoreUnavailable, match="does not hold the run"):
            call()
    assert not redis_store.is_intact()


def test_a_wait_may_be_longer_than_the_sockets_timeout(redis_store, monkeypatch):
    monkeypatch.setattr(redis_module, "SOCKET_SECONDS", 0.4)
    reader = RedisStore(redis_store.url, create_run(redis_store).run)
    threading.Timer(1, redis_store.append, ("a", 0, b"late", 1)).start()
    assert reader.read(0, wait_seconds=60) == [(1, b"late")]


def test_an_entry_that_another_program_added_is_not_read_and_requires_a_refill(redis_store):
    create_run(redis_store).append("a", 0, b"ours", 1)
    assert redis_store.is_intact()
    redis.Redis.from_url(redis_store.url).xadd(f"matinee:{{{redis_store.run}}}:segments", {"stray": "entry"})
    assert (redis_store.read(0), redis_store.is_intact()) == ([(1, b"ours")], False)
