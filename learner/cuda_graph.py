"""Run an update as one CUDA graph, while its replays agree with eager updates."""

import copy
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from matinee.errors import summarize_error
from matinee.learner.algorithm import Algorithm
from matinee.learner.devices import fork_rng
from matinee.policy.graphs import WARM_UP_CALLS, CudaGraphs
from matinee.replay.batches import map_columns

CHECKED_UPDATES = 3
MAX_RELATIVE_ERROR = 0.25
"""GPU reductions are not deterministic, and Adam and RMSProp follow a tiny gradient's sign at full step length."""

log = logging.getLogger(__name__)


def _flatten_parameters(algorithm: Algorithm) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in algorithm.parameters() if parameter.requires_grad])


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm())


def _is_user_defined(module: nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] not in ("torch", "matinee")


def _read_attributes(modules: list[nn.Module]) -> dict[tuple[int, str], object]:
    """What a graph would keep constant: Python scalars by value, and tensors by identity."""
    return {
        (index, name): id(value) if isinstance(value, Tensor) else value
        for index, module in enumerate(modules)
        for name, value in (vars(module) | module._buffers).items()
        if isinstance(value, Tensor | int | float | str) and name != "learning_rate"
    }


class CapturedUpdate:
    """Each call is exactly one update, whether eager, checked or only replayed. It returns any TD errors.

    `get_batch` and `set_priorities` are captured with the update. It is captured again when the result of
    `count_allocations` changes, because memory that the graph reads has then moved.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        graphs: CudaGraphs,
        get_batch: Callable[[], Any],
        set_priorities: Callable[[Any, Tensor], None] | None = None,
        count_allocations: Callable[[], int] = int,
    ) -> None:
        self._algorithm, self._graphs = algorithm, graphs
        self._get_batch, self._set_priorities = get_batch, set_priorities
        self._count_allocations, self._allocation_count = count_allocations, count_allocations()
        self._user_modules = list(filter(_is_user_defined, algorithm.modules()))
        self._attributes: dict[tuple[int, str], object] = {}
        self._replay: Callable[[], Tensor | None] | None = None
        self._gradients: list[tuple[nn.Parameter, Tensor | None]] = []
        self._calls = 0
        self.failed = False

    def _update(self) -> Tensor | None:
        batch = self._get_batch()
        errors = self._algorithm.run_update(batch)
        if errors is not None and self._set_priorities:
            self._set_priorities(batch, errors)
        return errors

    def __call__(self) -> Tensor | None:
        if self._allocation_count != self._count_allocations():
            self._allocation_count, self._replay, self._calls = self._count_allocations(), None, 0
        self._calls += 1
        if not self.failed and self._calls <= WARM_UP_CALLS:
            previous = self._attributes
            errors, self._attributes = self._graphs.warm_up(self._update), _read_attributes(self._user_modules)
            if self._calls > 1:
                self._check_attributes(previous)
            return errors
        if not self.failed and self._user_modules:
            self._check_attributes(self._attributes)
        if not self.failed and self._replay is None:
            self._capture()
        if self.failed or self._replay is None:
            return self._update()
        if self._gradients and self._gradients[0][0].grad is not self._gradients[0][1]:
            # An eager update has replaced the tensors that the graph writes, and SOAP reads them after each update.
            for parameter, gradient in self._gradients:
                parameter.grad = gradient
        is_checked = self._calls <= WARM_UP_CALLS + CHECKED_UPDATES
        return self._replay_checked(self._replay) if is_checked else self._replay()

    def _capture(self) -> None:
        try:
            self._replay = self._graphs.capture(self._update)
        except RuntimeError as error:
            self._fall_back(f"could not be captured ({summarize_error(error)})")
        parameters = self._algorithm.parameters()
        self._gradients = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]

    def _check_attributes(self, expected: dict[tuple[int, str], object]) -> None:
        if changed := _read_attributes(self._user_modules).items() - expected.items():
            index, name = min(key for key, _ in changed)
            attribute = f"{type(self._user_modules[index]).__name__}.{name}"
            self._fall_back(f"would not follow {attribute} (make it a buffer, and change it in place)")

    def _replay_checked(self, replay: Callable[[], Tensor | None]) -> Tensor | None:
        algorithm, before = self._algorithm, _flatten_parameters(self._algorithm)
        try:
            reference = copy.deepcopy(algorithm)
        except (TypeError, RuntimeError) as error:
            self._fall_back(f"could not be checked ({summarize_error(error)})")
            return self._update()
        # Both draw the same batch, dropout masks, weight noise and quantile fractions.
        with fork_rng(algorithm.device):
            expected_errors = reference.run_update(self._get_batch())
        errors = replay()
        agrees = _is_close(_flatten_parameters(algorithm) - before, _flatten_parameters(reference) - before)
        if agrees and (errors is None or expected_errors is None or _is_close(errors, expected_errors)):
            return errors
        algorithm.load_state_dict(reference.state_dict())
        algorithm.metric_totals = reference.metric_totals
        self._fall_back("disagrees with the eager update")
        return expected_errors

    def _fall_back(self, reason: str) -> None:
        log.warning("The update as a CUDA graph %s, so it runs eagerly, which is slower.", reason)
        self.failed = True


class StaticBatchUpdate:
    """Copies each batch into the tensors that a graph reads, once two in succession have the same size."""

    def __init__(self, algorithm: Algorithm, graphs: CudaGraphs) -> None:
        self._algorithm = algorithm
        self._static_batch: Any = None
        self._previous_size = self._allocation_count = 0
        self.captured = CapturedUpdate(
            algorithm, graphs, lambda: self._static_batch, None, lambda: self._allocation_count
        )

    def __call__(self, batch: Any) -> Tensor | None:
        size = len(batch.actions)
        is_repeated, self._previous_size = size == self._previous_size, size
        if self._static_batch and size == len(self._static_batch.actions):
            map_columns(lambda static, column: static.copy_(column), self._static_batch, batch)
        elif is_repeated:
            self._static_batch, self._allocation_count = batch, self._allocation_count + 1
        else:
            return self._algorithm.run_update(batch)
        return self.captured()
