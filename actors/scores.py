"""Select the episodes that the training score averages."""

import math
from collections import deque
from collections.abc import Iterable

from matinee.replay.store import SCORE_EPISODES, Episode


class ScoreWindow:
    """The same number of latest episodes from every environment.

    Taking the latest overall would be biased: to short episodes at the start, and to long ones at the end of a round.
    """

    def __init__(self, env_count: int) -> None:
        self._episodes_by_env: list[deque[Episode]] = [deque(maxlen=SCORE_EPISODES) for _ in range(env_count)]

    def add(self, episodes: Iterable[tuple[int, Episode]]) -> None:
        for env_index, episode in episodes:
            self._episodes_by_env[env_index].append(episode)

    def get_episodes(self, actor_count: int) -> list[Episode]:
        """Return this actor's share of at least `SCORE_EPISODES`, or [] until every environment has finished one."""
        episodes_per_env = math.ceil(SCORE_EPISODES / (actor_count * len(self._episodes_by_env)))
        count = min(episodes_per_env, *map(len, self._episodes_by_env))
        return [episodes[index] for episodes in self._episodes_by_env for index in range(-count, 0)]
