import json
import signal
import subprocess
import sys
import zlib
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from matinee.errors import InputError
from matinee.learner.snapshot import Snapshot
from matinee.replay.store import Episode
from matinee.run.storage.checkpoints import Checkpoint, Checkpoints
from matinee.spaces import Part, Spaces

FILES = ("state.json", "network.safetensors", "learner.safetensors")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
KILLED_WHILE_SAVING = """
import os, pathlib, sys
from dataclasses import replace
from matinee.run.storage.checkpoints import Checkpoints

checkpoints, syncs = Checkpoints(pathlib.Path(sys.argv[1])), iter(range(int(sys.argv[2]), -1, -1))
os.fsync = lambda _: next(syncs) or os.kill(os.getpid(), 9)
checkpoints.write(replace(checkpoints.read_latest(), steps=2))
"""


def create_checkpoint(steps):
    network, learner = (safetensors.numpy.save({name: np.full(3, steps)}) for name in ("weight", "moment"))
    spaces = Spaces((Part((), (4,), "float32"),), actions=2)
    return Checkpoint(Snapshot(network, learner, 5, 160), spaces, steps, 3, 1.5, [Episode(-2.5, 7)], 2)


def write_checkpoints(directory, *steps):
    checkpoints = Checkpoints(directory)
    for count in steps:
        checkpoints.write(create_checkpoint(count))
    return checkpoints


@pytest.fixture(scope="module")
def read_modified(tmp_path_factory):
    """Read the only checkpoint of a directory after `change` has modified its files."""
    checkpoints = write_checkpoints(tmp_path_factory.mktemp("single"), 1)
    (path,) = checkpoints.list_paths()
    originals = {name: (path / name).read_bytes() for name in FILES}

    def read(change):
        for name, data in (originals | change(originals)).items():
            (path / name).write_bytes(data)
        return checkpoints.read_latest()

    return read


def test_the_latest_three_checkpoints_are_kept(tmp_path):
    checkpoints = write_checkpoints(tmp_path, 1, 2, 3, 4, 5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["00000003", "00000004", "00000005"]
    assert checkpoints.read_latest() == create_checkpoint(5)


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_is_named_and_the_previous_one_is_used(tmp_path, caplog, name):
    checkpoints = write_checkpoints(tmp_path, 1, 2)
    (tmp_path / "00000002" / name).write_bytes((tmp_path / "00000002" / name).read_bytes()[:-1])
    assert checkpoints.read_latest() == create_checkpoint(1)
    assert "00000002 is damaged" in caplog.text


def test_a_checkpoint_from_a_newer_version_is_refused_rather_than_skipped(tmp_path):
    checkpoints = write_checkpoints(tmp_path, 1, 2)
    (tmp_path / "00000002/state.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="00000002 has format 3, from a newer Matinee"):
        checkpoints.read_latest()


@pytest.mark.parametrize(("fsync_count", "expected_steps"), [(0, 1), (3, 1), (4, 2)])
def test_a_kill_during_a_save_leaves_an_intact_checkpoint(tmp_path, caplog, fsync_count, expected_steps):
    checkpoints = write_checkpoints(tmp_path, 1)
    process = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path, str(fsync_count)])
    assert process.returncode == -signal.SIGKILL
    assert checkpoints.read_latest().steps == expected_steps
    assert not caplog.text
    assert write_checkpoints(tmp_path, 3).read_latest() == create_checkpoint(3)


@given(st.sampled_from(FILES), st.integers(0, 500), st.integers(0, 500), st.binary())
def test_any_bytes_give_what_was_saved_or_a_clear_error(read_modified, name, start, removed, inserted):
    with suppress(InputError):
        restored = read_modified(lambda files: {name: files[name][:start] + inserted + files[name][start + removed :]})
        assert restored == create_checkpoint(1)


@given(st.data(), JSON, st.none() | st.binary())
def test_any_content_under_a_valid_checksum_gives_a_usable_value_or_a_clear_error(read_modified, data, value, network):
    def modify_with_valid_checksum(files):
        state = json.loads(files["state.json"])
        del state["crc32"]
        inner = data.draw(st.sampled_from([state, state["spaces"], state["spaces"]["parts"][0]]))
        inner[data.draw(st.sampled_from(sorted(inner)))] = value
        tensors = [network or files["network.safetensors"], files["learner.safetensors"]]
        state["crc32"] = [zlib.crc32(part) for part in (json.dumps(state, sort_keys=True).encode(), *tensors)]
        return {"state.json": json.dumps(state).encode(), "network.safetensors": tensors[0]}

    with suppress(InputError):
        restored = read_modified(modify_with_valid_checksum)
        counts = (
            restored.steps,
            restored.episodes,
            restored.generations,
            restored.snapshot.updates,
            restored.snapshot.samples,
        )
        assert all(isinstance(count, int) and count >= 0 for count in counts)
        assert isinstance(restored.spaces.actions, int)
        assert safetensors.numpy.load(restored.snapshot.network)
