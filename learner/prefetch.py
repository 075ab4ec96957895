"""Sample the next batch on another thread during each update."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from matinee.learner.devices import move_batch, start_download
from matinee.replay.batches import Batch
from matinee.replay.sampler import Sampler


class Prefetcher:
    """For a replay on the host. Priorities, and whatever `prepare` reads, lag by one update."""

    def __init__(
        self, sampler: Sampler, batch_size: int, device: torch.device, prepare: Callable[[Batch], Any] | None = None
    ) -> None:
        self._sampler, self._batch_size, self._device, self._prepare = sampler, batch_size, device, prepare
        self.thread = ThreadPoolExecutor(1, "prefetch")
        self._next: Future[tuple[Batch, Batch]] | None = None
        self._priority_updates: list[Future[None]] = []

    def _load_batch(self) -> tuple[Batch, Batch]:
        host_batch = self._sampler.sample(self._batch_size)
        batch = move_batch(host_batch, self._device)
        return host_batch, batch._replace(prepared=self._prepare(batch)) if self._prepare else batch

    def sample(self) -> Batch:
        self._host_batch, batch = self._next.result() if self._next else self._load_batch()
        self._next = self.thread.submit(self._load_batch)
        return batch

    def update_priorities(self, errors: Tensor | None) -> None:
        """For the batch that `sample` returned last. It does not wait for a GPU."""
        if self._prepare:
            self.wait_for_prefetch()  # `after_update` may change what `prepare` reads.
        if errors is None or not self._sampler.priorities:
            return
        if self._prepare:
            self._sampler.update_priorities(self._host_batch, errors.numpy())
        else:
            download = start_download({"errors": errors}, self._device)
            self._priority_updates.append(self.thread.submit(self._set_priorities, self._host_batch, download))

    def _set_priorities(self, batch: Batch, download: Callable[[], dict[str, Tensor]]) -> None:
        self._sampler.update_priorities(batch, download()["errors"].numpy())

    def wait_for_prefetch(self) -> None:
        """Until the thread no longer uses the sampler. Raises any exception of the thread."""
        while self._priority_updates:
            self._priority_updates.pop().result()
        if self._next:
            self._next.result()
