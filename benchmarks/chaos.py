"""Kill actors, the learner and Redis at random, and check that the run still reaches its target score.

python benchmarks/chaos.py
python benchmarks/chaos.py --env CartPole-v1 --score 400 --usual-steps 100000 --kills 6
"""

import random
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import tyro
from live_run import LiveRun

ROLES = ("actor", "learner", "redis")
MAX_STEP_RATIO = 1.5
KILL_WINDOW_FRACTION = 0.8
"""Kills fall within this fraction of usual_steps, so that a fast-learning run does not end before the last one."""


def kill_process(run: LiveRun, role: str, rng: random.Random) -> None:
    """Kill a process of `role` and wait until its restart is counted. The next kill may come during recovery."""
    counter = f"{role}_restarts_total"
    restarts = run.read_metric(counter)
    rng.choice(run.wait_for(lambda: run.find_processes(role))).kill()
    run.wait_for(lambda: run.read_metric(counter) > restarts)


def main(
    env: str = "PongNoFrameskip-v4", score: float = 18, usual_steps: int = 276_000, kills: int = 50, seed: int = 0
) -> None:
    """Exits 1 unless all kills were made and the score was reached within 1.5 times the usual steps."""
    rng, kill_counts = random.Random(seed), Counter[str]()
    kill_steps = sorted(rng.randrange(1, int(usual_steps * KILL_WINDOW_FRACTION)) for _ in range(kills))
    max_steps = usual_steps * MAX_STEP_RATIO
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "chaos")
        with closing(
            LiveRun(directory, "train", env, "--out", directory, "--target-score", score, "--seed", seed)
        ) as run:

            def wait_for_steps(steps: float) -> bool:
                run.wait_for(lambda: run.has_exited or run.read_metric("steps_total") >= steps, timeout_seconds=3600)
                return not run.has_exited

            for kill_step in kill_steps:
                if not wait_for_steps(kill_step):
                    break
                kill_process(run, role := rng.choice(ROLES), rng)
                kill_counts[role] += 1
                print(f"{kill_counts.total()}: {role} at {kill_step:,} steps", file=sys.stderr)
            if wait_for_steps(max_steps):
                run.driver.terminate()
            if run.driver.wait():
                sys.exit(f"the run failed:\n{run.output}")
            summary = run.read_summary()

    print("| Process | Kills | Restarts |\n|---|---|---|")
    for role in ROLES:
        print(f"| {role} | {kill_counts[role]} | {summary[f'{role}_restarts']} |")
    print(
        f"\nScore {summary['score']:.2f} after {summary['steps']:,} steps, {summary['steps'] / usual_steps:.2f} times"
        f" the usual {usual_steps:,}, and {summary['seconds']:.0f} s."
    )
    if kill_counts.total() < kills:
        sys.exit(f"the run ended after only {kill_counts.total()} of {kills} kills: lower --usual-steps")
    if summary["stopped_by"] != "target_score" or summary["steps"] > max_steps:
        sys.exit(f"{score:g} was not reached in {max_steps:,.0f} steps")


if __name__ == "__main__":
    tyro.cli(main)
