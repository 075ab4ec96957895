"""The driver's interface to the actors and the learner, which every backend implements."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from matinee import hardware
from matinee.learner.snapshot import Snapshot
from matinee.run.job import Job


@dataclass
class WorkerStats:
    """Metrics, timings and restart counts of the actors and the learner."""

    generations: int = 0
    actors: dict[int, dict[str, float]] = field(default_factory=dict)
    learner: dict[str, float] = field(default_factory=dict)
    work_seconds: dict[str, float] = field(default_factory=lambda: {"actor": 0.0, "learner": 0.0})
    wait_seconds: dict[str, float] = field(default_factory=lambda: {"actor": 0.0, "learner": 0.0})
    snapshot_seconds: float = 0
    """The learner's total time spent on snapshots."""
    restarts: Counter[str] = field(default_factory=Counter)

    def next_generation(self) -> int:
        self.generations += 1
        return self.generations - 1


type EvaluationTask[Result] = Callable[[Job, int, Callable[[], bool]], Result]
"""Takes the job, the number of emulator threads, and a callback for each step that returns True to stop."""


class WorkerGroup(Protocol):
    snapshot: Snapshot | None
    """The learner's latest snapshot."""

    @property
    def actor_count(self) -> int: ...

    @property
    def blocked_seconds(self) -> float:
        """How long the driver's thread has been in the current step of an environment."""

    def advance(self) -> None:
        """Run the workers for one time slice or polling interval, and restart those that have failed."""

    def refresh_snapshot(self, is_final: bool = False) -> None:
        """Update `snapshot`. Ray backends update it in the background, and block only if `is_final` one is true."""

    def start_evaluation[Result](self, task: EvaluationTask[Result], should_stop: Callable[[], bool]) -> Future[Result]:
        """Start `task`, and cancel any running evaluation. Serial mode blocks until it ends or `should_stop()`."""

    def close(self) -> None: ...


@contextmanager
def configure_torch(threads: int) -> Iterator[None]:
    import torch

    previous_threads = torch.get_num_threads()
    hardware.keep_freed_memory()
    torch.set_num_threads(threads)
    # Adam's moments decay into denormal numbers, which the CPU handles many times slower.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(previous_threads)
