"""The measurements that gpu.py runs. To try one without a GPU: python benchmarks/gpu_parts.py learner --device cpu"""

import importlib.util
import json
import shlex
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tyro
from gpu import RESULT_PREFIX
from live_run import LiveRun
from peers import install_peer, measure_script_rate
from recordings import measure_call_rate, record_segments

from matinee import hardware
from matinee.config.task import Task
from matinee.run.preflight.resolution import Machine, resolve_config
from matinee.run.preflight.sizing import MEASURED_SETTINGS, WIDE_ENV_COUNT, WIDE_SEGMENT_STEPS
from matinee.run.storage.run_directory import RunDirectory

Device = Literal["cuda", "cpu"]
PONG, BUSY_GAME = "PongNoFrameskip-v4", "ALE/Qbert-v5"
CAPACITY, WARM_UP_UPDATES = 20_000, 12


def print_result(**result: Any) -> None:
    rounded = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in result.items()}
    print(f"{RESULT_PREFIX}{json.dumps(rounded)}", flush=True)


def measure_learner(
    variants: tuple[str, ...] = ("fast", "nature", "apex", "btr", "btr,compiled"), device: Device = "cuda",
    seconds: float = 1,
) -> None:  # fmt: skip
    """Each preset's updates alone, from a replay of recorded steps."""
    import torch

    from matinee.replay.memory_store import MemoryStore
    from matinee.replay.store import Status

    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print_result(device=name, cores=hardware.count_cores(), torch=torch.__version__)
    recording = record_segments(BUSY_GAME, 64, preset="nature", lanes=4)
    for variant in variants:
        preset, _, compiled = variant.partition(",")
        # samples_per_step is so high that the rate limiter never blocks, and each learner step is an update.
        settings = dict(
            preset=preset, device=device, compile="on" if compiled else "off", capacity=CAPACITY, warmup=0,
            samples_per_step=1e4,
        )  # fmt: skip
        job, store = replace(recording.job, config=resolve_config(settings, Task(True, True), Machine())), MemoryStore()
        store.create(job.layout, Status(), [])
        recording.append_to(store, CAPACITY)
        start = time.perf_counter()
        with closing(job.build_learner(store, None)) as learner:
            while learner.updates < WARM_UP_UPDATES:
                learner.step()
            start_seconds = time.perf_counter() - start
            rate = measure_call_rate(learner.step, seconds, getattr(torch, device).synchronize)
            assert learner.is_due() and "loss" in learner.collect_metrics()
        batch = job.config.batch
        print_result(
            variant=variant, batch=batch, update_ms=1e3 / rate, samples_per_s=batch * rate, start_s=start_seconds
        )


def measure_acting(preset: str = "btr", threads: int = 7, device: Device = "cuda", seconds: float = 1) -> None:
    """One wide actor without a learner, into Redis, interleaved with its own emulators under random actions."""
    from acting import compare_with_bare

    settings = dict(lanes=WIDE_ENV_COUNT, segment_steps=WIDE_SEGMENT_STEPS, actor_threads=threads, actor_device=device)
    bare, acting = compare_with_bare(BUSY_GAME, 3, seconds, preset=preset, **settings).mean(0).tolist()
    print_result(preset=preset, threads=threads, bare_steps_per_s=bare, steps_per_s=acting, share=acting / bare)


def measure_ingest(device: Device = "cuda") -> None:
    """How much 40,000 steps/s into a replay on the device delay the learner's update thread."""
    import torch
    from ingest import measure_update_delay

    from matinee.replay.redis_store import RedisStore
    from matinee.run.backends.redis_server import RedisServer
    from matinee.run.cleanup import create_scratch_directory

    torch.set_num_threads(1)
    with create_scratch_directory() as directory, closing(RedisServer(directory)) as server:
        ((steps_per_s, delay),) = measure_update_delay(RedisStore(server.url, "ingest"), device, rounds=1)
    print_result(steps_per_s=steps_per_s, delay=delay)


def get_sizing(run: LiveRun) -> dict[str, Any]:
    config = RunDirectory(run.directory).read_config()
    return {name: getattr(config, name) for name in MEASURED_SETTINGS}


def measure_throughput(preset: str, game: str = BUSY_GAME, seconds: float = 8, flags: str = "") -> None:
    """A whole `matinee train` command, from shortly after its first update. Only learned steps count."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "run")
        game = PONG if preset == "nature" else game  # As Stable-Baselines3 plays.
        with closing(
            LiveRun(directory, "train", game, "--preset", preset, "--out", directory, *shlex.split(flags))
        ) as run:
            try:
                start_seconds = run.wait_for(
                    lambda: [line["seconds"] for line in run.read_records() if line["updates"]], 300
                )[0]
                time.sleep(seconds + 4.2)
                first, *_, last = (line for line in run.read_records() if line["seconds"] > start_seconds)
            finally:
                print(run.output)
            samples_per_s = (last["samples"] - first["samples"]) / (last["seconds"] - first["seconds"])
            steps_per_s = samples_per_s / RunDirectory(directory).read_config().samples_per_step
            print_result(
                preset=preset, game=game, flags=flags, steps_per_s=steps_per_s, frames_per_s=4 * steps_per_s,
                first_update_s=start_seconds, steps=last["steps"], score=last["score"], **get_sizing(run),
            )  # fmt: skip


def measure_sb3(device: Device = "cuda", seconds: float = 6) -> None:
    """The workload of the preset `nature`."""
    python = sys.executable if importlib.util.find_spec("stable_baselines3") else install_peer("sb3")
    print_result(steps_per_s=measure_script_rate(python, "sb3", "nature", seconds, device))


def measure_pong(seeds: tuple[int, ...] = (0,), minutes: float = 1.5, flags: str = "") -> None:
    """The whole command, to +18."""
    for seed in seeds:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, start = Path(temporary_directory, "run"), time.perf_counter()
            limits = "--target-score", 18, "--max-minutes", minutes
            with closing(
                LiveRun(directory, "train", PONG, "--seed", seed, "--out", directory, *limits, *shlex.split(flags))
            ) as run:
                run.driver.wait()
                seconds = time.perf_counter() - start
                print(run.output, *run.read_records(), sep="\n")
                outcome = {
                    name: run.read_summary().get(name) for name in ("stopped_by", "steps", "score", "eval_score")
                }
                print_result(seed=seed, flags=flags, command_s=seconds, **outcome, **get_sizing(run))


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {
            "learner": measure_learner, "acting": measure_acting, "throughput": measure_throughput,
            "ingest": measure_ingest, "sb3": measure_sb3, "pong": measure_pong,
        }
    )  # fmt: skip
