"""Statistics of measurements in interleaved rounds, so that drift in a machine's speed affects all of them equally."""

import statistics
from collections.abc import Sequence
from typing import Annotated

import tyro

RoundCount = Annotated[int, tyro.conf.arg(name="turns", help="The number of interleaved rounds.")]


def compute_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]


def format_spread(values: Sequence[float], digits: int) -> str:
    """Format as "median (min-max)"."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"
