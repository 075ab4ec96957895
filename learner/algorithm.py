"""The interface of an algorithm, and the gradient step that most algorithms share."""

import copy
from collections.abc import Callable, Mapping, Set
from concurrent.futures import Executor
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from matinee.config import Config, NetworkSettings
from matinee.errors import InputError, RunError
from matinee.learner.metric_totals import MetricTotals
from matinee.learner.optimizers import Moments, Optimizer
from matinee.learner.soap import Soap

AVERAGING_PERIOD = 4

type Metrics = Mapping[str, Tensor | float]
"""Each is logged under its name, as the mean over its elements and over recent updates."""


class UpdateResult(NamedTuple):
    metrics: Metrics
    errors: Tensor | None = None
    """TD errors [B], which set the priorities."""


class Loss(NamedTuple):
    value: Tensor
    """The scalar to minimize."""
    gauge: Tensor | Metrics = {}
    """Metrics by name, or one tensor, which is logged under the name in `Algorithm.gauge`."""
    errors: Tensor | None = None
    """TD errors [B], which set the priorities."""


class _PostInitMeta(type):
    """Calls `finish_init` after the subclass's `__init__` has added its modules."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        algorithm = super().__call__(*arguments, **keywords)
        algorithm.finish_init()
        return algorithm


def _format_keys(keys: set[str]) -> str:
    return ", ".join(sorted(keys)[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


class Algorithm(nn.Module, metaclass=_PostInitMeta):
    """Its parameters, buffers and submodules are saved in checkpoints."""

    gauge: ClassVar[str] = "q_value"
    optional_state: ClassVar[tuple[str, ...]] = ("network.", "average.")
    """Prefixes of the keys that a checkpoint may lack or have in excess, because they depend on settings."""
    allows_prefetch = True
    """Whether a second CPU thread may sample the next batch, and call `prepare`, during an update."""

    def __init__(self, network: Any, config: Config) -> None:
        super().__init__()
        self.network, self.config, self.device = network, config, network.get_device()
        self.average: Any = None
        """If not None, the network that is saved as the policy."""
        self.learning_rate, self.metric_totals = config.learning_rate, MetricTotals(self.device)

    def update(self, batch: Any) -> UpdateResult:
        """Learn from one batch. On a GPU this is captured as a CUDA graph, if it never reads a tensor's value."""
        raise NotImplementedError

    def after_update(self, updates: int) -> None:
        """For periodic work, which cannot be part of a CUDA graph. It is also called with 0, after calibration."""

    def prepare(self, batch: Any) -> Any:
        """The value of `batch.prepared`. It runs during the previous update, so it must not read what that changes."""
        return None

    def share_work(self, thread: Executor) -> None:
        """Offers the prefetch thread, which is idle during part of each update."""

    def set_learning_rate(self, rate: float) -> None:
        self.learning_rate = rate

    def finish_init(self) -> None:
        """Move the subclass's own parameters and buffers to the network's device."""
        if self.device.type == "cpu":
            return
        for module in self.modules():
            tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            # An optimizer chooses the device of its step counts.
            if not isinstance(module, Moments) and any(tensor.device != self.device for tensor in tensors):
                module._apply(lambda tensor: tensor.to(self.device), recurse=False)

    def run_update(self, batch: Any) -> Tensor | None:
        """`update`, with its metrics added to `metric_totals`. Returns its TD errors."""
        if not isinstance(result := self.update(batch), UpdateResult):
            raise RunError(f"{type(self).__name__}.update returned a {type(result).__name__}, expected an UpdateResult")
        self.metric_totals.add(result.metrics)
        return result.errors

    def run_periodic_updates(self, updates: int) -> None:
        """Like `after_update`, for the base classes, so that a subclass need not call `super()`."""

    def get_trained_network(self) -> Any:
        return self.network if self.average is None else self.average

    def get_tensors(self) -> dict[str, Tensor]:
        """All state but the trained network's."""
        prefix = "network." if self.average is None else "average."
        return {name: value for name, value in self.state_dict().items() if not name.startswith(prefix)}

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        def format_required(keys: Set[str]) -> str:
            return _format_keys({key for key in keys if not key.startswith(self.optional_state)})

        expected, name = self.state_dict().keys(), type(self).__name__
        differences = {
            "lacks": format_required(expected - tensors.keys()),
            "also has": format_required(tensors.keys() - expected),
        }
        if errors := [f"{kind} {keys}" for kind, keys in differences.items() if keys]:
            raise InputError(f"the checkpoint does not fit {name}: it {', and it '.join(errors)}")
        try:
            self.load_state_dict(tensors, strict=False)
        except RuntimeError as error:
            raise InputError(f"the checkpoint does not fit {name}: {error}") from None


class GradientAlgorithm(Algorithm):
    """A subclass defines `loss`. Every parameter that requires a gradient is trained, in any of its modules."""

    config: NetworkSettings
    # Format 1 did not train an algorithm's own parameters.
    optional_state = (*Algorithm.optional_state, "own_optimizer.")

    def __init__(self, network: Any, config: Config) -> None:
        if not isinstance(config, NetworkSettings):
            raise InputError(f"{type(self).__name__} needs settings that inherit from matinee.config.NetworkSettings")
        super().__init__(network, config)
        self.average = copy.deepcopy(network).requires_grad_(False) if config.average_updates else None
        self._trained_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.compiled_loss: Callable[[GradientAlgorithm, Any], Loss] | None = None
        self.optimizer = self._create_optimizer(self._trained_parameters)

    def loss(self, batch: Any) -> Loss:
        raise NotImplementedError

    def update(self, batch: Any) -> UpdateResult:
        """One gradient step on `loss`."""
        value, metrics, errors = self.compiled_loss(self, batch) if self.compiled_loss else self.loss(batch)
        for parameter in self._trained_parameters:
            parameter.grad = None
        value.backward()
        if self.config.max_gradient_norm:
            foreach = self.device.type in ("cpu", "cuda")
            nn.utils.clip_grad_norm_(self._trained_parameters, self.config.max_gradient_norm, foreach=foreach)
        for optimizer in self._optimizers:
            optimizer.step()
        named = {self.gauge: metrics} if isinstance(metrics, Tensor) else metrics
        return UpdateResult({**named, "loss": value.detach()}, None if errors is None else errors.detach())

    def _create_optimizer(self, parameters: list[Tensor]) -> Optimizer:
        return (Soap if self.config.optimizer == "soap" else Optimizer)(parameters, self.config)

    def _find_untrained_parameters(self) -> dict[str, Tensor]:
        trained = set(map(id, self._trained_parameters))
        return {
            name: value for name, value in self.named_parameters() if value.requires_grad and id(value) not in trained
        }

    def finish_init(self) -> None:
        super().finish_init()
        self._optimizers = [self.optimizer]
        if own_parameters := list(self._find_untrained_parameters().values()):
            self.own_optimizer = self._create_optimizer(own_parameters)
            self._optimizers.append(self.own_optimizer)
            self._trained_parameters = self._trained_parameters + own_parameters

    def run_periodic_updates(self, updates: int) -> None:
        if self.average is not None and updates % AVERAGING_PERIOD == 0:
            # The window starts short, so that the random initial weights soon leave the average.
            window = min(self.config.average_updates, updates / 8)
            step_size = AVERAGING_PERIOD / max(window, AVERAGING_PERIOD)
            for mean, new in zip(self.average.state_dict().values(), self.network.state_dict().values(), strict=True):
                mean.lerp_(new, step_size) if mean.is_floating_point() else mean.copy_(new)
        for optimizer in self._optimizers:
            optimizer.after_update(updates)
        if updates == 1 and (names := self._find_untrained_parameters()):
            raise RunError(f"{_format_keys(set(names))} would not be trained: create every parameter in __init__")

    def set_learning_rate(self, rate: float) -> None:
        super().set_learning_rate(rate)
        for optimizer in self._optimizers:
            optimizer.set_rate(rate)
