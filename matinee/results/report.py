"""One HTML page, and its figures as files, from any number of runs."""

import base64
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matinee.errors import import_extra
from matinee.results import estimates, human_scores
from matinee.results.output import to_file_name, write_atomically
from matinee.results.runs import Group, find_differing_settings, find_runs, format_value, group_runs
from matinee.run.evaluation.episodes import describe_protocol

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def require_packages() -> None:
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "report")


def _format_number(value: float | None) -> str:
    return "–" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _save_figure(figure: "Figure", stem: Path) -> str:
    """Write a PDF and a PNG, and return the PNG in base 64."""
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    figure.set_layout_engine(None)  # Or each format would draw the figure twice.
    for kind in ("pdf", "png"):
        path = Path(f"{stem}.{kind}")
        with write_atomically(path) as partial:
            figure.savefig(partial, format=kind)
    return base64.b64encode(path.read_bytes()).decode()


def _draw_figures(groups: list[Group], aggregate: dict[str, Any], games: int, out: Path) -> dict[str | None, list[str]]:
    """Images by environment, and under None the one across games."""
    from matinee.results import figures

    styles, stems = figures.assign_line_styles(groups), set()
    images: dict[str | None, list[str]] = {}
    with figures.apply_style():
        if aggregate:
            images[None] = [_save_figure(figures.draw_aggregate(aggregate, games, styles), out / "aggregate")]
        for env in dict.fromkeys(group.env for group in groups):
            stem, env_groups = to_file_name(env), [group for group in groups if group.env == env]
            while stem.lower() in stems:
                stem += "_"
            stems.add(stem.lower())
            images[env] = [
                _save_figure(figures.draw_curves(plots, env_groups, styles), out / f"{stem}-{name}")
                for name, plots in figures.list_plots(env_groups).items()
            ]
    return images


def write_report(directories: Iterable[Path], out: Path) -> Path:
    require_packages()
    import jinja2

    runs, excluded = find_runs(directories)
    groups = group_runs(runs)
    games, aggregate = human_scores.aggregate_games(groups)
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters.update(
        number=_format_number,
        shown=format_value,
        mean=estimates.estimate_mean,
        normalize_group_scores=human_scores.normalize_group_scores,
        protocol=describe_protocol,
    )
    template = templates.from_string(resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    page = out / "report.html"
    with write_atomically(page) as partial:
        text = template.render(
            runs=runs, excluded=excluded, groups=groups, games=games, aggregate=aggregate,
            differing=find_differing_settings(runs), images=_draw_figures(groups, aggregate, len(games), out),
        )  # fmt: skip
        partial.write_text(text, encoding="utf-8", errors="replace")
    return page
