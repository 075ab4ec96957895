import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from matinee.agents.dqn import DQNAgent
from matinee.agents.dqn.settings import DQNSettings
from matinee.config import Task
from matinee.networks.resnet import AdaptiveMaxPool, SpectralConv2d
from matinee.run.preflight.resolution import Machine, resolve_config
from matinee.spaces import Part, Spaces

ATARI = Spaces((Part((), (4, 84, 84), "uint8"),), actions=6, stack=4)


def build_q_network(spaces, **settings):
    return DQNAgent().create_network(spaces, DQNSettings(**settings))


def create_pixels(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_the_nature_network_is_the_papers_with_pixels_scaled_once():
    network = build_q_network(ATARI, network="nature", hidden=512, calibrate=False, precision="fp32")
    first, second, third, linear = (layer for layer in network.torso if hasattr(layer, "weight"))
    filters = functional.pixel_shuffle(first.weight, 4)
    assert filters.shape == (32, 4, 8, 8)
    images = create_pixels(3, 4, 84, 84)
    x = functional.conv2d(images / 256, filters, first.bias, stride=4).relu()
    x = functional.conv2d(x, second.weight, second.bias, stride=2).relu()
    x = functional.conv2d(x, third.weight, third.bias).relu()
    assert x.shape == (3, 64, 7, 7)
    expected = network.head(linear(x.permute(0, 2, 3, 1).flatten(1)).relu()).q
    torch.testing.assert_close(network(images), expected)


def test_bf16_gives_nearly_the_values_of_fp32():
    exact, rounded = (build_q_network(ATARI, network="small", precision=name) for name in ("fp32", "bf16"))
    images = create_pixels(8, 4, 84, 84)
    torch.testing.assert_close(rounded.freeze()(images), exact(images), atol=0.005, rtol=0)


@pytest.mark.parametrize("name", ["small", "medium", "nature"])
@pytest.mark.parametrize("shape", [(4, 84, 84), (20, 20), (56, 56, 3), (2, 45, 76), (60, 39, 3), (1, 100, 168)])
def test_at_most_5_percent_of_an_image_side_is_cropped(name, shape):
    network = build_q_network(Spaces((Part((), shape, "uint8"),), 2), network=name, precision="fp32")
    images = create_pixels(32, *shape)
    original_outputs = network(images)
    planes = images.movedim(3, 1) if shape[-1] == 3 else images
    row, column = (math.ceil(0.95 * side) - 1 for side in planes.shape[-2:])
    planes[..., row, column] += 128
    assert not network(images).equal(original_outputs)


@pytest.mark.parametrize("name", ["small", "medium"])
def test_bytes_give_the_values_of_the_same_pixels_as_floats(name):
    network, images = build_q_network(ATARI, network=name, precision="fp32"), create_pixels(3, 4, 84, 84)
    assert network.inputs.shape == (64, 20, 20)
    torch.testing.assert_close(network(images), network(images.float()))


def test_frame_changes_are_the_differences_between_frames_and_the_newest():
    settings = dict(network="small", precision="fp32", calibrate=False)
    on_frames, on_changes = (build_q_network(ATARI, **settings, frame_changes=enabled) for enabled in (False, True))
    images = create_pixels(3, 4, 84, 84).float()
    torch.testing.assert_close(on_changes(images), on_frames(torch.cat([images.diff(dim=1), images[:, 3:]], 1)))


def test_btr_has_the_published_networks_parameters():
    def count_conv_parameters(inputs, outputs):
        return 9 * inputs * outputs + outputs

    stages = sum(
        count_conv_parameters(inputs, outputs) + 4 * count_conv_parameters(outputs, outputs)
        for inputs, outputs in [(4, 32), (32, 64), (64, 64)]
    )
    feature_count = 64 * 6 * 6
    # A noisy layer has a deviation for each weight and bias.
    streams = sum(2 * (feature_count * 512 + 512 + 512 * outputs + outputs) for outputs in (1, 18))
    config = resolve_config({"preset": "btr"}, Task(images=True, atari=True), Machine())
    network = DQNAgent().create_network(Spaces((Part((), (4, 84, 84), "uint8"),), 18, stack=4), config)
    assert sum(map(torch.numel, network.parameters())) == stages + (64 * feature_count + feature_count) + streams


@pytest.mark.parametrize(("sides", "output_side"), [([11, 11], 6), ([8, 13], 6), ([3, 4], 6), ([7, 7], 1)])
def test_adaptive_pooling_equals_torchs(sides, output_side):
    images = torch.randn(2, 3, *sides, generator=torch.Generator().manual_seed(0))
    assert AdaptiveMaxPool(sides, output_side)(images).equal(nn.AdaptiveMaxPool2d(output_side)(images))


def test_spectral_normalization_has_the_value_and_the_gradient_of_the_exact_singular_value():
    torch.manual_seed(0)
    layer, images = SpectralConv2d(3, 4, 3, padding=1), torch.randn(2, 3, 5, 5)
    for _ in range(300):
        actual = layer(images)
    normalized = layer.weight / torch.linalg.matrix_norm(layer.weight.flatten(1), 2)
    expected = nn.functional.conv2d(images, normalized, layer.bias, padding=1)
    gradients = [torch.autograd.grad(outputs.square().sum(), layer.weight) for outputs in (actual, expected)]
    torch.testing.assert_close(
        (actual, layer.eval()(images), gradients[0]), (expected, expected, gradients[1]), atol=1e-4, rtol=1e-4
    )
