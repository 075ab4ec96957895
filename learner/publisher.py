"""Publish the learner's weights to the store."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from matinee.errors import RunError
from matinee.learner.algorithm import Algorithm
from matinee.learner.devices import start_download
from matinee.policy.networks import serialize_tensors
from matinee.replay.store import WEIGHTS_BYTES_PER_SECOND, Store


def check_finite(updates: int, *tensors: Tensor) -> None:
    if not all(math.isfinite(tensor.sum()) for tensor in tensors):
        raise RunError(
            f"the loss or the weights became non-finite (NaN or infinite) by update {updates:,}."
            " Lower --learning-rate, or set --max-gradient-norm"
        )


class WeightPublisher:
    """It sends the online network, not its average: the changes from update to update help actors to explore."""

    min_interval_seconds = 0.0

    def __init__(self, algorithm: Algorithm, store: Store) -> None:
        self._algorithm, self._store = algorithm, store

    def publish(self, version: int, consumed_steps: int) -> None:
        check_finite(version, *self._algorithm.metric_totals.get_losses())
        self._store.set(self._algorithm.network.to_bytes(), version=version, consumed_steps=consumed_steps)

    def close(self) -> None:
        pass


class BackgroundWeightPublisher(WeightPublisher):
    """Never waits for the GPU: another thread does, and sends the weights."""

    min_interval_seconds = 0.02

    def __init__(self, algorithm: Algorithm, store: Store) -> None:
        super().__init__(algorithm, store)
        self._thread, self._sent_at = ThreadPoolExecutor(1, "weights"), -math.inf
        self._sending: Future[None] | None = None
        weights_bytes = sum(tensor.nbytes for tensor in algorithm.network.state_dict().values())
        self._send_interval = max(self.min_interval_seconds, weights_bytes / WEIGHTS_BYTES_PER_SECOND)

    def publish(self, version: int, consumed_steps: int) -> None:
        self._store.set(consumed_steps=consumed_steps)
        if self._sending and self._sending.done():
            sent, self._sending = self._sending, None
            sent.result()
        if not self._sending and time.monotonic() - self._sent_at > self._send_interval:
            download = start_download(self._algorithm.network.state_dict(), self._algorithm.device)
            self._sending, self._sent_at = self._thread.submit(self._send, download, version), time.monotonic()

    def _send(self, download: Callable[[], dict[str, Tensor]], version: int) -> None:
        weights = download()
        check_finite(version, *weights.values())
        self._store.set(serialize_tensors(weights), version=version)

    def close(self) -> None:
        self._thread.shutdown()
