"""The interface of the store: the only state that the actors, the learner and the driver share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from matinee.errors import RunError
from matinee.replay.segment import Layout

SCORE_EPISODES = 20
NO_LIMIT = 2**53
NO_WEIGHTS = -1
READ_COUNT = 32
WEIGHTS_BYTES_PER_SECOND = 200e6
"""A GPU learner publishes at most this, and all off-policy actors together fetch at most this."""


class StoreUnavailable(ConnectionError):
    """The store is unreachable, or has lost the run's data. The caller keeps its data and retries."""


class StoreRefused(RunError):
    """The server rejected a command with an error that a retry would not fix."""


class StoreFull(Exception):
    pass


class Entry(NamedTuple):
    end: int
    """The run's step count after this segment. It is the entry's id, and its steps are numbered backwards from it."""
    data: bytes


class Episode(NamedTuple):
    score: float
    steps: int


class EpisodeReport(NamedTuple):
    """The episode statistics that an actor sends with a segment."""

    finished_count: int = 0
    actor: int = 0
    window: Sequence[Episode] = ()
    """The actor's episodes for the training score. A non-empty window replaces the actor's previous one."""


NO_EPISODES = EpisodeReport()


def join_windows(windows: Iterable[tuple[int, Sequence[Episode]]], actor_count: int) -> list[Episode]:
    """Concatenate the newest `actor_count` of the (step count, window) pairs. Older ones are from removed actors."""
    newest_windows = sorted(windows, key=lambda pair: -pair[0])[:actor_count]
    # Require every actor's window, because the first to report have the shortest episodes.
    if len(newest_windows) != actor_count:
        return []
    return [Episode(*episode) for _, window in newest_windows for episode in window]


@dataclass(frozen=True)
class Status:
    steps: int = 0
    episodes: int = 0
    limit: int = NO_LIMIT
    """Segments are refused once `steps` has reached this."""
    consumed_steps: int = NO_LIMIT
    """The step count up to which the learner has made all updates that are due."""
    actors: int = 1
    version: int = NO_WEIGHTS
    weights_bytes: int = 0
    held_steps: int = 0
    held_bytes: int = 0


class Store(Protocol):
    def create(self, layout: Layout, status: Status, entries: Iterable[Entry]) -> None:
        """Replace the run's data. Other clients get StoreUnavailable until this returns."""

    def get_layout(self) -> Layout: ...

    def get_status(self) -> Status: ...

    def get_recent_episodes(self) -> list[Episode]:
        """Return the episodes that the training score averages, or [] until every actor has reported."""

    def append(self, writer: str, sequence: int, data: bytes, steps: int, episodes: EpisodeReport = NO_EPISODES) -> int:
        """Add a segment, idempotently per (`writer`, `sequence`), and evict the oldest. Return the step count."""

    def read(self, after: int, wait_seconds: float = 0) -> list[Entry]:
        """Return the first `READ_COUNT` entries with `end > after`."""

    def set(self, weights: bytes | None = None, **fields: int) -> None:
        """Atomically update the status `fields` and, if given, the `weights`."""

    def get_weights(self) -> tuple[int, bytes]: ...

    def delete(self) -> None: ...
