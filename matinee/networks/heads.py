"""Heads: modules from a torso's features [B, F] to a named tuple of outputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

INITIAL_NOISE_SCALE = 0.5
COSINE_COUNT = 64


class ActionValues(NamedTuple):
    q: Tensor
    """[B, actions]"""
    quantiles: Tensor | None = None
    """[B, actions, N], whose mean is `q`."""
    fractions: Tensor | None = None
    """[B, N]"""


class PolicyOutputs(NamedTuple):
    logits: Tensor
    """[B, actions]"""
    values: Tensor
    """[B]"""


class LinearQHead(nn.Linear):
    """Output 0 is the state's value, which only `dueling` (Wang et al. 2016) uses."""

    def __init__(self, feature_count: int, action_count: int, dueling: bool) -> None:
        super().__init__(feature_count, action_count + 1)
        self._dueling = dueling
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.mul_(0.1)

    def forward(self, features: Tensor) -> ActionValues:  # type: ignore[override]
        outputs = super().forward(features)
        q = outputs[:, 1:]
        return ActionValues(q + (outputs[:, :1] - q.mean(1, keepdim=True)) if self._dueling else q)


class PolicyValueHead(nn.Linear):
    """Starts as the uniform policy, so that the first steps are on-policy whatever calibration then changes."""

    def __init__(self, feature_count: int, action_count: int, logit_scale: float = 1) -> None:
        super().__init__(feature_count, action_count + 1)
        self._logit_scale = logit_scale
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> PolicyOutputs:  # type: ignore[override]
        outputs = super().forward(features)
        logits = outputs[:, 1:]
        return PolicyOutputs(logits if self._logit_scale == 1 else logits * self._logit_scale, outputs[:, 0])


class Stochastic(nn.Module):
    """Draws random numbers in each forward pass while `noise_enabled`, whatever its training mode."""

    noise_enabled = True


class NoisyLinear(nn.Linear, Stochastic):
    """One sample of factorized Gaussian noise serves the whole batch (Fortunato et al. 2018)."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        scale = INITIAL_NOISE_SCALE / math.sqrt(in_features)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, scale))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, scale))

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.noise_enabled:
            return super().forward(inputs)
        noise = torch.randn(self.in_features + self.out_features, device=inputs.device)
        input_noise, output_noise = (noise.sign() * noise.abs().sqrt()).split([self.in_features, self.out_features])
        weight = self.weight + self.weight_sigma * output_noise[:, None] * input_noise
        return functional.linear(inputs, weight, self.bias + self.bias_sigma * output_noise)


class QuantileEmbedding(Stochastic):
    """Samples fractions uniformly (Dabney et al. 2018). With noise disabled it takes equal intervals' midpoints."""

    frequencies: Tensor
    midpoints: Tensor

    def __init__(self, feature_count: int, fraction_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(COSINE_COUNT, feature_count)
        self.register_buffer("frequencies", math.pi * torch.arange(COSINE_COUNT), persistent=False)
        self.register_buffer("midpoints", (torch.arange(fraction_count) + 0.5) / fraction_count, persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """From features [B, F]: features for each fraction [B, N, F], and the fractions [B, N]."""
        shape = features.shape[0], len(self.midpoints)
        fractions = torch.rand(shape, device=features.device) if self.noise_enabled else self.midpoints.expand(shape)
        embedding = self.linear((fractions[:, :, None] * self.frequencies).cos()).relu()
        return features[:, None] * embedding, fractions


class Stream(nn.Module):
    """A hidden layer that follows autocast, and an output layer in fp32."""

    def __init__(self, feature_count: int, output_count: int, hidden_size: int, noisy: bool) -> None:
        super().__init__()
        linear = NoisyLinear if noisy else nn.Linear
        self.hidden, self.output = linear(feature_count, hidden_size), linear(hidden_size, output_count)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.hidden(features).relu()
        if hidden.dtype == torch.float32:
            return self.output(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            return self.output(hidden.float())


class StreamHead(nn.Module):
    """A stream for the actions, and with `dueling` another for the state. `fraction_count` > 0 makes it IQN's head.

    It holds the last hidden layer, because noise and quantile fractions enter before that layer.
    """

    def __init__(
        self, feature_count: int, action_count: int, hidden_size: int, dueling: bool, noisy: bool, fraction_count: int
    ) -> None:
        super().__init__()
        self.embedding = QuantileEmbedding(feature_count, fraction_count) if fraction_count else None
        self.actions = Stream(feature_count, action_count, hidden_size, noisy)
        self.state = Stream(feature_count, 1, hidden_size, noisy) if dueling else None

    def forward(self, features: Tensor) -> ActionValues:
        features, fractions = self.embedding(features) if self.embedding else (features[:, None], None)
        values = self.actions(features)
        if self.state:
            values = values + (self.state(features) - values.mean(2, keepdim=True))
        return ActionValues(values.mean(1), None if fractions is None else values.transpose(1, 2), fractions)
