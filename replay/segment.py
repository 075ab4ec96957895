"""Consecutive steps of an actor's environments, and their encoding in a store."""

import math
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any

import lz4.block
import msgpack
import numpy as np

from matinee.replay.spec import MAX_EXTRAS, SEGMENT_FIELDS, ArraySpec

MAX_SEGMENT_BYTES = 256 << 20
MAX_DECODED_BYTES = 4 << 30
MAX_BLOCKS = MAX_DECODED_BYTES >> 15
LZ4_MAX_RATIO = 255
DISCRETE_ACTION = ArraySpec((), "int32")


class End(IntFlag):
    """Why a return stops at a step."""

    TERMINATED = 1
    TRUNCATED = 2
    LIFE_LOST = 4
    LAST_STORED = 8


class MalformedSegment(ValueError):
    pass


@dataclass(frozen=True)
class Layout:
    """What a run's segments hold, and how returns are computed from them."""

    frame_shape: tuple[int, ...]
    dtype: str
    stack: int
    actions: int
    capacity: int
    gamma: float = 0.99
    n_step: int = 1
    clip_rewards: bool = False
    cut_at_lives: bool = False
    masked: bool = False
    action: ArraySpec = DISCRETE_ACTION
    extras: dict[str, ArraySpec] = field(default_factory=dict)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * np.dtype(self.dtype).itemsize

    @property
    def extra_bytes(self) -> int:
        return sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in self.extras.values())

    @property
    def block_frames(self) -> int:
        """Frames compressed together. Neighbours are similar, so 16 take a third of the bytes that they would alone."""
        return max(16, 65_536 // self.frame_bytes)

    @property
    def batch_action(self) -> ArraySpec:
        """Torch indexes with int64."""
        return ArraySpec((), "int64") if self.action == DISCRETE_ACTION else self.action

    @property
    def columns(self) -> dict[str, ArraySpec]:
        """A segment's arrays that have a row for each step."""
        return {
            "positions": ArraySpec((), "int32"),
            "actions": self.action,
            "rewards": ArraySpec(),
            "ends": ArraySpec((), "uint8"),
            "own": ArraySpec((), "bool"),
            **self.extras,
        }


@dataclass(frozen=True)
class Segment:
    """Steps, one environment after another, with every frame that they need, so a reader never joins two segments.

    Step i observed the `stack` frames that end at `positions[i]`, and led to those that end one later. Each
    environment's own steps are followed by lookahead steps, which complete their returns and belong to the next one.
    """

    positions: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray
    own: np.ndarray
    extras: dict[str, np.ndarray]
    blocks: list[bytes]
    frame_count: int
    masks: np.ndarray | None
    """[frame_count, actions]: the actions allowed when that frame was the newest."""
    version: int
    """Of the oldest weights that selected one of the own steps."""

    @property
    def steps(self) -> int:
        return int(self.own.sum())

    def get_column(self, name: str) -> np.ndarray:
        return self.extras[name] if name in self.extras else getattr(self, name)

    def decode_frames(self, layout: Layout) -> np.ndarray:
        frames = np.empty((self.frame_count, *layout.frame_shape), layout.dtype)
        for start, block in zip(range(0, self.frame_count, layout.block_frames), self.blocks, strict=True):
            destination = frames[start : start + layout.block_frames]
            try:
                destination[:] = decompress_block(block, layout).reshape(destination.shape)
            except (lz4.block.LZ4BlockError, ValueError) as error:
                raise MalformedSegment(f"a block of frames is damaged: {error}") from None
        if frames.dtype.kind == "f" and not np.isfinite(frames).all():
            raise MalformedSegment("a frame is NaN or infinite")
        return frames


def compress_frames(frames: np.ndarray, layout: Layout) -> list[bytes]:
    starts = range(0, len(frames), layout.block_frames)
    return [lz4.block.compress(frames[start : start + layout.block_frames], store_size=False) for start in starts]


def decompress_block(block: bytes, layout: Layout) -> np.ndarray:
    data = lz4.block.decompress(block, uncompressed_size=layout.block_frames * layout.frame_bytes)
    return np.frombuffer(data, layout.dtype).reshape(-1, *layout.frame_shape)


def encode_segment(segment: Segment, layout: Layout) -> bytes:
    fields: dict[str, Any] = {
        name: segment.get_column(name).astype(spec.dtype, copy=False).tobytes() for name, spec in layout.columns.items()
    }
    masks = None if segment.masks is None else np.packbits(segment.masks).tobytes()
    fields.update(blocks=segment.blocks, frame_count=segment.frame_count, masks=masks, version=segment.version)
    return msgpack.packb(fields)


def decode_segment(data: bytes, layout: Layout) -> Segment:
    """Its blocks are checked only by `decode_frames`. Columns that `layout` does not declare are ignored."""
    if len(data) > MAX_SEGMENT_BYTES:
        raise MalformedSegment(f"{len(data):,} bytes is over the limit of {MAX_SEGMENT_BYTES:,}")
    try:
        # The hooks refuse an unexpected list or map as soon as it is read: an empty one takes only a byte to send.
        segment = msgpack.unpackb(
            data, max_array_len=MAX_BLOCKS, max_map_len=len(SEGMENT_FIELDS) + MAX_EXTRAS, max_ext_len=0,
            list_hook=_check_blocks, object_hook=lambda fields: _parse_segment(fields, layout),
        )  # fmt: skip
    except (ValueError, TypeError, KeyError) as error:
        raise MalformedSegment(f"not a segment: {type(error).__name__}: {error}") from None
    if not isinstance(segment, Segment):
        raise MalformedSegment(f"not a segment, but a {type(segment).__name__}")
    return segment


def _check_blocks(items: list[Any]) -> list[bytes]:
    if not all(type(item) is bytes for item in items):
        raise ValueError("a list has an item that is not bytes")
    return items


def _parse_masks(data: bytes | None, frame_count: int, layout: Layout) -> np.ndarray:
    if data is None:  # Format 1 did not record masks from action_masks() or a Dict.
        return np.ones((frame_count, layout.actions), bool)
    bit_count = frame_count * layout.actions
    if len(data) != math.ceil(bit_count / 8):
        raise ValueError(f"masks has {len(data)} bytes, expected {math.ceil(bit_count / 8)}")
    return np.unpackbits(np.frombuffer(data, np.uint8), count=bit_count).reshape(frame_count, -1).view(bool)


def _parse_segment(fields: dict[str, Any], layout: Layout) -> Segment:
    count, blocks, version = fields["frame_count"], fields["blocks"], fields["version"]
    if (type(count), type(blocks), type(version)) != (int, list, int):
        raise ValueError("frame_count, blocks or version has the wrong type")
    max_bytes = min(MAX_DECODED_BYTES, LZ4_MAX_RATIO * sum(map(len, blocks)))
    if not 0 < count * layout.frame_bytes <= max_bytes or len(blocks) != math.ceil(count / layout.block_frames):
        raise ValueError(f"its blocks cannot hold {count} frames")
    columns = {}
    for name, spec in layout.columns.items():
        columns[name] = np.frombuffer(fields[name], spec.dtype).reshape(-1, *spec.shape)
        if len(columns[name]) != len(fields["own"]):
            raise ValueError(f"column {name!r} has {len(columns[name])} rows, expected {len(fields['own'])}")
        if columns[name].dtype.kind == "f" and not np.isfinite(columns[name]).all():
            raise ValueError(f"column {name!r} has a NaN or an infinity")
    extras = {name: columns.pop(name) for name in layout.extras}
    masks = _parse_masks(fields["masks"], count, layout) if layout.masked else None
    segment = Segment(**columns, extras=extras, blocks=blocks, frame_count=count, masks=masks, version=version)
    _check_indices(segment, layout)
    return segment


def _check_indices(segment: Segment, layout: Layout) -> None:
    """Every index that a reader follows must be in range, and the frame count in proportion to the step count."""
    own, positions, actions = segment.own, segment.positions, segment.actions
    if not own.any() or own.view(np.uint8).max() != 1:
        raise ValueError("column 'own' must hold 0 or 1, and at least one 1")
    is_last, own_positions = segment.ends & int(End.LAST_STORED) != 0, positions[own]
    if not (is_last[-1] and (is_last[:-1] | own[:-1] | ~own[1:]).all()):
        raise ValueError("each environment's rows must start with its own steps, and end with LAST_STORED")
    if not (own_positions[1:] > own_positions[:-1]).all() or segment.frame_count > len(own) * (layout.stack + 1):
        raise ValueError(f"column 'positions' is not increasing, or too short for {segment.frame_count} frames")
    if not layout.stack - 1 <= int(positions.min()) <= int(positions.max()) < segment.frame_count - 1:
        raise ValueError(f"column 'positions' is out of range for {segment.frame_count} frames")
    if layout.action == DISCRETE_ACTION and not 0 <= actions.min() <= actions.max() < layout.actions:
        raise ValueError(f"column 'actions' is out of range for {layout.actions} actions")
    if segment.masks is not None and not segment.masks.any(1).all():
        raise ValueError("a mask allows no action")
