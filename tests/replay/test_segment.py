"""Whatever bytes arrive, a reader gets a usable segment or MalformedSegment."""

import tracemalloc
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import msgpack
import numpy as np
import pytest
from counting_env import assert_true_transitions, create_counting_job, open_store, play_segments
from hypothesis import given, settings
from hypothesis import strategies as st

from matinee.replay import sampler as sampler_module
from matinee.replay import segment as codec
from matinee.replay.arrays import Arrays
from matinee.replay.batches import get_trajectories, get_transitions
from matinee.replay.reader import SegmentReader
from matinee.replay.sampler import Sampler
from matinee.replay.segment import End, MalformedSegment, decode_segment, encode_segment
from matinee.replay.spec import ArraySpec
from matinee.replay.store import READ_COUNT

COLUMN_DTYPES = dict(positions="int32", actions="int32", rewards="float32", ends="uint8", own="bool", memory="float32")
ROW_COUNT = 3 * (5 + 2)
"""3 environments, each with 5 own steps and 2 lookahead steps."""


@cache
def record_segment(stacked):
    job = create_counting_job(stacked, masked=True, capacity=20, algo="user_agents:MemoryAgent")
    store = open_store(job)
    play_segments(job.build_actor(store, 0, 0), 1)
    return job, store.read(0)[0].data


def count_skipped_segments(data, stacked):
    """Store `data` between two valid segments, and assert that samplers and ordered readers return valid rows."""
    job, valid = record_segment(stacked)
    store, layout = open_store(job, consumed_steps=0), job.layout
    samplers = [Sampler(SegmentReader(store, layout), Arrays(0))]
    with patch.object(sampler_module, "is_kept_decoded", lambda layout: False):
        samplers.append(Sampler(SegmentReader(store, layout), Arrays(0), alpha=0.5))
    for sequence, entry in enumerate([valid, data, valid]):
        store.append("a", sequence, entry, 15)
        for sampler in samplers:
            sampler.refresh()
            batch = sampler.sample(30)
            assert batch.observations.shape == (30, *job.spaces.shape) and np.isfinite(batch.observations).all()
            assert 0 <= batch.actions.min() <= batch.actions.max() < 4 and batch.next_masks.any(1).all()
            assert batch.extras["memory"].shape == (30, 2) and np.isfinite(batch.extras["memory"]).all()
    for decoded in SegmentReader(store, layout).read():
        get_transitions(decoded, layout)
        rows = get_trajectories(decoded, layout)
        assert (rows.times <= np.arange(len(rows.times))).all()
    return samplers[0].reader.skipped_count


@pytest.mark.parametrize("stacked", [False, True])
def test_a_segment_round_trips_through_its_encoding(stacked):
    job, data = record_segment(stacked)
    assert encode_segment(decode_segment(data, job.layout), job.layout) == data
    assert count_skipped_segments(data, stacked) == 0


@given(st.binary(max_size=200))
def test_any_bytes_are_refused(data):
    with pytest.raises(MalformedSegment):
        decode_segment(data, record_segment(False)[0].layout)


@pytest.mark.filterwarnings("ignore:overflow")
@settings(max_examples=200)
@given(st.booleans(), st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 255)), min_size=1, max_size=3))
def test_changed_bytes_break_no_reader(stacked, changes):
    data = bytearray(record_segment(stacked)[1])
    for index, value in changes:
        data[index % len(data)] = value
    count_skipped_segments(bytes(data), stacked)


@settings(max_examples=200)
@given(st.booleans(), st.sampled_from(["positions", "ends", "own", "actions"]), st.integers(0, 20), st.integers(-2, 70))
def test_a_changed_number_breaks_no_reader(stacked, name, index, value):
    fields = msgpack.unpackb(record_segment(stacked)[1])
    column = np.frombuffer(fields[name], COLUMN_DTYPES[name].replace("bool", "uint8")).copy()
    column[index] = np.array(value).astype(column.dtype)
    count_skipped_segments(msgpack.packb(fields | {name: column.tobytes()}), stacked)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.binary() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.booleans(), st.sampled_from([*COLUMN_DTYPES, "blocks", "frame_count", "masks", "version"]), VALUES)
def test_a_field_of_any_type_breaks_no_reader(stacked, name, value):
    count_skipped_segments(msgpack.packb(msgpack.unpackb(record_segment(stacked)[1]) | {name: value}), stacked)


def create_decompression_bombs():
    job, data = record_segment(True)
    fields, step_count = msgpack.unpackb(data), 250_000
    columns = {name: np.zeros((step_count, *spec.shape), spec.dtype) for name, spec in job.layout.columns.items()}
    columns.update(positions=columns["positions"] + 3, own=~columns["own"], ends=columns["ends"] + int(End.LAST_STORED))
    columns = {name: column.astype(COLUMN_DTYPES[name]).tobytes() for name, column in columns.items()}
    frames = {"frame_count": 1_000_000, "blocks": [b""] * 62_500, "masks": b"\xff" * 500_000}
    return {
        "a count that is text": msgpack.packb(fields | {"frame_count": "9" * 1_000_000}),
        "frames that are not there": msgpack.packb(fields | frames),
        "steps that share one frame": msgpack.packb(fields | columns),
        "lists of empty lists": msgpack.packb([[[]] * 100_000] * 40),
        "a list that is only a length": b"\xdd\xff\xff\xff\xff",
    }


def test_a_small_segment_cannot_allocate_gigabytes():
    for name, data in create_decompression_bombs().items():
        tracemalloc.start()
        with pytest.raises(MalformedSegment):
            decode_segment(data, record_segment(True)[0].layout)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 20e6, name


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (bytes(8 * (ROW_COUNT - 1)), "column 'memory' has 20 rows, expected 21"),
        (bytes(8 * (ROW_COUNT + 1)), "column 'memory' has 22 rows, expected 21"),
        (np.zeros((ROW_COUNT, 2), np.float64).tobytes(), "column 'memory' has 42 rows, expected 21"),
        (b"", "not a segment: ValueError"),
        (bytes(8 * ROW_COUNT - 4), "not a segment: ValueError"),
        (bytes(8 * ROW_COUNT - 1), "not a segment: ValueError"),
        (bytes(8 * ROW_COUNT - 4) + np.float32("nan").tobytes(), "column 'memory' has a NaN or an infinity"),
        (np.float32("-inf").tobytes() + bytes(8 * ROW_COUNT - 4), "column 'memory' has a NaN or an infinity"),
        (None, "not a segment: TypeError"),
        ("0" * 8 * ROW_COUNT, "not a segment: TypeError"),
        ([bytes(8)] * ROW_COUNT, "not a segment: TypeError"),
    ],
    ids=[
        "short",
        "long",
        "float64",
        "empty",
        "partial row",
        "partial number",
        "NaN",
        "infinity",
        "None",
        "text",
        "list",
    ],
)
def test_a_segment_with_a_malformed_extra_is_refused_and_skipped(value, message):
    job, valid = record_segment(False)
    data = msgpack.packb(msgpack.unpackb(valid) | {"memory": value})
    with pytest.raises(MalformedSegment, match=message):
        decode_segment(data, job.layout)
    assert count_skipped_segments(data, stacked=False) == 1


def test_a_segment_that_lacks_a_declared_extra_is_refused():
    job, data = record_segment(False)
    with pytest.raises(MalformedSegment, match="'values'"):
        decode_segment(data, replace(job.layout, extras=job.layout.extras | {"values": ArraySpec()}))


def test_an_undeclared_extra_is_ignored():
    job, valid = record_segment(False)
    segment = decode_segment(msgpack.packb(msgpack.unpackb(valid) | {"values": b"x"}), job.layout)
    assert segment.extras.keys() == {"memory"} and encode_segment(segment, job.layout) == valid


def test_an_oversized_segment_is_refused(monkeypatch):
    job, data = record_segment(False)
    monkeypatch.setattr(codec, "MAX_SEGMENT_BYTES", len(data) - 1)
    with pytest.raises(MalformedSegment, match="over the limit"):
        decode_segment(data, job.layout)


def test_a_segment_of_another_layout_is_skipped():
    assert count_skipped_segments(record_segment(True)[1], stacked=False) == 1
    job, data = record_segment(True)
    with pytest.raises(MalformedSegment):
        decode_segment(data, job.layout).decode_frames(replace(job.layout, frame_shape=(64, 63)))


def test_malformed_segments_are_counted_and_the_valid_ones_after_them_are_read(store):
    job, valid = record_segment(False)
    open_store(job, store, consumed_steps=0)
    for sequence, data in enumerate([valid[:-1]] * (2 * READ_COUNT) + [valid]):
        store.append("a", sequence, data, 15)
    sampler = Sampler(SegmentReader(store, job.layout))
    sampler.refresh()
    assert (sampler.reader.skipped_count, len(sampler)) == (2 * READ_COUNT, 15)
    assert_true_transitions(sampler.sample(30), 0.5, 3)
