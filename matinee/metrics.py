"""A run's metrics at one instant, and the names that an agent's own metrics may have."""

import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from matinee.errors import InputError

MIN_BOTTLENECK_WAIT_FRACTION = 0.2
WORKER_COUNTS = {"updates", "samples", "skipped", "lag", "gpu_bytes", "segments"}
"""The keys in a worker's report that are not the agent's metrics."""
OTHER_RESERVED_NAMES = {
    "loss", "learning_rate", "mode", "stopped_by", "eval_score", "bottleneck_info", "snapshot_seconds",
    "saving_cpu_seconds",
}  # fmt: skip
AGENT_METRIC_HELP = {
    "loss": "Mean loss of recent updates.",
    "q_value": "Mean Q-value of recent samples.",
    "entropy": "Mean entropy of the policy, in nats.",
    "epsilon": "Mean probability of a random action.",
    "learning_rate": "The learning rate.",
}
ADVICE = {
    "learner": "the learner is the limit: use a GPU, or lower DQN's --samples-per-step",
    "actors": "the actors are the limit: raise --actors, or DQN's --samples-per-step",
    "none": "the actors and the learner are in balance",
}


def _counter(help: str) -> Any:
    return field(default=0, metadata={"kind": "counter", "help": help})


def _gauge(help: str, default: float | None = None) -> Any:
    return field(default=default, metadata={"kind": "gauge", "help": help})


class Bottleneck(NamedTuple):
    limit: str = "none"
    wait_fraction: float = 0
    """Of the other side's time."""

    @staticmethod
    def from_wait_fractions(actors: float, learner: float) -> "Bottleneck":
        limit, wait_fraction = ("learner", actors) if actors >= learner else ("actors", learner)
        return Bottleneck(limit if wait_fraction >= MIN_BOTTLENECK_WAIT_FRACTION else "none", wait_fraction)

    def __str__(self) -> str:
        subject, advice = {"learner": "actors wait", "actors": "the learner waits"}.get(self.limit), ADVICE[self.limit]
        return f"{subject} {self.wait_fraction:.0%} of the time: {advice}" if subject else advice


@dataclass(frozen=True)
class MetricsSnapshot:
    """Each field with a help text is the metric matinee_NAME. None is a value that is not available."""

    seconds: float = 0
    steps: int = _counter("Steps played.")
    frames: int = _counter("Frames played: 4 a step on Atari, else 1.")
    updates: int = _counter("Updates by the learner.")
    samples: int = _counter("Samples learned from.")
    episodes: int = _counter("Episodes finished.")
    actor_restarts: int = _counter("Actors replaced after they died or hung.")
    learner_restarts: int = _counter("Learners replaced after they died or hung.")
    redis_restarts: int = _counter("Times that Redis lost the run and was refilled.")
    segments_skipped: int = _counter("Malformed or oversized segments.")
    checkpoints: int = _counter("Checkpoints written.")
    checkpoint_failures: int = _counter("Checkpoints that could not be written.")
    score: float | None = _gauge("Mean raw score of the latest 20 or more episodes, equally many per environment.")
    episode_length_steps: float | None = _gauge("Mean length of those episodes.")
    replay_transitions: int = _gauge("Transitions in the replay.", 0)
    replay_bytes: int = _gauge("Bytes of segments in the store.", 0)
    replay_age_seconds: float = _gauge("Age of the oldest transition in the replay.", 0)
    weights_version: int = _gauge("Updates behind the published weights.", 0)
    weights_lag_updates: float = _gauge("Updates by which the weights behind the newest steps trail the learner.", 0)
    actors: int = _gauge("Actors that are running.", 0)
    checkpoint_age_seconds: float = _gauge("Time since the last checkpoint, or since the start.", 0)
    redis_memory_bytes: int | None = _gauge("Memory that Redis uses.")
    redis_memory_limit_bytes: int | None = _gauge("Redis's maxmemory, or else the machine's memory.")
    gpu_busy_ratio: float = _gauge("Fraction of its time that a learner on a GPU spends on updates.", 0)
    gpu_memory_bytes: float = _gauge("GPU memory that the learner holds.", 0)
    agent_metrics: dict[str, float] = field(default_factory=dict)
    """Under the names that the algorithm and the policy gave them."""
    work_seconds: dict[str, float] = field(default_factory=dict)
    wait_seconds: dict[str, float] = field(default_factory=dict)
    bottleneck: Bottleneck = field(default_factory=Bottleneck)

    def to_record(self) -> dict[str, Any]:
        """A line of progress.jsonl."""
        record = {name: getattr(self, name) for name in ("seconds", "steps", "updates", "samples", "episodes", "score")}
        optional = {"episode_length_steps": self.episode_length_steps, "weights_lag_updates": self.weights_lag_updates}
        return record | self.agent_metrics | {name: value for name, value in optional.items() if value is not None}


def to_identifier(name: str) -> str:
    """For Prometheus."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def check_metric_names(names: Iterable[object]) -> None:
    reserved = MetricsSnapshot.__dataclass_fields__.keys() | WORKER_COUNTS | OTHER_RESERVED_NAMES
    for name in names:
        if not isinstance(name, str) or not name:
            raise InputError(f"a metric's name must be a non-empty string, not {name!r}")
        if re.sub("_(total|created)$", "", to_identifier(name)) in reserved:
            raise InputError(f"a metric cannot be named {name!r}, which is one of Matinee's own")


def average_metrics(reports: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean over the reports that have it."""
    values: dict[str, list[float]] = {}
    for report in reports:
        for name, value in report.items():
            values.setdefault(name, []).append(float(value))
    return {name: statistics.fmean(column) for name, column in values.items()}
