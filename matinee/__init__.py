"""Fast, fault-tolerant actor-learner reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

from matinee.errors import InputError, MatineeError, RunError

if TYPE_CHECKING:
    from matinee.api import evaluate, export, load, report, resume, sweep, train

__all__ = ["InputError", "MatineeError", "RunError", "evaluate", "export", "load", "report", "resume", "sweep", "train"]


def __getattr__(name: str) -> Any:
    # On first use, so that the command line and `matinee.replay` import only what they need.
    if name in __all__:
        return getattr(importlib.import_module("matinee.api"), name)
    raise AttributeError(f"module 'matinee' has no attribute {name!r}")
