"""SOAP (Vyas et al. 2024): Adam, on each weight matrix's gradient as seen in the eigenbases of its covariances.

A layer's inputs are correlated. Adam scales each weight separately, so its steps add up along the dominant direction
and make the outputs oscillate, while other directions converge slowly. In the eigenbases each has its own step size.
"""

import torch
from torch import Tensor, nn

from matinee.config import NetworkSettings
from matinee.learner.optimizers import Optimizer

MAX_PRECONDITIONED_SIZE = 1024
"""A longer axis is not preconditioned, since its eigendecomposition would take longer than the updates."""
COVARIANCE_PERIOD, COVARIANCE_STEP_SIZE = 2, 0.02
BASIS_PERIOD = 20


def _as_matrix(weight: Tensor) -> Tensor:
    """[outputs, inputs], with a convolution's inputs in channels-last order, which avoids a copy."""
    return weight.movedim(1, -1).flatten(1)


class Preconditioner(nn.Module):
    """For the row axis of a matrix."""

    covariance: Tensor
    basis: Tensor

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("covariance", torch.zeros(size, size, device=device))
        self.register_buffer("basis", torch.eye(size, device=device))

    def update_basis(self, mean: Tensor, mean_square: Tensor) -> None:
        """Recompute the covariance's eigenbasis, and rotate Adam's moments into it."""
        # Normalized and regularized, because eigh may not converge on the zeros that dead units leave.
        scaled = self.covariance / (self.covariance.trace() + 1e-30)
        scaled.diagonal().add_(1e-9)
        try:
            basis = torch.linalg.eigh(scaled).eigenvectors
        except torch.linalg.LinAlgError:
            return  # Any basis is valid. If the cause is a NaN, the learner reports that.
        change = basis.T @ self.basis
        self.basis.copy_(basis)
        mean.copy_(change @ mean)
        mean_square.copy_(change.square() @ mean_square)


class MatrixState(nn.Module):
    step: Tensor
    """What Adam is given in place of the weight. It starts each update at zero, and so ends as the step."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        shape = _as_matrix(weight).shape
        self.register_buffer("step", weight.new_zeros(shape), persistent=False)
        self.rows, self.columns = (
            Preconditioner(size, weight.device) if size <= MAX_PRECONDITIONED_SIZE else None for size in shape
        )

    def rotate_to_eigenbases(self, matrix: Tensor) -> Tensor:
        matrix = self.rows.basis.T @ matrix if self.rows else matrix
        return matrix @ self.columns.basis if self.columns else matrix.contiguous()

    def rotate_from_eigenbases(self, matrix: Tensor) -> Tensor:
        matrix = self.rows.basis @ matrix if self.rows else matrix
        return matrix @ self.columns.basis.T if self.columns else matrix

    def update_covariances(self, gradient: Tensor) -> None:
        for side, matrix in ((self.rows, gradient), (self.columns, gradient.T)):
            if side:
                side.covariance.addmm_(matrix, matrix.T, beta=1 - COVARIANCE_STEP_SIZE, alpha=COVARIANCE_STEP_SIZE)

    def update_basis(self, mean: Tensor, mean_square: Tensor) -> None:
        if self.rows:
            self.rows.update_basis(mean, mean_square)
        if self.columns:
            self.columns.update_basis(mean.T, mean_square.T)


class Soap(Optimizer):
    """Adam updates each matrix's `step` in place of its weight, and vectors as they are."""

    square_decay = 0.99

    def __init__(self, parameters: list[Tensor], config: NetworkSettings) -> None:
        pairs = [(parameter, MatrixState(parameter)) for parameter in parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        super().__init__([*(matrix.step for _, matrix in pairs), *vectors], config)
        self._pairs, self.matrices = pairs, nn.ModuleList(matrix for _, matrix in pairs)

    @torch.no_grad()
    def step(self) -> None:
        for weight, matrix in self._pairs:
            matrix.step.zero_()
            matrix.step.grad = None if weight.grad is None else matrix.rotate_to_eigenbases(_as_matrix(weight.grad))
        super().step()
        for weight, matrix in self._pairs:
            inputs_last = weight.movedim(1, -1)
            inputs_last += matrix.rotate_from_eigenbases(matrix.step).view(inputs_last.shape)

    @torch.no_grad()
    def after_update(self, updates: int) -> None:
        """Outside any CUDA graph, because eigh waits for the device."""
        if updates % COVARIANCE_PERIOD:
            return
        for (weight, matrix), (_, moments) in zip(self._pairs, self._moments, strict=False):
            if weight.grad is not None:
                matrix.update_covariances(_as_matrix(weight.grad))
                if updates % BASIS_PERIOD == 0:
                    matrix.update_basis(moments.mean, moments.mean_square)
