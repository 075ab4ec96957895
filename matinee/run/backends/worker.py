"""An actor or the learner in its own process, which runs for one time slice per call.

Snapshots are taken between slices, so they need no locks. The worker stops when the driver stops calling it.
"""

import gc
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from matinee.errors import RunError
from matinee.learner.snapshot import Snapshot
from matinee.replay.store import StoreUnavailable
from matinee.run.backends.placement import Messages, capture_log
from matinee.run.backends.worker_group import EvaluationTask, configure_torch
from matinee.run.job import Job
from matinee.timeouts import Interrupted, interrupt_when

MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.0005, 0.05
UNREACHABLE_WARNING_SECONDS = 10
ACTOR_NICENESS = 5
MIN_EVALUATION_TIMEOUT_SECONDS = 60
"""The interval between two heartbeats may include the creation of the evaluation's environments."""


@dataclass
class Report:
    work_seconds: float = 0
    wait_seconds: float = 0
    snapshot_seconds: float = 0
    """The time spent creating and sending a snapshot just before this slice."""
    metrics: dict[str, float] = field(default_factory=dict)
    messages: Messages = field(default_factory=list)
    """Log levels and texts, for the driver to show."""


def run_evaluation[Result](task: EvaluationTask[Result], job: Job, threads: int) -> Result:
    from matinee.learner.devices import wrap_device_errors

    timeout_seconds, stepped_at = max(job.config.hang_seconds, MIN_EVALUATION_TIMEOUT_SECONDS), time.monotonic()

    def record_heartbeat() -> bool:
        nonlocal stepped_at
        stepped_at = time.monotonic()
        return False

    try:
        with (
            configure_torch(1),
            wrap_device_errors("evaluation"),
            interrupt_when(lambda: time.monotonic() - stepped_at > timeout_seconds),
        ):
            return task(job, threads, record_heartbeat)
    except Interrupted:
        raise RunError(f"the environment hung for {timeout_seconds:.0f} s (see --hang-seconds)") from None


class Worker:
    def __init__(self, build: Callable[[], Any], threads: int, role_name: str) -> None:
        gc.disable()  # Importing torch creates many long-lived objects, which each collection would traverse.
        from matinee.learner.devices import wrap_device_errors

        gc.freeze()
        gc.enable()
        is_actor = role_name == "actor"
        self._build, self._sleeps_when_idle = build, is_actor
        self._wrap_errors = partial(wrap_device_errors, role_name)
        # Actors can run ahead, so the learner has priority on a shared core.
        os.nice(ACTOR_NICENESS * is_actor)
        self._role: Any = None
        self._idle_seconds = 0.0
        self._snapshot_at: float | None = None
        self._should_warn_unreachable = True
        self._stack = ExitStack()
        self._drain_messages = self._stack.enter_context(capture_log())
        self._stack.enter_context(configure_torch(threads))

    def work(self, seconds: float) -> Report:
        report, now = Report(), time.monotonic()
        if self._snapshot_at:
            report.snapshot_seconds, self._snapshot_at = now - self._snapshot_at, None
        # The first slice only builds, so that the driver can distinguish a slow start from a hung step.
        deadline, initial_role = now + seconds, self._role
        with self._wrap_errors():
            while now < deadline and self._role is initial_role:
                made_progress = self._step()
                elapsed = time.monotonic() - now
                now += elapsed
                self._idle_seconds = 0 if made_progress else self._idle_seconds + elapsed
                report.work_seconds += elapsed * made_progress
                report.wait_seconds += elapsed * (not made_progress)
            report.metrics = self._role.collect_metrics() if self._role else {}
        report.messages = self._drain_messages()
        return report

    def _step(self) -> bool:
        try:
            if not self._role:
                self._role = self._build()
                return False
            made_progress, self._should_warn_unreachable = self._role.step(), False
            if made_progress:
                return True
            if self._sleeps_when_idle:
                time.sleep(min(MIN_BACKOFF_SECONDS + self._idle_seconds / 8, MAX_BACKOFF_SECONDS))
        except StoreUnavailable as error:
            # The driver reports an outage, but cannot detect a firewall that blocks only this node.
            if self._should_warn_unreachable and self._idle_seconds > UNREACHABLE_WARNING_SECONDS:
                self._should_warn_unreachable = False
                logging.getLogger(__name__).warning("%s cannot reach %s", socket.gethostname(), error)
            time.sleep(MAX_BACKOFF_SECONDS)
        return False

    def evaluate[Result](self, task: EvaluationTask[Result], job: Job, build: Callable[[], Any]) -> Result:
        """Evaluate in an actor whose environment allows only one instance. The next slice rebuilds the actor."""
        if self._role:
            self._role.close()
        self._role, self._build = None, build
        return run_evaluation(task, job, 1)

    def create_snapshot(self) -> Snapshot | None:
        self._snapshot_at = time.monotonic()
        with self._wrap_errors():
            return self._role and self._role.create_snapshot()
