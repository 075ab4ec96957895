"""Choose devices, actors and threads from the measured costs of a run's parts. No learning setting changes here."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from matinee.config import Config, ReplaySettings, Task

MEASURED_SETTINGS = (
    "device", "actor_device", "compile", "actors", "actor_threads", "lanes", "segment_steps", "max_lag",
)  # fmt: skip
RESERVED_CORES = 2
"""Beside a GPU: for the learner, and for Redis and the driver."""
MAX_LEARNER_THREADS = 8
SUPPLY_MARGIN = 1.5
"""Actors are sized for this multiple of the learner's rate, since the probe runs with warm caches and idle cores."""
WIDE_ENV_COUNT, WIDE_SEGMENT_STEPS, WIDE_MAX_LAG = 128, 4, 8
MAX_ACTOR_THREADS = 7
"""With more, half of a wide actor's environments emulate in less time than the other half waits for the GPU."""
MAX_GPU_ACTORS = 4
"""Each holds a CUDA context, and interrupts the learner at every step."""
MIN_SECONDS_TO_COMPILE = 180
"""Of the learner's time on the GPU."""
MAX_STEPS_PER_ROUND = 1024
"""Of all actors' segments together, for a small replay beside a GPU."""


@dataclass(frozen=True)
class Costs:
    """Seconds, from the probe. None is a device that is absent, or whose outputs differed from the CPU's."""

    cores: int
    is_costly: bool
    """Whether the network's operators are large enough to share between threads."""
    env_start: float
    env_step: float
    cpu_inference: float
    """For one observation, on one core."""
    cpu_learning: float
    """For the samples of one step, on one core."""
    gpu_inference: float | None = None
    """For one batch."""
    gpu_learning: float | None = None


def count_learner_threads(config: Config, has_replay: bool, cores: int, is_costly: bool) -> int:
    if config.learner_threads:
        return config.learner_threads
    # With two cores, a thread that prepares the next batch gains as much, and stalls nothing on a busy machine.
    if not is_costly or config.device in ("cuda", "mps") or (has_replay and config.serial and cores <= 2):
        return 1
    return max(1, min(cores - config.actors * (config.mode == "local"), MAX_LEARNER_THREADS))


def count_emulator_threads(config: Config, has_replay: bool, cores: int) -> int:
    """An actor may take idle cores where the learner takes turns with it, or uses each step only once."""
    if config.actor_threads:
        return config.actor_threads
    learner_is_light = config.serial or (config.mode == "local" and not has_replay)
    return max(1, cores // max(config.actors, 1)) if learner_is_light else 1


def count_default_actors(config: Config, has_replay: bool, cores: int, task: Task) -> int:
    """Without measurements. On a cluster, 0 stands for an actor on every free CPU."""
    if config.serial or (task.one_instance and not config.actors):
        return 1
    if config.actors or config.ray:
        return config.actors
    if has_replay:
        return 1
    # An on-policy update takes a segment from each actor, so more than two would leave the budget too few updates.
    return 1 if task.vectorized else max(1, min(cores // 3 if task.images else cores, 2))


def _get_budget_seconds(config: Config, step_seconds: float) -> float:
    return min(config.steps * step_seconds, (config.max_minutes or math.inf) * 60)


def _size_beside_cpu_learner(costs: Costs) -> dict[str, Any]:
    def estimate_rate(actors: int) -> float:
        threads = min(costs.cores - actors, MAX_LEARNER_THREADS) if costs.is_costly else 1
        return min(actors / (costs.env_step + costs.cpu_inference), threads / costs.cpu_learning)

    return {"actors": max(range(1, max(costs.cores, 2)), key=estimate_rate), "actor_device": "cpu"}


def _size_cpu_actors(config: ReplaySettings, costs: Costs, cores: int, demand: float) -> tuple[float, dict[str, Any]]:
    """The steps per second that the actors supply, and their settings."""
    step_seconds = costs.env_step + costs.cpu_inference
    actors = config.actors or min(cores, math.ceil(SUPPLY_MARGIN * demand * step_seconds))
    settings: dict[str, Any] = {"actors": actors, "actor_device": "cpu"}
    if config.capacity < 100 * actors * config.lanes * config.segment_steps:
        # Steps in flight must stay a small part of the replay.
        settings["segment_steps"] = max(1, min(config.segment_steps, MAX_STEPS_PER_ROUND // (actors * config.lanes)))
    return min(actors, cores) / step_seconds, settings


def _size_gpu_actors(
    config: Config, costs: Costs, cores: int, demand: float, vectorized: bool
) -> tuple[float, dict[str, Any]]:
    """Like `_size_cpu_actors`. Only ALE steps the environments of one process on several threads."""
    step_seconds = costs.env_step + (0 if vectorized else (costs.gpu_inference or 0) / config.lanes)
    threads = min(cores, math.ceil(SUPPLY_MARGIN * demand * step_seconds))
    actors = config.actors or min(math.ceil(threads / (MAX_ACTOR_THREADS if vectorized else 1)), MAX_GPU_ACTORS)
    settings: dict[str, Any] = {"actors": actors, "actor_device": "cuda"}
    if not vectorized:
        return min(actors, cores) / step_seconds, settings
    settings |= {"lanes": WIDE_ENV_COUNT, "segment_steps": WIDE_SEGMENT_STEPS, "max_lag": WIDE_MAX_LAG}
    return threads / step_seconds, settings | {"actor_threads": math.ceil(threads / actors)}


def _size_beside_gpu_learner(
    config: ReplaySettings, costs: Costs, learning_seconds: float, vectorized: bool
) -> dict[str, Any]:
    cores, demand = max(1, costs.cores - RESERVED_CORES), 1 / learning_seconds
    candidates = [] if config.actor_device == "cuda" else [_size_cpu_actors(config, costs, cores, demand)]
    if config.actor_device == "cuda" or (config.actor_device == "auto" and costs.gpu_inference is not None):
        candidates.append(_size_gpu_actors(config, costs, cores, demand, vectorized))

    def estimate_seconds(candidate: tuple[float, dict[str, Any]]) -> float:
        supply, settings = candidate
        # ALE builds an actor's emulators one after another.
        start_seconds = settings.get("lanes", config.lanes) * costs.env_start
        steps = _get_budget_seconds(config, learning_seconds) * demand
        return start_seconds + steps / min(supply, demand)

    return min(candidates, key=estimate_seconds)[1]


def fit_to_costs(
    config: Config, replay: ReplaySettings | None, given: Collection[str], costs: Costs, vectorized: bool
) -> Config:
    """Set the `MEASURED_SETTINGS` that are not `given`. `config.actors` is 0 unless it was given."""
    cpu_threads = min(costs.cores, MAX_LEARNER_THREADS) if costs.is_costly else 1
    gpu_seconds = costs.gpu_learning or math.inf
    on_gpu = config.device == "cuda" or (config.device == "auto" and gpu_seconds < costs.cpu_learning / cpu_threads)
    is_long = on_gpu and _get_budget_seconds(config, gpu_seconds) >= MIN_SECONDS_TO_COMPILE
    chosen: dict[str, Any] = {"device": "cuda" if on_gpu else "cpu", "compile": "on" if is_long else "off"}
    if config.serial:
        # Not by the timings, so that one seed gives one result.
        device = "cuda" if costs.gpu_inference is not None and costs.is_costly else "cpu"
        chosen = {"device": device, "actor_device": device, "compile": "off"}
    elif not replay:
        is_faster = (costs.gpu_inference or math.inf) < costs.cpu_inference * config.lanes / 2
        chosen["actor_device"] = "cuda" if is_faster else "cpu"
    elif on_gpu or config.actor_device == "cuda":
        chosen |= _size_beside_gpu_learner(replay, costs, gpu_seconds if on_gpu else costs.cpu_learning, vectorized)
    else:
        chosen |= _size_beside_cpu_learner(costs)
    if config.ray:
        # Nodes join and leave, so the learner's device and the number of CPU actors stay automatic.
        del chosen["device"]
        if chosen["actor_device"] == "cpu":
            chosen.pop("actors", None)
    return replace(config, **{name: value for name, value in chosen.items() if name not in given})


def describe_sizing(config: Config, costs: Costs) -> str:
    parts = {
        "environment step": costs.env_step, "CPU inference": costs.cpu_inference,
        "GPU inference (a batch)": costs.gpu_inference, "CPU learning": costs.cpu_learning,
        "GPU learning": costs.gpu_learning,
    }  # fmt: skip
    measured = ", ".join(f"{name} {seconds * 1e6:,.0f}" for name, seconds in parts.items() if seconds)
    chosen = ", ".join(f"{name}={getattr(config, name)}" for name in MEASURED_SETTINGS)
    return f"Measured, in µs a step: {measured}. Chosen: {chosen}."
