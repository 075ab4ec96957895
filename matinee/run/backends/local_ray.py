"""A private Ray on this machine, which listens on loopback and makes no outbound connections."""

import importlib
import logging
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from matinee import hardware
from matinee.run.backends import ray_internals
from matinee.run.backends.placement import Assignment, run_probe_task
from matinee.run.cleanup import CleanupProcess, create_scratch_directory
from matinee.run.job import Job
from matinee.run.preflight.sizing import Costs

COMMON_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Workers inherit the driver's visible GPUs and its niceness.
INHERIT_FROM_DRIVER = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0", "RAY_worker_niceness": "0"}
LOCAL_VARIABLES = COMMON_VARIABLES | LOOPBACK_ONLY | INHERIT_FROM_DRIVER
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""A batch of images spans thousands of small pages. glibc reads this only when a process starts."""


def _import_torch() -> None:
    importlib.import_module("matinee.learner.learner")


class LocalPlacement:
    """Schedules all workers on this node with num_cpus=0 and no GPUs, so that actors may outnumber the cores."""

    def __init__(self, worker_count: int) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._worker_count = worker_count
        affinity = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._options = {"num_cpus": 0, "scheduling_strategy": affinity}

    def run_probe(self, probe: Callable[[], Costs | None], on_gpu: bool) -> Costs | None:
        import ray

        # Ray reuses idle worker processes for the actors, which start seconds sooner if torch is imported.
        for _ in range(self._worker_count - 1 if on_gpu else 0):
            ray.remote(_import_torch).options(**self._options).remote()
        return run_probe_task(probe, on_gpu, self._options)

    def assign(self, job: Job, role: str, index: int = 0) -> Assignment:
        if role == "actor" and 0 < job.config.gpu_actors <= index:
            job = job.override(actor_device="cpu")
        cores = hardware.count_cores()
        threads = {"learner": job.count_learner_threads(cores), "actor": 1, "evaluation": max(1, cores // 2)}
        return Assignment(job, self._options, threads[role])

    def get_actor_count(self, job: Job) -> int:
        return job.config.actors

    def is_waiting_for_resources(self, role: str, seconds: float) -> bool:
        return False

    def should_move_learner(self) -> bool:
        return False


@contextmanager
def start_local_ray(worker_count: int) -> Iterator[LocalPlacement]:
    """Start Ray and shut it down on exit, unless this process has already initialized it."""
    with mock.patch.dict(os.environ, LOCAL_VARIABLES):
        import ray
    with ExitStack() as stack:
        if not ray.is_initialized():
            _init_ray(worker_count, stack, stack.enter_context(create_scratch_directory()))
        yield LocalPlacement(worker_count)


def _init_ray(worker_count: int, stack: ExitStack, directory: Path) -> None:
    import ray

    search_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    authentication = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    stack.enter_context(mock.patch.dict(os.environ, LOCAL_VARIABLES | authentication))
    stack.enter_context(ray_internals.force_loopback())
    ray_internals.clear_token_cache()
    stack.callback(ray_internals.clear_token_cache)
    after_shutdown = stack.enter_context(ExitStack())
    stack.callback(ray.shutdown)
    with mock.patch.dict(os.environ, HUGE_PAGES | os.environ, PYTHONPATH=search_path, RAY_TMPDIR=str(directory)):
        ray_internals.init_without_monitoring(
            address="local", num_cpus=worker_count, num_gpus=0, log_to_driver=False, logging_level=logging.ERROR,
            object_store_memory=1 << 30,
        )  # fmt: skip
    _register_agent_cleanup(ray_internals.get_raylet_pid(), after_shutdown)


def _register_agent_cleanup(raylet_pid: int, stack: ExitStack) -> None:
    """Kill the raylet's agents when `stack` closes or the driver dies: they would outlive Ray by a minute."""
    for child in psutil.Process(raylet_pid).children():
        with suppress(psutil.NoSuchProcess):
            if re.search(r"^ray::\w+Agent|agent(/main)?\.py ", " ".join(child.cmdline())):
                stack.callback(CleanupProcess('kill -9 "$1"', str(child.pid)).cancel)
                stack.callback(_kill_process, child)


def _kill_process(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.kill()
