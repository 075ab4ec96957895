import threading
from contextlib import closing

import pytest
from counting_env import create_counting_job, open_store, play_segments

from matinee.replay.memory_store import MemoryStore
from matinee.replay.reader import MAX_QUEUED_SEGMENTS, BackgroundSegmentReader, SegmentReader
from matinee.replay.store import Status

JOB = create_counting_job(lanes=1, segment_steps=2)


def read_ends_until(steps, reader):
    ends = []
    while reader.position < steps:
        ends += [decoded.end for decoded in reader.read(wait_seconds=0.05)]
    return ends


def test_a_read_ends_although_segments_arrive_faster_than_it_yields_them(store):
    actor = JOB.build_actor(open_store(JOB, store), 0, 0)
    play_segments(actor, 3)
    ends = []
    for decoded in SegmentReader(store, JOB.layout).read():
        ends.append(decoded.end)
        play_segments(actor, 2)
    assert ends == [2, 4, 6]


def test_a_reader_skips_steps_that_the_store_has_lost(store):
    reader = SegmentReader(open_store(JOB, store, steps=500), JOB.layout)
    assert (list(reader.read()), reader.position) == ([], 500)


@pytest.mark.timeout(30)
def test_a_background_reader_yields_each_segment_once_and_counts_the_malformed(redis_store):
    actor = JOB.build_actor(open_store(JOB, redis_store), 0, 0)
    with closing(BackgroundSegmentReader(SegmentReader(redis_store, JOB.layout))) as reader:
        play_segments(actor, MAX_QUEUED_SEGMENTS + 8)
        redis_store.append("another", 0, b"malformed", 1)
        assert read_ends_until(81, reader) == list(range(2, 81, 2))
        assert reader.skipped_count == 1


@pytest.mark.timeout(30)
def test_a_background_reader_continues_after_the_store_is_recreated(redis_store):
    with closing(BackgroundSegmentReader(SegmentReader(redis_store, JOB.layout))) as reader:
        assert list(reader.read(wait_seconds=0.02)) == []
        redis_store.create(JOB.layout, Status(steps=100), [])
        assert read_ends_until(100, reader) == []
        play_segments(JOB.build_actor(redis_store, 0, 0), 1)
        assert read_ends_until(102, reader) == [102]


@pytest.mark.timeout(30)
def test_an_error_on_the_background_thread_is_raised_by_read():
    with (
        closing(BackgroundSegmentReader(SegmentReader(MemoryStore(), JOB.layout))) as reader,
        pytest.raises(AttributeError),
    ):
        read_ends_until(1, reader)


def test_closing_ends_the_thread_although_its_queue_is_full():
    store = open_store(JOB)
    play_segments(JOB.build_actor(store, 0, 0), MAX_QUEUED_SEGMENTS + 8)
    initial_threads = set(threading.enumerate())
    reader = BackgroundSegmentReader(SegmentReader(store, JOB.layout))
    (thread,) = set(threading.enumerate()) - initial_threads
    next(reader.read(wait_seconds=20))
    reader.close()
    thread.join(20)
    assert not thread.is_alive()
