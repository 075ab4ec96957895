"""Where a replay's arrays are. Operations on them use the array API, so one code serves numpy and torch."""

from typing import Any

import numpy as np

Array = Any


class Arrays:
    """In host memory."""

    xp: Any = np
    """The array API namespace."""
    device: Any = "cpu"

    def __init__(self, seed: int | None = None) -> None:
        self._random = np.random.default_rng(seed)

    def create_zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.xp.zeros(shape, dtype=getattr(self.xp, dtype), device=self.device)

    def cast(self, array: Array, dtype: str) -> Array:
        return self.xp.astype(array, getattr(self.xp, dtype), copy=False)

    def upload(self, host: np.ndarray) -> Array:
        return host

    def download(self, array: Array) -> np.ndarray:
        return array

    def draw_uniform(self, count: int) -> Array:
        """float64 in [0, 1)."""
        return self._random.random(count)


def write_ring(ring: Array, start: int, rows: Array) -> None:
    """Copy `rows` into `ring` from index `start` on, wrapping around at its end."""
    start %= len(ring)
    head_count = min(len(rows), len(ring) - start)
    ring[start : start + head_count] = rows[:head_count]
    if head_count < len(rows):
        ring[: len(rows) - head_count] = rows[head_count:]
