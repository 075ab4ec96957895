"""The batches that algorithms learn from, and how they are gathered from stored steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from matinee.replay.arrays import Array, Arrays
from matinee.replay.reader import DecodedSegment
from matinee.replay.returns import NStepReturns, compute_return_columns, compute_returns_to_go
from matinee.replay.segment import Layout
from matinee.replay.storage import StepStorage

_HOST_ARRAYS = Arrays()


class Batch(NamedTuple):
    """Transitions whose target is `rewards + discounts * value(next_observations)`."""

    observations: Array
    actions: Array
    """Discrete ones count from 0."""
    rewards: Array
    """The discounted sum of up to n."""
    next_observations: Array
    discounts: Array
    """γ to the number of rewards summed, or 0 after a terminal state."""
    weights: Array = None
    """Importance weights, under prioritized sampling."""
    masks: Array = None
    """[B, actions]: the allowed actions, if the environment has masks."""
    next_masks: Array = None
    slots: Array = None
    ids: Array = None
    """Each step's index in the run."""
    prepared: Any = None
    """The result of `Algorithm.prepare`."""
    extras: dict[str, Array] = {}
    is_last: Array = None
    """Without a replay, rows are in order. True where the next row is not the next step of the same episode."""


class Trajectories(NamedTuple):
    """Steps of one trajectory after another."""

    observations: Array
    actions: Array
    returns: Array
    """The discounted rewards from each step on."""
    times: Array
    """Each step's index in its trajectory."""
    extras: dict[str, Array]
    masks: Array = None

    @property
    def log_probs(self) -> Array:
        """Of each action, under the weights that selected it."""
        return self.extras["log_probs"]


def map_columns[Rows: (Batch, Trajectories)](function: Callable[..., Any], *batches: Rows) -> Rows:
    """Apply `function` to the corresponding arrays of `batches`."""

    def apply(*columns: Any) -> Any:
        if isinstance(columns[0], dict):
            return {name: function(*(column[name] for column in columns)) for name in columns[0]}
        return None if columns[0] is None else function(*columns)

    return type(batches[0])(*map(apply, *batches))


def arrange_by_frame(decoded: DecodedSegment, layout: Layout) -> dict[str, np.ndarray]:
    """A segment's columns for `StepStorage`. A frame from which no action was taken has zeros."""
    segment, columns = decoded.segment, {"frames": decoded.frames}
    by_step = compute_return_columns(segment, layout) | {"actions": segment.actions.astype(layout.batch_action.dtype)}
    for name, values in (by_step | {f"extras.{name}": values for name, values in segment.extras.items()}).items():
        columns[name] = np.zeros((segment.frame_count, *values.shape[1:]), values.dtype)
        columns[name][segment.positions] = values
    return columns if segment.masks is None else columns | {"masks": segment.masks}


def gather_transitions(storage: StepStorage, returns: NStepReturns, numbers: Array, **more_fields: Array) -> Batch:
    """Of the steps at these frame numbers."""
    rewards, discounts, next_numbers = returns.compute(numbers)
    columns, indices = storage.columns, storage.get_indices(numbers)
    observations, next_observations = storage.gather_observations(numbers, next_numbers)
    if storage.layout.masked:
        next_indices = storage.get_indices(next_numbers)
        more_fields.update(masks=columns["masks"][indices], next_masks=columns["masks"][next_indices])
    extras = {name: columns[f"extras.{name}"][indices] for name in storage.layout.extras}
    actions = columns["actions"][indices]
    return Batch(observations, actions, rewards, next_observations, discounts, extras=extras, **more_fields)


def get_transitions(decoded: DecodedSegment, layout: Layout, dtype: str = "float32") -> Batch:
    """All own steps of a segment, in order."""
    storage = StepStorage(layout, _HOST_ARRAYS, arrange_by_frame(decoded, layout))
    numbers = decoded.segment.positions[decoded.segment.own].astype(np.int64)
    is_last = np.append(np.diff(numbers) != 1, True) | ~storage.columns["continues"][numbers]
    return gather_transitions(storage, NStepReturns(storage, dtype), numbers, is_last=is_last)


def get_trajectories(decoded: DecodedSegment, layout: Layout) -> Trajectories:
    """All own steps of a segment, in order."""
    segment, own = decoded.segment, decoded.segment.own
    positions = segment.positions[own]
    (observations,) = StepStorage(layout, _HOST_ARRAYS, {"frames": decoded.frames}).gather_observations(positions)
    extras = {name: values[own] for name, values in segment.extras.items()}
    masks = None if segment.masks is None else segment.masks[positions]
    actions = segment.actions[own].astype(layout.batch_action.dtype)
    return Trajectories(observations, actions, *compute_returns_to_go(segment, layout), extras, masks)
