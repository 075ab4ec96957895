"""Means over seeds, with 95% intervals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
RESAMPLE_COUNT = 10_000
GRID_POINTS = 300


class Estimate(NamedTuple):
    value: Any
    low: Any = None
    """None where there are too few seeds for an interval."""
    high: Any = None


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


def estimate_mean(by_seed: Any) -> Estimate:
    """Return the mean over axis 0 with Student's t interval, which unlike a bootstrap stays wide for a few seeds."""
    seed_count, sample_mean = len(by_seed), np.mean(by_seed, 0)
    if seed_count < 2:
        return Estimate(sample_mean)
    margin = stats.t.ppf((1 + CONFIDENCE) / 2, seed_count - 1) * np.std(by_seed, 0, ddof=1) / np.sqrt(seed_count)
    return Estimate(sample_mean, sample_mean - margin, sample_mean + margin)


def compute_mean_curve(curves: Sequence[Curve]) -> tuple[np.ndarray, Estimate]:
    """Average `curves` over the x range that they all cover: past the end of one, the mean would be discontinuous."""
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    grid = np.linspace(start, end, GRID_POINTS if start <= end else 0)
    return grid, estimate_mean([np.interp(grid, *curve) for curve in curves])


def compute_interquartile_mean(by_game: Sequence[Sequence[float]]) -> Estimate:
    """Return the IQM of all runs, with a bootstrap interval stratified by game (Agarwal et al. 2021)."""
    value = stats.trim_mean(np.concatenate(by_game), 0.25)
    if min(map(len, by_game)) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(scores, (RESAMPLE_COUNT, len(scores))) for scores in by_game])
    low, high = np.quantile(stats.trim_mean(resampled, 0.25, 1), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(value, low, high)
