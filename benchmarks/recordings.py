"""Segments of random play, for benchmarks that need more steps than an emulator can produce in the time available."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from matinee.actors.environments import describe_environment, find_environment
from matinee.agents import load_agent
from matinee.replay.memory_store import MemoryStore
from matinee.replay.segment import decode_segment
from matinee.replay.store import NO_LIMIT, Status, Store
from matinee.run.job import Job
from matinee.run.preflight.resolution import Machine, resolve_config


@dataclass(frozen=True)
class Recording:
    job: Job
    segments: list[bytes]

    @property
    def segment_steps(self) -> int:
        return self.job.config.lanes * self.job.config.segment_steps

    def append_to(self, store: Store, steps: int) -> None:
        """Append the segments cyclically until they total at least `steps`."""
        for sequence, data in enumerate(islice(cycle(self.segments), -(-steps // self.segment_steps))):
            store.append("recording", sequence, data, self.segment_steps)


def create_job(env: str, **settings: Any) -> Job:
    environment = find_environment(env, {})
    spaces, task = describe_environment(environment)
    config = resolve_config(settings | {"env": env}, task, Machine())
    return Job(load_agent(config.algo), config, environment, spaces, task)


def record_segments(env: str, steps_per_env: int = 512, **settings: Any) -> Recording:
    job = create_job(env, serial=True, **settings)
    store, segments = MemoryStore(), []
    store.create(job.layout, Status(consumed_steps=NO_LIMIT), [])
    with closing(job.build_actor(store, 0, 0)) as actor:
        while len(segments) * job.config.segment_steps < steps_per_env:
            sent_count = actor.segments_sent
            actor.step()
            if actor.segments_sent > sent_count:
                data = store.read(store.get_status().steps - 1)[0].data
                # A wide actor's first segments are shorter.
                segments += [data] * (
                    decode_segment(data, job.layout).steps == job.config.lanes * job.config.segment_steps
                )
    return Recording(job, segments)


def measure_call_rate(function: Callable[[], object], seconds: float, synchronize: Callable[[], object] = int) -> float:
    """Calls per second. `synchronize` waits for asynchronous work that the calls have queued."""
    synchronize()
    start, call_count = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        function()
        call_count += 1
    synchronize()
    return call_count / (time.perf_counter() - start)
