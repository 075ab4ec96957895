"""The learner: runs the updates that are due, and publishes its weights and its progress."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import safetensors.torch
import torch

from matinee.learner.algorithm import Algorithm
from matinee.learner.cuda_graph import CapturedUpdate, StaticBatchUpdate
from matinee.learner.datasets import Dataset, QueueDataset, ReplayDataset
from matinee.learner.devices import DeviceArrays, fits_on_device
from matinee.learner.publisher import BackgroundWeightPublisher, WeightPublisher, check_finite
from matinee.learner.snapshot import Snapshot, migrate_key
from matinee.learner.warm_up import warm_up
from matinee.policy.graphs import CudaGraphs
from matinee.policy.networks import serialize_tensors
from matinee.replay.arrays import Arrays
from matinee.replay.reader import BackgroundSegmentReader
from matinee.replay.spec import DataSpec, Transitions
from matinee.replay.store import Store

POLL_SECONDS = 0.02
PRIORITIES_PREFIX = "replay."

log = logging.getLogger(__name__)


def restore_algorithm(algorithm: Algorithm, snapshot: Snapshot) -> dict[str, np.ndarray]:
    """Load `snapshot.learner`, and return the priorities in it."""
    tensors, priorities = {}, {}
    for key, value in safetensors.torch.load(snapshot.learner).items():
        if key.startswith(PRIORITIES_PREFIX):
            priorities[key.removeprefix(PRIORITIES_PREFIX)] = value.numpy()
        else:
            tensors[migrate_key(key)] = value
    algorithm.load_tensors(tensors)
    return priorities


def _allocate_replay(algorithm: Algorithm, data_spec: DataSpec, store: Store, seed: int) -> ReplayDataset:
    """On the algorithm's GPU, if an update still fits there."""

    def allocate(arrays: Arrays) -> ReplayDataset:
        assert data_spec.replay and isinstance(data_spec.item, Transitions)
        dataset = ReplayDataset(data_spec.replay, data_spec.item, store, algorithm, arrays)
        warm_up(algorithm, data_spec)
        return dataset

    if fits_on_device(algorithm.device, store.get_layout()):
        with suppress(torch.OutOfMemoryError):
            return allocate(DeviceArrays(algorithm.device))
        gc.collect()
        torch.cuda.empty_cache()
    if algorithm.device.type == "cuda":
        log.info("The replay does not fit in GPU memory, so it stays on the host. A lower --capacity would be faster.")
    return allocate(Arrays(seed))


def open_dataset(
    algorithm: Algorithm, data_spec: DataSpec, store: Store, samples: int, priorities: dict[str, np.ndarray]
) -> Dataset:
    if not data_spec.replay:
        warm_up(algorithm, data_spec)
        return QueueDataset(algorithm.config, data_spec.item, store, algorithm.device, samples)
    dataset = _allocate_replay(algorithm, data_spec, store, algorithm.config.seed + samples)
    dataset.start(samples, priorities)
    return dataset


def create_update(algorithm: Algorithm, dataset: Dataset, graphs: CudaGraphs | None) -> Callable[[], object]:
    """A function that samples a batch, learns from it and sets its priorities. `graphs` captures what it can."""
    if graphs and dataset.is_on_device:
        return CapturedUpdate(
            algorithm, graphs, dataset.sample, dataset.update_priorities, lambda: dataset.allocation_count
        )
    run_update = StaticBatchUpdate(algorithm, graphs) if graphs else algorithm.run_update

    def update() -> None:
        batch = dataset.sample()
        dataset.update_priorities(batch, run_update(batch))

    return update


class Learner:
    def __init__(self, algorithm: Algorithm, dataset: Dataset, store: Store, updates: int = 0) -> None:
        self._config, self._store, self._algorithm, self._dataset = algorithm.config, store, algorithm, dataset
        self.updates = self._reported_updates = updates
        self._update = create_update(algorithm, dataset, CudaGraphs() if algorithm.device.type == "cuda" else None)
        self._has_replay = isinstance(dataset, ReplayDataset)
        is_background = isinstance(dataset.reader, BackgroundSegmentReader)
        self._publisher = (BackgroundWeightPublisher if is_background else WeightPublisher)(algorithm, store)
        self._synced_steps, self._synced_at = dataset.consumed_steps, time.monotonic()

    def is_due(self) -> bool:
        return self._dataset.is_due()

    def step(self) -> bool:
        """Run one update. If none is due, wait briefly for more steps and return False."""
        config, dataset, algorithm = self._config, self._dataset, self._algorithm
        if not dataset.is_due():
            self._sync_with_store(0 if config.serial else POLL_SECONDS)
            return False
        if self.updates == 0 and algorithm.network.needs_calibration:
            algorithm.network.calibrate(*dataset.get_calibration_data())
            self._finish_update()
        progress = min(dataset.consumed_steps / (config.steps * config.learning_rate_span), 1)
        if (
            rate := config.learning_rate * (1 - (1 - config.learning_rate_decay) * progress)
        ) != algorithm.learning_rate:
            algorithm.set_learning_rate(rate)
        self._update()
        dataset.count_update()
        self.updates += 1
        self._finish_update()
        new_steps = dataset.consumed_steps - self._synced_steps
        is_segment_consumed = new_steps >= config.lanes * config.segment_steps or not self._has_replay
        if is_segment_consumed and time.monotonic() - self._synced_at >= self._publisher.min_interval_seconds:
            self._sync_with_store()
        return True

    def _finish_update(self) -> None:
        self._algorithm.run_periodic_updates(self.updates)
        self._algorithm.after_update(self.updates)

    def _sync_with_store(self, timeout_seconds: float = 0) -> None:
        """Write whatever the store lacks, also after it was rebuilt, and read new segments."""
        status, consumed_steps = self._store.get_status(), self._dataset.consumed_steps
        # Actors play a replay's warm-up without weights.
        if status.version != self.updates and (self.updates or not self._has_replay):
            self._publisher.publish(self.updates, consumed_steps)
        elif status.consumed_steps != consumed_steps:
            self._store.set(consumed_steps=consumed_steps)
        self._dataset.poll(status, self.updates, timeout_seconds)
        self._synced_steps, self._synced_at = consumed_steps, time.monotonic()

    def collect_metrics(self) -> dict[str, float]:
        """Counts, and means over the updates since the last call."""
        algorithm, dataset = self._algorithm, self._dataset
        metrics: dict[str, float] = {"updates": self.updates, "samples": dataset.samples}
        metrics["skipped"] = dataset.reader.skipped_count
        if self.updates > self._reported_updates:
            check_finite(self.updates, *algorithm.metric_totals.get_losses())
            self._reported_updates = self.updates
            metrics |= algorithm.metric_totals.take_means()
            metrics |= {"learning_rate": algorithm.learning_rate, "lag": max(dataset.get_lag(self.updates), 0)}
        if algorithm.device.type == "cuda":
            metrics["gpu_bytes"] = torch.cuda.memory_reserved()
        return metrics

    def create_snapshot(self) -> Snapshot:
        algorithm, priorities = self._algorithm, self._dataset.save_priorities()
        check_finite(self.updates, *algorithm.metric_totals.get_losses(), *algorithm.network.state_dict().values())
        replay = {PRIORITIES_PREFIX + name: torch.from_numpy(values) for name, values in priorities.items()}
        state = serialize_tensors(algorithm.get_tensors() | replay)
        return Snapshot(algorithm.get_trained_network().to_bytes(), state, self.updates, self._dataset.samples)

    def close(self) -> None:
        self._dataset.close()
        self._publisher.close()
