"""Share a backward pass between two threads: only a layer's input gradient is needed at once, by the layer before."""

from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Layer = nn.Conv2d | nn.Linear


def _compute_gradients(layer: Layer, inputs: Tensor, weight: Tensor, outputs: Tensor, of_inputs: bool) -> Any:
    """From the gradient of the `outputs`: that of the inputs, or else those of the weight and the bias."""
    if isinstance(layer, nn.Linear):
        return outputs @ weight if of_inputs else (outputs.T @ inputs, outputs.sum(0))
    gradients = torch.ops.aten.convolution_backward(
        outputs, inputs, weight, [len(weight)], layer.stride, layer.padding, layer.dilation, False, [0, 0], 1,
        [of_inputs, not of_inputs, not of_inputs],
    )  # fmt: skip
    return gradients[0] if of_inputs else gradients[1:]


def _set_gradients(layer: Layer, inputs: Tensor, weight: Tensor, outputs: Tensor) -> None:
    with torch.no_grad():
        of_weight, of_bias = _compute_gradients(layer, inputs, weight, outputs, of_inputs=False)
    # Laid out like the weight, because fused optimizers traverse both in memory order.
    layout = torch.channels_last if isinstance(layer, nn.Conv2d) else torch.contiguous_format
    gradients = of_weight.float().contiguous(memory_format=layout), of_bias.float()
    for parameter, gradient in zip(layer.parameters(), gradients, strict=True):
        parameter.grad = gradient


class _SplitBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: Layer, thread: Executor, pending: list[Future[None]], inputs: Tensor) -> Tensor:
        weight = layer.weight.detach().to(inputs.dtype)
        context.saved = layer, thread, pending, inputs, weight
        if isinstance(layer, nn.Linear):
            return nn.functional.linear(inputs, weight, layer.bias)
        return nn.functional.conv2d(inputs, weight, layer.bias, layer.stride)

    @staticmethod
    def backward(context: Any, *outputs: Tensor) -> tuple[None, None, None, Tensor]:
        layer, thread, pending, inputs, weight = context.saved
        pending.append(thread.submit(_set_gradients, layer, inputs, weight, *outputs))
        return None, None, None, _compute_gradients(layer, inputs, weight, outputs[0], of_inputs=True)


def share_backward(torso: nn.Module, thread: Executor) -> None:
    """Have `thread` compute the weights' gradients in all layers but the first. For one forward pass an update."""
    first, *later = (layer for layer in torso.children() if isinstance(layer, Layer))
    pending: list[Future[None]] = []
    for layer in later:
        layer.forward = partial(_SplitBackward.apply, layer, thread, pending)  # type: ignore[method-assign]

    def wait_for_gradients(_: Tensor) -> None:
        while pending:
            pending.pop().result()

    # The last gradient of the pass.
    first.weight.register_post_accumulate_grad_hook(wait_for_gradients)
