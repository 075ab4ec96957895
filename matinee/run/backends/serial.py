"""Serial mode: one actor and the learner alternate in this process."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing

import torch

from matinee import hardware
from matinee.actors.environments import preserve_global_rng
from matinee.learner.devices import wrap_device_errors
from matinee.learner.snapshot import Snapshot
from matinee.replay.store import Store
from matinee.run.backends.worker_group import EvaluationTask, WorkerStats, configure_torch
from matinee.run.job import Job

SLICE_SECONDS = 0.2


class SerialWorkerGroup:
    actor_count = 1

    def __init__(self, job: Job, store: Store, snapshot: Snapshot | None, stats: WorkerStats) -> None:
        self.snapshot, self._stats, self._job, self._store = snapshot, stats, job, store
        self._blocked_since = math.inf
        with ExitStack() as stack:
            stack.enter_context(configure_torch(job.count_learner_threads(hardware.count_cores())))
            # The run seeds the global generators, so restore the caller's state afterwards.
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(preserve_global_rng())
            self._start_actor()
            stack.callback(lambda: self._actor.close())
            with wrap_device_errors("learner"):
                self._learner = stack.enter_context(closing(job.build_learner(store, snapshot)))
            self._stack = stack.pop_all()
        self._learner.step()
        self._is_learning = True

    def _start_actor(self) -> None:
        with wrap_device_errors("actor"):
            self._actor = self._job.build_actor(self._store, 0, self._stats.next_generation())

    @property
    def blocked_seconds(self) -> float:
        return max(time.monotonic() - self._blocked_since, 0)

    def advance(self) -> None:
        """The order of actor and learner steps is deterministic: the clock decides only when this method returns."""
        start, segments_sent = time.monotonic(), self._actor.segments_sent
        working_role, waiting_role = ("learner", "actor") if self._is_learning else ("actor", "learner")
        with wrap_device_errors(working_role):
            if self._is_learning:
                while self._is_learning and time.monotonic() < start + SLICE_SECONDS:
                    self._is_learning = self._learner.step() or self._learner.is_due()
                self._stats.learner |= self._learner.collect_metrics()
            else:
                while not self._is_learning and (now := time.monotonic()) < start + SLICE_SECONDS:
                    self._blocked_since = now
                    self._is_learning = not self._actor.step() or self._actor.segments_sent > segments_sent
                self._blocked_since = math.inf
                self._stats.actors[0] = self._actor.collect_metrics()
        seconds = time.monotonic() - start
        self._stats.work_seconds[working_role] += seconds
        self._stats.wait_seconds[waiting_role] += seconds

    def refresh_snapshot(self, is_final: bool = False) -> None:
        start = time.monotonic()
        with wrap_device_errors("learner"):
            self.snapshot = self._learner.create_snapshot()
        self._stats.snapshot_seconds += time.monotonic() - start

    def start_evaluation[Result](self, task: EvaluationTask[Result], should_stop: Callable[[], bool]) -> Future[Result]:
        def record_heartbeat() -> bool:
            self._blocked_since = time.monotonic()
            return should_stop()

        if self._job.task.one_instance:
            self._actor.close()
        future: Future[Result] = Future()
        with wrap_device_errors("evaluation"), torch.random.fork_rng(devices=[]):
            future.set_result(task(self._job, hardware.count_cores(), record_heartbeat))
        self._blocked_since = math.inf
        if self._job.task.one_instance:
            self._start_actor()
        return future

    def close(self) -> None:
        self._stack.close()
