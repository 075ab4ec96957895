"""The learner's state as bytes. Imports no torch, so the driver can hold it."""

import re
from dataclasses import dataclass

RENAMED_KEYS = {
    r"^optimizer\.(\d+)\.exp_avg$": r"optimizer.moments.\1.mean",
    r"^optimizer\.(\d+)\.exp_avg_sq$": r"optimizer.moments.\1.mean_square",
    r"^optimizer\.(\d+)\.step$": r"optimizer.moments.\1.count",
}


@dataclass(frozen=True)
class Snapshot:
    """`network` and `learner` are safetensors."""

    network: bytes
    learner: bytes
    updates: int
    samples: int


def migrate_key(key: str) -> str:
    """The current name of a tensor in `Snapshot.learner`."""
    for pattern, replacement in RENAMED_KEYS.items():
        key = re.sub(pattern, replacement, key)
    return key
