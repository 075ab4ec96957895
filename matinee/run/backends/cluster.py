"""Cluster mode: join a Ray cluster, and spread the run over its nodes."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from matinee.errors import InputError, RunError
from matinee.run.backends import ray_internals
from matinee.run.backends.local_ray import COMMON_VARIABLES
from matinee.run.backends.placement import Assignment, run_probe_task
from matinee.run.job import Job
from matinee.run.preflight.sizing import Costs
from matinee.run.user_code import JOB_FILES, find_user_code
from matinee.timeouts import wait_until

NODE_REFRESH_SECONDS = 1
CONNECT_TIMEOUT_SECONDS = RESERVATION_TIMEOUT_SECONDS = RELEASE_TIMEOUT_SECONDS = 10
EXPECTED_START_SECONDS = 30
WARNING_INTERVAL_SECONDS = 120
GPU_TIMEOUT_SECONDS = 900
GPU_LEARNER_CPUS = 3
LOOPBACK_HOSTS = (None, "localhost", "127.0.0.1", "::1")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cpus: int
    gpus: float
    free_cpus: int
    free_gpus: float


def _list_alive_nodes() -> list[Node]:
    import ray

    free = ray_internals.get_free_resources()

    def to_counts(resources: dict[str, float]) -> tuple[int, float]:
        return int(resources.get("CPU", 0)), resources.get("GPU", 0)

    return [
        Node(node["NodeID"], node["NodeName"], *to_counts(node["Resources"]), *to_counts(free.get(node["NodeID"], {})))
        for node in ray.nodes()
        if node["Alive"]
    ]


class ClusterPlacement:
    """Each actor requests a CPU from Ray. The learner requests none, or actors could block its restart indefinitely.

    A placement group reserves the learner's CPUs. If they are taken, the learner runs without a reservation.
    """

    def __init__(self, job: Job) -> None:
        import ray

        self._job = job
        self.host: str = ray.util.get_node_ip_address()
        """This node's address in the cluster, where the run's own Redis listens."""
        self._learner_threads = 1
        self._driver_node_id = ray.get_runtime_context().get_node_id()
        self._nodes, self._refreshed_at = _list_alive_nodes(), time.monotonic()
        self._learner_node: Node | None = None
        self._on_gpu = False
        self._reservation: Any = None
        self._reserved_cpus = 0
        self._actor_cpus = self._previous_free_cpus = 0
        self._next_warning_at: dict[str, float] = {}
        if job.config.redis and len(self._nodes) > 1 and urlsplit(job.config.redis).hostname in LOOPBACK_HOSTS:
            raise InputError(f"the other nodes cannot reach that --redis: give an address such as {self.host}")

    def _sum_resource(self, resource: str) -> int:
        return sum(getattr(node, resource) for node in self._nodes)

    @property
    def _prefers_gpu(self) -> bool:
        return self._job.config.device == "auto" and self._job.is_costly

    def has_free_gpu(self, fraction: float = 1) -> bool:
        return any(node.free_gpus >= fraction for node in self._nodes)

    def run_probe(self, probe: Callable[[], Costs | None], on_gpu: bool) -> Costs | None:
        costs = run_probe_task(probe, on_gpu, {"num_cpus": 0, "num_gpus": 1})
        # Until Ray counts the probe's GPU as free again, the learner would be placed on a CPU.
        wait_until(lambda: any(node.free_gpus >= 1 for node in _list_alive_nodes()), RELEASE_TIMEOUT_SECONDS, 0.1)
        return costs

    @property
    def _learner_gpus(self) -> float:
        """The learner shares its GPU with actors only if the cluster has no other."""
        config = self._job.config
        return config.actor_gpu_fraction if config.actor_device == "cuda" and self._sum_resource("gpus") <= 1 else 1

    @property
    def _gpu_actor_cpus(self) -> int:
        return self._job.config.actor_threads or 1

    def _count_gpu_actors(self) -> int:
        """Return the number that each node's GPU fractions and CPUs allow, with one fraction left for evaluations."""
        config, fraction = self._job.config, self._job.config.actor_gpu_fraction
        count = spare_fractions = 0
        for node in self._nodes if config.actor_device == "cuda" else ():
            hosts_learner = self._learner_node is not None and node.id == self._learner_node.id
            gpus = node.gpus - self._learner_gpus * (hosts_learner and self._on_gpu)
            fractions = int(gpus) * int(1 / fraction) + int(gpus % 1 / fraction + 1e-9)
            node_actor_count = min(fractions, (node.cpus - self._reserved_cpus * hosts_learner) // self._gpu_actor_cpus)
            count, spare_fractions = count + node_actor_count, spare_fractions + fractions - node_actor_count
        count -= config.evaluates and not spare_fractions and count > 1
        return min(count, config.gpu_actors or count)

    def assign(self, job: Job, role: str, index: int = 0) -> Assignment:
        self._job, fraction = job, job.config.actor_gpu_fraction
        if role == "learner":
            return self._assign_learner()
        uses_gpus = job.config.actor_device == "cuda"
        if uses_gpus:
            self._nodes = _list_alive_nodes()
        if role == "actor" and index < self._count_gpu_actors():
            return Assignment(job, {"num_cpus": self._gpu_actor_cpus, "num_gpus": fraction}, 1)
        if role == "evaluation" and uses_gpus and self.has_free_gpu(fraction):
            return Assignment(job, {"num_cpus": 0, "num_gpus": fraction}, 1)
        if role == "actor" and uses_gpus and index == 0:
            log.warning("No GPU has a fraction of %g and the CPUs for an actor, so all actors use CPUs.", fraction)
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD"} if role == "actor" else {"num_cpus": 0}
        return Assignment(job.override(actor_device="cpu", actor_threads=1), options, 1)

    def _assign_learner(self) -> Assignment:
        node, job = self._place_learner(), self._job
        affinity = ray_internals.create_node_preference(node.id)
        options = {
            "num_cpus": 0, "num_gpus": self._learner_gpus * self._on_gpu,
            "scheduling_strategy": affinity if node.gpus or not self._on_gpu else "DEFAULT",
        }  # fmt: skip
        if not self._on_gpu and job.config.device == "auto":
            # Ray does not hide GPUs from a worker with num_gpus=0, and they may belong to another job.
            job = job.override(device="cpu")
        return Assignment(job, options, self._learner_threads)

    def _place_learner(self) -> Node:
        self._nodes = _list_alive_nodes()
        previous_node, had_gpu = self._learner_node, self._on_gpu
        # The GPU of a learner that has just died may not be counted as free yet.
        released_id = previous_node.id if previous_node and had_gpu and previous_node.gpus else None
        gpu_nodes = [node for node in self._nodes if node.free_gpus >= self._learner_gpus or node.id == released_id]
        self._on_gpu = self._job.config.device == "cuda" or (self._prefers_gpu and bool(gpu_nodes))
        # Prefer the driver's node: it hosts Redis, and its failure ends the run anyway.
        candidates = gpu_nodes if self._on_gpu and gpu_nodes else self._nodes
        node = max(candidates, key=lambda node: (node.id == self._driver_node_id and node.cpus > 0, node.cpus, node.id))
        if not previous_node or (node.id, self._on_gpu) != (previous_node.id, had_gpu):
            self._reserve_cores(node)
            if gpu_nodes or not self._on_gpu:
                log.info("The learner is placed on %s%s.", node.name, ", on a GPU" if self._on_gpu else "")
        self._learner_node = node
        return node

    def _reserve_cores(self, node: Node) -> None:
        from ray.util import placement_group

        self.close()
        config = self._job.config
        max_cpus = GPU_LEARNER_CPUS if self._on_gpu else self._job.count_learner_threads(node.cpus)
        # At least half of the free CPUs are left to actors.
        self._reserved_cpus = min(max_cpus, node.free_cpus, self._sum_resource("free_cpus") // 2)
        self._learner_threads = config.learner_threads or (1 if self._on_gpu else max(1, self._reserved_cpus))
        if self._reserved_cpus:
            bundle, selector = {"CPU": float(self._reserved_cpus)}, {"ray.io/node-id": node.id}
            self._reservation = placement_group([bundle], bundle_label_selector=[selector])
            if not self._reservation.wait(RESERVATION_TIMEOUT_SECONDS):
                self.close()

    def should_move_learner(self) -> bool:
        if self._on_gpu:
            return self._prefers_gpu and not self._sum_resource("gpus")
        return self._prefers_gpu and self.has_free_gpu(self._learner_gpus)

    def get_actor_count(self, job: Job) -> int:
        if not self._actor_cpus:
            self._actor_cpus = max(1, self._sum_resource("free_cpus") - self._reserved_cpus)
        if time.monotonic() - self._refreshed_at > NODE_REFRESH_SECONDS:
            self._nodes, self._refreshed_at = _list_alive_nodes(), time.monotonic()
            # Require two consecutive polls, because a CPU that a starting actor will take is still reported as free.
            idle_cpus = min(self._previous_free_cpus, self._sum_resource("free_cpus"))
            self._previous_free_cpus = 0 if idle_cpus else self._sum_resource("free_cpus")
            unreserved_cpus = self._sum_resource("cpus") - self._reserved_cpus
            self._actor_cpus = max(1, min(self._actor_cpus + idle_cpus, unreserved_cpus))
        # A GPU actor takes one CPU per emulator thread.
        return job.config.actors or max(1, self._actor_cpus - self._count_gpu_actors() * (self._gpu_actor_cpus - 1))

    def is_waiting_for_resources(self, role: str, seconds: float) -> bool:
        message = self._describe_missing_cpus(seconds) if role == "actor" else self._describe_missing_gpu(seconds)
        if message and role == "learner" and seconds > GPU_TIMEOUT_SECONDS:
            raise RunError(f"timed out after {GPU_TIMEOUT_SECONDS // 60} minutes. {message}")
        if message and time.monotonic() >= self._next_warning_at.get(message, 0):
            self._next_warning_at[message] = time.monotonic() + WARNING_INTERVAL_SECONDS
            log.warning("%s", message)
        return bool(message)

    def _describe_missing_cpus(self, seconds: float) -> str | None:
        expected, cpus = self._job.config.actors or self._actor_cpus, self._sum_resource("cpus")
        if (deficit := expected + self._reserved_cpus - cpus) > 0:
            return (
                f"CPUs missing: {deficit}. Actors need {expected}, the learner reserves {self._reserved_cpus},"
                f" and the cluster has {cpus}. The actors that fit will run; the rest start when nodes join."
            )
        if seconds > EXPECTED_START_SECONDS and not self._sum_resource("free_cpus"):
            return f"An actor has not started, and none of the cluster's {cpus} CPUs is free. See `ray status`."
        return None

    def _describe_missing_gpu(self, seconds: float) -> str | None:
        if self._on_gpu and not self._sum_resource("gpus"):
            return "The learner waits for a GPU, and the cluster has none. Add a GPU node, or use --device auto."
        if self._on_gpu and seconds > EXPECTED_START_SECONDS and not self.has_free_gpu(self._learner_gpus):
            return "The learner has not started, and none of the cluster's GPUs is free. See `ray status`."
        return None

    def close(self) -> None:
        from ray.util import remove_placement_group

        if self._reservation:
            remove_placement_group(self._reservation)
        self._reservation, self._reserved_cpus = None, 0


def warn_if_temporary(directory: Path) -> None:
    if JOB_FILES in directory.resolve().parts:
        log.warning("Ray may delete %s with the job's files. To keep the run, give --out '~/runs/NAME'.", directory)


def _check_address(address: str) -> None:
    """Fail fast: `ray.init` retries an unreachable address for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--ray takes `auto` or HOST:PORT, not {address}: run this on one of the cluster's nodes")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None


@contextmanager
def join_cluster(job: Job) -> Iterator[ClusterPlacement]:
    address = job.config.ray or "auto"
    if address != "auto":
        _check_address(address)
    with mock.patch.dict(os.environ, COMMON_VARIABLES), ExitStack() as stack:
        import ray
        from ray.exceptions import RayError

        if not ray.is_initialized():
            code = find_user_code()
            try:
                ray.init(
                    address=address, runtime_env={"py_modules": code} if code else None, log_to_driver=False,
                    logging_level=logging.ERROR,
                )  # fmt: skip
            except (ConnectionError, RuntimeError, ValueError, RayError) as error:
                raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
            stack.callback(ray.shutdown)
        yield stack.enter_context(closing(ClusterPlacement(job)))
