"""Refuse a run that cannot fit in memory."""

from matinee import hardware
from matinee.errors import InputError, RunError
from matinee.replay.storage import count_decoded_bytes, is_kept_decoded
from matinee.replay.store import Status
from matinee.run.job import Job

STORED_COLUMN_BYTES, SAMPLER_COLUMN_BYTES = 16, 52
MAX_COMPRESSION_RATIO = 12
"""That of busy Atari games. A first frame is often emptier than later ones."""
WORKER_BYTES = 250 << 20
WEIGHT_COPIES = 12
"""The network, its gradient, two moments, the target and the average, and a serialized snapshot of them."""
MIN_MEASURED_STEPS = 2000


def estimate_bytes_per_step(job: Job) -> float:
    """In the store. Frames that are compressed together gain about the square of what the first gains alone."""
    ratio = min(job.task.compression_ratio**2, MAX_COMPRESSION_RATIO) if job.spaces.dtype == "uint8" else 1
    return STORED_COLUMN_BYTES + job.layout.extra_bytes + job.layout.frame_bytes / max(ratio, 1)


def _find_replay_error(job: Job, bytes_per_step: float, available: int) -> str | None:
    config, layout = job.config, job.layout
    stored = bytes_per_step * layout.capacity
    frames = count_decoded_bytes(layout) if is_kept_decoded(layout) else stored
    sampled = SAMPLER_COLUMN_BYTES * layout.capacity + frames
    required = stored * (not config.redis) + sampled * (not config.ray)
    if required <= available:
        return None
    return (
        f"a capacity of {job.layout.capacity:,} needs about {required / 1e9:,.1f} GB of memory, and this job has"
        f" {available / 1e9:,.1f} GB. Use --capacity {int(job.layout.capacity * available / required / 2)} or less"
    )


def check_memory(job: Job) -> None:
    config, available = job.config, hardware.get_memory_limit_bytes()
    if error := _find_replay_error(job, estimate_bytes_per_step(job), available):
        raise InputError(error)
    available_text = f"{available / 1e9:,.1f} GB"
    if config.mode == "local" and config.actors * WORKER_BYTES > available:
        raise InputError(f"{config.actors} actors do not fit in {available_text} of memory. Use fewer --actors")
    weight_count = config.estimate_weight_count(job.spaces.shape[0])
    if (required := 4 * WEIGHT_COPIES * weight_count) > available and not config.ray:
        raise InputError(
            f"training a network of {weight_count:,} weights needs about {required / 1e9:,.1f} GB of memory, and this"
            f" job has {available_text}. Lower --hidden"
        )


def check_replay_memory(job: Job, status: Status, available_bytes: int) -> None:
    """From the size of the steps so far, before the replay has filled."""
    config = job.config
    will_fill = config.past_budget or config.steps >= job.layout.capacity
    is_filling = job.data_spec.replay and will_fill and MIN_MEASURED_STEPS <= status.held_steps < job.layout.capacity
    if is_filling and (error := _find_replay_error(job, status.held_bytes / status.held_steps, available_bytes)):
        raise RunError(f"with the observations seen so far, {error}")
