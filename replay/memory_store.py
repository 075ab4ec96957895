"""The in-process store, for serial mode."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from matinee.replay.segment import Layout
from matinee.replay.store import NO_EPISODES, READ_COUNT, Entry, Episode, EpisodeReport, Status, join_windows


class MemoryStore:
    def create(self, layout: Layout, status: Status, entries: Iterable[Entry]) -> None:
        self._layout = layout
        self._entries = deque(entries)
        self._windows: dict[int, tuple[int, Sequence[Episode]]] = {}
        self._sequences: dict[str, int] = {}
        self._weights = b""
        ends = [max(0, status.steps - layout.capacity), *(entry.end for entry in self._entries)]
        self._sizes = deque(end - previous for previous, end in pairwise(ends))
        held_bytes = sum(len(entry.data) for entry in self._entries)
        self._status = replace(status, held_steps=sum(self._sizes), held_bytes=held_bytes)

    def get_layout(self) -> Layout:
        return self._layout

    def get_status(self) -> Status:
        return self._status

    def get_recent_episodes(self) -> list[Episode]:
        return join_windows(self._windows.values(), self._status.actors)

    def append(self, writer: str, sequence: int, data: bytes, steps: int, episodes: EpisodeReport = NO_EPISODES) -> int:
        status = self._status
        if sequence <= self._sequences.get(writer, -1) or status.steps >= status.limit:
            return status.steps
        self._sequences[writer] = sequence
        end = status.steps + steps
        self._entries.append(Entry(end, data))
        self._sizes.append(steps)
        if episodes.window:
            self._windows[episodes.actor] = end, episodes.window
        held_steps, held_bytes = status.held_steps + steps, status.held_bytes + len(data)
        while self._entries[0].end <= min(end - self._layout.capacity, status.consumed_steps):
            held_steps -= self._sizes.popleft()
            held_bytes -= len(self._entries.popleft().data)
        episode_count = status.episodes + episodes.finished_count
        self._status = replace(status, steps=end, episodes=episode_count, held_steps=held_steps, held_bytes=held_bytes)
        return end

    def read(self, after: int, wait_seconds: float = 0) -> list[Entry]:
        first_index = bisect_right(self._entries, after, key=lambda entry: entry.end)
        return [self._entries[index] for index in range(first_index, min(first_index + READ_COUNT, len(self._entries)))]

    def set(self, weights: bytes | None = None, **fields: int) -> None:
        if weights is not None:
            self._weights, fields["weights_bytes"] = weights, len(weights)
        self._status = replace(self._status, **fields)

    def get_weights(self) -> tuple[int, bytes]:
        return self._status.version, self._weights

    def delete(self) -> None:
        self._entries.clear()
