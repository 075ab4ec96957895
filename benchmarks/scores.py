"""Time whole `matinee train` commands, one after another, and evaluate what each has learned.

python benchmarks/scores.py "PongNoFrameskip-v4 --target-score 18" --seeds 0 1 2 3 4
"""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import tyro

from matinee.results.output import to_file_name


def run_matinee(*arguments: object) -> str:
    command = [sys.executable, "-m", "matinee", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def format_score(score: float | None) -> str:
    return "none" if score is None else f"{score:,.1f}"


def main(
    commands: tyro.conf.Positional[list[str]],
    seeds: tuple[int, ...] = (0, 1, 2),
    episodes: int = 10,
    out: Path = Path("runs/scores"),
) -> None:
    """Each command is the arguments of `matinee train`, in quotes. `matinee report OUT` draws the curves."""
    headers = "Command", "Seed", "Seconds", "Steps", "Stopped by", "Training score", "`eval_score`", "`eval`"
    print(f"| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    for command in commands:
        for seed in seeds:
            directory, start = out / to_file_name(command) / f"seed-{seed}", time.perf_counter()
            run_matinee("train", *shlex.split(command), "--seed", seed, "--out", directory)
            seconds, summary = time.perf_counter() - start, json.loads((directory / "summary.json").read_text())
            evaluation = json.loads(run_matinee("eval", directory, "--json", "--episodes", episodes))
            print(
                f"| `{command}` | {seed} | {seconds:.0f} | {summary['steps']:,} | {summary['stopped_by']}"
                f" | {format_score(summary['score'])} | {format_score(summary['eval_score'])}"
                f" | {evaluation['mean']:,.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
