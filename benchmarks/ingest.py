"""How many steps one Redis and one sampler ingest: python benchmarks/ingest.py [--actors 64 256] [--game ID]

Simulated actors share one process, each with a connection of its own. Like real ones they read the status, keep within
their lag and append a segment, but a recorded one. The sampler is a GPU learner's, with its frames in host memory.
"""

import itertools
import multiprocessing
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import psutil
import torch
import tyro
from live_run import get_cpu_seconds
from recordings import Recording, measure_call_rate, record_segments
from rounds import RoundCount, format_spread

from matinee.learner.devices import DeviceArrays
from matinee.replay.archive import Archive
from matinee.replay.rate_limiter import Backlog
from matinee.replay.reader import BackgroundSegmentReader, SegmentReader
from matinee.replay.redis_store import RedisStore
from matinee.replay.sampler import Sampler
from matinee.replay.store import NO_LIMIT, Status
from matinee.run.backends.redis_server import RedisServer
from matinee.run.cleanup import create_scratch_directory
from matinee.run.preflight.sizing import WIDE_ENV_COUNT, WIDE_SEGMENT_STEPS

LARGE_MACHINE = {"lanes": 8, "segment_steps": 16, "max_lag": 1}
BUSY_GAME = "ALE/Riverraid-v5"


def simulate_actors(url: str, run: str, actors: int, segments: list[bytes], steps: int) -> None:
    clients = [(RedisStore(url, run), Backlog(LARGE_MACHINE["max_lag"])) for _ in range(actors)]
    sequence = 0
    while True:
        for index, (store, backlog) in enumerate(clients):
            while not backlog.allows_segment((status := store.get_status()).consumed_steps, status.steps):
                time.sleep(0.001)
            backlog.add(store.append(str(index), sequence, segments[(sequence + index) % len(segments)], steps))
        sequence += 1


def measure_ingest(
    recording: Recording, store: RedisStore, server: psutil.Process, actors: int, seconds: float
) -> None:
    layout = recording.job.layout
    store.create(layout, Status(consumed_steps=0), [])
    arguments = store.url, store.run, actors, recording.segments, recording.segment_steps
    senders = multiprocessing.get_context("spawn").Process(target=simulate_actors, args=arguments, daemon=True)
    senders.start()
    with closing(BackgroundSegmentReader(SegmentReader(store, layout))) as reader:
        sampler = Sampler(reader, alpha=0.5)

        def ingest_segments() -> None:
            sampler.refresh(wait_seconds=0.02)
            store.set(consumed_steps=reader.position)

        while reader.position < 2 * layout.capacity:
            ingest_segments()
        processes = psutil.Process(), server
        start, first, before = time.perf_counter(), reader.position, [get_cpu_seconds(process) for process in processes]
        measure_call_rate(ingest_segments, seconds)
        steps, elapsed = reader.position - first, time.perf_counter() - start
        costs = [(get_cpu_seconds(process) - old) / steps * 1e6 for process, old in zip(processes, before, strict=True)]
    senders.kill()
    senders.join()
    assert reader.skipped_count == 0
    print(f"{actors:>6} {steps / elapsed:>10,.0f} {costs[0]:>16.2f} {costs[1]:>14.2f}")


def send_at_rate(url: str, run: str, segments: list[bytes], steps: int, steps_per_second: float) -> None:
    store, start = RedisStore(url, run), time.perf_counter()
    for sequence in itertools.count():
        time.sleep(max(start + sequence * steps / steps_per_second - time.perf_counter(), 0))
        store.append("sender", sequence, segments[sequence % len(segments)], steps)


def measure_update_delay(
    store: RedisStore, device: str, rounds: int, steps_per_second: float = 40_000
) -> list[tuple[float, float]]:
    """For each round, the steps/s ingested and the share of its rate that the update thread lost.

    An update is one call of about 1 ms without the GIL.
    """
    recording = record_segments(
        BUSY_GAME, 96, preset="btr", lanes=WIDE_ENV_COUNT, segment_steps=WIDE_SEGMENT_STEPS, capacity=100_000
    )
    layout, segments = recording.job.layout, recording.segments
    matrix, shares, rates = torch.rand(320, 320), [], []
    sampler = Sampler(SegmentReader(store, layout), DeviceArrays(torch.device(device)), alpha=0.5)

    def update_and_refresh() -> None:
        for _ in range(20):
            matrix @ matrix
        sampler.refresh()

    for _ in range(rounds):
        store.create(layout, Status(consumed_steps=NO_LIMIT), [])
        arguments = store.url, store.run, segments, recording.segment_steps, steps_per_second
        sender = multiprocessing.get_context("spawn").Process(target=send_at_rate, args=arguments, daemon=True)
        with closing(BackgroundSegmentReader(SegmentReader(store, layout), sampler.stage)) as sampler.reader:
            idle_rate = measure_call_rate(update_and_refresh, 2)
            sender.start()
            while sampler.reader.position < layout.capacity:
                update_and_refresh()
            first, start = sampler.reader.position, time.perf_counter()
            shares.append(1 - measure_call_rate(update_and_refresh, 2) / idle_rate)
            rates.append((sampler.reader.position - first) / (time.perf_counter() - start))
        sender.kill()
        sender.join()
    return list(zip(rates, shares, strict=True))


def measure_other_costs(recording: Recording, store: RedisStore, server: psutil.Process, directory: Path) -> None:
    """The other costs that grow with the number of actors."""

    def measure_cpu_us(process: psutil.Process, call: Callable[[], object]) -> float:
        before = get_cpu_seconds(process)
        calls = measure_call_rate(call, 1.5) * 1.5
        return (get_cpu_seconds(process) - before) / calls * 1e6

    job, archive = recording.job, Archive(directory / "replay", 0)
    store.create(job.layout, Status(), [])
    recording.append_to(store, 8 * recording.segment_steps)

    def archive_segments() -> None:
        archive.append(store.read(0))
        for path in directory.glob("replay/*"):
            path.unlink()

    archiving_us = measure_cpu_us(psutil.Process(), archive_segments) / store.get_status().steps
    print(f"The driver reads and archives a step: {archiving_us:.2f} µs")
    weights = job.build_network().to_bytes()
    store.set(weights, version=0)
    print(f"Redis answers a waiting actor: {measure_cpu_us(server, store.get_status):.1f} µs")
    print(f"Redis sends {len(weights) / 1e6:.2f} MB of weights: {measure_cpu_us(server, store.get_weights):.0f} µs")
    with closing(job.build_actor(store, 0, 0)) as actor:
        store.create(job.layout, Status(steps=job.config.epsilon_steps), [])
        store.set(weights, version=0)
        print(f"A real actor plays a step: {measure_cpu_us(psutil.Process(), actor.step) / job.config.lanes:.0f} µs")


def main(
    actors: tuple[int, ...] = (64, 256),
    game: str = "ALE/Pong-v5",
    seconds: float = 4,
    device: str = "cpu",
    rounds: RoundCount = 7,
) -> None:
    torch.set_num_threads(1)
    recording = record_segments(game, **LARGE_MACHINE)
    size = sum(map(len, recording.segments)) / len(recording.segments) / recording.segment_steps
    print(f"{game}: segments of {recording.segment_steps} steps, {size:.0f} bytes a step. Costs are CPU time.")
    print("actors    steps/s  sampler µs/step  Redis µs/step")
    with create_scratch_directory() as directory, closing(RedisServer(directory)) as redis_server:
        store = RedisStore(redis_server.url, "ingest")
        (server,) = (child for child in psutil.Process().children() if child.name() == "redis-server")
        for count in actors:
            measure_ingest(recording, store, server, count, seconds)
        measure_other_costs(recording, store, server, directory)
        rates, shares = zip(*measure_update_delay(store, device, rounds), strict=True)
        print(
            f"{BUSY_GAME}: {format_spread(rates, 0)} steps/s"
            f" delay the update thread by {format_spread(shares, 3)} of its time"
        )


if __name__ == "__main__":
    tyro.cli(main)
