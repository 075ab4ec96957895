"""A report's figures."""

import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter

from matinee.results.estimates import Curve, Estimate, compute_mean_curve
from matinee.results.runs import Group, Run

# Okabe and Ito's colours, which stay distinct under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("-", "--", ":", "-.")
STYLE: Any = {
    "text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9, "axes.spines.top": False,
    "axes.spines.right": False, "axes.grid": True, "grid.color": "#e8e8e8", "axes.axisbelow": True,
    "savefig.dpi": 150,
}  # fmt: skip
WIDTH_INCHES = 9


def _get_series(run: Run, x: str, y: str) -> Curve:
    lines = [line for line in run.progress if isinstance(line.get(y), int | float) and math.isfinite(line[y])]
    return Curve(*np.array([(line[x], line[y]) for line in lines], float).reshape(-1, 2).T)


def _compute_throughput(run: Run) -> Curve:
    seconds, steps = _get_series(run, "seconds", "steps")
    # A run's last line can follow the one before it at once.
    is_measurable = np.diff(seconds) > 0.5
    return Curve(seconds[1:][is_measurable], np.diff(steps)[is_measurable] / np.diff(seconds)[is_measurable])


@dataclass(frozen=True)
class Plot:
    x_label: str
    y_label: str
    curve: Callable[[Run], Curve]
    logarithmic: bool = False


PLOTS = {
    "score": (
        Plot("steps", "training score", lambda run: _get_series(run, "steps", "score")),
        Plot("seconds", "training score", lambda run: _get_series(run, "seconds", "score")),
    ),
    "training": (
        Plot("steps", "loss", lambda run: _get_series(run, "steps", "loss"), logarithmic=True),
        Plot("seconds", "steps a second", _compute_throughput),
    ),
}


def list_plots(groups: Sequence[Group]) -> dict[str, Sequence[Plot]]:
    """By figure: `PLOTS`, and then every metric of the groups' agents."""
    names = dict.fromkeys(name for group in groups for run in group.runs for name in run.metric_names)
    plots = [Plot("steps", name, partial(_get_series, x="steps", y=name)) for name in names]
    return {**PLOTS, "metrics": plots} if plots else {**PLOTS}


@contextmanager
def apply_style() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def assign_line_styles(groups: Sequence[Group]) -> dict[str, dict[str, Any]]:
    """By label, so that a configuration looks the same in every figure."""
    return {
        label: {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index // len(COLOURS) % len(DASHES)]}
        for index, label in enumerate(dict.fromkeys(group.label for group in groups))
    }


def _draw_plot(axes: Axes, plot: Plot, groups: Sequence[Group], styles: Mapping[str, dict[str, Any]]) -> None:
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    by_label = {group.label: [curve for curve in map(plot.curve, group.runs) if len(curve.x)] for group in groups}
    by_label = {label: curves for label, curves in by_label.items() if curves}
    if not by_label:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "nothing logged", ha="center", color="grey", transform=axes.transAxes)
        return
    for label, curves in by_label.items():
        thin_style: dict[str, Any] = {"linewidth": 0.6, "alpha": 0.45} if len(curves) > 1 else {}
        for curve in curves:
            axes.plot(*curve, marker="o" if len(curve.x) == 1 else "", **styles[label] | thin_style)
    values = np.concatenate([curve.y for curves in by_label.values() for curve in curves])
    if plot.logarithmic and 0 < 30 * values.min() < values.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
    # Fixed before the bands, which for two seeds would squeeze the curves flat.
    axes.set(xlim=(0, None), ylim=axes.get_ylim())
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    for label, curves in by_label.items():
        if len(curves) > 1:
            x, mean = compute_mean_curve(curves)
            axes.plot(x, mean.value, linewidth=2, zorder=3, **styles[label])
            axes.fill_between(x, mean.low, mean.high, color=styles[label]["color"], alpha=0.12, linewidth=0)


def draw_curves(plots: Sequence[Plot], groups: Sequence[Group], styles: Mapping[str, dict[str, Any]]) -> Figure:
    """The plots in two columns, for the groups of one environment."""
    labels = [f"{group.label} ({len(group.runs)} run{'s' * (len(group.runs) > 1)})" for group in groups]
    columns = max(1, min(len(groups), 3, 130 // (max(map(len, labels)) + 4)))
    row_count = math.ceil(len(plots) / 2)
    height_inches = 0.6 + 2.6 * row_count + 0.2 * math.ceil(len(groups) / columns)
    figure = Figure((WIDTH_INCHES, height_inches), layout="constrained")
    figure.suptitle(textwrap.fill(groups[0].env, 110))
    for index, plot in enumerate(plots):
        _draw_plot(figure.add_subplot(row_count, 2, index + 1), plot, groups, styles)
    handles = [Line2D([], [], linewidth=2, **styles[group.label]) for group in groups]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def draw_aggregate(estimates: Mapping[str, Estimate], games: int, styles: Mapping[str, dict[str, Any]]) -> Figure:
    figure = Figure((WIDTH_INCHES, 0.9 + 0.35 * len(estimates)), layout="constrained")
    axes = figure.subplots()
    for row, (label, (value, low, high)) in enumerate(estimates.items()):
        color = styles[label]["color"]
        axes.plot(value, row, "o", color=color)
        if low is not None:
            axes.plot([low, high], [row, row], linewidth=8, alpha=0.3, color=color, solid_capstyle="butt")
    axes.set_yticks(range(len(estimates)), [textwrap.fill(label, 50) for label in estimates])
    axes.set(xlabel=f"human-normalised interquartile mean over {games} games", ylim=(len(estimates) - 0.5, -0.5))
    return figure
