"""Is the memory of every process flat once the replay is full, and what do checkpoints cost?

python benchmarks/soak.py                                    # 30 minutes at full speed
python benchmarks/soak.py --capacity 10000 --cpu-share 0.14  # beside other work
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import psutil
import tyro
from live_run import LiveRun, get_cpu_seconds

SAMPLE_SECONDS = 10
MAX_PAUSE_SECONDS = 15
"""Half of the default hang_seconds."""
MAX_GROWTH_FRACTION, MAX_GROWTH_MEGABYTES = 0.03, 4


def sample_memory(run: LiveRun, seconds: float, cpu_share: float | None) -> tuple[dict[str, list[float]], float]:
    """Each process's resident megabytes over time, and the cores that the run used."""
    processes, actors = run.list_processes(), run.find_processes("actor")
    names = {process: f"{run.get_role(process)} {process.pid}" for process in processes}
    memory = defaultdict(list)
    start, cpu_before, sampled_at = time.monotonic(), get_cpu_seconds(*processes), 0.0

    def compute_cores_used() -> float:
        return (get_cpu_seconds(*processes) - cpu_before) / (time.monotonic() - start)

    while time.monotonic() < start + seconds:
        time.sleep(0.25)
        if cpu_share:
            for actor in actors:
                actor.suspend()
            resume_deadline = time.monotonic() + MAX_PAUSE_SECONDS
            time.sleep(1)  # The learner catches up.
            while compute_cores_used() > cpu_share and time.monotonic() < resume_deadline:
                time.sleep(0.5)
            for actor in actors:
                actor.resume()
        if time.monotonic() >= sampled_at + SAMPLE_SECONDS:
            sampled_at = time.monotonic()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    memory[names[process]].append(process.memory_info().rss / 1e6)
            print(
                f"{sampled_at - start:.0f} s",
                {name: round(sizes[-1]) for name, sizes in memory.items()},
                file=sys.stderr,
            )
    return memory, compute_cores_used()


def main(
    env: str = "PongNoFrameskip-v4", minutes: float = 30, capacity: int = 40_000, cpu_share: float | None = None
) -> None:
    """Watch a local run from the moment that its replay is full. Exits 1 if any process grows.

    Args:
        cpu_share: Limit the whole run to this many cores, by pausing its actors with SIGSTOP.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "soak")
        arguments = ("train", env, "--out", directory, "--capacity", capacity, "--max-minutes", minutes + 60)
        with closing(LiveRun(directory, *arguments)) as run:
            print(f"driver {run.driver.pid}", file=sys.stderr)
            run.wait_for(
                lambda: run.read_metric("replay_transitions") >= capacity and run.read_metric("updates_total"), 3000
            )
            memory, cores = sample_memory(run, minutes * 60, cpu_share)
            checkpoints = run.read_metric("checkpoints_total")
            run.driver.terminate()
            run.driver.wait()
            summary = run.read_summary()

    print("| Process | MB in each sixth of the run | Second to last sixth |\n|---|---|---|")
    growing = []
    for name, sizes in memory.items():
        sixths = [statistics.median(sizes[i * len(sizes) // 6 : (i + 1) * len(sizes) // 6]) for i in range(6)]
        # The first sixth is left out: buffers reach their size in it.
        growth = sixths[-1] - sixths[1]
        print(f"| {name} | {', '.join(f'{size:.0f}' for size in sixths)} | {growth:+.1f} MB |")
        if growth > max(MAX_GROWTH_MEGABYTES, MAX_GROWTH_FRACTION * sixths[1]):
            growing.append(name)
    steps, seconds = summary["steps"], summary["seconds"]
    print(
        f"\n{steps:,} steps ({steps / capacity:.0f} replays) and {summary['updates']:,} updates in {seconds:.0f} s,"
        f" on {cores:.2f} cores; {checkpoints:.0f} checkpoints."
        f"\nSnapshots took {summary['snapshot_seconds'] / seconds:.2%} of the learner's time."
        f"\nWriting checkpoints, the replay and logs took {summary['saving_cpu_seconds'] / seconds:.2%} of a core."
    )
    if growing:
        sys.exit(f"memory grew in: {', '.join(growing)}")


if __name__ == "__main__":
    tyro.cli(main)
