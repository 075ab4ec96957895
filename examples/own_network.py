"""Train a torch module of your own. Matinee scales its inputs, and puts the output layer on its features."""

from torch import Tensor, nn

import matinee


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int = 64) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, observations: Tensor) -> Tensor:
        """[B, inputs] to [B, width]."""
        features = self.first(observations)
        return (features + self.block(features)).relu()


if __name__ == "__main__":
    policy, history = matinee.train("CartPole-v1", network=Residual(4), steps=30_000, serial=True)
    # A checkpoint holds weights and no code, so whatever opens it needs the module again.
    print(matinee.evaluate(history.folder, network=Residual(4)))
