"""Acting without a learner, and the time from a command to its first step: python benchmarks/acting.py"""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Barrier
from typing import Any

import ale_py
import numpy as np
import tyro
from live_run import LiveRun
from recordings import create_job, measure_call_rate
from rounds import RoundCount, compute_ratios, format_spread

from matinee import hardware
from matinee.actors.actor import Actor
from matinee.replay.redis_store import RedisStore
from matinee.replay.store import NO_LIMIT, Status
from matinee.run.backends.redis_server import RedisServer
from matinee.run.backends.worker_group import configure_torch
from matinee.run.cleanup import create_scratch_directory
from matinee.run.job import Job

WARM_UP_SEGMENTS = 8


@contextmanager
def open_store(job: Job) -> Iterator[RedisStore]:
    """A store with weights, a step count at which ε has decayed, and a capacity of a few segments."""
    with create_scratch_directory() as directory, closing(RedisServer(directory)) as server:
        store, layout = RedisStore(server.url, "acting"), replace(job.layout, capacity=10_000)
        store.create(layout, Status(steps=job.config.steps, consumed_steps=NO_LIMIT), [])
        store.set(job.build_network().to_bytes(), version=0)
        yield store


def measure_bare(actor: Actor, seconds: float) -> float:
    """Steps per second of the actor's own emulators under random actions, all shards at once, with nothing recorded."""
    shards, random = actor._shards, np.random.default_rng(0)
    games, is_pipelined = [shard.envs._games for shard in shards], len(shards) > 1

    def send_actions(game: ale_py.AtariVectorEnv) -> None:
        game.send(random.integers(game.single_action_space.n, size=game.num_envs))

    def step() -> None:
        for game in games:
            game.recv()
            send_actions(game)

    if not is_pipelined:
        send_actions(games[0])
    rate = measure_call_rate(step, seconds)
    if not is_pipelined:
        games[0].recv()
    return rate * sum(game.num_envs for game in games)


def measure_actor(actor: Actor, seconds: float) -> float:
    """Steps per second. A call that only sends a segment plays none."""
    start, sent, calls = time.perf_counter(), actor.segments_sent, 0
    while time.perf_counter() < start + seconds or actor.segments_sent == sent:
        calls += actor.step()
    return (calls - actor.segments_sent + sent) * actor._config.lanes / (time.perf_counter() - start)


def measure_rounds(
    job: Job, store: RedisStore, rounds: int, seconds: float, delay_ms: float = 0, index: int = 0,
    barrier: Barrier | None = None,
) -> np.ndarray:  # fmt: skip
    """Steps per second [rounds, 3]: of the bare environment, of one actor and, given a `barrier`, of two."""
    with configure_torch(1), closing(job.build_actor(store, index, index)) as actor:
        if delay_ms:

            def compute_delayed_outputs(observations: np.ndarray, state: object) -> np.ndarray:
                time.sleep(delay_ms / 1e3)
                return np.zeros((len(observations), job.spaces.actions))

            actor._policy.run_network = compute_delayed_outputs
        while actor.segments_sent < WARM_UP_SEGMENTS:
            actor.step()
        rates, measurements = np.zeros((rounds, 3)), [(measure_bare, 1), (measure_actor, 1), (measure_actor, 2)]
        for round_index in range(rounds):
            for column, (measure, processes) in enumerate(measurements[: 3 if barrier else 2]):
                if barrier:
                    barrier.wait(timeout=seconds + 120)
                if index < processes:
                    rates[round_index, column] = measure(actor, seconds)
    return rates


def compare_with_bare(game: str, rounds: int, seconds: float, delay_ms: float = 0, **settings: Any) -> np.ndarray:
    """Steps per second [rounds, 2] of the bare environment and of one actor."""
    job = create_job(game, **settings)
    with open_store(job) as store:
        return measure_rounds(job, store, rounds, seconds, delay_ms)[:, :2]


def measure_acting(game: str, env_count: int, rounds: int, seconds: float) -> None:
    job, spawn_context = create_job(game, lanes=env_count), multiprocessing.get_context("spawn")
    with open_store(job) as store, spawn_context.Manager() as manager, ProcessPoolExecutor(2, spawn_context) as pool:
        barrier = manager.Barrier(2)
        runs = [pool.submit(measure_rounds, job, store, rounds, seconds, 0, index, barrier) for index in range(2)]
        bare, one, two = np.sum([run.result() for run in runs], axis=0).T
    cells = (
        format_spread(bare, 0),
        format_spread(one, 0),
        format_spread(compute_ratios(one, bare), 2),
        format_spread(two, 0),
        format_spread(compute_ratios(two, one), 2),
    )
    print(f"| {game} | {env_count} | {' | '.join(cells)} |", flush=True)


def measure_wide_actor(game: str, rounds: int, seconds: float, delay_ms: float) -> None:
    settings = dict(lanes=256, segment_steps=2, actor_threads=hardware.count_cores())
    bare, one = compare_with_bare(game, rounds, seconds, delay_ms, **settings).T
    policy = f"a policy that sleeps {delay_ms:g} ms" if delay_ms else "the small network"
    cells = format_spread(bare, 0), format_spread(one, 0), format_spread(compute_ratios(one, bare), 2)
    print(f"| {game} | 256, {policy} | {' | '.join(cells)} | | |")


def time_first_segment(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, start = Path(temporary_directory, "run"), time.perf_counter()
        with closing(LiveRun(directory, "train", *arguments, "--out", directory)) as run:
            run.wait_for(lambda: any(directory.glob("replay/*")))
            return time.perf_counter() - start


def main(
    game: str = "PongNoFrameskip-v4", lanes: tuple[int, ...] = (8, 32), rounds: RoundCount = 7, seconds: float = 1
) -> None:
    """Prints medians, with the minimum and maximum over the rounds."""
    print(
        "| Game | Environments | Bare steps/s | One actor | Share | Two actors | Ratio |\n|---|---|---|---|---|---|---|"
    )
    for env_count in lanes:
        measure_acting(game, env_count, rounds, seconds)
    for delay_ms in (5, 0):
        measure_wide_actor(game, rounds, 2 * seconds, delay_ms)
    for flags in ([], ["--serial"]):
        durations = [time_first_segment(game, *flags) for _ in range(3)]
        print(f"{' '.join([game, *flags])}: the first segment is stored after {statistics.median(durations):.1f} s")


if __name__ == "__main__":
    tyro.cli(main)
