"""Time a job's environment, inference and update on each device, in about a second."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from matinee import hardware
from matinee.actors.environments import preserve_global_rng
from matinee.actors.vector_envs import create_env_seeds, open_vector_env
from matinee.run.backends.worker_group import configure_torch
from matinee.run.job import Job
from matinee.run.preflight.sizing import Costs

if TYPE_CHECKING:
    import torch

TIMING_SECONDS = 0.05
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 8, 64
CHEAP_STEP_SECONDS = 50e-6
"""One actor of such an environment supplies a small network's learner."""
MAX_OUTPUT_ERROR = 0.1
"""Relative to the CPU's outputs. bf16 stays under 0.02."""

log = logging.getLogger(__name__)


def _time_calls(function: Callable[[], object]) -> float:
    """The median seconds of a call. The first is left out, unless it alone takes all the time."""
    durations: list[float] = []
    deadline = time.perf_counter() + TIMING_SECONDS
    while (start := time.perf_counter()) < deadline or not durations:
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:] or durations)


def _time_environment(job: Job) -> tuple[float, float, np.ndarray]:
    """The seconds to start one and to step it, and observations from it."""
    random, start, space = np.random.default_rng(0), time.perf_counter(), job.spaces.action_space
    with (
        preserve_global_rng(),
        closing(open_vector_env(job.environment, job.spaces, create_env_seeds(0, 0, 1), pausable=False)) as envs,
    ):
        start_seconds, observations = time.perf_counter() - start, [envs.current.observations[0]]

        def step_randomly() -> None:
            scores = random.random((1, job.spaces.actions)) + (0 if envs.current.masks is None else envs.current.masks)
            envs.step(scores.argmax(1) if space.kind == "Discrete" else np.zeros((1, *space.shape), space.dtype))
            observations[:] = [*observations[1 - CPU_BATCH_SIZE :], envs.current.observations[0]]

        return start_seconds, _time_calls(step_randomly), np.resize(observations, (CPU_BATCH_SIZE, *job.spaces.shape))


def _build_inference(job: Job, device: str, observations: np.ndarray) -> Callable[[], np.ndarray]:
    """A function that gives the network's first output for `observations`."""
    import torch

    network, generator = job.build_network(device), torch.Generator().manual_seed(0)
    for parameter in network.requires_grad_(False).parameters():
        if not parameter.any():  # A head of zeros would make any two devices agree.
            parameter.copy_(0.01 * torch.randn(parameter.shape, generator=generator))
    policy = job.agent.create_policy(network, job.config, seed=0, evaluation=True)
    state = policy.create_state(len(observations))
    return lambda: outputs[0] if isinstance(outputs := policy.run_network(observations, state), list) else outputs


def _time_learning(job: Job, device: "torch.device", max_batch_size: float = math.inf) -> float:
    """The learner's seconds for each step played."""
    import torch

    from matinee.learner.cuda_graph import CHECKED_UPDATES, CapturedUpdate
    from matinee.learner.devices import move_batch
    from matinee.learner.warm_up import create_example_batch, get_batch_size
    from matinee.policy.graphs import WARM_UP_CALLS, CudaGraphs

    size = int(max(2, min(get_batch_size(job.config, job.data_spec), max_batch_size)))
    algorithm = job.override(device=device.type, compile="off").build_algorithm()[0]
    batch = move_batch(create_example_batch(job.data_spec, job.spaces, size), device)
    if device.type == "cuda":
        update = CapturedUpdate(algorithm, CudaGraphs(), lambda: batch)
        for _ in range(WARM_UP_CALLS + CHECKED_UPDATES):
            update()

        def update_and_wait() -> None:
            update()
            torch.cuda.synchronize()

        seconds = _time_calls(update_and_wait)
    else:
        algorithm.run_update(batch)
        seconds = _time_calls(lambda: algorithm.run_update(batch))
    return seconds / size * (job.data_spec.replay.samples_per_step if job.data_spec.replay else 1)


def _time_gpu_inference(job: Job, observations: np.ndarray, expected: np.ndarray) -> float | None:
    run_inference = _build_inference(job, "cuda", np.resize(observations, (GPU_BATCH_SIZE, *job.spaces.shape)))
    error = np.linalg.norm(run_inference()[: len(expected)] - expected) / (np.linalg.norm(expected) + 1e-30)
    if not error <= MAX_OUTPUT_ERROR:
        log.warning("The policy's outputs on the GPU differ from the CPU's by %.0f%%: auto avoids it.", 100 * error)
        return None
    return _time_calls(run_inference)


def measure_costs(job: Job, tries_gpu: bool) -> Costs | None:
    """None if the environment and the network are both so cheap that no measurement would change the defaults."""
    if not job.is_costly and not tries_gpu and _time_environment(job)[1] < CHEAP_STEP_SECONDS:
        return None
    import torch

    from matinee.learner.devices import choose_device, wrap_device_errors

    env_start, env_step, observations = _time_environment(job)
    config = job.config
    with configure_torch(1), torch.random.fork_rng(devices=[]):
        run_inference = _build_inference(job, "cpu", observations)
        expected, cpu_inference = run_inference(), _time_calls(run_inference) / CPU_BATCH_SIZE
        # An update costs about four forward passes a sample.
        cpu_learning = _time_learning(job, torch.device("cpu"), TIMING_SECONDS / (4 * cpu_inference))
        costs = Costs(hardware.count_cores(), job.is_costly, env_start, env_step, cpu_inference, cpu_learning)
        if config.actor_device == "cuda":
            choose_device("cuda", flag="--actor-device")
        if not tries_gpu or choose_device("cuda" if config.device == "cuda" else "auto").type != "cuda":
            return costs
        with wrap_device_errors("learner"):
            gpu_learning = _time_learning(job, torch.device("cuda"))
            gpu_inference = _time_gpu_inference(job, observations, expected)
            return replace(costs, gpu_inference=gpu_inference, gpu_learning=gpu_learning)
