"""Proportional prioritized sampling (Schaul et al. 2016)."""

import numpy as np

from matinee.replay.arrays import Array, Arrays

GROUP_SIZE = 128
MIN_ERROR, MAX_ERROR = 1e-3, 1e15
"""Every transition has a nonzero priority, and even a squared error fits the 32 bits that checkpoints give it."""


class Priorities:
    """A sum tree of two levels, which takes a few array operations whatever its size.

    A group's sum is always recomputed from its members, so rounding errors do not accumulate.
    """

    def __init__(self, capacity: int, alpha: float, arrays: Arrays) -> None:
        self._alpha, self._arrays = alpha, arrays
        self._groups = arrays.create_zeros((-(-capacity // GROUP_SIZE), GROUP_SIZE), "float64")
        self._sums = arrays.create_zeros((len(self._groups),), "float64")
        self.values = self._groups.reshape(-1)
        self.highest = arrays.upload(np.ones(1))
        """The priority of a new transition."""

    def assign(self, slots: Array, values: Array) -> None:
        self.values[slots] = values
        groups = slots // GROUP_SIZE
        self._sums[groups] = self._groups[groups].sum(1)

    def admit(self, start: int, stop: int) -> None:
        """Give the slots in this range the highest priority."""
        self.values[start:stop] = self.highest
        groups = slice(start // GROUP_SIZE, (stop - 1) // GROUP_SIZE + 1)
        self._sums[groups] = self._groups[groups].sum(1)

    def update(self, slots: Array, errors: Array, is_current: Array) -> None:
        """Set priorities from TD errors, where the slot still holds the transition that was sampled."""
        xp = self._arrays.xp
        values = self._arrays.cast(abs(errors), "float64").clip(MIN_ERROR, MAX_ERROR) ** self._alpha
        values = xp.where(is_current & xp.isfinite(errors), values, self.values[slots])
        self.assign(slots, values)
        self.highest[:] = xp.maximum(self.highest, values.max())

    def draw(self, count: int) -> Array:
        cumulative = self._sums.cumsum(0)
        thresholds = self._arrays.draw_uniform(count) * cumulative[-1:]
        groups = self._arrays.xp.searchsorted(cumulative, thresholds, side="right")
        groups = groups.clip(max=len(self._sums) - 1)
        within = self._groups[groups].cumsum(1)
        return groups * GROUP_SIZE + (within <= self._arrays.draw_uniform(count)[:, None] * within[:, -1:]).sum(1)

    def compute_weights(self, slots: Array, beta: Array) -> Array:
        """Importance weights, with the batch's largest at 1."""
        values = self.values[slots]
        return self._arrays.cast((values.min() / values) ** beta, "float32")
