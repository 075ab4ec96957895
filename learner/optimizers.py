"""Torch's optimizers, through their functions: its classes take over a second to import, and slow every step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from matinee.config import NetworkSettings

RMSPROP_DECAY = 0.95


class Moments(nn.Module):
    """Of one tensor's gradient. Laid out like the tensor, because fused steps traverse both in memory order."""

    mean: Tensor
    mean_square: Tensor
    count: Tensor

    def __init__(self, tensor: Tensor, count_on_device: bool) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros_like(tensor))
        self.register_buffer("mean_square", torch.zeros_like(tensor))
        self.register_buffer("count", torch.zeros((), device=tensor.device if count_on_device else "cpu"))


def _step_rmsprop(
    tensors: list[Tensor], gradients: list[Tensor], means: list[Tensor], mean_squares: list[Tensor],
    rate: float | Tensor, epsilon: float,
) -> None:  # fmt: skip
    """Centred, with `epsilon` inside the square root, as in DeepMind's papers. Torch's adds it outside."""
    torch._foreach_lerp_(means, gradients, 1 - RMSPROP_DECAY)
    torch._foreach_mul_(mean_squares, RMSPROP_DECAY)
    torch._foreach_addcmul_(mean_squares, gradients, gradients, 1 - RMSPROP_DECAY)
    steps = torch._foreach_addcmul(mean_squares, means, means, -1)
    torch._foreach_clamp_min_(steps, 0)  # Rounding can make the variance negative.
    torch._foreach_add_(steps, epsilon)
    torch._foreach_sqrt_(steps)
    torch._foreach_div_(steps, rate)
    torch._foreach_addcdiv_(tensors, gradients, steps, -1)


class Optimizer(nn.Module):
    """Adam, RMSProp or SGD. All state is in buffers, which are updated in place."""

    square_decay = 0.999

    def __init__(self, tensors: list[Tensor], config: NetworkSettings) -> None:
        super().__init__()
        self._config, device = config, tensors[0].device
        self._on_cuda = device.type == "cuda"
        self._fused = device.type != "meta" and config.optimizer != "rmsprop"
        self._moments = [(tensor, Moments(tensor, self._on_cuda or self._fused)) for tensor in tensors]
        self.moments = nn.ModuleList(moments for _, moments in self._moments)
        # A CUDA graph would keep a float's first value.
        self.rate = torch.tensor(config.learning_rate, device=device) if self._on_cuda else config.learning_rate

    def set_rate(self, rate: float) -> None:
        self.rate = self.rate.fill_(rate) if isinstance(self.rate, Tensor) else rate

    @torch.no_grad()
    def step(self) -> None:
        """Update the tensors that have a gradient."""
        config = self._config
        rows = [
            (tensor, tensor.grad, moments.mean, moments.mean_square, moments.count)
            for tensor, moments in self._moments
            if tensor.grad is not None
        ]
        if not rows:
            return
        tensors, gradients, means, squares, counts = map(list, zip(*rows, strict=True))
        common: dict[str, Any] = dict(lr=self.rate, weight_decay=0, maximize=False)
        match config.optimizer:
            case "adam" | "soap" if tensors[0].is_cpu:
                # What `adam` calls. Its dispatch takes a twentieth of a small network's update.
                torch._foreach_add_(counts, 1)
                torch._fused_adam_(
                    tensors, gradients, means, squares, [], counts, amsgrad=False, beta1=config.adam_momentum,
                    beta2=self.square_decay, eps=config.optimizer_epsilon, **common,
                )  # fmt: skip
            case "adam" | "soap":
                adam(
                    tensors, gradients, means, squares, [], counts, capturable=self._on_cuda, fused=self._fused,
                    amsgrad=False, beta1=config.adam_momentum, beta2=self.square_decay, eps=config.optimizer_epsilon,
                    **common,
                )  # fmt: skip
            case "rmsprop":
                _step_rmsprop(tensors, gradients, means, squares, self.rate, config.optimizer_epsilon)
            case "sgd":
                sgd(tensors, gradients, [], fused=self._fused, momentum=0, dampening=0, nesterov=False, **common)

    def after_update(self, updates: int) -> None:
        """For work that cannot be part of a CUDA graph."""
