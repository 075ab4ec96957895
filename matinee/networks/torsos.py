"""Select the input layer and the torso that the settings name."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from matinee.config import NetworkSettings
from matinee.config.groups import IMAGE_NETWORKS
from matinee.errors import InputError
from matinee.networks.convolutions import build_convolutions, fit_side
from matinee.networks.inputs import ImageInput, VectorInput
from matinee.networks.resnet import build_resnet
from matinee.spaces import Spaces


class Torso(NamedTuple):
    inputs: ImageInput | VectorInput
    layers: nn.Module
    activation: nn.Module
    """Follows `layers`, in fp32."""


@contextmanager
def set_evaluation_mode(training_modules: list[nn.Module]) -> Iterator[None]:
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


def build_torso(spaces: Spaces, settings: NetworkSettings, custom: nn.Module | None, hidden: int | None) -> Torso:
    """`hidden` is the width of the last linear layer. With None, a built-in torso ends before that layer."""
    inputs: ImageInput | VectorInput
    if settings.network == "resnet":
        inputs = ImageInput(spaces, 1, settings.calibrate)
        return Torso(inputs, build_resnet(inputs.shape, settings, hidden), nn.ReLU())
    if settings.network in IMAGE_NETWORKS:
        patch = 4 if min(spaces.image_sides) >= 40 else 2
        inputs = ImageInput(spaces, patch, settings.calibrate, partial(fit_side, settings.network))
        frame_count = spaces.stack if settings.frame_changes else 1
        layers = build_convolutions(settings.network, inputs.shape, hidden, frame_count)
        if settings.network == "nature" or hidden is None:
            return Torso(inputs, layers, nn.ReLU())
        return Torso(inputs, layers, nn.Sequential(nn.LayerNorm(hidden), nn.ReLU()))
    if custom is not None:
        inputs = ImageInput(spaces, 1, settings.calibrate) if spaces.images else VectorInput(spaces)
        layers = copy.deepcopy(custom).float()
        # A loaded policy's torso is in evaluation mode. In one that is not, each layer keeps its own mode.
        return Torso(inputs, layers if custom.training else layers.train(), nn.Identity())
    if settings.network == "custom":
        raise InputError("this run has a network of your own: give the same module as network=... in Python")
    inputs = VectorInput(spaces)
    mlp = nn.Sequential(nn.Linear(inputs.shape[0], settings.hidden), nn.ReLU(inplace=True))
    if hidden:
        mlp.extend([nn.Linear(hidden, hidden), nn.ReLU(inplace=True)])
    return Torso(inputs, mlp, nn.Identity())


def count_features(layers: nn.Module, input_shape: tuple[int, ...]) -> int:
    try:
        # These zeros must not enter any running statistic.
        with torch.no_grad(), set_evaluation_mode([module for module in layers.modules() if module.training]):
            _, feature_count = layers(torch.zeros(2, *input_shape)).shape
    except (RuntimeError, ValueError, AttributeError) as error:
        shape = ("B", *input_shape)
        raise InputError(f"the network must turn floats of shape {shape} into (B, features): {error}") from None
    return feature_count
