"""Score a policy on whole episodes, from seeds that training did not use."""

import json
import statistics
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from matinee.actors.environments import preserve_global_rng
from matinee.actors.vector_envs import EPISODE_OVER, TRUNCATED, VectorEnv, create_env_seeds, open_vector_env
from matinee.run.job import Job

if TYPE_CHECKING:
    from matinee.policy.batch_policy import BatchPolicy

MAX_STEPS = 27_000
"""The end of any episode in an environment that has no time limit."""
MAX_ENV_COUNT = 16


class Round(NamedTuple):
    """One episode in each of several environments."""

    scores: np.ndarray
    lengths: np.ndarray
    capped: np.ndarray


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    capped: int
    """Episodes that a limit on their length ended."""
    protocol: dict[str, Any]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.returns)

    def to_json(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, **vars(self)}

    def __str__(self) -> str:
        capped = f", {self.capped} of them capped by a time limit" if self.capped else ""
        protocol = describe_protocol(self.protocol)
        return f"score {self.mean:.2f} ± {self.std:.2f} over {len(self.returns)} episodes{capped}\n{protocol}"


def describe_protocol(protocol: dict[str, Any]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in protocol.items())


def build_job_policy(job: Job, weights: bytes, seed: int) -> "BatchPolicy":
    """On a GPU, if the run's actors used one and this machine has one."""
    from matinee.learner.devices import choose_device

    network = job.build_network(choose_device("auto", job.config.actor_device == "cuda"))
    network.load_bytes(weights)
    return job.agent.create_policy(network, job.config, seed, evaluation=True)


def _get_step_cap(job: Job) -> int:
    """A frame limit bounds the steps too, and the emulator enforces it."""
    return job.task.step_limit or job.task.frame_limit or MAX_STEPS


def get_protocol(job: Job, policy: "BatchPolicy", episodes: int, seed: int, checkpoint: str) -> dict[str, Any]:
    environment, task = job.environment, job.task
    protocol: dict[str, Any] = {"env": environment.name, "checkpoint": checkpoint, "episodes": episodes, "seed": seed}
    protocol |= {"env_kwargs": json.dumps(environment.kwargs)} if environment.kwargs else {}
    protocol |= policy.describe_protocol()
    if (options := environment.atari_options) and job.spaces.shape == options.shape:
        protocol |= options.describe_protocol()
    elif task.atari or task.frame_limit:
        protocol |= {"sticky_actions": task.sticky_actions, "frame_cap": task.frame_limit}
    return protocol if task.frame_limit and not task.step_limit else protocol | {"step_cap": _get_step_cap(job)}


def _play_round(job: Job, policy: "BatchPolicy", envs: VectorEnv, should_stop: Callable[[], bool]) -> Round:
    count, space = len(envs.current.observations), job.spaces.action_space
    scores, lengths = np.zeros(count), np.zeros(count, int)
    active, truncated = np.ones(count, bool), np.zeros(count, bool)
    actions, state = np.zeros((count, *space.shape), space.dtype), policy.create_state(count)
    for _ in range(_get_step_cap(job)):
        observations, masks = envs.current
        actions[active] = policy.act(observations[active], None if masks is None else masks[active], state).actions
        step = envs.step(actions, active)
        scores += step.rewards
        lengths += active
        truncated |= step.ends & EPISODE_OVER == TRUNCATED
        continues = step.ends & EPISODE_OVER == 0
        state, active = {name: values[continues[active]] for name, values in state.items()}, active & continues
        if should_stop() or not active.any():
            break
    return Round(scores, lengths, truncated | active)


def play_episodes(
    job: Job, policy: "BatchPolicy", seeds: np.ndarray, threads: int, should_stop: Callable[[], bool],
    open_first_vector_env: Callable[..., VectorEnv] = open_vector_env,
) -> list[Round]:  # fmt: skip
    """Each episode has a seed and an environment of its own, so short ones get no more weight than long ones."""
    max_count = MAX_ENV_COUNT if job.task.vectorized else min(MAX_ENV_COUNT, job.config.lanes)
    env_count = 1 if job.task.one_instance else max_count
    rounds = []
    with preserve_global_rng():
        for first in range(0, len(seeds), env_count):
            open_envs = open_vector_env if first else open_first_vector_env
            with closing(open_envs(job.environment, job.spaces, seeds[first : first + env_count], threads)) as envs:
                rounds.append(_play_round(job, policy, envs, should_stop))
            if should_stop():
                break
    return rounds


def summarize_episodes(job: Job, policy: "BatchPolicy", rounds: list[Round], seed: int, checkpoint: str) -> Evaluation:
    scores, lengths, capped = (np.concatenate(column) for column in zip(*rounds, strict=True))
    protocol = get_protocol(job, policy, len(scores), seed, checkpoint)
    return Evaluation(scores.tolist(), lengths.tolist(), int(capped.sum()), protocol)


def evaluate_weights(
    job: Job, weights: bytes, checkpoint: str, episodes: int, seed: int = 0, threads: int = 1,
    should_stop: Callable[[], bool] = bool, open_first_vector_env: Callable[..., VectorEnv] = open_vector_env,
) -> Evaluation:  # fmt: skip
    policy, seeds = build_job_policy(job, weights, seed), create_env_seeds(seed, 0, episodes, evaluation=True)
    rounds = play_episodes(job, policy, seeds, threads, should_stop, open_first_vector_env)
    return summarize_episodes(job, policy, rounds, seed, checkpoint)
