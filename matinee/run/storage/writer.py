"""Write checkpoints, the replay and logs on one thread, in order, so that a slow or full disk never blocks the run."""

import errno
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from matinee.config import ReplaySettings
from matinee.replay.archive import Archive
from matinee.replay.store import Entry, Store
from matinee.run.storage.checkpoints import Checkpoint
from matinee.run.storage.run_directory import RunDirectory

WARNING_INTERVAL_SECONDS = 30
MIN_FREE_BYTES = 1 << 20
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)

log = logging.getLogger(__name__)


def _describe_error(error: Exception) -> str:
    return getattr(error, "strerror", None) or repr(error)


def _count_bytes(checkpoint: Checkpoint) -> int:
    return 2 * len(checkpoint.snapshot.network) + len(checkpoint.snapshot.learner)


class RunWriter:
    def __init__(self, directory: RunDirectory, replay: ReplaySettings | None, start: Checkpoint | None) -> None:
        self._directory, steps = directory, start.steps if start else 0
        self._archive = Archive(directory.path / "replay", replay.capacity if replay else 1)
        self._archive.rewind(steps)
        self._saves_replay, self._archived_steps = bool(replay and replay.save_replay), steps
        self._checkpoint_bytes = _count_bytes(start) if start else 0
        self._executor = ThreadPoolExecutor(1, "writer")
        self._warned_at: dict[str, float] = {}
        self.checkpoints = self.failures = 0
        self.saved_at = time.monotonic()
        self.last_error: str | None = None
        """Why the latest checkpoint write failed, or None if it succeeded."""

    def _warn(self, description: str, error: Exception) -> None:
        if time.monotonic() - self._warned_at.get(description, -WARNING_INTERVAL_SECONDS) >= WARNING_INTERVAL_SECONDS:
            self._warned_at[description] = time.monotonic()
            directory, cause = self._directory.path, _describe_error(error)
            log.warning("Could not save %s in %s: %s. Earlier checkpoints are intact.", description, directory, cause)

    def submit(self, description: str, write: Callable[[], object]) -> None:
        def try_write() -> None:
            try:
                self.write_with_priority(write)
            except Exception as error:  # The future is discarded, so log the error here.
                self._warn(description, error)

        self._executor.submit(try_write)

    def wait_for_writes(self) -> float:
        """Block until the submitted writes finish. Return the writer thread's total CPU seconds."""
        return self._executor.submit(time.thread_time).result()

    def write_with_priority(self, write: Callable[[], object]) -> None:
        """On a full disk, delete the oldest replay files until `write` succeeds."""
        while True:
            try:
                write()
                return
            except OSError as error:
                if error.errno not in DISK_FULL_ERRNOS or not self._archive.delete_oldest():
                    raise
                self._warn("the whole replay", error)

    def archive_segments(self, store: Store, steps: int) -> None:
        """Archive the store's segments, up to the step count `steps`."""
        while self._saves_replay and self._archived_steps < steps:
            # Exclude entries past `steps`: if the store loses its data now, their step numbers will be reused.
            if not (entries := [entry for entry in store.read(self._archived_steps) if entry.end <= steps]):
                return
            self._archived_steps = entries[-1].end
            self.submit("the replay", partial(self._append, entries))

    def _append(self, entries: list[Entry]) -> None:
        """Archive `entries`, keeping disk space free for two checkpoints and the logs."""
        required_bytes = sum(len(entry.data) for entry in entries) + 2 * self._checkpoint_bytes + MIN_FREE_BYTES
        if shutil.disk_usage(self._directory.path).free < required_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # `write_with_priority` frees space and retries.
        self._archive.append(entries)

    def read_replay(self, steps: int) -> Iterator[Entry]:
        self.wait_for_writes()
        return self._archive.read_entries(steps)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.submit("a checkpoint", partial(self._save, checkpoint))

    def _save(self, checkpoint: Checkpoint) -> None:
        self._checkpoint_bytes = _count_bytes(checkpoint)
        try:
            self.write_with_priority(self._archive.flush)
            self.write_with_priority(partial(self._directory.checkpoints.write, checkpoint))
        except Exception as error:
            self.failures, self.last_error = self.failures + 1, _describe_error(error)
            raise
        self.checkpoints, self.saved_at, self.last_error = self.checkpoints + 1, time.monotonic(), None
        self._archive.prune([*self._directory.checkpoints.read_steps(), checkpoint.steps])

    def close(self) -> None:
        self._executor.shutdown()
