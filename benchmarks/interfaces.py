"""Time each feature through each interface, on a small and a large input: python benchmarks/interfaces.py"""

import json
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import scores
import tyro
from live_run import LiveRun
from recordings import measure_call_rate

import matinee
from matinee.replay import attach

SMALL, LARGE = "Acrobot-v1", "ALE/Seaquest-v5"
TRAINING_CASES = (
    ("dqn", SMALL),
    ("dqn", LARGE),
    ("reinforce", SMALL),
    ("reinforce", LARGE),
    ("q-learning", "Blackjack-v1"),
)


def print_row(label: str, result: str) -> None:
    print(f"| {label} | {result} |", flush=True)


def time_call(call: Callable[[], object]) -> str:
    start = time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.2f} s"


def measure_training(directory: Path, algo: str, env: str, serial: bool, seconds: float) -> None:
    flags = ["--algo", algo, "--out", directory, *["--serial"] * serial, *["--warmup=500"] * (algo == "dqn")]
    with closing(LiveRun(directory, "train", env, *flags)) as run:
        run.wait_for(lambda: any(line["updates"] for line in run.read_records()))
        first = run.read_records()[-1]
        last = run.wait_for(
            lambda: next((x for x in run.read_records() if x["seconds"] > first["seconds"] + seconds), None)
        )
        rate = (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])
        print_row(f"`train {env} --algo {algo}{' --serial' * serial}`", f"{rate:,.0f} steps/s")
        if algo == "dqn" and not serial:
            samples = 64 * measure_call_rate(partial(attach(directory).sample, 64), 0.5)
            print_row("A sampler attached to that run", f"{samples:,.0f} samples/s")
        run.driver.terminate()
        run.driver.wait()


def measure_inference(directory: Path, env: str) -> None:
    print_row(f"`eval` of {env}, 10 episodes", time_call(partial(scores.run_matinee, "eval", directory)))
    policy = matinee.load(directory)
    print_row("`load`, once torch is imported", time_call(partial(matinee.load, directory)))
    print_row("`evaluate`, likewise", time_call(partial(matinee.evaluate, directory)))
    observation = np.zeros(policy.spaces.shape, policy.spaces.dtype)
    print_row("`act`", f"{1e6 / measure_call_rate(partial(policy.act, observation), 0.5):,.0f} µs")


def main(seconds: float = 3.5) -> None:
    print("| What | Figure |\n|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, (algo, env) in enumerate(TRAINING_CASES):
            for serial in (True, False):
                directory = Path(temporary_directory, f"{index}-{serial}")
                measure_training(directory, algo, env, serial, seconds)
            if algo == "dqn":
                measure_inference(directory, env)
    print_row("`solve Taxi-v4`", time_call(partial(scores.run_matinee, "solve", "Taxi-v4")))
    lake = json.dumps({"desc": ["S" + "F" * 99, *["F" * 100] * 98, "F" * 99 + "G"]})
    solve_lake = partial(scores.run_matinee, "solve", "FrozenLake-v1", "--env-kwargs", lake)
    print_row("`solve` on a FrozenLake of 100 x 100", time_call(solve_lake))


if __name__ == "__main__":
    tyro.cli(main)
