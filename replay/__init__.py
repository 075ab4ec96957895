"""The replay: segments in a store, and samplers over them. Imports neither torch nor Ray."""

from matinee.replay.attach import attach
from matinee.replay.batches import Batch, Trajectories
from matinee.replay.sampler import Sampler
from matinee.replay.spec import ArraySpec, DataSpec, Episodes, Transitions

__all__ = ["ArraySpec", "Batch", "DataSpec", "Episodes", "Sampler", "Trajectories", "Transitions", "attach"]
