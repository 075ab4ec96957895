import pytest
import torch
from torch import nn

from matinee.config import NetworkSettings
from matinee.learner import soap


class SoapTrainer:
    def __init__(self, layer, learning_rate=0.01):
        config = NetworkSettings(optimizer="soap", learning_rate=learning_rate, adam_momentum=0.7)
        self.layer, self.soap, self.updates = layer, soap.Soap(list(layer.parameters()), config), 0

    def update(self, loss):
        self.layer.zero_grad()
        loss.backward()
        self.soap.step()
        self.updates += 1
        self.soap.after_update(self.updates)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("max_preconditioned_size", [0, 5, 100])
def test_soap_equals_adam_until_the_first_basis_update(monkeypatch, layout, max_preconditioned_size):
    monkeypatch.setattr(soap, "MAX_PRECONDITIONED_SIZE", max_preconditioned_size)
    torch.manual_seed(0)
    images, reference = torch.randn(8, 3, 5, 5), nn.Conv2d(3, 4, (2, 3))
    layer = nn.Conv2d(3, 4, (2, 3)).to(memory_format=layout)
    layer.load_state_dict(reference.state_dict())
    trainer, adam = SoapTrainer(layer), torch.optim.Adam(reference.parameters(), 0.01, (0.7, 0.99))
    for _ in range(soap.BASIS_PERIOD):
        trainer.update(layer(images).square().mean())
        adam.zero_grad()
        reference(images).square().mean().backward()
        adam.step()
    torch.testing.assert_close(layer.state_dict(), reference.state_dict())


def test_soap_converges_faster_than_adam_on_correlated_inputs(monkeypatch):
    def compute_final_error():
        torch.manual_seed(0)
        inputs = torch.randn(256, 1) + 0.03 * torch.randn(256, 16)
        targets, trainer = inputs @ torch.randn(16, 4) * 0.3, SoapTrainer(nn.Linear(16, 4, bias=False))
        for _ in range(1200):
            trainer.update((trainer.layer(inputs) - targets).square().mean())
        return torch.linalg.matrix_norm(trainer.layer.weight.T - torch.linalg.lstsq(inputs, targets).solution).item()

    preconditioned_error = compute_final_error()
    monkeypatch.setattr(soap, "MAX_PRECONDITIONED_SIZE", 0)
    assert preconditioned_error < compute_final_error() / 5


def test_a_basis_update_preserves_the_momentum_and_the_total_variance():
    torch.manual_seed(0)
    matrix, mean, mean_square = soap.MatrixState(torch.zeros(3, 5)), torch.randn(3, 5), torch.rand(3, 5)
    momentum, variance = mean.clone(), mean_square.sum()
    for _ in range(2):
        matrix.update_covariances(torch.randn(3, 5))
        matrix.update_basis(mean, mean_square)
    assert not torch.allclose(mean, momentum)
    torch.testing.assert_close((matrix.rotate_from_eigenbases(mean), mean_square.sum()), (momentum, variance))


def test_weights_without_a_gradient_or_with_a_zero_one_are_unchanged():
    layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
    trainer, initial_state = SoapTrainer(layers), {name: value.clone() for name, value in layers.state_dict().items()}
    for _ in range(soap.BASIS_PERIOD + 1):
        trainer.update(layers[0](torch.ones(3)).sum() * 0)
    torch.testing.assert_close(layers.state_dict(), initial_state, atol=0, rtol=0)
