"""CUDA graph capture, and a network's inference as one graph."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from matinee.errors import summarize_error

WARM_UP_CALLS = 3
"""Before a capture, so that libraries have allocated their workspaces."""

log = logging.getLogger(__name__)


class CudaGraphs:
    """The default stream cannot be captured, so warm-up and capture share another. Replays use the caller's."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def warm_up[Result](self, function: Callable[[], Result]) -> Result:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = function()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def capture[Result](self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Record the function without running it, or raise RuntimeError. Each replay overwrites the last's result."""
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state = generator.clone_state()
        # Other threads continue pinning memory and waiting for events, which the default mode would forbid.
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        try:
            # A capture that fails does not switch the stream back, and may leave the generator expecting a graph.
            with torch.cuda.stream(self._stream), capturing:
                result = function()
        except RuntimeError:
            generator.graphsafe_set_state(generator_state)
            raise

        def replay() -> Result:
            graph.replay()
            return result

        return replay


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


class CapturedInference:
    """A frozen network as a function of host arrays. It is captured at the largest batch size so far."""

    def __init__(self, network: nn.Module, device: torch.device, graphs: CudaGraphs) -> None:
        self._network, self._device, self._graphs = network, device, graphs
        self._on_cuda = device.type == "cuda"
        # A blocking event sleeps, where a stream's synchronization would spin on a core that emulators need.
        self._finished = torch.cuda.Event(blocking=True) if self._on_cuda else None
        self._capacity = 0

    def _allocate_pinned(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._on_cuda) for tensor in tensors]

    def _capture(self, inputs: Sequence[np.ndarray]) -> None:
        self._capacity, self._inputs = len(inputs[0]), [torch.tensor(array, device=self._device) for array in inputs]
        self._forward: Callable[[], Any] = partial(self._network, *self._inputs)
        for _ in range(WARM_UP_CALLS):
            outputs = self._graphs.warm_up(self._forward)
        self._host_inputs = self._allocate_pinned(self._inputs)
        self._host_outputs = self._allocate_pinned(as_tuple(outputs))
        try:
            self._forward = self._graphs.capture(self._forward)
        except RuntimeError as error:
            log.warning("The policy runs eagerly, since CUDA graph capture failed: %s", summarize_error(error))

    @torch.no_grad()
    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        count = len(inputs[0])
        if count > self._capacity:
            self._capture(inputs)
        for array, pinned, static in zip(inputs, self._host_inputs, self._inputs, strict=True):
            pinned.numpy()[:count] = array
            static[:count].copy_(pinned[:count], non_blocking=True)
        for pinned, output in zip(self._host_outputs, as_tuple(self._forward()), strict=True):
            pinned.copy_(output, non_blocking=True)
        if self._finished:
            self._finished.record()
            self._finished.synchronize()
        return [pinned.numpy()[:count].copy() for pinned in self._host_outputs]
