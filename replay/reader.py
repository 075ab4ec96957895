"""Read a store's stream, and decode each segment once."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from matinee.replay.arrays import Array
from matinee.replay.segment import Layout, MalformedSegment, Segment, decode_segment
from matinee.replay.store import Store, StoreUnavailable

MAX_QUEUED_SEGMENTS = 32
POLL_SECONDS = 0.05
"""The longest that the background thread blocks before it checks whether it was closed."""


class DecodedSegment(NamedTuple):
    end: int
    segment: Segment
    frames: np.ndarray
    columns: dict[str, Array] | None = None
    """On a sampler's device, once it has staged the segment."""


class SegmentReader:
    def __init__(self, store: Store, layout: Layout, position: int = 0) -> None:
        self.layout, self._store = layout, store
        self.skipped_count = 0
        self.position = position
        """Every step up to this count was yielded, skipped, or lost by the store."""

    def read(self, wait_seconds: float = 0) -> Iterator[DecodedSegment]:
        """The segments that the store holds now. If there is no new one, wait up to `wait_seconds` for one."""
        steps = self._store.get_status().steps
        while (self.position < steps or wait_seconds) and (entries := self._store.read(self.position, wait_seconds)):
            wait_seconds = 0
            for end, data in entries:
                self.position = end
                try:
                    segment = decode_segment(data, self.layout)
                    decoded = DecodedSegment(end, segment, segment.decode_frames(self.layout))
                except MalformedSegment:
                    self.skipped_count += 1
                else:
                    yield decoded
        self.position = max(self.position, steps)

    def close(self) -> None:
        pass


class BackgroundSegmentReader(SegmentReader):
    """Runs another reader on its own thread, for a learner whose thread launches work on a GPU."""

    def __init__(self, reader: SegmentReader, stage: Callable[[DecodedSegment], DecodedSegment] | None = None) -> None:
        """`stage` transforms each segment on that thread."""
        super().__init__(reader._store, reader.layout, reader.position)
        self.skipped_count, self._stage = reader.skipped_count, stage
        self._queue: queue.Queue[tuple[DecodedSegment | None, int, int]] = queue.Queue(MAX_QUEUED_SEGMENTS)
        self._closed = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._read_until_closed, args=(reader,), daemon=True, name="reader")
        self._thread.start()

    def _read_until_closed(self, reader: SegmentReader) -> None:
        queued_position = reader.position
        try:
            while not self._closed.is_set():
                previous_position = reader.position
                with suppress(StoreUnavailable):
                    for decoded in reader.read(POLL_SECONDS):
                        if self._closed.is_set():
                            return
                        queued_position = self._enqueue(self._stage(decoded) if self._stage else decoded, reader)
                if reader.position > queued_position:
                    queued_position = self._enqueue(None, reader)
                elif reader.position == previous_position:
                    self._closed.wait(0.002)  # An unavailable store returns without blocking.
        except Exception as error:
            self._error = error

    def _enqueue(self, decoded: DecodedSegment | None, reader: SegmentReader) -> int:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._queue.put((decoded, reader.position, reader.skipped_count), timeout=POLL_SECONDS)
                break
        return reader.position

    def read(self, wait_seconds: float = 0) -> Iterator[DecodedSegment]:
        if self._error:
            raise self._error
        with suppress(queue.Empty):
            for _ in range(max(1, self._queue.qsize())):
                decoded, self.position, self.skipped_count = self._queue.get(timeout=wait_seconds)
                if decoded:
                    yield decoded

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=1)
