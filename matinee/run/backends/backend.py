"""The store and the workers of a run's mode."""

import json
import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from matinee import hardware
from matinee.config.addresses import redact_passwords
from matinee.errors import InputError
from matinee.learner.snapshot import Snapshot
from matinee.replay.attach import LIVE_FILE
from matinee.replay.memory_store import MemoryStore
from matinee.replay.redis_store import RedisStore
from matinee.replay.store import Store, StoreRefused, StoreUnavailable
from matinee.run.backends.cluster import join_cluster
from matinee.run.backends.local_ray import start_local_ray
from matinee.run.backends.placement import Placement
from matinee.run.backends.redis_server import RedisServer
from matinee.run.backends.redis_supervisor import RedisSupervisor
from matinee.run.backends.worker_group import WorkerGroup, WorkerStats
from matinee.run.cleanup import create_scratch_directory
from matinee.run.job import Job
from matinee.run.preflight.sizing import Costs
from matinee.run.signals import StopRequest

MAX_PRESTARTED_WORKERS = 16
"""Before the probe, when the number of actors is not yet known."""


def _delete_keys(store: RedisStore) -> None:
    with suppress(StoreUnavailable, StoreRefused):  # They expire.
        store.delete()


def _open_redis(url: str | None, host: str | None, stack: ExitStack) -> tuple[RedisStore, RedisSupervisor]:
    server = None
    if not url:
        server = stack.enter_context(closing(RedisServer(stack.enter_context(create_scratch_directory()), host)))
        url = server.url
    store = RedisStore(url, secrets.token_hex(8))
    try:
        supervisor = RedisSupervisor(store, server)
    except StoreUnavailable as error:
        raise InputError(f"cannot reach {error}") from None
    except StoreRefused as error:
        raise InputError(str(error)) from None
    except TypeError as error:
        raise InputError(f"the Redis URL has an option that is not known: {error}") from None
    if not server:
        stack.callback(_delete_keys, store)
    return store, supervisor


class Backend:
    """`stack` shuts down all that it starts. A local Ray starts only when it is first needed."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        self._is_serial, self._stack = job.config.serial, stack
        self._cluster = stack.enter_context(join_cluster(job)) if job.config.ray else None
        self._placement: Placement | None = self._cluster
        self.stop = stack.enter_context(closing(StopRequest()))
        self.store: Store = MemoryStore()
        self.supervisor: RedisSupervisor | None = None
        host = self._cluster.host if self._cluster else None
        if not self._is_serial:
            self.store, self.supervisor = _open_redis(job.config.redis, host, stack)

    def _get_placement(self, worker_count: int) -> Placement:
        self._placement = self._placement or self._stack.enter_context(start_local_ray(worker_count))
        self.stop.install_handlers()
        return self._placement

    def has_gpu(self) -> bool:
        return self._cluster.has_free_gpu() if self._cluster else hardware.has_nvidia_driver()

    def run_probe(self, probe: Callable[[], Costs | None], on_gpu: bool) -> Costs | None:
        if self._is_serial:
            return probe()
        return self._get_placement(min(hardware.count_cores(), MAX_PRESTARTED_WORKERS)).run_probe(probe, on_gpu)

    def register_directory(self, path: Path) -> dict[str, str]:
        """The entries of live.json that locate the store. Deletes the keys that a killed driver of `path` left."""
        if not (isinstance(self.store, RedisStore) and self.supervisor):
            return {}
        with suppress(OSError, ValueError, LookupError, TypeError):
            previous = json.loads((path / LIVE_FILE).read_bytes())
            if previous["directory"] == str(path.resolve()):  # Not in a copy of a run that may be alive.
                _delete_keys(RedisStore(self.store.url, previous["run"]))
        url = self.supervisor.local_url or redact_passwords(self.store.url)
        return {"directory": str(path.resolve()), "redis": url, "run": self.store.run}

    def start_workers(self, job: Job, snapshot: Snapshot | None, stats: WorkerStats) -> WorkerGroup:
        if self._is_serial:
            from matinee.run.backends.serial import SerialWorkerGroup

            return self._stack.enter_context(closing(SerialWorkerGroup(job, self.store, snapshot, stats)))
        placement = self._get_placement(job.config.actors + 1)  # It sets variables that Ray reads on import.
        from matinee.run.backends.ray_workers import RayWorkerGroup

        return self._stack.enter_context(closing(RayWorkerGroup(job, self.store, snapshot, stats, placement)))
