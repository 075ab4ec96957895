"""Rate-limit the learner and the actors, so that results do not depend on their relative speed.

The learner publishes `consumed_steps`. An actor starts a segment only while at most `max_lag` of its segments end
past that count. No setting can cause a deadlock, because an idle learner has consumed every step.
"""

import math
from collections import deque
from dataclasses import dataclass


@dataclass
class RateLimiter:
    """The learner's side: a fixed number of samples for each step after the warm-up."""

    samples_per_step: float
    batch: int
    start: float
    """The step count from which samples are due."""

    def compute_consumed_steps(self, samples: int) -> int:
        """Return the highest step count at which no update is due, after `samples` samples."""
        return math.ceil(self.start + (samples + self.batch) / self.samples_per_step) - 1

    def rebase(self, steps: int, samples: int, window_steps: int) -> None:
        """After a restart, move `start` so that the learner is between 0 and `window_steps` steps behind `steps`."""
        pending_steps = min(max(steps - self.start - samples / self.samples_per_step, 0), window_steps)
        self.start = steps - pending_steps - samples / self.samples_per_step

    def postpone(self, steps: int, samples: int) -> None:
        """Move `start` forward so that no sample is due before the step count `steps`."""
        self.start = max(self.start, steps - samples / self.samples_per_step)


class Backlog:
    """An actor's side: the step counts at which its latest `max_lag + 1` segments ended."""

    def __init__(self, max_lag: int) -> None:
        self._ends = deque([0] * (max_lag + 1), maxlen=max_lag + 1)

    def add(self, end: int) -> None:
        self._ends.append(end)

    def allows_segment(self, consumed_steps: int, steps: int) -> bool:
        # A store that was rebuilt may have a lower step count than this actor has recorded.
        return min(self._ends[0], steps) <= consumed_steps
