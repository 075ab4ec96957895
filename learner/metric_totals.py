"""Sums of an algorithm's metrics."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from matinee.metrics import check_metric_names


class MetricTotals:
    """Kept on the device and updated in place, so that a CUDA graph can add to them. Each read waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._one = torch.ones((), device=device)
        self._totals: dict[tuple[str, ...], Tensor] = {}
        """For each combination of names that an update has returned: the sums, and then the count."""

    def _to_scalar(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().float().mean() if value.ndim else value.detach()
        return torch.tensor(float(value), device=self._one.device)

    def add(self, metrics: Mapping[str, Tensor | float]) -> None:
        if (names := tuple(metrics)) not in self._totals:
            check_metric_names(name for name in names if name != "loss")
            self._totals[names] = self._one.new_zeros(len(names) + 1)
        self._totals[names] += torch.stack([*map(self._to_scalar, metrics.values()), self._one])

    def get_losses(self) -> list[Tensor]:
        return [totals[names.index("loss")] for names, totals in self._totals.items() if "loss" in names]

    def take_means(self) -> dict[str, float]:
        """Since the previous call."""
        sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        for names, totals in self._totals.items():
            *values, count = totals.tolist()
            totals.zero_()
            for name, value in zip(names, values, strict=True):
                sums[name], counts[name] = sums[name] + value, counts[name] + count
        return {name: sums[name] / count for name, count in counts.items() if count}
