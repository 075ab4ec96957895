"""Atari scores on a scale where random play is 0 and a human is 1."""

import json
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib import resources

from matinee.actors import atari
from matinee.actors.environments import find_environment
from matinee.errors import InputError
from matinee.results.estimates import Estimate, compute_interquartile_mean
from matinee.results.runs import Group


@cache
def _load_reference_scores() -> dict[str, list[float]]:
    return tomllib.loads(resources.files(__package__).joinpath("human_scores.toml").read_text(encoding="utf-8"))


def _find_game(env: str) -> str | None:
    try:
        # Strip the module prefix, because a report must not import user code.
        spec = find_environment(env.rpartition(":")[2].removesuffix(".toml"), {}).spec
    except InputError:
        return None
    return spec.kwargs["game"] if spec and spec.entry_point in atari.ENTRY_POINTS else None


def normalize_scores(env: str, scores: Sequence[float]) -> list[float]:
    """Return the human-normalized `scores`, or [] if `env` has no published reference scores."""
    if (game := _find_game(env)) not in _load_reference_scores():
        return []
    random_score, human_score = _load_reference_scores()[game]
    return [(score - random_score) / (human_score - random_score) for score in scores]


def normalize_group_scores(group: Group) -> list[float]:
    """Normalize the group's final scores. The reference scores apply only to a game's default mode and difficulty."""
    settings = group.runs[0].settings
    kwargs = json.loads(settings["env_kwargs"])
    return [] if kwargs.get("mode") or kwargs.get("difficulty") else normalize_scores(settings["env"], group.scores)


def aggregate_games(groups: Sequence[Group]) -> tuple[list[str], dict[str, Estimate]]:
    """Return the games common to all configurations, if two or more, and each configuration's IQM over them."""
    by_label: dict[str, dict[str, list[float]]] = {}
    for group in groups:
        if scores := normalize_group_scores(group):
            by_label.setdefault(group.label, {})[group.env] = scores
    games = sorted(set.intersection(*map(set, by_label.values()))) if by_label else []
    if len(games) < 2:
        return [], {}
    iqms = {label: compute_interquartile_mean([scores[game] for game in games]) for label, scores in by_label.items()}
    return games, iqms
