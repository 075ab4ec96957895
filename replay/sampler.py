"""Random batches of transitions from a local copy of the replay."""

from collections import deque

import numpy as np

from matinee.replay.arrays import Array, Arrays, write_ring
from matinee.replay.batches import Batch, arrange_by_frame, gather_transitions
from matinee.replay.priorities import Priorities
from matinee.replay.reader import DecodedSegment, SegmentReader
from matinee.replay.returns import NStepReturns
from matinee.replay.storage import CompressedStepStorage, StepStorage, is_kept_decoded

ASSIGNMENT_CHUNK = 8192


class Sampler:
    """Uniform, or prioritized when `alpha` is given. On a device, sampling has fixed shapes and never synchronizes.

    It draws among `capacity` slots, each of which holds the frame number of one step in `storage`.
    """

    def __init__(
        self,
        reader: SegmentReader,
        arrays: Arrays | None = None,
        alpha: float | None = None,
        beta: float = 0.4,
        dtype: str = "float32",
    ) -> None:
        self.reader, self.layout = reader, reader.layout
        self._arrays = arrays = arrays or Arrays()
        capacity, is_decoded = self.layout.capacity, arrays.xp is not np or is_kept_decoded(self.layout)
        self.storage = (StepStorage if is_decoded else CompressedStepStorage)(self.layout, arrays)
        self.storage.reserve()
        self._returns = NStepReturns(self.storage, dtype)
        self._ids, self._frame_numbers = (arrays.create_zeros((capacity,), "int64") for _ in range(2))
        self.priorities = None if alpha is None else Priorities(capacity, alpha, arrays)
        self._beta, self._size = arrays.upload(np.array([beta])), arrays.create_zeros((1,), "int64")
        self._added_count = 0
        self._segments: deque[tuple[int, int]] = deque()
        """For each segment still in use: `_added_count` after it, and the number of its first frame."""
        self.version = 0
        """Of the weights that played the newest segment."""

    def __len__(self) -> int:
        return min(self._added_count, self.layout.capacity)

    def refresh(self, wait_seconds: float = 0) -> None:
        """Add the segments that have arrived, waiting up to `wait_seconds` for the first."""
        for decoded in self.reader.read(wait_seconds):
            self._add(decoded if decoded.columns else self.stage(decoded))

    def stage(self, decoded: DecodedSegment) -> DecodedSegment:
        """Compute the segment's columns, and upload them to the sampler's device. Any thread may call this."""
        positions = decoded.segment.positions[decoded.segment.own][-self.layout.capacity :].astype(np.int64)
        by_slot = {"ids": np.arange(decoded.end - len(positions), decoded.end), "positions": positions}
        columns = arrange_by_frame(decoded, self.layout) | by_slot
        return decoded._replace(columns={name: self._arrays.upload(values) for name, values in columns.items()})

    def _add(self, decoded: DecodedSegment) -> None:
        assert decoded.columns
        count, capacity = len(decoded.columns["ids"]), self.layout.capacity
        while self._segments and self._segments[0][0] <= self._added_count + count - capacity:
            self._segments.popleft()
        oldest = self._segments[0][1] if self._segments else None
        first, start = self.storage.add(decoded.columns, decoded.segment.blocks, oldest), self._added_count % capacity
        write_ring(self._ids, start, decoded.columns["ids"])
        write_ring(self._frame_numbers, start, decoded.columns["positions"] + first)
        if self.priorities:
            self.priorities.admit(start, min(start + count, capacity))
            if start + count > capacity:
                self.priorities.admit(0, start + count - capacity)
        self._added_count += count
        self._segments.append((self._added_count, first))
        self._size[:] = len(self)
        self.version = decoded.segment.version

    def sample(self, count: int) -> Batch:
        if not len(self):
            raise LookupError("the replay holds no transition yet: call refresh(wait_seconds=...) first")
        arrays, priorities = self._arrays, self.priorities
        drawn = priorities.draw(count) if priorities else arrays.cast(arrays.draw_uniform(count) * self._size, "int64")
        # The filled slots come first, so even a rounding error cannot select an empty one.
        slots = arrays.xp.minimum(drawn, self._size - 1)
        weights = priorities.compute_weights(slots, self._beta) if priorities else None
        numbers, ids = self._frame_numbers[slots], self._ids[slots]
        return gather_transitions(self.storage, self._returns, numbers, weights=weights, slots=slots, ids=ids)

    def update_priorities(self, batch: Batch, errors: Array) -> None:
        if self.priorities:
            self.priorities.update(batch.slots, errors, self._ids[batch.slots] == batch.ids)

    def save_priorities(self) -> dict[str, np.ndarray]:
        """Priorities from the oldest transition on, and the id of the newest."""
        if not self.priorities or not len(self):
            return {}
        download, newest = self._arrays.download, (self._added_count - 1) % self.layout.capacity
        return {
            "values": np.roll(download(self._arrays.cast(self.priorities.values[: len(self)], "float32")), -newest - 1),
            "newest": download(self._ids[newest : newest + 1]).copy(),
            "highest": download(self.priorities.highest).copy(),
        }

    def load_priorities(self, saved: dict[str, np.ndarray]) -> None:
        if not self.priorities or not saved:
            return
        self.priorities.highest[:] = self._arrays.upload(saved["highest"])
        ages = saved["newest"] - self._arrays.download(self._ids[: len(self)])
        is_saved = (ages >= 0) & (ages < len(saved["values"]))
        values = np.where(is_saved, saved["values"][::-1][ages * is_saved], saved["highest"])
        for slots in np.array_split(np.arange(len(self)), len(self) // ASSIGNMENT_CHUNK + 1):
            self.priorities.assign(self._arrays.upload(slots), self._arrays.upload(values[slots]))
