"""Compute metrics snapshots from the store's status and the workers' reports."""

import math
import statistics
import time
from collections import deque

from matinee import hardware
from matinee.metrics import WORKER_COUNTS, Bottleneck, MetricsSnapshot, average_metrics
from matinee.replay.store import NO_LIMIT, Episode, Status
from matinee.run.backends.redis_supervisor import RedisSupervisor
from matinee.run.backends.worker_group import WorkerStats
from matinee.run.job import Job
from matinee.run.storage.writer import RunWriter

WINDOW_SECONDS = 10


class MetricsCollector:
    def __init__(self, job: Job, stats: WorkerStats, writer: RunWriter, supervisor: RedisSupervisor | None) -> None:
        self._job, self._stats, self._writer, self._supervisor = job, stats, writer, supervisor
        self.machine_bytes = hardware.get_memory_limit_bytes()
        self._window: deque[MetricsSnapshot] = deque([MetricsSnapshot()])
        self._step_history: deque[tuple[float, int]] = deque(maxlen=100_000)
        """Pairs of seconds and steps, back to the oldest step in the replay."""

    def _get_wait_fraction(self, role: str) -> float:
        oldest, stats = self._window[0], self._stats
        waited = stats.wait_seconds[role] - oldest.wait_seconds.get(role, 0)
        worked = stats.work_seconds[role] - oldest.work_seconds.get(role, 0)
        return waited / (waited + worked) if waited else 0

    def collect(self, seconds: float, status: Status, recent: list[Episode]) -> MetricsSnapshot:
        stats, learner, supervisor, last = self._stats, self._stats.learner, self._supervisor, self._window[-1]
        replay_size = min(status.held_steps, self._job.layout.capacity if self._job.data_spec.replay else NO_LIMIT)
        self._step_history.append((seconds, status.steps))
        while self._step_history[0][1] < status.steps - replay_size:
            self._step_history.popleft()
        reported = learner | average_metrics(stats.actors.values())
        reported = {name: value for name, value in reported.items() if name not in WORKER_COUNTS}
        snapshot = MetricsSnapshot(
            seconds=round(seconds, 3),
            steps=status.steps,
            frames=status.steps * self._job.task.frame_skip,
            # Counters never decrease, though a restarted learner starts from an earlier snapshot.
            updates=max(last.updates, int(learner.get("updates", 0))),
            samples=max(last.samples, int(learner.get("samples", 0))),
            segments_skipped=max(last.segments_skipped, int(learner.get("skipped", 0))),
            episodes=status.episodes,
            actor_restarts=stats.restarts["actor"],
            learner_restarts=stats.restarts["learner"],
            redis_restarts=supervisor.restarts if supervisor else 0,
            checkpoints=self._writer.checkpoints,
            checkpoint_failures=self._writer.failures,
            score=statistics.fmean(episode.score for episode in recent) if recent else None,
            episode_length_steps=statistics.fmean(episode.steps for episode in recent) if recent else None,
            replay_transitions=replay_size,
            replay_bytes=status.held_bytes,
            replay_age_seconds=seconds - self._step_history[0][0],
            weights_version=max(status.version, 0),
            weights_lag_updates=learner.get("lag", 0),
            actors=len(stats.actors),
            checkpoint_age_seconds=time.monotonic() - self._writer.saved_at,
            redis_memory_bytes=supervisor.server.memory_bytes if supervisor else None,
            redis_memory_limit_bytes=supervisor.server.max_memory_bytes or self.machine_bytes if supervisor else None,
            gpu_busy_ratio=1 - self._get_wait_fraction("learner") if "gpu_bytes" in learner else 0,
            gpu_memory_bytes=learner.get("gpu_bytes", 0),
            # JSON has no NaN or infinity.
            agent_metrics={name: value for name, value in reported.items() if math.isfinite(value)},
            work_seconds=dict(stats.work_seconds),
            wait_seconds=dict(stats.wait_seconds),
            bottleneck=Bottleneck.from_wait_fractions(*map(self._get_wait_fraction, ("actor", "learner"))),
        )
        self._window.append(snapshot)
        while len(self._window) > 2 and self._window[0].seconds < seconds - WINDOW_SECONDS:
            self._window.popleft()
        return snapshot
