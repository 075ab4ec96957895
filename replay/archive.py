"""The replay on disk. Each segment is written once, as it arrives, so a checkpoint has only to flush."""

import logging
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from matinee.replay.store import Entry

HEADER = struct.Struct("<QII")
"""An entry's end, its length, and the CRC-32 of its end and its data."""
FILES_PER_CAPACITY, MIN_FILE_STEPS, MAX_FILE_BYTES = 8, 2000, 16 << 20
"""A file is the unit of deletion."""

log = logging.getLogger(__name__)


def _compute_checksum(end: int, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(end.to_bytes(8, "little")))


class Archive:
    """Files of entries. A file's name is the `end` of its first entry."""

    def __init__(self, directory: Path, capacity: int) -> None:
        self._directory, self._capacity = directory, capacity
        self._current_path: Path | None = None
        self._current_bytes = 0
        self._unflushed: set[Path] = set()

    def _list_files(self) -> list[Path]:
        return sorted(self._directory.glob("[0-9]" * 16 + ".segments"))

    def append(self, entries: Sequence[Entry]) -> None:
        # Unset during the write, so that after a failure no entry is appended to a torn one.
        path, self._current_path = self._current_path, None
        file_steps = max(self._capacity // FILES_PER_CAPACITY, MIN_FILE_STEPS)
        if path is None or entries[0].end - int(path.stem) >= file_steps or self._current_bytes >= MAX_FILE_BYTES:
            self._directory.mkdir(exist_ok=True)
            path = self._directory / f"{entries[0].end:016d}.segments"
        with path.open("ab") as file:
            for end, data in entries:
                file.writelines([HEADER.pack(end, len(data), _compute_checksum(end, data)), data])
            self._current_bytes = file.tell()
        self._current_path = path
        self._unflushed.add(path)

    def flush(self) -> None:
        while self._unflushed:
            with self._unflushed.pop().open("ab") as file:
                os.fsync(file.fileno())

    def _delete_file(self, path: Path) -> None:
        path.unlink()
        self._unflushed.discard(path)
        self._current_path = None if path == self._current_path else self._current_path

    def delete_oldest(self) -> bool:
        """Delete the oldest file. Return False if there is none."""
        files = self._list_files()
        if files:
            self._delete_file(files[0])
        return bool(files)

    def prune(self, checkpoint_steps: Sequence[int]) -> None:
        """Keep the `capacity` steps before each of `checkpoint_steps`, and all steps after the newest."""
        for path, next_path in pairwise(self._list_files()):
            first_end, next_end = int(path.stem), int(next_path.stem)
            is_needed = any(first_end <= steps < next_end + self._capacity for steps in checkpoint_steps)
            if not is_needed and first_end <= max(checkpoint_steps):
                self._delete_file(path)

    def _read_file(self, path: Path) -> Iterator[tuple[Entry, int]]:
        """Yield each entry and the offset after it, up to the first entry with a wrong checksum."""
        size = path.stat().st_size
        with path.open("rb") as file:
            while len(header := file.read(HEADER.size)) == HEADER.size:
                end, length, checksum = HEADER.unpack(header)
                if _compute_checksum(end, data := file.read(min(length, size))) != checksum:
                    offset = file.tell() - len(data)
                    log.warning("%s is damaged from byte %d on; the replay lacks those steps.", path, offset)
                    return
                yield Entry(end, data), file.tell()

    def read_entries(self, steps: int) -> Iterator[Entry]:
        """Yield the entries that the replay held at the step count `steps`."""
        previous_end = max(steps - self._capacity, 0)
        for path in self._list_files():
            for entry, _ in self._read_file(path):
                if previous_end < entry.end <= steps:
                    previous_end = entry.end
                    yield entry

    def rewind(self, steps: int) -> None:
        """Delete the entries with `end > steps`, because the resumed run will reuse their step numbers."""
        for path in reversed(self._list_files()):
            if int(path.stem) <= steps:
                offsets = (offset for entry, offset in self._read_file(path) if entry.end <= steps)
                os.truncate(path, max(offsets, default=0))
                return
            path.unlink()
