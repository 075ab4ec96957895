"""Networks: what the learner trains and broadcasts, and what a policy runs."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from matinee import hardware
from matinee.config import NetworkSettings
from matinee.config.groups import IMAGE_NETWORKS
from matinee.errors import InputError
from matinee.networks.heads import PolicyValueHead, Stochastic
from matinee.networks.inputs import ImageInput
from matinee.networks.resnet import SpectralConv2d
from matinee.networks.torsos import build_torso, count_features
from matinee.spaces import Spaces

IMAGE_LOGIT_SCALE = 0.5
"""Lowers the effective learning rate of the policy's last layer, so that the layers before it can have a high one."""


def serialize_tensors(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: value.cpu().contiguous() for name, value in tensors.items()})


class Network(nn.Module):
    """`forward` takes a batch of encoded observations, and returns a tensor or a tuple of tensors."""

    needs_calibration = False
    """Whether the learner calls `calibrate` before its first update."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces

    def get_device(self) -> torch.device:
        return next(chain(self.buffers(), self.parameters())).device

    def move_to_device(self, device: torch.device, precision: str) -> Self:
        return self.to(device)

    def calibrate(self, observations: Tensor, rewards: Tensor) -> None:
        """Set normalization statistics from typical observations and rewards."""

    def freeze(self) -> Self:
        """Make this a copy for inference only, such as a target network."""
        return self.requires_grad_(False).prepare_inference()

    def prepare_inference(self) -> Self:
        return self.eval()

    def set_noise(self, enabled: bool) -> Self:
        """Whether each forward pass samples weight noise and quantile fractions, as it does initially."""
        for module in self.modules():
            if isinstance(module, Stochastic):
                module.noise_enabled = enabled
        return self

    def to_bytes(self) -> bytes:
        return serialize_tensors(self.state_dict())

    def load_bytes(self, data: bytes) -> None:
        try:
            self.load_state_dict(safetensors.torch.load(data))
        except RuntimeError as error:
            if "CUDA" in str(error):
                raise
            raise InputError(f"the checkpoint does not fit this network: {error}") from None


class DeepNetwork(Network):
    """An input layer, a torso that may run in bf16, and a head in fp32."""

    value_scale: Tensor
    """The size of a typical reward. A head that predicts values in this unit suits any rewards at one learning rate."""

    def __init__(
        self,
        spaces: Spaces,
        settings: NetworkSettings,
        torso: nn.Module | None,
        build_head: Callable[[int], nn.Module],
        head_has_hidden_layer: bool = False,
    ) -> None:
        """`torso` replaces the one that `settings.network` names, and `build_head` is given the number of features.

        With `head_has_hidden_layer`, the torso ends before its last linear layer, and the head runs under autocast.
        """
        super().__init__(spaces)
        self.needs_calibration, self.bf16 = settings.calibrate, False
        self._is_convolutional, self._is_custom = settings.network in IMAGE_NETWORKS, torso is not None
        self._head_has_hidden_layer = head_has_hidden_layer
        parts = build_torso(spaces, settings, torso, None if head_has_hidden_layer else settings.hidden)
        # The order of these attributes is that of the optimizer's state in checkpoints.
        self.norm, self.inputs, self.torso = parts.activation, parts.inputs, parts.layers
        self.register_buffer("value_scale", torch.ones(()))
        self.head = build_head(count_features(self.torso, self.inputs.shape))

    def move_to_device(self, device: torch.device, precision: str) -> Self:
        cuda_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        is_native = cuda_bf16 or (device.type == "cpu" and hardware.has_native_bf16())
        takes_images = isinstance(self.inputs, ImageInput)
        is_requested = precision == "bf16" and (takes_images or self._is_custom)
        self.bf16 = is_requested or (precision == "auto" and is_native and takes_images)
        return self.to(device)

    def prepare_inference(self) -> Self:
        for layer in self.torso.modules() if self.bf16 and self._is_convolutional else ():
            # A singular value in bf16 would rescale the layer by up to 0.4%.
            if isinstance(layer, nn.Conv2d | nn.Linear) and not isinstance(layer, SpectralConv2d):
                layer.bfloat16()
        return super().prepare_inference()

    def predict(self, observations: Tensor) -> Any:
        """The head's outputs."""
        device_type = observations.device.type
        with torch.autocast(device_type, torch.bfloat16, cache_enabled=False) if self.bf16 else nullcontext():
            is_bf16_input = self.bf16 and self._is_convolutional
            features = self.torso(self.inputs(observations, bf16=True) if is_bf16_input else self.inputs(observations))
            if self._head_has_hidden_layer:
                return self.head(features)
        return self.head(self.norm(features.float()))

    def forward(self, observations: Tensor) -> Any:
        """What the policy acts on, and what ONNX exports."""
        return self.predict(observations)

    def calibrate(self, observations: Tensor, rewards: Tensor) -> None:
        self.inputs.calibrate(observations)
        self.value_scale.copy_(rewards.square().mean().sqrt().clamp(min=1))


class PolicyNetwork(DeepNetwork):
    """`predict` gives logits, and state values in units of `value_scale`."""

    def __init__(self, spaces: Spaces, settings: NetworkSettings, torso: nn.Module | None = None) -> None:
        logit_scale = IMAGE_LOGIT_SCALE if settings.network in IMAGE_NETWORKS else 1
        super().__init__(spaces, settings, torso, lambda size: PolicyValueHead(size, spaces.actions, logit_scale))

    def forward(self, observations: Tensor) -> Tensor:
        """Logits [B, actions]."""
        return self.predict(observations).logits
