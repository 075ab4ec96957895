"""Steps per second of Matinee and its peers, on the same workload in interleaved rounds.

python benchmarks/peers.py [--more-peers]
"""

import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import tyro
from live_run import LiveRun
from peer_runs import workloads
from rounds import RoundCount, compute_ratios, format_spread

from matinee import hardware

BENCHMARKS = Path(__file__).parent
PACKAGES = {"sb3": "stable-baselines3==2.9.2", "tianshou": "tianshou==2.1.0", "rllib": "ray[rllib]==2.61.0"}


def install_peer(peer: str) -> Path:
    """Return the interpreter of the peer's own virtual environment. Peers need different versions of Gymnasium."""
    directory = BENCHMARKS.parent / ".venv-peers" / peer
    python, marker = directory / "bin/python", directory / "installed"
    if not marker.exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        torch = f"torch=={version('torch').partition('+')[0]}"
        packages = [torch, PACKAGES[peer], "ale-py", "opencv-python-headless"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages], check=True)
        marker.touch()
    return python


def measure_script_rate(python: Path | str, name: str, *arguments: object) -> float:
    command = [python, BENCHMARKS / f"peer_runs/run_{name}.py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{name} failed:\n{result.stderr}")
    return float(result.stdout.split()[-1])


def measure_matinee_rate(name: str, seconds: float, flags: str) -> float:
    """Through Ray and Redis, counting only steps whose updates are done."""
    workload, samples_per_step = workloads.WORKLOADS[name], workloads.BATCH / workloads.STEPS_PER_UPDATE
    settings = {
        "preset": "nature", "network": name, "hidden": workload.hidden, "capacity": workloads.CAPACITY,
        "warmup": workloads.WARMUP, "epsilon-start": workloads.EPSILON, "device": "cpu",
    }  # fmt: skip
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "run")
        arguments = [f"--{flag}={value}" for flag, value in settings.items()] + shlex.split(flags)
        with closing(LiveRun(directory, "train", workload.env, "--out", directory, *arguments)) as run:
            run.wait_for(lambda: any(line["updates"] for line in run.read_records()))
            time.sleep(workloads.TIMING_WARM_UP_SECONDS)
            skipped = len(run.read_records())
            time.sleep(seconds + 2)
            first, *_, last = run.read_records()[skipped:]
    return (last["samples"] - first["samples"]) / samples_per_step / (last["seconds"] - first["seconds"])


def main(
    workload_names: tuple[str, ...] = tuple(workloads.WORKLOADS),
    rounds: RoundCount = 3,
    seconds: float = 12,
    more_peers: bool = False,
    flags: str = "",
) -> None:
    """Prints medians, with the minimum and maximum over the rounds.

    Args:
        more_peers: Add Tianshou and RLlib to Stable-Baselines3.
        flags: More flags for Matinee, such as --flags="--precision fp32".
    """
    pythons = {peer: install_peer(peer) for peer in (PACKAGES if more_peers else ["sb3"])}
    precision = "bf16" if hardware.has_native_bf16() and "fp32" not in flags else "fp32"
    print(f"{hardware.count_cores()} cores. Matinee and the bare loop run image networks in {precision}.\n")
    print("| Workload | Library | Steps/s | Matinee's ratio to it |\n|---|---|---|---|")
    for name in workload_names:
        rates: dict[str, list[float]] = {library: [] for library in ("matinee", *pythons, "bare loop")}
        for _ in range(rounds):
            rates["matinee"].append(measure_matinee_rate(name, seconds, flags))
            for peer, python in pythons.items():
                rates[peer].append(measure_script_rate(python, peer, name, seconds))
            rates["bare loop"].append(measure_script_rate(sys.executable, "bare", name, seconds / 3, precision))
        for library, values in rates.items():
            ratio = "" if library == "matinee" else format_spread(compute_ratios(rates["matinee"], values), 2)
            print(f"| {name} | {library} | {format_spread(values, 0)} | {ratio} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
