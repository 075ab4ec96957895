"""DQN's network: any torso, and a head that gives Q-values in the units of the rewards."""

from functools import partial

from torch import Tensor, nn

from matinee.agents.dqn.settings import DQNSettings
from matinee.networks.heads import ActionValues, LinearQHead, StreamHead
from matinee.policy.networks import DeepNetwork
from matinee.spaces import Spaces


class QNetwork(DeepNetwork):
    def __init__(self, spaces: Spaces, settings: DQNSettings, torso: nn.Module | None = None) -> None:
        if settings.head == "scalar" and not settings.noisy:
            super().__init__(spaces, settings, torso, lambda size: LinearQHead(size, spaces.actions, settings.dueling))
            return
        build_head = partial(
            StreamHead,
            action_count=spaces.actions,
            hidden_size=settings.hidden,
            dueling=settings.dueling,
            noisy=settings.noisy,
            fraction_count=settings.quantiles if settings.head == "iqn" else 0,
        )
        super().__init__(spaces, settings, torso, build_head, head_has_hidden_layer=True)

    def predict(self, observations: Tensor) -> ActionValues:
        (q, quantiles, fractions), scale = super().predict(observations), self.value_scale
        return ActionValues(q * scale, None if quantiles is None else quantiles * scale, fractions)

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values [B, actions]."""
        return self.predict(observations).q
