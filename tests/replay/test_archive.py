import tempfile
from itertools import accumulate
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matinee.replay.archive import Archive
from matinee.replay.store import Entry

CAPACITY = 30_000
ENTRIES = st.lists(st.tuples(st.integers(1, 9000), st.binary(max_size=12)), min_size=1, max_size=20).map(
    lambda items: [Entry(end, data) for end, (_, data) in zip(accumulate(n for n, _ in items), items, strict=True)]
)


def write_archive(directory, entries):
    archive = Archive(Path(directory) / "replay", CAPACITY)
    for entry in entries:
        archive.append([entry])
    return archive


def select_retained(steps, entries):
    return [entry for entry in entries if steps - CAPACITY < entry.end <= steps]


@settings(max_examples=50)
@given(ENTRIES, st.floats(0, 1), st.floats(0, 1))
def test_pruning_keeps_the_replay_of_each_checkpoint_and_of_the_latest_step(entries, fraction, later_fraction):
    oldest, later = sorted(int(entries[-1].end * value) for value in (fraction, later_fraction))
    with tempfile.TemporaryDirectory() as directory:
        archive = write_archive(directory, entries)
        archive.prune([oldest, later])
        for steps in (oldest, later, entries[-1].end):
            assert list(archive.read_entries(steps)) == select_retained(steps, entries)


@settings(max_examples=50)
@given(ENTRIES, st.floats(0, 1), ENTRIES)
def test_steps_after_a_rewind_replace_those_that_had_their_numbers(entries, fraction, new_entries):
    steps = int(entries[-1].end * fraction)
    new_entries = [Entry(steps + end, data) for end, data in new_entries]
    with tempfile.TemporaryDirectory() as directory:
        write_archive(directory, entries).rewind(steps)
        history = [entry for entry in entries if entry.end <= steps] + new_entries
        assert list(write_archive(directory, new_entries).read_entries(new_entries[-1].end)) == select_retained(
            new_entries[-1].end, history
        )


@settings(max_examples=100)
@given(ENTRIES, st.integers(0, 99), st.integers(0, 999), st.binary(max_size=20), st.booleans())
def test_corruption_loses_only_the_rest_of_its_file_and_yields_no_invalid_entry(
    entries, file_index, offset, garbage, is_truncated
):
    with tempfile.TemporaryDirectory() as directory:
        archive, steps = write_archive(directory, entries), entries[-1].end
        files = sorted(Path(directory).glob("replay/*"))
        file_index %= len(files)
        data = files[file_index].read_bytes()
        offset %= len(data)
        files[file_index].write_bytes(
            data[:offset] + garbage + (b"" if is_truncated else data[offset + len(garbage) :])
        )
        starts = [int(file.stem) for file in files] + [steps + 1]
        actual, retained = list(archive.read_entries(steps)), select_retained(steps, entries)
        assert actual == [entry for entry in retained if entry in actual]
        assert all(
            entry in actual for entry in retained if not starts[file_index] <= entry.end < starts[file_index + 1]
        )
        archive.rewind(steps)
        assert list(archive.read_entries(steps)) == actual


def test_files_stay_in_proportion_to_the_capacity(tmp_path):
    archive = write_archive(tmp_path, [Entry(end, bytes(984)) for end in range(1000, 300_001, 1000)])
    archive.prune([300_000])
    archive.flush()
    # A step takes a byte here, and a file at most 10,000 steps.
    assert CAPACITY <= sum(file.stat().st_size for file in tmp_path.glob("replay/*")) <= CAPACITY + 20_000


def test_entries_after_a_failed_write_do_not_follow_a_partial_entry(tmp_path):
    archive = write_archive(tmp_path, [Entry(1, b"first")])

    class FailingEntries(list):
        def __iter__(self):
            with next(tmp_path.glob("replay/*")).open("ab") as file:
                file.write(b"half a header")
            raise OSError("no space")

    with pytest.raises(OSError, match="no space"):
        archive.append(FailingEntries([Entry(2, b"lost")]))
    archive.append([Entry(3, b"third")])
    assert list(archive.read_entries(3)) == [(1, b"first"), (3, b"third")]
