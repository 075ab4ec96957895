"""Returns from the rewards of single steps."""

import numpy as np

from matinee.replay.arrays import Array
from matinee.replay.segment import End, Layout, Segment
from matinee.replay.storage import StepStorage


def _get_signals(segment: Segment, layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By step: the reward to learn from, whether the next state is terminal, and whether a return stops there."""
    rewards = segment.rewards.clip(-1, 1) if layout.clip_rewards else segment.rewards
    terminal = int(End.TERMINATED | End.LIFE_LOST if layout.cut_at_lives else End.TERMINATED)
    return rewards, segment.ends & terminal != 0, segment.ends & (terminal | int(End.TRUNCATED | End.LAST_STORED)) != 0


def compute_return_columns(segment: Segment, layout: Layout) -> dict[str, np.ndarray]:
    """By step, what `NStepReturns` reads. `lengths` is the number of rewards that the step's return can have."""
    rewards, is_terminal, stops = _get_signals(segment, layout)
    stops[:-1] |= np.diff(segment.positions) != 1  # So that no return leaves its frames, even in a malformed segment.
    stop_rows, rows = np.flatnonzero(stops), np.arange(len(stops))
    lengths = np.minimum(stop_rows[stop_rows.searchsorted(rows)] - rows + 1, layout.n_step)
    return {"rewards": rewards, "lengths": lengths, "continues": ~is_terminal}


class NStepReturns:
    """Sums rewards at sampling time, with fixed shapes. n and γ enter only through two tables."""

    def __init__(self, storage: StepStorage, dtype: str = "float32") -> None:
        self._storage, self._dtype = storage, dtype
        lengths, upload = np.arange(storage.layout.n_step + 1), storage.arrays.upload
        discounts = float(storage.layout.gamma) ** lengths
        self._offsets, self._discounts = upload(lengths[:-1]), upload(discounts)
        self._reward_weights = upload(discounts[:-1] * (lengths[:-1] < lengths[:, None]))

    def compute(self, numbers: Array) -> tuple[Array, Array, Array]:
        """For the steps at these frame numbers: the discounted sums, the discounts on s', and the numbers of s'."""
        storage, columns, cast = self._storage, self._storage.columns, self._storage.arrays.cast
        windows = storage.get_indices(numbers[:, None] + self._offsets)
        lengths = columns["lengths"][windows[:, 0]]
        returns, next_numbers = (columns["rewards"][windows] * self._reward_weights[lengths]).sum(1), numbers + lengths
        discounts = self._discounts[lengths] * columns["continues"][storage.get_indices(next_numbers - 1)]
        return cast(returns, self._dtype), cast(discounts, self._dtype), next_numbers


def compute_returns_to_go(segment: Segment, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """For each own step: the discounted sum of all stored rewards from it on, and its index in its trajectory."""
    rewards, _, stops = _get_signals(segment, layout)
    total, returns = 0.0, []
    for reward, stop in zip(rewards[::-1].tolist(), stops[::-1].tolist(), strict=True):
        total = reward if stop else reward + layout.gamma * total
        returns.append(total)
    rows = np.arange(len(stops))
    times = rows - np.maximum.accumulate(rows * np.roll(stops, 1))
    return np.array(returns[::-1], np.float32)[segment.own], times[segment.own]
