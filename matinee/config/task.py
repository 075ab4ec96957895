"""The properties of an environment that settings may depend on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    images: bool = False
    atari: bool = False
    sticky_actions: float = 0
    countable: bool = False
    time_limited: bool = True
    one_instance: bool = False
    gamma: float | None = None
    size: int = 1
    """The numbers in an observation, times the actions."""
    vectorized: bool = False
    """Whether ALE's vector environment plays it, which steps an actor's environments on several threads."""
    step_limit: int | None = None
    frame_limit: int | None = None
    """The emulator's, for an Atari game."""
    frame_skip: int = 1
    compression_ratio: float = 1
    """Of its first frame."""
    action_kind: str = "Discrete"
    """The class name of the Gymnasium action space."""
    action_count: int = 1
    """As `Spaces.actions`."""
