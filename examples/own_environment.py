"""Train on an environment of your own, with an action mask.

As a script it gives Matinee the class. The command line finds it by its id:

    matinee train examples.own_environment:Nim-v0 --steps 20000
"""

from typing import Any

import gymnasium
import numpy as np

import matinee

STICKS = 21
MOST_TAKEN = 3


class Nim(gymnasium.Env):
    """Take 1 to 3 sticks in turn with a perfect opponent. Whoever takes the last one wins."""

    observation_space = gymnasium.spaces.Discrete(STICKS + 1)
    action_space = gymnasium.spaces.Discrete(MOST_TAKEN, start=1)

    def _info(self) -> dict[str, Any]:
        return {"action_mask": np.arange(1, MOST_TAKEN + 1) <= self.sticks}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        # Only piles from which the first player can win.
        self.sticks = int(self.np_random.choice([pile for pile in range(STICKS + 1) if pile % (MOST_TAKEN + 1)]))
        return self.sticks, self._info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if action > self.sticks:
            raise ValueError(f"cannot take {action} of {self.sticks} sticks")
        self.sticks -= action
        if self.sticks == 0:
            return 0, 1.0, True, False, self._info()
        self.sticks -= self.sticks % (MOST_TAKEN + 1) or 1
        lost = self.sticks == 0
        return self.sticks, -1.0 if lost else 0.0, lost, False, self._info()


gymnasium.register("Nim-v0", Nim)

if __name__ == "__main__":
    policy, history = matinee.train(Nim, steps=20_000, serial=True)
    print("From piles of 5, 10 and 15 it takes", [policy.act(pile) for pile in (5, 10, 15)])
    print(matinee.evaluate(history.folder, env=Nim, episodes=50))
