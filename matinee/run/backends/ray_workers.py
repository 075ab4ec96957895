"""Local and cluster mode: place actors and the learner with Ray, schedule their work, and restart failed ones."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from matinee.errors import DeviceError, RunError
from matinee.learner.snapshot import Snapshot
from matinee.replay.store import Store
from matinee.run.backends import ray_internals
from matinee.run.backends.placement import Placement, capture_log, get_result
from matinee.run.backends.worker import Report, Worker, run_evaluation
from matinee.run.backends.worker_group import EvaluationTask, WorkerStats
from matinee.run.job import Job
from matinee.run.telemetry.output import RAY_MARKERS, forward_output

POLL_SECONDS = 0.05
SLICE_SECONDS = 0.25
FLUSH_TIMEOUT_SECONDS = 0.6
START_TIMEOUT_SECONDS = 300
SNAPSHOT_TIMEOUT_SECONDS = 3
MAX_CONSECUTIVE_FAILURES = 6
SNAPSHOT_TIME_FRACTION = 0.005
"""The learner's time budget for snapshots. The driver keeps the latest, so a learner's crash loses a second or two."""

log = logging.getLogger(__name__)


@dataclass
class WorkerHandle:
    role: str
    index: int
    timeout_seconds: float
    handle: Any = None
    stderr_path: Any = None
    calls: deque[Any] = field(default_factory=deque)
    requested_at: float = 0
    last_heartbeat_at: float = 0
    started: bool = False
    max_slice_seconds: float = 0
    consecutive_failures: int = 0


class RayWorker(Worker):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stack.enter_context(forward_output((1, 2), ray_internals.get_stderr_path()))

    def flush_output(self) -> Report:
        self._stack.close()
        return Report(messages=self._drain_messages())

    def get_stderr_path(self) -> str:
        return str(ray_internals.get_stderr_path())


def _run_evaluation(task: EvaluationTask[Any], job: Job, threads: int) -> Any:
    # The messages are discarded, because the actors already forward the environment's output.
    with capture_log(), forward_output((1, 2), ray_internals.get_stderr_path()):
        return run_evaluation(task, job, threads)


def _create_remote_class(role: str) -> Any:
    # Ray derives the process title from the class name. With task events, the head node would record every call.
    worker_class = type(f"matinee_{role}", (RayWorker,), {})
    return ray.remote(enable_task_events=False)(worker_class)  # type: ignore[call-overload]


def _read_stderr_tail(worker: WorkerHandle) -> str:
    """Return up to 40 lines of the worker's stderr, such as a crash's stack trace, or "" if it ran on another node."""
    with suppress(RayError, OSError):
        lines = Path(ray.get(worker.stderr_path, timeout=0)).read_text(errors="replace").splitlines()
        # Start at the fatal error: a long C stack would otherwise displace it and the Python stack.
        start = max((index for index, line in enumerate(lines) if line.startswith("Fatal Python error")), default=-40)
        return "".join(f"\n{line[:300]}" for line in lines[start:][:40] if not line.startswith(RAY_MARKERS))
    return ""


class RayWorkerGroup:
    blocked_seconds = 0.0

    def __init__(
        self, job: Job, store: Store, snapshot: Snapshot | None, stats: WorkerStats, placement: Placement
    ) -> None:
        self.snapshot = snapshot
        self._job, self._store, self._stats, self._placement = job, store, stats, placement
        self._remote_classes = {role: _create_remote_class(role) for role in ("actor", "learner")}
        self._snapshot_call: Any = None
        self._next_snapshot_at = 0.0
        self._evaluation_call: Any = None
        self._exclusive_evaluation: Future[Any] | None = None
        self._actors: list[WorkerHandle] = []
        self._learner = self._start_worker(WorkerHandle("learner", 0, job.config.hang_seconds))
        self._resize_actor_pool()

    @property
    def actor_count(self) -> int:
        return max(1, sum(actor.started for actor in self._actors))

    def _start_worker(self, worker: WorkerHandle) -> WorkerHandle:
        job, options, threads = self._placement.assign(self._job, worker.role, worker.index)
        if worker.role == "actor":
            build: Any = partial(job.build_actor, self._store, worker.index, self._stats.next_generation())
        else:
            build = partial(job.build_learner, self._store, self.snapshot)
            self._snapshot_call, self._next_snapshot_at = None, 0
        worker.handle = self._remote_classes[worker.role].options(**options).remote(build, threads, worker.role)
        worker.requested_at, worker.last_heartbeat_at, worker.started = time.monotonic(), time.monotonic(), False
        worker.stderr_path = worker.handle.get_stderr_path.remote()
        # Keep two calls in flight, so that the next is already queued when one returns.
        worker.calls = deque(self._submit_slice(worker) for _ in range(2))
        return worker

    def _submit_slice(self, worker: WorkerHandle) -> Any:
        slice_scale = len(self._actors) / 32 if worker.role == "actor" else 0
        return worker.handle.work.remote(min(SLICE_SECONDS * max(1, slice_scale), worker.timeout_seconds / 4))

    def _resize_actor_pool(self) -> None:
        expected = self._placement.get_actor_count(self._job)
        while len(self._actors) < expected:
            index = min(set(range(expected)) - {actor.index for actor in self._actors})
            self._actors.append(self._start_worker(WorkerHandle("actor", index, self._job.config.hang_seconds)))
        while len(self._actors) > expected:
            # Remove pending actors before running ones.
            surplus_actor = min(reversed(self._actors), key=lambda actor: actor.started)
            self._actors.remove(surplus_actor)
            self._stats.actors.pop(surplus_actor.index, None)
            ray.kill(surplus_actor.handle)

    def advance(self) -> None:
        for process_type in ray_internals.list_dead_processes():
            raise RunError(f"Ray's {process_type} process died, which ends the run. `matinee resume` continues it")
        workers = [self._learner, *self._actors]
        calls = [worker.calls[0] for worker in workers] + [self._snapshot_call] * bool(self._snapshot_call)
        ready = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
        if self._snapshot_call in ready:
            self._receive_snapshot()
        for worker in workers:
            silent_seconds = time.monotonic() - worker.last_heartbeat_at
            if worker.calls[0] in ready:
                self._process_report(worker)
            elif worker.role == "actor" and self._exclusive_evaluation and not self._exclusive_evaluation.done():
                worker.last_heartbeat_at = time.monotonic()
            elif not worker.started:
                if self._placement.is_waiting_for_resources(worker.role, time.monotonic() - worker.requested_at):
                    worker.last_heartbeat_at = time.monotonic()
                elif silent_seconds > max(START_TIMEOUT_SECONDS, worker.timeout_seconds):
                    self._restart_worker(worker, f"did not start in {silent_seconds:.0f} s")
            elif silent_seconds > worker.timeout_seconds:
                # The worker may only be slow: double timeout_seconds after each timeout, and reset it on progress.
                worker.timeout_seconds *= 2
                self._restart_worker(worker, f"hung for {silent_seconds:.0f} s (see --hang-seconds)")
        if self._placement.should_move_learner():
            ray.kill(self._learner.handle)
            self._start_worker(self._learner)
        if self._learner.started and time.monotonic() >= self._next_snapshot_at:
            self._snapshot_call, self._next_snapshot_at = self._learner.handle.create_snapshot.remote(), math.inf
        self._resize_actor_pool()
        time.sleep(POLL_SECONDS)

    def _process_report(self, worker: WorkerHandle) -> None:
        try:
            report: Report = get_result(worker.calls.popleft(), worker.role)
        except (RayError, DeviceError) as error:
            self._restart_worker(worker, f"died: {str(error).strip().splitlines()[-1]}")
            return
        worker.calls.append(self._submit_slice(worker))
        if worker.started:
            worker.max_slice_seconds = max(worker.max_slice_seconds, report.work_seconds + report.wait_seconds)
        worker.last_heartbeat_at, worker.started = time.monotonic(), True
        stats = self._stats
        stats.work_seconds[worker.role] += report.work_seconds
        stats.wait_seconds[worker.role] += report.wait_seconds
        if worker.role == "actor":
            stats.actors[worker.index], made_progress = report.metrics, bool(report.metrics.get("segments"))
        else:
            stats.learner |= report.metrics
            made_progress = "lag" in report.metrics
        if report.snapshot_seconds:
            stats.snapshot_seconds += report.snapshot_seconds
            interval_seconds = max(1, report.snapshot_seconds / SNAPSHOT_TIME_FRACTION)
            self._next_snapshot_at = time.monotonic() + min(interval_seconds, self._job.config.checkpoint_seconds)
        if made_progress:
            worker.consecutive_failures = 0
            worker.timeout_seconds = max(self._job.config.hang_seconds, 2 * worker.max_slice_seconds)
        for level, message in report.messages:
            log.log(level, "%s", message)

    def _restart_worker(self, worker: WorkerHandle, cause: str) -> None:
        name = "The learner" if worker.role == "learner" else f"Actor {worker.index}"
        ray.kill(worker.handle)
        worker.consecutive_failures += 1
        if worker.consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            cause += _read_stderr_tail(worker)
            raise RunError(f"{name} failed {MAX_CONSECUTIVE_FAILURES} times in a row without progress. It last {cause}")
        log.warning("%s is being restarted. It %s", name, cause)
        self._stats.restarts[worker.role] += 1
        if worker.role == "actor":
            self._stats.actors.pop(worker.index, None)
        self._start_worker(worker)

    def _receive_snapshot(self) -> None:
        call, self._snapshot_call = self._snapshot_call, None
        with suppress(RayError, DeviceError):  # Keep the previous snapshot.
            self.snapshot = get_result(call, "learner", SNAPSHOT_TIMEOUT_SECONDS) or self.snapshot

    def refresh_snapshot(self, is_final: bool = False) -> None:
        if is_final:
            self._snapshot_call = self._learner.handle.create_snapshot.remote()
            self._receive_snapshot()

    def start_evaluation[Result](self, task: EvaluationTask[Result], should_stop: Callable[[], bool]) -> Future[Result]:
        self._cancel_evaluation()
        if self._job.task.one_instance:
            actor = self._actors[0]
            job = self._placement.assign(self._job, "actor", actor.index).job
            build = partial(job.build_actor, self._store, actor.index, self._stats.next_generation())
            self._exclusive_evaluation = actor.handle.evaluate.remote(task, job, build).future()
            return self._exclusive_evaluation
        job, options, threads = self._placement.assign(self._job, "evaluation")
        self._evaluation_call = ray.remote(max_retries=0)(_run_evaluation).options(**options).remote(task, job, threads)
        return self._evaluation_call.future()

    def _cancel_evaluation(self) -> None:
        if self._evaluation_call:
            ray.cancel(self._evaluation_call, force=True)

    def close(self) -> None:
        workers = [self._learner, *self._actors]
        calls = [call for worker in workers for call in (*worker.calls, worker.handle.flush_output.remote())]
        for call in ray.wait(calls, num_returns=len(calls), timeout=FLUSH_TIMEOUT_SECONDS)[0]:
            with suppress(RayError):
                for level, message in ray.get(call).messages:
                    log.log(level, "%s", message)
        for worker in workers:
            ray.kill(worker.handle)
        self._cancel_evaluation()
