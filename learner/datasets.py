"""Where the learner's batches come from: a replay sampled at random, or a queue of segments."""

import math
import time
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from matinee.config import Config, ReplaySettings
from matinee.learner.algorithm import Algorithm
from matinee.learner.devices import DeviceArrays, move_batch
from matinee.learner.prefetch import Prefetcher
from matinee.replay.arrays import Arrays
from matinee.replay.batches import Batch, Trajectories, get_trajectories, get_transitions, map_columns
from matinee.replay.rate_limiter import RateLimiter
from matinee.replay.reader import BackgroundSegmentReader, DecodedSegment, SegmentReader
from matinee.replay.sampler import Sampler
from matinee.replay.spec import Episodes, Transitions
from matinee.replay.store import Status, Store

MAX_CALIBRATION_BYTES, MAX_CALIBRATION_SAMPLES = 64 << 20, 4096
STRAGGLER_TIMEOUT_SECONDS = 2.0


class Dataset[Rows: (Batch, Trajectories)](Protocol):
    reader: SegmentReader
    samples: int
    """Learned from in the whole run."""
    consumed_steps: int
    """The highest step count at which no update is due."""
    is_on_device: bool = False
    """Whether `sample` and `update_priorities` run on the GPU, and so can be part of a CUDA graph."""
    allocation_count: int = 0
    """Changes when memory that such a graph reads is reallocated."""

    def poll(self, status: Status, version: int, timeout_seconds: float) -> None:
        """Read the segments that have arrived. `version` is that of the learner's weights."""

    def is_due(self) -> bool: ...

    def sample(self) -> Rows:
        """A batch on the algorithm's device."""

    def update_priorities(self, batch: Rows, errors: Tensor | None) -> None:
        """Called after each update."""
        return None

    def count_update(self) -> None:
        """Called after each update, outside any CUDA graph."""

    def get_lag(self, updates: int) -> int:
        """The updates by which the weights that played the newest steps trail the learner's."""

    def get_calibration_data(self) -> tuple[Tensor, Tensor]:
        """Typical observations, and typical sums of rewards."""

    def save_priorities(self) -> dict[str, np.ndarray]:
        return {}

    def close(self) -> None:
        self.reader.close()


class ReplayDataset(Dataset[Batch]):
    def __init__(
        self, settings: ReplaySettings, item: Transitions, store: Store, algorithm: Algorithm, arrays: Arrays
    ) -> None:
        """Allocates the replay in `arrays`. `start` then fills it."""
        self._settings, self._store, self._algorithm = settings, store, algorithm
        self.reader, self.is_on_device = SegmentReader(store, store.get_layout()), isinstance(arrays, DeviceArrays)
        alpha = settings.priority_alpha if settings.prioritized else None
        self.sampler = Sampler(self.reader, arrays, alpha, settings.priority_beta, item.dtype)
        self._limiter = RateLimiter(settings.samples_per_step, settings.batch, settings.warmup)
        self.prefetcher: Prefetcher | None = None

    def start(self, samples: int, priorities: dict[str, np.ndarray]) -> None:
        settings, algorithm, status = self._settings, self._algorithm, self._store.get_status()
        self.samples, on_gpu = samples, algorithm.device.type == "cuda"
        self.sampler.refresh()
        self.sampler.load_priorities(priorities)
        if on_gpu and not self.is_on_device:
            self.prefetcher = Prefetcher(self.sampler, settings.batch, algorithm.device)
        elif not self.is_on_device and self._gains_from_cpu_prefetch():
            self.prefetcher = Prefetcher(self.sampler, settings.batch, algorithm.device, algorithm.prepare)
            algorithm.share_work(self.prefetcher.thread)
        if (on_gpu or self.is_on_device) and not settings.serial:
            self.reader = self.sampler.reader = BackgroundSegmentReader(self.reader, self.sampler.stage)
        if samples:
            window = (settings.max_lag + 2) * status.actors * settings.lanes * settings.segment_steps
            self._limiter.rebase(self.reader.position, samples, window)
        self._update_schedule()

    def _gains_from_cpu_prefetch(self) -> bool:
        """It uses CPU time that actors leave idle. Torch's own threads would all stall when an actor preempts one."""
        algorithm = self._algorithm
        is_single_threaded = algorithm.device.type == "cpu" and torch.get_num_threads() == 1
        is_compiled = self._settings.compile == "on"  # A compiled loss runs the target network itself.
        return is_single_threaded and algorithm.allows_prefetch and algorithm.network.spaces.images and not is_compiled

    def _update_schedule(self) -> None:
        # The warm-up counts stored transitions: with steps, lost or skipped segments would deadlock both sides.
        missing_count = max(self._settings.warmup, 1) - len(self.sampler)
        if missing_count > 0 and (self.reader.position or self._settings.warmup):
            self._limiter.postpone(self.reader.position + missing_count, self.samples)
        self.consumed_steps = self._limiter.compute_consumed_steps(self.samples)
        self.allocation_count = self.sampler.storage.allocation_count

    def poll(self, status: Status, version: int, timeout_seconds: float) -> None:
        if self.prefetcher:
            self.prefetcher.wait_for_prefetch()
        try:
            self.sampler.refresh(timeout_seconds)
        finally:
            self._update_schedule()

    def is_due(self) -> bool:
        return self.reader.position > self.consumed_steps

    def _sample_now(self, count: int) -> Batch:
        batch = self.sampler.sample(count)
        return batch if self.is_on_device else move_batch(batch, self._algorithm.device)

    def sample(self) -> Batch:
        return self.prefetcher.sample() if self.prefetcher else self._sample_now(self._settings.batch)

    def update_priorities(self, batch: Batch, errors: Tensor | None) -> None:
        if self.prefetcher:
            self.prefetcher.update_priorities(errors)
        elif errors is not None and self.is_on_device:
            self.sampler.update_priorities(batch, errors)
        elif errors is not None and self.sampler.priorities:
            slots, ids, host_errors = (tensor.cpu().numpy() for tensor in (batch.slots, batch.ids, errors))
            self.sampler.update_priorities(batch._replace(slots=slots, ids=ids), host_errors)

    def count_update(self) -> None:
        self.samples += self._settings.batch
        self.consumed_steps = self._limiter.compute_consumed_steps(self.samples)

    def get_lag(self, updates: int) -> int:
        return updates - max(self.sampler.version, 0)

    def get_calibration_data(self) -> tuple[Tensor, Tensor]:
        layout = self.sampler.layout
        count = min(MAX_CALIBRATION_SAMPLES, MAX_CALIBRATION_BYTES // (layout.frame_bytes * layout.stack))
        batch = self._sample_now(max(1, count))
        return batch.observations, batch.rewards / math.sqrt(layout.n_step)

    def save_priorities(self) -> dict[str, np.ndarray]:
        if self.prefetcher:
            self.prefetcher.wait_for_prefetch()
        return self.sampler.save_priorities()

    def close(self) -> None:
        if self.prefetcher:
            self.prefetcher.thread.shutdown()
        super().close()


class QueueDataset(Dataset[Any]):
    """A batch has a segment from each actor, so that the lag does not grow with their number."""

    def __init__(
        self, config: Config, item: Transitions | Episodes, store: Store, device: torch.device, samples: int
    ) -> None:
        self._config, self._item, self._device, self.samples = config, item, device, samples
        self._status = store.get_status()
        self.consumed_steps = min(self._status.consumed_steps, self._status.steps)
        self.reader = SegmentReader(store, store.get_layout(), self.consumed_steps)
        self._queue: list[DecodedSegment] = []
        self._behaviour_version, self._updated_at, self._deadline = 0, time.monotonic(), math.inf

    def poll(self, status: Status, version: int, timeout_seconds: float) -> None:
        self._status = status
        for decoded in self.reader.read(timeout_seconds):
            if self._config.max_lag or decoded.segment.version == version:
                self._queue.append(decoded)
        if not self._queue:
            self.consumed_steps = self.reader.position
        elif self._deadline == math.inf:
            self._deadline = time.monotonic() + STRAGGLER_TIMEOUT_SECONDS + 2 * (time.monotonic() - self._updated_at)

    def is_due(self) -> bool:
        is_finished = self.reader.position >= self._status.steps >= self._status.limit
        is_complete = len(self._queue) >= self._status.actors
        return bool(self._queue) and (is_complete or is_finished or time.monotonic() > self._deadline)

    def _create_batch(self, segments: list[DecodedSegment]) -> Any:
        item = self._item
        gather: Any = partial(get_transitions, dtype=item.dtype) if isinstance(item, Transitions) else get_trajectories
        parts = [gather(decoded, self.reader.layout) for decoded in segments]
        batch = map_columns(lambda *columns: np.concatenate(columns), *parts) if len(parts) > 1 else parts[0]
        return move_batch(batch, self._device)

    def sample(self) -> Any:
        count = self._status.actors if self._config.max_lag else len(self._queue)
        segments, self._queue = self._queue[:count], self._queue[count:]
        batch = self._create_batch(segments)
        self.samples += len(batch.actions)
        self.consumed_steps = segments[-1].end if self._queue else self.reader.position
        self._behaviour_version = min(decoded.segment.version for decoded in segments)
        return batch

    def count_update(self) -> None:
        self._updated_at, self._deadline = time.monotonic(), math.inf

    def get_lag(self, updates: int) -> int:
        return updates - 1 - max(self._behaviour_version, 0)

    def get_calibration_data(self) -> tuple[Tensor, Tensor]:
        batch = self._create_batch(self._queue[:1])
        if isinstance(batch, Trajectories):
            return batch.observations, batch.returns
        return batch.observations, batch.rewards / math.sqrt(self.reader.layout.n_step)
