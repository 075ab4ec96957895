"""The first layer of every network: encoded observations in, well-scaled floats out."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from matinee.spaces import Spaces

CENTRED_PIXEL_GAIN = 4
MAX_DECLARED_RANGE = 2**16
"""Wider bounds stand for an unbounded space."""
MAX_UNSCALED_DEVIATION_RATIO = 10


class ImageInput(nn.Module):
    """Images [B, channels x patch², height / patch, width / patch]: each patch of pixels becomes channels.

    A convolution of stride `patch` on pixels is one of stride 1 on these, and that runs about twice as fast.
    `fit_side` may crop or pad the bottom and the right, to another number of patches.
    """

    offset: Tensor
    gain: Tensor
    """One for all bytes, or one for each element of a float image."""
    word_order: Tensor

    def __init__(self, spaces: Spaces, patch: int, centred: bool, fit_side: Callable[[int], int] = int) -> None:
        super().__init__()
        self.patch, self.channels_last = patch, spaces.channels_last
        height, width = spaces.image_sides
        channels = math.prod(spaces.shape) // (height * width)
        self.image_shape = channels, height, width
        rows, columns = (fit_side(math.ceil(side / patch)) for side in (height, width))
        self.shape, self.padding = (
            (channels * patch**2, rows, columns),
            (columns * patch - width, rows * patch - height),
        )
        pixel_range = spaces.pixel_range if centred or spaces.pixel_range <= MAX_DECLARED_RANGE else 1
        # Bytes and a power of two are exact in bf16, so it can do without a pass through fp32.
        pixel_range = 2.0 ** round(math.log2(pixel_range)) if patch > 1 else pixel_range
        gain_shape = () if spaces.dtype == "uint8" else (rows, columns, self.shape[0])
        self.register_buffer("gain", torch.full(gain_shape, (CENTRED_PIXEL_GAIN if centred else 1) / pixel_range))
        self.register_buffer("offset", torch.zeros(rows, columns, self.shape[0]))
        self.in_words = patch == 4 and not self.channels_last and width % 4 == 0 and max(self.padding) <= 0
        if self.in_words:
            words = torch.arange(channels * height * width // 4).view(channels, height, -1)[:, : 4 * rows, :columns]
            order = words.unflatten(1, (rows, 4)).permute(1, 3, 0, 2).flatten()
            self.register_buffer("word_order", order.int(), persistent=False)

    def _extract_patches(self, images: Tensor) -> Tensor:
        depth, rows, columns = self.shape
        if self.in_words and images.dtype == torch.uint8 and not torch.compiler.is_compiling():
            # Move four pixels at once, as the bits of a float, which is the type with a vectorized gather.
            words = images.reshape(images.shape[0], -1).view(torch.float32).index_select(1, self.word_order)
            return words.view(torch.uint8).view(-1, rows, columns, depth)
        images = (images.movedim(-1, -3) if self.channels_last else images).reshape(-1, *self.image_shape)
        if any(self.padding):
            images = nn.functional.pad(images, (0, self.padding[0], 0, self.padding[1]))
        patches = images.reshape(-1, self.image_shape[0], rows, self.patch, columns, self.patch)
        return patches.permute(0, 2, 4, 1, 3, 5).reshape(-1, rows, columns, depth)

    def forward(self, images: Tensor, bf16: bool = False) -> Tensor:
        dtype = torch.bfloat16 if bf16 and images.dtype == torch.uint8 else torch.float32
        pixels = self._extract_patches(images).to(dtype, copy=True)
        if torch.compiler.is_compiling():
            return (self.offset.to(dtype) + pixels * self.gain.to(dtype)).permute(0, 3, 1, 2)
        return torch.addcmul(self.offset.to(dtype), pixels, self.gain.to(dtype), out=pixels).permute(0, 3, 1, 2)

    def calibrate(self, images: Tensor) -> None:
        """Scale by the range of the data, and subtract each pixel's mean, which removes the static background."""
        pixels = self._extract_patches(images).float()
        mean = pixels.mean(0)
        if images.dtype == torch.uint8:
            value_range = (images.max() - images.min()).float()
            self.gain.copy_(CENTRED_PIXEL_GAIN / torch.where(value_range > 0, value_range, 256).log2().ceil().exp2())
            self.offset.copy_((mean * -self.gain).bfloat16())
            return
        # The typical range of the elements that vary. Those on a far larger scale are standardized instead.
        ranges = pixels.amax(0) - pixels.amin(0)
        typical_range = ranges.where(ranges > 0, torch.nan).nanmedian().nan_to_num(float(pixels.abs().max()) or 1)
        deviations = (pixels - mean).square().mean(0).sqrt()
        gain = CENTRED_PIXEL_GAIN / typical_range
        self.gain.copy_(torch.where(deviations > typical_range, 1 / deviations, gain))
        self.offset.copy_(mean * -self.gain)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        state.setdefault(f"{prefix}gain", self.gain)  # Format 1 took it from the declared bounds.
        super()._load_from_state_dict(state, prefix, *arguments)


class VectorInput(nn.Module):
    """Numbers as they are, scaled down if they are large, followed by a one-hot code for each discrete element."""

    mean: Tensor
    scale: Tensor
    numbers: Tensor
    indices: Tensor
    code_offsets: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        discrete = torch.tensor([bool(part.classes) for part in spaces.parts for _ in range(math.prod(part.shape))])
        classes = torch.tensor(spaces.classes, dtype=torch.int64)
        self.code_width = sum(spaces.classes)
        self.register_buffer("numbers", (~discrete).nonzero()[:, 0], persistent=False)
        self.register_buffer("indices", discrete.nonzero()[:, 0], persistent=False)
        offsets = classes.cumsum(0) - classes - torch.tensor(spaces.starts, dtype=torch.int64)
        self.register_buffer("code_offsets", offsets, persistent=False)
        self.register_buffer("mean", torch.zeros(len(self.numbers)))
        self.register_buffer("scale", torch.ones(len(self.numbers)))
        self.shape = (len(self.numbers) + self.code_width,)

    def forward(self, observations: Tensor) -> Tensor:
        rows = observations.reshape(observations.shape[0], -1).float()
        if not self.code_width:
            return (rows - self.mean) * self.scale
        code_indices = rows[:, self.indices].long() + self.code_offsets
        codes = rows.new_zeros(rows.shape[0], self.code_width).scatter(1, code_indices, 1.0)
        return torch.cat([(rows[:, self.numbers] - self.mean) * self.scale, codes], 1) if len(self.numbers) else codes

    def calibrate(self, observations: Tensor) -> None:
        numbers = observations.flatten(1).float()[:, self.numbers]
        self.mean.copy_(numbers.mean(0))
        # Not around the mean, whose rounding error would make a constant seem to vary.
        deviations = (numbers - numbers[:1]).std(0, correction=0) if len(self.numbers) else self.scale
        # A random policy visits only a small part of the state space, so inputs are scaled up only if all are tiny.
        floor = min(MAX_UNSCALED_DEVIATION_RATIO * float(deviations.max()), 1) if len(deviations) else 1
        self.scale.copy_(1 / deviations.clamp(min=floor or 1))
