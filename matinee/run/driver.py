"""The driver: one loop, in every mode, that supervises a run, records it and ends it."""

import json
import logging
import math
import statistics
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from matinee.errors import MatineeError, RunError
from matinee.learner.snapshot import Snapshot
from matinee.metrics import MetricsSnapshot
from matinee.replay.store import NO_LIMIT, Status, Store, StoreFull, StoreUnavailable
from matinee.run.backends.redis_supervisor import RedisSupervisor
from matinee.run.backends.worker_group import WorkerGroup, WorkerStats
from matinee.run.evaluation.evaluator import Evaluator
from matinee.run.job import Job
from matinee.run.preflight.memory import check_replay_memory, estimate_bytes_per_step
from matinee.run.signals import GRACE_SECONDS, StopRequest
from matinee.run.storage.checkpoints import Checkpoint
from matinee.run.storage.run_directory import RunDirectory
from matinee.run.storage.writer import RunWriter
from matinee.run.telemetry.collector import MetricsCollector
from matinee.timeouts import Interrupted, interrupt_when, wait_until

METRICS_SECONDS = 0.5
LOG_SECONDS = 2.0

log = logging.getLogger(__name__)
Listener = Callable[[MetricsSnapshot, bool], None]
"""Takes each metrics snapshot, and whether it is also a line of the log."""


class Driver:
    def __init__(
        self, job: Job, directory: RunDirectory, store: Store, supervisor: RedisSupervisor | None, writer: RunWriter,
        start: Checkpoint | None, started_at: float,
    ) -> None:  # fmt: skip
        self._job, self._config, self._directory = job, job.config, directory
        self._store, self._supervisor, self._writer, self._start = store, supervisor, writer, start
        self._started_at, self._earlier_seconds = started_at, start.seconds if start else 0
        self._stopped_at: float | None = None
        self._limit = NO_LIMIT if job.config.past_budget else job.config.steps
        self._status = Status(start.steps, start.episodes) if start else Status()
        self._recent = start.recent if start else []
        self._reached_limit: str | None = None
        """The limit that was reached, while the learner runs its remaining updates."""
        self.stats = WorkerStats(start.generations if start else 0)
        if start:
            self._count_updates(start.snapshot)
        self._collector = MetricsCollector(job, self.stats, writer, supervisor)
        self._evaluator = Evaluator(job, directory, writer, start)
        self._collected_at, self._logged_at, self._was_interrupted = -math.inf, time.monotonic(), False
        self._fill_store(start.snapshot if start else None)

    def _count_updates(self, snapshot: Snapshot) -> None:
        self.stats.learner.update(updates=snapshot.updates, samples=snapshot.samples)

    def _fill_store(self, snapshot: Snapshot | None) -> None:
        replay, last = self._job.data_spec.replay, self._status
        consumed_steps = max(last.steps, replay.warmup if replay else 0)
        # limit=0 until the weights are stored, or actors would play at random.
        initial = Status(last.steps, last.episodes, limit=0, consumed_steps=consumed_steps, actors=last.actors)
        self._store.create(self._job.layout, initial, self._writer.read_replay(last.steps))
        if snapshot and snapshot.updates:
            self._store.set(snapshot.network, version=snapshot.updates)
        self._store.set(limit=0 if self._reached_limit or self._evaluator.passed else self._limit)
        self._status = self._store.get_status()

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + (self._stopped_at or time.monotonic()) - self._started_at

    def run(self, workers: WorkerGroup, stop: StopRequest, listeners: list[Listener]) -> dict[str, Any]:
        """Train until a limit is reached, and return the summary."""
        self._stop, self._listeners, self._logged_at = stop, listeners, time.monotonic()
        try:
            stopped_by = self._call_with_watchdog(workers, partial(self._run_loop, workers), self._is_out_of_time)
            stopped_by = stopped_by or stop.reason or "max_minutes"
            last = self._save_last(workers)
            eval_score = last.eval_score if last else None
            has_time = stopped_by == "steps" or (stopped_by == "max_minutes" and self._config.eval_seconds)
            if last and self._config.evaluates and has_time and not self._was_interrupted:
                eval_score = self._call_with_watchdog(workers, partial(self._evaluate_last, workers, last), bool)
        except (MatineeError, StoreFull) as error:
            with suppress(MatineeError):
                self._save_last(workers)
            self._write_summary("error", None)
            if isinstance(error, StoreFull) and self._supervisor:
                raise self._supervisor.create_memory_error(self._status, estimate_bytes_per_step(self._job)) from None
            raise
        summary = self._write_summary(stopped_by, eval_score)
        if self._writer.last_error:
            raise RunError(f"the last checkpoint could not be saved: {self._writer.last_error}")
        return summary

    def _call_with_watchdog[Result](
        self, workers: WorkerGroup, function: Callable[[], Result], is_late: Callable[[], bool]
    ) -> Result | None:
        """Call the function, or return None if it blocked at a stop request or while `is_late`."""

        def is_hung() -> bool:
            return workers.blocked_seconds > self._config.hang_seconds

        def is_overdue() -> bool:
            return self._stop.is_overdue() or is_hung() or (is_late() and workers.blocked_seconds > GRACE_SECONDS)

        try:
            with interrupt_when(is_overdue):
                return function()
        except Interrupted as interruption:
            self._was_interrupted = True
            if self._stop.reason:
                return None
            frame = traceback.extract_tb(interruption.__traceback__)[-2]
            location = f"in {frame.name} at {frame.filename}:{frame.lineno}"
            cause = f"the environment hung for {workers.blocked_seconds:.0f} s, {location}"
            if is_hung():
                raise RunError(f"{cause}. If a step can take that long, raise --hang-seconds") from None
            log.warning("At the time limit, %s.", cause)
            return None

    def _is_out_of_time(self) -> bool:
        return time.monotonic() - self._started_at >= (self._config.max_minutes or math.inf) * 60

    def _should_stop_evaluation(self) -> bool:
        """Called at each step of an evaluation that holds this thread."""
        self._report_if_due()
        return bool(self._stop.reason) or (self._is_out_of_time() and not self._stopped_at)

    def _run_loop(self, workers: WorkerGroup) -> str | None:
        config, evaluator, saved_at = self._config, self._evaluator, time.monotonic()
        while not self._stop.reason:
            evaluator.collect_result()
            with suppress(StoreUnavailable):
                if self._sync_with_store(workers):
                    return self._reached_limit
            if self._is_out_of_time():
                return self._reached_limit or "max_minutes"
            self._report_if_due()
            now, updates = time.monotonic(), self.stats.learner.get("updates", 0)
            # The first checkpoint is due 5 s after the start, once there has been an update.
            is_first = not self._writer.checkpoints + self._writer.failures and updates
            interval = min(config.checkpoint_seconds, 5) if is_first else config.checkpoint_seconds
            if now - saved_at >= interval and (checkpoint := self._create_checkpoint(workers)):
                saved_at = now
                self._writer.save_checkpoint(checkpoint)
            if not self._reached_limit and evaluator.is_due() and (checkpoint := self._create_checkpoint(workers)):
                evaluator.start(workers, checkpoint, self._should_stop_evaluation)
            # A signal to all of a job's processes ends the workers too, which must not be restarted.
            if not self._stop.reason:
                workers.advance()
        return None

    def _evaluate_last(self, workers: WorkerGroup, last: Checkpoint) -> float | None:
        self._evaluator.start(workers, last, self._should_stop_evaluation, final=True)
        wait_until(lambda: self._evaluator.has_result or self._stop.reason, math.inf)
        return self._evaluator.collect_result()

    def _sync_with_store(self, workers: WorkerGroup) -> bool:
        """Read the store and keep its limits current. True once a limit is reached and all steps are consumed."""
        store, supervisor = self._store, self._supervisor
        restore = partial(self._fill_store, workers.snapshot)
        status = supervisor.poll_status(self._status, restore) if supervisor else store.get_status()
        if status is None:
            return False
        if not self._reached_limit:
            # First, so that the archive holds every step that the driver counts.
            self._writer.archive_segments(store, status.steps)
            if status.episodes != self._status.episodes:
                self._recent = store.get_recent_episodes() or self._recent
            self._status = status
            score = statistics.fmean(episode.score for episode in self._recent) if self._recent else None
            self._evaluator.record_progress(status.steps, score, bool(self.stats.learner.get("updates")))
            if self._evaluator.passed or status.steps >= self._limit:
                self._reached_limit = "target_score" if self._evaluator.passed else "steps"
        limit = 0 if self._reached_limit else self._limit
        if (status.limit, status.actors) != (limit, workers.actor_count):
            store.set(limit=limit, actors=workers.actor_count)
        return bool(self._reached_limit) and status.consumed_steps >= status.steps and bool(self.stats.learner)

    def _report_if_due(self) -> None:
        now = time.monotonic()
        is_logged = now - self._logged_at >= LOG_SECONDS
        if is_logged or now - self._collected_at >= METRICS_SECONDS:
            self._collected_at, self._logged_at = now, now if is_logged else self._logged_at
            self._report_metrics(is_logged)
            check_replay_memory(self._job, self._status, self._collector.machine_bytes)

    def _report_metrics(self, is_logged: bool) -> MetricsSnapshot:
        metrics = self._collector.collect(self._seconds, self._status, self._recent)
        if is_logged:
            self._writer.submit("the log", partial(self._directory.append_record, metrics.to_record()))
        for listener in self._listeners:
            listener(metrics, is_logged)
        return metrics

    def _create_checkpoint(self, workers: WorkerGroup) -> Checkpoint | None:
        workers.refresh_snapshot()
        return self._wrap_snapshot(workers.snapshot)

    def _wrap_snapshot(self, snapshot: Snapshot | None) -> Checkpoint | None:
        status = self._status
        if snapshot is None:
            return None
        checkpoint = Checkpoint(
            snapshot, self._job.spaces, status.steps, status.episodes, self._seconds + 0.001, self._recent,
            self.stats.generations,
        )  # fmt: skip
        # The weights that reached a target stay the policy until there are newer ones.
        passed = self._evaluator.passed if self._reached_limit == "target_score" else None
        if not passed and self._start and self._start.policy and snapshot.updates == self._start.snapshot.updates:
            passed = self._start
        return replace(checkpoint, policy=passed.weights, eval_score=passed.eval_score) if passed else checkpoint

    def _save_last(self, workers: WorkerGroup) -> Checkpoint | None:
        # A learner with non-finite weights raises here, so the earlier checkpoints stay the latest.
        workers.refresh_snapshot(is_final=True)
        self._stopped_at = self._stopped_at or time.monotonic()
        if checkpoint := self._wrap_snapshot(workers.snapshot):
            self._count_updates(checkpoint.snapshot)
            self._writer.save_checkpoint(checkpoint)
        return checkpoint

    def _write_summary(self, stopped_by: str, eval_score: float | None) -> dict[str, Any]:
        metrics = self._report_metrics(is_logged=True)
        summary = metrics.to_record() | {"eval_score": eval_score, "mode": self._config.mode, "stopped_by": stopped_by}
        summary |= {name: getattr(metrics, name) for name in ("actor_restarts", "learner_restarts", "redis_restarts")}
        summary.update(snapshot_seconds=self.stats.snapshot_seconds, saving_cpu_seconds=self._writer.wait_for_writes())
        text = json.dumps(summary, indent=1)
        self._writer.submit("the summary", partial(self._directory.write_text, "summary.json", text))
        self._writer.wait_for_writes()
        return summary
