"""Atari-5 (Aitchison et al. 2023) as one resumable sweep, beside published scores: python benchmarks/atari5.py

Repeat the command to resume. It produces OUT/atari5.png and a table.
"""

from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

import matinee
from matinee.results.human_scores import normalize_scores
from matinee.results.runs import Run, find_runs
from matinee.run.storage.run_directory import RunDirectory

WEIGHTS = {
    "ALE/BattleZone-v5": 0.381975, "ALE/DoubleDunk-v5": 0.067910, "ALE/NameThisGame-v5": 0.310804,
    "ALE/Phoenix-v5": 0.124126, "ALE/Qbert-v5": 0.080485,
}  # fmt: skip
"""From the repository maitchison/PPO."""
PUBLISHED = {
    "BTR": {
        10: (28_400, -23.4, 13_449, 13_536, 2070), 20: (41_513, -21.0, 18_941, 31_085, 6563),
        40: (77_987, -8.3, 22_191, 70_786, 15_558), 200: (132_700, 23.0, 27_654, 303_923, 38_940),
    },
    "Dopamine Rainbow": {200: (40_061, 22.1, 9026, 8545, 17_383)},
    "Dopamine DQN": {200: (17_785, -6.5, 7279, 4997, 10_118)},
}  # fmt: skip
"""By millions of frames, with sticky actions. From the repositories of Beyond The Rainbow and of Dopamine."""
AXES = {"steps": ("Frames (millions)", 4e-6), "seconds": ("Minutes", 1 / 60)}
POINT_COUNT = 200


def compute_atari5(scores: np.ndarray) -> np.ndarray:
    """From raw scores [game, ...]: the estimate of the median human-normalized score over 57 games, in percent."""
    percents = 100 * np.array(
        [normalize_scores(game, list(np.ravel(row))) for game, row in zip(WEIGHTS, scores, strict=True)]
    )
    exponents = np.array(list(WEIGHTS.values())) @ np.log10(1 + percents.clip(min=0))
    return (10**exponents - 1).reshape(scores.shape[1:])


def add_atari5(scores: np.ndarray) -> np.ndarray:
    return np.concatenate([scores, compute_atari5(scores)[None]])


def interpolate_curves(runs: list[Run], axis: str) -> tuple[np.ndarray, np.ndarray]:
    """Common positions, and each game's mean training score over its seeds there. NaN before its first episodes."""
    positions = np.linspace(0, min(run.get_last(axis) for run in runs), POINT_COUNT)

    def interpolate(run: Run) -> np.ndarray:
        points = [(line[axis], line["score"]) for line in run.progress if line["score"] is not None] or [(0, np.nan)]
        return np.interp(positions, *np.transpose(points), left=np.nan)

    by_game = [[interpolate(run) for run in runs if run.settings["env"] == game] for game in WEIGHTS]
    return positions, np.array([np.mean(curves, 0) for curves in by_game])


def draw_curves(runs: list[Run], path: Path) -> None:
    figure, titles = Figure(figsize=(20, 7), layout="constrained"), [*WEIGHTS, "Atari-5"]
    for panels, (axis, (label, scale)) in zip(figure.subplots(2, len(titles)), AXES.items(), strict=True):
        positions, curves = interpolate_curves(runs, axis)
        for index, (panel, curve) in enumerate(zip(panels, add_atari5(curves), strict=True)):
            panel.plot(positions * scale, curve, label="Matinee, training score")
            for color, (name, by_frames) in enumerate(PUBLISHED.items(), 1):
                scores = add_atari5(np.transpose(list(by_frames.values())))[index]
                if len(by_frames) == 1:
                    panel.axhline(scores[0], color=f"C{color}", linestyle="--", label=f"{name} at 200M frames")
                elif axis == "steps":
                    is_shown = np.array(list(by_frames)) <= max(1.05 * positions[-1] * scale, min(by_frames))
                    panel.plot(
                        np.array(list(by_frames))[is_shown], scores[is_shown], "o", color=f"C{color}", label=name
                    )
            panel.set(title=titles[index], xlabel=label)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path)


def print_table(runs: list[Run]) -> None:
    def print_row(name: str, frames: float, scores: np.ndarray) -> None:
        print(f"| {name} | {frames:g}M | {' | '.join(f'{score:,.1f}' for score in add_atari5(scores))} |")

    print(f"| Agent | Frames | {' | '.join(WEIGHTS)} | Atari-5 |\n{'|---' * (len(WEIGHTS) + 3)}|")
    by_game = [
        [RunDirectory(run.name).read_summary()["eval_score"] for run in runs if run.settings["env"] == game]
        for game in WEIGHTS
    ]
    minutes = np.mean([run.get_last("seconds") for run in runs]) / 60
    print_row(f"Matinee, {minutes:.1f} minutes a run", 4e-6 * runs[0].settings["steps"], np.mean(by_game, 1))
    for name, by_frames in PUBLISHED.items():
        for frames, scores in by_frames.items():
            print_row(name, frames, np.array(scores))


def main(
    frames: float = 40e6,
    seeds: int = 1,
    episodes: int = 30,
    out: Path = Path("runs/atari5"),
    config: Path | None = None,
) -> None:
    """Trains the preset `btr` on each game, and evaluates its final weights.

    Args:
        episodes: In each final evaluation.
        config: A file of further settings.
    """
    # An interval that never ends leaves only the final evaluation.
    settings = dict(preset="btr", steps=frames / 4, eval_seconds=1e9, eval_episodes=episodes)
    print(matinee.sweep(*WEIGHTS, seeds=seeds, out=out, config=config, **settings))
    runs, _ = find_runs([out])
    draw_curves(runs, out / "atari5.png")
    print_table(runs)


if __name__ == "__main__":
    tyro.cli(main)
