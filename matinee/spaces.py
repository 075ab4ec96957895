"""An environment's observations and actions, described so that a policy needs no environment."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import numpy as np

MIN_IMAGE_SIDE = 20
MAX_TABLE_STATES = 10_000_000
MASK_KEY = "action_mask"


@dataclass(frozen=True)
class Part:
    """One Box, Discrete, MultiDiscrete or MultiBinary in an observation."""

    path: tuple[str | int, ...]
    """The keys and indices that lead to it through Dict and Tuple."""
    shape: tuple[int, ...]
    dtype: str
    classes: tuple[int, ...] = ()
    """For each element of a discrete part, how many values it takes."""
    starts: tuple[int, ...] = ()


@dataclass(frozen=True)
class ActionSpace:
    """Encoded discrete actions count from 0. An encoded Box action may exceed the bounds: `decode_actions` clips it."""

    kind: str = "Discrete"
    shape: tuple[int, ...] = ()
    dtype: str = "int32"
    low: tuple[float, ...] = ()
    """Flattened, inclusive bounds. Empty for Discrete."""
    high: tuple[float, ...] = ()

    @cached_property
    def bounds(self) -> np.ndarray:
        """[2, *shape]"""
        return np.array([self.low, self.high], self.dtype).reshape(2, *self.shape)


@dataclass(frozen=True)
class Spaces:
    parts: tuple[Part, ...]
    actions: int
    """The number of choices, summed over the elements of a MultiDiscrete. For Box and MultiBinary, of elements."""
    action_start: int = 0
    stack: int = 1
    """Over 1, the first axis of an observation holds that many frames, all but the newest also in the previous one."""
    masked: bool = field(default=False, compare=False)
    pixel_range: float = field(default=255.0, compare=False)
    """From the declared bounds. It scales images only until calibration, or without it."""
    state_names: Sequence[str] = field(default=(), compare=False)
    action_names: Sequence[str] = field(default=(), compare=False)
    action_space: ActionSpace = ActionSpace()

    @cached_property
    def images(self) -> bool:
        first = self.parts[0]
        if (
            first.path
            or first.classes
            or len(first.shape) not in (2, 3, 4)
            or (len(first.shape) == 4 and not self.channels_last)
        ):
            return False
        return min(self.image_sides) >= MIN_IMAGE_SIDE

    @property
    def channels_last(self) -> bool:
        shape = self.parts[0].shape
        if len(shape) == 4:  # A stack of colour frames.
            return shape[3] <= 4
        return len(shape) == 3 and shape[2] < shape[0] and self.stack == 1

    @property
    def image_sides(self) -> tuple[int, ...]:
        """The height and the width."""
        shape = self.parts[0].shape
        return shape[-3:-1] if self.channels_last else shape[-2:]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of an encoded observation: an image as it is, anything else as one row of numbers."""
        return self.parts[0].shape if self.images else (sum(math.prod(part.shape) for part in self.parts),)

    @cached_property
    def dtype(self) -> str:
        return "uint8" if self.images and self.parts[0].dtype == "uint8" else "float32"

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.stack > 1 else self.shape

    @property
    def classes(self) -> list[int]:
        return [count for part in self.parts for count in part.classes]

    @property
    def starts(self) -> list[int]:
        return [start for part in self.parts for start in part.starts]

    @property
    def countable(self) -> bool:
        return all(part.classes for part in self.parts) and math.prod(self.classes) <= MAX_TABLE_STATES

    def encode(self, observation: Any) -> np.ndarray:
        """The observation's numbers in a new array, which can take the form `shape`."""
        if not self.parts[0].path:
            return np.array(observation, self.dtype)
        return np.concatenate(
            [np.ravel(reduce(getitem, part.path, observation)) for part in self.parts], dtype=self.dtype
        )

    @cached_property
    def _discrete_bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The indices of the discrete elements in an encoded observation, and their lowest and highest values."""
        is_discrete = np.concatenate([np.full(math.prod(part.shape), bool(part.classes)) for part in self.parts])
        lowest = np.array(self.starts, np.float32)
        return np.flatnonzero(is_discrete), lowest, lowest + np.array(self.classes, np.float32) - 1

    def find_valid(self, observations: np.ndarray) -> np.ndarray:
        """Which elements of these encoded observations are finite, and, if discrete, among their values."""
        is_valid, (indices, lowest, highest) = np.isfinite(observations), self._discrete_bounds
        if len(indices):
            values = observations[:, indices]
            is_valid[:, indices] = np.minimum(np.maximum(values.round(), lowest), highest) == values
        return is_valid

    @cached_property
    def has_mask_key(self) -> bool:
        return any(part.path == (MASK_KEY,) and math.prod(part.shape) == self.actions for part in self.parts)

    def create_example(self) -> np.ndarray:
        """An encoded observation of zeros, in which each discrete element has its lowest value."""
        elements = [part.starts or np.zeros(math.prod(part.shape)) for part in self.parts]
        return np.concatenate(elements).astype(self.dtype).reshape(self.shape)

    def decode_actions(self, actions: np.ndarray) -> Sequence[Any]:
        """For each encoded action, the value that `env.step` takes."""
        space = self.action_space
        if space.kind == "Discrete":
            return (actions + self.action_start).tolist()
        decoded = actions.clip(*space.bounds) if space.kind == "Box" else actions + space.bounds[0]
        return list(decoded.astype(space.dtype))

    def are_valid_actions(self, actions: np.ndarray) -> bool:
        space = self.action_space
        if space.kind == "Box":
            return bool(np.isfinite(actions).all())
        highest = self.actions - 1 if space.kind == "Discrete" else space.bounds[1] - space.bounds[0]
        return actions.dtype.kind in "iub" and bool(((actions >= 0) & (actions <= highest)).all())

    def get_state_name(self, row: int) -> str:
        """The observation at a table's `row`."""
        if self.state_names:
            return self.state_names[row]
        values = tuple((np.array(np.unravel_index(row, self.classes)) + self.starts).tolist())
        return str(values[0] if len(values) == 1 else values)

    def get_action_name(self, index: int) -> str:
        return self.action_names[index] if self.action_names else str(index + self.action_start)

    def to_json(self) -> dict[str, Any]:
        return asdict(replace(self, state_names=(), action_names=()))
