"""Checkpoints on disk: each a directory that is written atomically. Imports no torch."""

import json
import logging
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors

from matinee.errors import InputError
from matinee.files import replace_atomically
from matinee.learner.snapshot import Snapshot
from matinee.replay.store import Episode
from matinee.spaces import Spaces

FORMAT = 2
RETAINED_COUNT = 3
BEST = "best"
FILES = ("network.safetensors", "learner.safetensors", "training_network.safetensors")
"""The last exists only where the first holds `Checkpoint.policy`."""
READ_ERRORS = (
    OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError,
    safetensors.SafetensorError,
)  # fmt: skip

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    snapshot: Snapshot
    spaces: Spaces
    steps: int
    episodes: int
    seconds: float
    recent: list[Episode]
    generations: int
    """Actors started so far, so that later ones get new seeds."""
    eval_score: float | None = None
    policy: bytes | None = None
    """The weights that reached the target score, if the learner has continued since."""

    @property
    def weights(self) -> bytes:
        """Those to evaluate and export."""
        return self.policy or self.snapshot.network


class DamagedCheckpoint(Exception):
    pass


def check_format(found: Any, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise InputError(f"{path} has format {found}, from a newer Matinee; this one reads up to {FORMAT}. Upgrade it")


def _compute_checksums(state: dict[str, Any], *files: bytes) -> list[int]:
    return [zlib.crc32(data) for data in (json.dumps(state, sort_keys=True).encode(), *files)]


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        state = json.loads((path / "state.json").read_bytes())
        check_format(state["format"], path)
        checksums = state.pop("crc32")
        files = [(path / name).read_bytes() for name in FILES[: max(len(checksums) - 1, 2)]]
        if checksums != _compute_checksums(state, *files):
            raise ValueError("its checksum is wrong")
        for tensors in files:
            safetensors.deserialize(tensors)
        policy, network = (files[0], files[2]) if len(files) > 2 else (None, files[0])
        snapshot = dict(network=network, learner=files[1], updates=state["updates"], samples=state["samples"])
        checkpoint = msgspec.convert(state | {"snapshot": snapshot, "policy": policy}, Checkpoint)
        if min(state[name] for name in ("updates", "samples", "steps", "episodes", "generations")) < 0:
            raise ValueError("a count is below 0")
        return checkpoint
    except READ_ERRORS as error:
        raise DamagedCheckpoint(f"the checkpoint {path} is damaged: {error}") from None


class Checkpoints:
    """Numbered checkpoints in a directory."""

    def __init__(self, directory: Path, retained_count: int = RETAINED_COUNT) -> None:
        self.directory, self._retained_count = directory, retained_count

    def list_paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.directory.glob("[0-9]" * 8))

    def read_steps(self) -> list[int]:
        """The step count of each one whose state can be read."""
        steps = []
        for path in self.list_paths():
            with suppress(*READ_ERRORS):
                steps.append(int(json.loads((path / "state.json").read_bytes())["steps"]))
        return steps

    def get_best(self) -> "Checkpoints":
        return Checkpoints(self.directory / BEST, retained_count=1)

    def read_latest(self) -> Checkpoint | None:
        """The newest that is intact, or None if none was ever written."""
        paths = self.list_paths()
        for path in reversed(paths):
            try:
                return read_checkpoint(path)
            except DamagedCheckpoint as error:
                if self.list_paths() != paths:
                    return self.read_latest()  # A live run pruned it.
                if path == paths[0]:
                    raise InputError(f"{error}, and there is none before it") from None
                log.warning("%s; using the one before it.", error)
        return None

    def write(self, checkpoint: Checkpoint) -> None:
        snapshot, paths = checkpoint.snapshot, self.list_paths()
        state = {name: value for name, value in vars(checkpoint).items() if name not in ("snapshot", "policy")}
        state |= {"format": FORMAT, "updates": snapshot.updates, "samples": snapshot.samples}
        state["spaces"] = checkpoint.spaces.to_json()
        files = [checkpoint.weights, snapshot.learner, *([snapshot.network] if checkpoint.policy else [])]
        state["crc32"] = _compute_checksums(state, *files)
        self.directory.mkdir(parents=True, exist_ok=True)
        with replace_atomically(self.directory / f"{int(paths[-1].name) + 1 if paths else 1:08d}") as temporary:
            temporary.mkdir()
            for name, data in zip(FILES, files, strict=False):
                (temporary / name).write_bytes(data)
            (temporary / "state.json").write_text(json.dumps(state))
        for old in self.list_paths()[: -self._retained_count]:
            shutil.rmtree(old, ignore_errors=True)
