"""Sample the replay of a live run from another program, which needs neither torch nor Ray.

matinee train CartPole-v1 --out runs/live     # in one terminal
python examples/read_replay.py runs/live      # in another
"""

import sys

import numpy as np

from matinee.replay import attach

if __name__ == "__main__":
    replay = attach(sys.argv[1], n_step=1)
    while not len(replay):
        replay.refresh(wait_seconds=1)
    batch = replay.sample(1000)
    print(f"{len(replay):,} transitions; a batch's observations are {batch.observations.shape}")
    print(f"actions taken: {np.bincount(batch.actions).tolist()}")
    print(f"mean reward {batch.rewards.mean():.3f}; {(batch.discounts == 0).mean():.1%} end an episode")
