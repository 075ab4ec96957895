"""What an agent declares about its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from matinee.config import ReplaySettings
from matinee.errors import InputError

MAX_EXTRAS = 32
SEGMENT_FIELDS = ("positions", "actions", "rewards", "ends", "own", "blocks", "frame_count", "masks", "version")


@dataclass(frozen=True)
class ArraySpec:
    """Of one step's value."""

    shape: tuple[int, ...] = ()
    dtype: str = "float32"


@dataclass(frozen=True)
class Transitions:
    """The learner gets a `Batch`, whose rewards are sums over `n_step` steps."""

    n_step: int = 1
    dtype: Literal["float32", "float64"] = "float32"
    """Of rewards and discounts."""

    @property
    def lookahead(self) -> int:
        """The steps after a segment's own that its returns need."""
        return self.n_step - 1


@dataclass(frozen=True)
class Episodes:
    """The learner gets `Trajectories`, with Monte Carlo returns."""

    horizon: int = 0
    """Returns are truncated this many steps after their segment. With 0, a segment holds whole episodes."""

    @property
    def lookahead(self) -> int:
        return self.horizon


@dataclass(frozen=True)
class DataSpec:
    item: Transitions | Episodes
    replay: ReplaySettings | None = None
    """Steps are sampled at random and repeatedly. With None, each is used once and in order."""
    extras: Mapping[str, ArraySpec] = field(default_factory=dict)
    """The policy's outputs that are recorded with each step, and reach the learner as `batch.extras`."""

    def __post_init__(self) -> None:
        if self.replay and not isinstance(self.item, Transitions):
            raise InputError(f"a replay holds Transitions, not {type(self.item).__name__}")
        if reserved := self.extras.keys() & set(SEGMENT_FIELDS):
            raise InputError(f"an extra cannot be named {min(reserved)}, which is a field of every segment")
        if len(self.extras) > MAX_EXTRAS:
            raise InputError(f"a DataSpec has at most {MAX_EXTRAS} extras, not {len(self.extras)}")

    @property
    def whole_episodes(self) -> bool:
        return self.item == Episodes(0)
