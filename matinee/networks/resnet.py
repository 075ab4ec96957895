"""The residual torso of IMPALA (Espeholt et al. 2018), with the options of Beyond The Rainbow (Clark et al. 2025)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from matinee.config import NetworkSettings
from matinee.networks.convolutions import FlattenChannelsLast

STAGE_CHANNELS = (16, 32, 32)
INITIAL_POWER_ITERATIONS = 15


class SpectralConv2d(nn.Conv2d):
    """Divides its weight by the largest singular value (Miyato et al. 2018): one power iteration a training pass.

    Unlike torch's parametrization, it stays in fp32 under autocast, and inference reads the stored singular value.
    """

    left_vector: Tensor
    singular_value: Tensor

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, padding: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=padding)
        self.register_buffer("left_vector", torch.randn(out_channels))
        self.register_buffer("singular_value", torch.ones(()))
        for _ in range(INITIAL_POWER_ITERATIONS):
            self._estimate_singular_value()

    def _estimate_singular_value(self) -> Tensor:
        matrix = self.weight.movedim(1, -1).flatten(1)
        with torch.no_grad():
            right_vector = functional.normalize((matrix * self.left_vector[:, None]).sum(0), dim=0)
        product = (matrix * right_vector).sum(1)
        singular_value = product.norm()
        with torch.no_grad():
            self.left_vector.copy_(product / singular_value)
            self.singular_value.copy_(singular_value)
        return singular_value

    def forward(self, images: Tensor) -> Tensor:
        singular_value = self._estimate_singular_value() if self.training else self.singular_value
        return self._conv_forward(images, self.weight / singular_value, self.bias)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, spectral_norm: bool) -> None:
        super().__init__()
        convolution = SpectralConv2d if spectral_norm else nn.Conv2d
        self.first, self.second = (convolution(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        return images + self.second(self.first(images.relu()).relu_())


class AdaptiveMaxPool(nn.Module):
    """`nn.AdaptiveMaxPool2d`, as maxima over constant windows, which ONNX can export and the compiler can fuse."""

    rows: Tensor
    columns: Tensor

    def __init__(self, sides: list[int], output_side: int) -> None:
        super().__init__()
        self._halves = all(side == 2 * output_side - 1 for side in sides)
        for name, side in zip(("rows", "columns"), sides, strict=True):
            starts = torch.arange(output_side) * side // output_side
            ends = -(torch.arange(1, output_side + 1) * side // -output_side)
            windows = torch.minimum(starts[:, None] + torch.arange(int((ends - starts).max())), ends[:, None] - 1)
            self.register_buffer(name, windows, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self._halves:  # The same windows, in one kernel.
            return functional.max_pool2d(images, 3, 2, 1)
        return images[:, :, self.rows].amax(3)[..., self.columns].amax(4)


def build_resnet(shape: tuple[int, ...], config: NetworkSettings, hidden: int | None) -> nn.Module:
    """Without `hidden`, the torso ends before the linear layer."""
    torso, (channels, *sides) = nn.Sequential(), shape
    for stage_channels in STAGE_CHANNELS:
        filters = stage_channels * config.resnet_width
        torso.extend([nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, 2, 1)])
        torso.extend(ResidualBlock(filters, config.spectral_norm) for _ in range(2))
        channels, sides = filters, [math.ceil(side / 2) for side in sides]
    if config.pooled_size:
        torso.append(AdaptiveMaxPool(sides, config.pooled_size))
        sides = [config.pooled_size] * 2
    torso.extend([nn.ReLU(), FlattenChannelsLast()])
    if hidden:
        torso.append(nn.Linear(channels * math.prod(sides), hidden))
    return torso.to(memory_format=torch.channels_last)
