import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

from matinee.config import NetworkSettings
from matinee.learner.optimizers import Optimizer

TORCH_OPTIMIZERS = {
    "adam": partial(torch.optim.Adam, betas=(0.6, 0.999), eps=1e-3),
    "sgd": torch.optim.SGD,
}


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_steps_equal_those_of_torchs_classes(name):
    torch.manual_seed(0)
    images, reference_layers = torch.randn(8, 3, 5, 5), nn.ModuleList([nn.Conv2d(3, 4, 2), nn.Conv2d(3, 4, 3)])
    layers = copy.deepcopy(reference_layers).to(memory_format=torch.channels_last)
    optimizer = Optimizer(
        list(layers.parameters()), NetworkSettings(optimizer=name, adam_momentum=0.6, optimizer_epsilon=1e-3)
    )
    reference_optimizer = TORCH_OPTIMIZERS[name](reference_layers.parameters())
    for update in range(9):
        reference_optimizer.param_groups[0]["lr"] = rate = 0.01 / (1 + update)
        optimizer.set_rate(rate)
        for network, step in ((layers, optimizer.step), (reference_layers, reference_optimizer.step)):
            network.zero_grad()
            # Every other update leaves the second layer without a gradient.
            sum(layer(images).square().mean() for layer in network[: 1 + update % 2]).backward()
            step()
    torch.testing.assert_close(layers.state_dict(), reference_layers.state_dict())


def test_rmsprop_adds_its_epsilon_inside_the_square_root():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = Optimizer([weight], NetworkSettings(optimizer="rmsprop", learning_rate=0.1, optimizer_epsilon=0.01))
    for gradient in (2.0, -1.0):
        weight.grad = torch.tensor([gradient])
        optimizer.step()
    # The running means are 0.1 and 0.045, and the running mean squares 0.2 and 0.24.
    steps = 2 / (0.2 - 0.1**2 + 0.01) ** 0.5, -1 / (0.24 - 0.045**2 + 0.01) ** 0.5
    assert weight.item() == pytest.approx(-0.1 * sum(steps))


def test_training_does_not_import_torchs_compiler(tmp_path):
    program = (
        "import sys, matinee;"
        f"matinee.train('CartPole-v1', serial=True, steps=1200, out={str(tmp_path / 'run')!r});"
        "print('torch' in sys.modules, 'torch._dynamo' in sys.modules)"
    )
    stdout = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert stdout.split()[-2:] == ["True", "False"]
