"""Steps by frame number.

A step is stored at the number of the newest frame that it observed, so an episode's steps have consecutive numbers, and
an n-step return or a sequence is a range of them. A number is never reused.
"""

import numpy as np

from matinee.replay.arrays import Array, Arrays, write_ring
from matinee.replay.segment import Layout, decompress_block
from matinee.replay.spec import ArraySpec

FRAMES_PER_STEP = 1.3
"""Segments repeat a few frames, and each episode adds its first stack."""
GROWTH_FACTOR = 1.15
MAX_DECODED_HOST_BYTES = 512 << 20


def count_decoded_bytes(layout: Layout) -> int:
    """Of a full replay's frames and extras."""
    return int(layout.capacity * FRAMES_PER_STEP * (layout.frame_bytes + layout.extra_bytes))


def is_kept_decoded(layout: Layout) -> bool:
    """On the host. Small frames gain little from compression, and decode slowly."""
    return count_decoded_bytes(layout) <= MAX_DECODED_HOST_BYTES or layout.frame_bytes < 2048


class StepStorage:
    """A ring for each column. The rings grow if short episodes need more frames than they hold."""

    def __init__(self, layout: Layout, arrays: Arrays, columns: dict[str, Array] | None = None) -> None:
        """With `columns`, it only reads those."""
        self.layout, self.arrays, self.columns = layout, arrays, columns or {}
        self._length = len(columns["frames"]) if columns else 0
        self._stack_offsets = arrays.upload(np.arange(1 - layout.stack, 1))
        self._next_number = 0
        self.allocation_count = 0
        """A CUDA graph that reads the rings must be captured again when this changes."""

    def _get_specs(self) -> dict[str, ArraySpec]:
        layout = self.layout
        specs = {
            "frames": ArraySpec(layout.frame_shape, layout.dtype),
            "actions": layout.batch_action,
            "rewards": ArraySpec(),
            "lengths": ArraySpec((), "int64"),
            "continues": ArraySpec((), "bool"),
            **{f"extras.{name}": spec for name, spec in layout.extras.items()},
        }
        return specs | {"masks": ArraySpec((layout.actions,), "bool")} if layout.masked else specs

    def reserve(self) -> None:
        """Allocate the rings for the replay's capacity."""
        self._length = int(self.layout.capacity * FRAMES_PER_STEP)
        for name, spec in self._get_specs().items():
            self.columns[name] = self.arrays.create_zeros((self._length, *spec.shape), spec.dtype)

    def add(self, columns: dict[str, Array], blocks: list[bytes], oldest: int | None) -> int:
        """Store a segment's columns, and keep the frames from number `oldest` on. Returns its first frame's number."""
        first, count = self._next_number, len(columns["rewards"])
        oldest = first if oldest is None else oldest
        if first + count - oldest > self._length:
            self._grow(int((first + count - oldest) * GROWTH_FACTOR), oldest)
        for name, ring in self.columns.items():
            write_ring(ring, first, columns[name])
        self._next_number += count
        return first

    def _grow(self, length: int, oldest: int) -> None:
        start, count = oldest % self._length, min(self._next_number - oldest, self._length)
        for name, old in self.columns.items():
            ring = self.arrays.xp.zeros((length, *old.shape[1:]), dtype=old.dtype, device=self.arrays.device)
            before_seam = old[start : start + count]
            write_ring(ring, oldest, before_seam)
            write_ring(ring, oldest + len(before_seam), old[: count - len(before_seam)])
            self.columns[name] = ring
        self._length, self.allocation_count = length, self.allocation_count + 1

    def get_indices(self, numbers: Array) -> Array:
        """Into `columns`."""
        return numbers % self._length

    def gather_observations(self, *numbers: Array) -> list[Array]:
        """For each array [B] of newest frames, the observations [B, stack, ...], or [B, ...] if the stack is 1."""
        stacks = [last[:, None] + self._stack_offsets for last in numbers] if self.layout.stack > 1 else numbers
        return [self.columns["frames"][self.get_indices(stack)] for stack in stacks]


class CompressedStepStorage(StepStorage):
    """Frames stay in their compressed blocks, and are decompressed for each sample: a tenth of the memory or less."""

    def __init__(self, layout: Layout, arrays: Arrays) -> None:
        super().__init__(layout, arrays)
        self._blocks: dict[int, bytes] = {}
        self._first_block = 0

    def _get_specs(self) -> dict[str, ArraySpec]:
        return {name: spec for name, spec in super()._get_specs().items() if name != "frames"}

    def add(self, columns: dict[str, Array], blocks: list[bytes], oldest: int | None) -> int:
        block_frames = self.layout.block_frames
        first = super().add(columns, blocks, oldest)
        oldest_block = (first if oldest is None else oldest) // block_frames
        for number in range(self._first_block, oldest_block):
            del self._blocks[number]
        self._blocks.update(enumerate(blocks, first // block_frames))
        self._first_block, self._next_number = oldest_block, first + len(blocks) * block_frames
        return first

    def gather_observations(self, *numbers: Array) -> list[Array]:
        layout = self.layout
        stacks = np.empty((len(numbers), len(numbers[0]), layout.stack, *layout.frame_shape), layout.dtype)
        block_number, frames = -1, stacks[0, 0]
        # Row by row, because a transition's two observations are usually in the same block.
        for row, newest in enumerate(np.transpose(numbers).tolist()):
            for stack, last in zip(stacks[:, row], newest, strict=True):
                filled = 0
                while filled < layout.stack:
                    number, start = divmod(last - layout.stack + 1 + filled, layout.block_frames)
                    if number != block_number:
                        block_number, frames = number, decompress_block(self._blocks[number], layout)
                    part = frames[start : start + layout.stack - filled]
                    stack[filled : filled + len(part)] = part
                    filled += len(part)
        return list(stacks if layout.stack > 1 else stacks[:, :, 0])
