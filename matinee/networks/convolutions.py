"""The torsos for images, whose input is patches of pixels rearranged into channels (space-to-depth)."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Layer(NamedTuple):
    filters: int
    """0 is max pooling."""
    size: int
    stride: int = 1
    padding: int = 0


LAYERS = {
    "small": (Layer(16, 1), Layer(32, 4, 2), Layer(32, 3, 2)),
    "medium": (Layer(16, 1), Layer(32, 3), Layer(0, 2, 2), Layer(48, 3, padding=1), Layer(0, 3, 2)),
    # The paper's 8 x 8 of stride 4 is 2 x 2 patches.
    "nature": (Layer(32, 2), Layer(64, 4, 2), Layer(64, 3)),
}
MAX_CROPPED_FRACTION = 0.05


def _compute_output_side(network: str, side: int) -> int:
    for layer in LAYERS[network]:
        side = (side + 2 * layer.padding - layer.size) // layer.stride + 1
    return side


def fit_side(network: str, side: int) -> int:
    """A side that the strides divide. A remainder over `MAX_CROPPED_FRACTION` is padded, not cropped."""
    sides = itertools.count(math.ceil(side * (1 - MAX_CROPPED_FRACTION)))
    exact = (
        fit for fit in sides if _compute_output_side(network, fit) > max(_compute_output_side(network, fit - 1), 0)
    )
    return next(fit for fit in exact if _compute_output_side(network, fit) >= _compute_output_side(network, side))


class Pointwise(nn.Linear):
    """A convolution of size 1, and its ReLU. Its input is the newest of `frames`, and their differences.

    Folding the differences into the weights costs far less than computing them on the images.
    """

    signs: Tensor

    def __init__(self, channels: int, filters: int, frames: int) -> None:
        super().__init__(channels, filters)
        self._frame_channels = channels // frames
        signs = torch.ones(channels)
        signs[: -self._frame_channels] = -1
        self.register_buffer("signs", signs, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if (frame := self._frame_channels) < self.in_features:
            # A frame has the sign + in the difference before it, and - in the difference after it.
            weight = nn.functional.pad(weight, (frame, -frame)).addcmul(weight, self.signs)
        # Each is the faster kernel for its dtype.
        if images.dtype == torch.bfloat16:
            return nn.functional.conv2d(images, weight[:, :, None, None], self.bias).relu_()
        patches = images.permute(0, 2, 3, 1)
        outputs = nn.functional.linear(patches.flatten(0, 2), weight, self.bias).relu_()
        return outputs.view(*patches.shape[:3], self.out_features).permute(0, 3, 1, 2)


class FlattenChannelsLast(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1).flatten(1)


def build_convolutions(network: str, shape: tuple[int, ...], hidden: int | None, frames: int) -> nn.Module:
    """Without `hidden`, the torso ends before the linear layer."""
    torso, (channels, *sides) = nn.Sequential(), shape
    for filters, size, stride, padding in LAYERS[network]:
        if not filters:
            # Before the ReLU, which gives the same result from a quarter of the elements.
            torso.insert(len(torso) - 1, nn.MaxPool2d(size, stride))
        elif size == 1:
            torso.append(Pointwise(channels, filters, frames))
        else:
            torso.extend([nn.Conv2d(channels, filters, size, stride, padding), nn.ReLU(inplace=True)])
        channels = filters or channels
    width = channels * math.prod(_compute_output_side(network, side) for side in sides)
    torso.append(FlattenChannelsLast())
    if hidden:
        torso.append(nn.Linear(width, hidden))
    # Centred pixels are mostly zero, so random biases would dominate the signal.
    for layer in torso:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)
    return torso.to(memory_format=torch.channels_last)
