"""A replay of a million transitions, its memory and its speed: python benchmarks/replay.py [--game ID]

Memory is that of a real local run of the preset `nature`, filled with recorded segments and then learning: the
proportional set sizes of all its processes, so it needs Linux. Speeds are medians of samplers in interleaved rounds.
"""

import json
import statistics
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import tyro
from live_run import LiveRun
from recordings import Recording, measure_call_rate, record_segments

from matinee.replay.attach import LIVE_FILE
from matinee.replay.memory_store import MemoryStore
from matinee.replay.reader import SegmentReader
from matinee.replay.redis_store import RedisStore
from matinee.replay.sampler import Sampler
from matinee.replay.store import Status

SMALL, LARGE, BATCH = 100_000, 1_000_000, 32


def measure_memory(recording: Recording, directory: Path) -> None:
    flags = ["--preset", "nature", "--capacity", str(LARGE), "--warmup", str(LARGE), "--out", str(directory)]
    with closing(LiveRun(directory, "train", recording.job.config.env, *flags)) as run:
        run.wait_for((directory / "progress.jsonl").exists)
        live = json.loads((directory / LIVE_FILE).read_text())
        store = RedisStore(live["redis"], live["run"])
        recording.append_to(store, LARGE)
        run.wait_for(lambda: store.get_status().version >= 100, timeout_seconds=600)
        sizes = {process: process.memory_full_info().pss for process in run.list_processes()}
        for process, size in sorted(sizes.items(), key=lambda item: -item[1])[:5]:
            print(f"  {run.get_role(process):<26}{size / 1e6:>6,.0f} MB")
        print(f"  {f'all {len(sizes)} processes':<26}{sum(sizes.values()) / 1e6:>6,.0f} MB")
        stored_steps = store.get_status().held_steps
        print(
            f"  Redis uses {store.renew_ttl().memory_bytes / stored_steps:.0f} bytes for each of {stored_steps:,} steps"
        )


def create_full_sampler(recording: Recording, capacity: int, alpha: float | None) -> Sampler:
    store, layout = MemoryStore(), replace(recording.job.layout, capacity=capacity)
    store.create(layout, Status(), [])
    recording.append_to(store, capacity)
    sampler = Sampler(SegmentReader(store, layout), alpha=alpha)
    sampler.refresh()
    return sampler


def sample_and_update_priorities(sampler: Sampler) -> None:
    batch = sampler.sample(BATCH)
    sampler.update_priorities(batch, batch.discounts)


def measure_speed(recording: Recording, alpha: float | None) -> None:
    samplers = [create_full_sampler(recording, capacity, alpha) for capacity in (SMALL, LARGE)]
    rounds = [
        [1e6 / measure_call_rate(partial(sample_and_update_priorities, sampler), 0.1) for sampler in samplers]
        for _ in range(7)
    ]
    small, large = map(statistics.median, zip(*rounds, strict=True))
    kind = "uniform" if alpha is None else "prioritized"
    print(f"  {recording.job.config.env:<20}{kind:<13}{small:>7.1f}{large:>8.1f}{large / small:>7.2f}x")


def main(game: str = "ALE/Riverraid-v5", memory: bool = True, speed: bool = True) -> None:
    atari = record_segments(game, preset="nature")
    if memory:
        print(f"Memory of a run on {game}")
        with tempfile.TemporaryDirectory() as directory:
            measure_memory(atari, Path(directory) / "run")
    if speed:
        print(f"µs to sample {BATCH} and set their priorities, from {SMALL:,} and from {LARGE:,}")
        for recording in (atari, record_segments("CartPole-v1")):
            for alpha in (None, 0.5):
                measure_speed(recording, alpha)


if __name__ == "__main__":
    tyro.cli(main)
