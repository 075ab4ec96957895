"""Collect the steps of a vector environment, and cut them into segments."""

import math
from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from matinee.actors.vector_envs import ObservationBatch, StepResult
from matinee.errors import RunError
from matinee.policy.batch_policy import Selection
from matinee.replay.segment import End, Layout, Segment, compress_frames
from matinee.replay.store import Episode

MIN_GROUP_ENVS = 4
MIN_ENV_ROWS = 32


class Row(NamedTuple):
    """One step of every environment."""

    positions: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray
    played: np.ndarray
    extras: Mapping[str, np.ndarray]
    version: int
    episodes: list[tuple[int, Episode]]
    """With the index of the environment that finished each."""


def count_groups(layout: Layout, env_count: int, rows_per_cut: int) -> int:
    """Enough groups that at most a third of a segment's frames are also in its neighbours."""
    env_rows = max(2 * (layout.stack + layout.n_step - 1), MIN_ENV_ROWS)
    return max(1, min(math.ceil(env_rows / rows_per_cut), env_count // MIN_GROUP_ENVS))


class FrameBuffer:
    """A queue of frames for each environment, with their action masks. Positions count discarded frames too."""

    def __init__(self, layout: Layout, env_count: int) -> None:
        self._arrays = [np.zeros((env_count, 0, *layout.frame_shape), layout.dtype)]
        if layout.masked:
            self._arrays.append(np.zeros((env_count, 0, layout.actions), bool))
        self._stacked = layout.stack > 1
        self.counts, self._discarded = np.zeros(env_count, int), np.zeros(env_count, int)

    def get_newest_positions(self) -> np.ndarray:
        return self._discarded + self.counts - 1

    def append(self, envs: np.ndarray, current: ObservationBatch, age: int = 0) -> None:
        """Append frame `age` of each observation, where 0 is the newest. `current` has a row for each of `envs`."""
        indices = self.counts[envs]
        frames = current.observations[:, -1 - age] if self._stacked else current.observations
        if indices.max() == self._arrays[0].shape[1]:
            self._arrays = [_grow_capacity(array) for array in self._arrays]
        for array, values in zip(self._arrays, (frames, current.masks), strict=False):
            array[envs, indices] = values
        self.counts[envs] = indices + 1

    def gather(self, envs: slice, first: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
        """The frames, and any masks, from each environment's position `first` on."""
        offsets = np.arange(self._arrays[0].shape[1]) - (first - self._discarded[envs])[:, None]
        selected = (offsets >= 0) & (offsets < counts[:, None])
        return [array[envs][selected] for array in self._arrays]

    def discard_before(self, envs: slice, positions: np.ndarray) -> None:
        remaining = self.get_newest_positions()[envs] + 1 - positions
        front = np.arange(self._arrays[0].shape[1]) < remaining[:, None]
        for array, values in zip(self._arrays, self.gather(envs, positions, remaining), strict=True):
            array[envs][front] = values
        self.counts[envs], self._discarded[envs] = remaining, positions


def _grow_capacity(array: np.ndarray) -> np.ndarray:
    env_count, capacity, *item_shape = array.shape
    grown = np.empty((env_count, capacity + max(capacity // 2, 16), *item_shape), array.dtype)
    grown[:, :capacity] = array
    return grown


def _select_rows(current: ObservationBatch, rows: np.ndarray) -> ObservationBatch:
    return ObservationBatch(current.observations[rows], None if current.masks is None else current.masks[rows])


class SegmentWriter:
    """Successive cuts take `group_count` groups of environments in rotation.

    A segment repeats some frames for each environment, so a few long columns repeat fewer than many short ones.
    """

    def __init__(self, layout: Layout, current: ObservationBatch, group_count: int = 1) -> None:
        self._layout = layout
        env_count = len(current.observations)
        self._rows: list[Row] = []
        self._cut_row = 0
        """The index in `_rows` at which the last segment's own steps ended."""
        bounds = np.linspace(0, env_count, group_count + 1).astype(int).tolist()
        self._groups = deque((slice(*pair), 0) for pair in pairwise(bounds))
        """Each group's environments, and the index in `_rows` at which its next segment starts."""
        self._frames = FrameBuffer(layout, env_count)
        self._scores, self._lengths = np.zeros(env_count), np.zeros(env_count, int)
        self._all_envs, self._all_played = np.arange(env_count), np.ones(env_count, bool)
        self._append_stacks(self._all_envs, current)

    def __len__(self) -> int:
        """The number of rows after the last cut."""
        return len(self._rows) - self._cut_row

    def _append_stacks(self, envs: np.ndarray, current: ObservationBatch) -> None:
        for age in reversed(range(self._layout.stack)):
            self._frames.append(envs, current, age)

    def add_step(
        self, selection: Selection, version: int, step: StepResult, current: ObservationBatch,
        played: np.ndarray | None = None,
    ) -> None:  # fmt: skip
        """Record a step of the environments that `played`, or of all, and the `current` observations after it."""
        frames, episodes = self._frames, []
        positions = frames.get_newest_positions()
        self._scores += step.rewards
        self._lengths += 1
        frames.append(self._all_envs, current)
        if played is None:
            played = self._all_played
        else:
            frames.counts -= ~played
        if step.final is not None:
            finished = step.finished
            frames.counts[finished] -= 1
            frames.append(finished, step.final)
            self._append_stacks(finished, _select_rows(current, finished))
            results = map(Episode, self._scores[finished].tolist(), self._lengths[finished].tolist())
            episodes = list(zip(finished.tolist(), results, strict=True))
            self._scores[finished] = self._lengths[finished] = 0
        actions, extras, _ = selection
        self._rows.append(Row(positions, actions, step.rewards, step.ends, played, extras, version, episodes))

    def cut_segment(self, row_count: int, lookahead_frames: bool = True) -> tuple[Segment, list[tuple[int, Episode]]]:
        """The next group's segment, and the episodes that ended in it. It ends `row_count` rows after the last cut."""
        layout, (envs, first_row) = self._layout, self._groups.popleft()
        self._cut_row += row_count
        rows, own_rows = self._rows[first_row:], self._cut_row - first_row
        positions, actions, rewards, ends, played = (
            np.array(column)[:, envs].swapaxes(0, 1) for column in list(zip(*rows, strict=True))[:5]
        )
        own = played & (np.arange(len(rows)) < own_rows)
        ends[np.arange(len(ends)), played.sum(1) - 1] |= int(End.LAST_STORED)

        first = positions[:, 0] - layout.stack + 1
        last = (positions * (played if lookahead_frames else own)).max(1)
        counts = last + 2 - first
        frames, *masks = self._frames.gather(envs, first, counts)
        in_segment = np.minimum(positions, last[:, None]) + (counts.cumsum() - counts - first)[:, None]
        extras = {name: self._stack_extra(name, rows)[:, envs].swapaxes(0, 1)[played] for name in layout.extras}
        segment = Segment(
            in_segment[played], actions[played], rewards[played], ends[played], own[played], extras,
            compress_frames(frames, layout), len(frames), masks[0] if masks else None, rows[0].version,
        )  # fmt: skip
        self._release(envs)
        finished = (pair for row in rows[:own_rows] for pair in row.episodes)
        return segment, [(index, episode) for index, episode in finished if envs.start <= index < envs.stop]

    def _stack_extra(self, name: str, rows: list[Row]) -> np.ndarray:
        spec = self._layout.extras[name]
        expected = (len(self._all_envs), *spec.shape)
        if shapes := {row.extras[name].shape if name in row.extras else None for row in rows} - {expected}:
            raise RunError(f"the policy's extra {name!r} has the shape {shapes.pop()}, expected {expected}")
        values = np.array([row.extras[name] for row in rows], spec.dtype)
        if not np.isfinite(values).all():
            raise RunError(f"the policy's extra {name!r} is NaN or infinite")
        return values

    def _release(self, envs: slice) -> None:
        """Requeue the group that was cut, and discard the frames and rows that no later segment needs."""
        next_positions = self._rows[self._cut_row].positions if len(self) else self._frames.get_newest_positions()
        self._frames.discard_before(envs, next_positions[envs] - self._layout.stack + 1)
        self._groups.append((envs, self._cut_row))
        obsolete = self._groups[0][1]
        self._groups = deque((group, first_row - obsolete) for group, first_row in self._groups)
        self._rows, self._cut_row = self._rows[obsolete:], self._cut_row - obsolete
