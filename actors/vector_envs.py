"""Several copies of an environment, stepped together, each starting a new episode in the step that ends one."""

import random
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol

import ale_py
import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from matinee.actors import validation
from matinee.actors.environments import Environment, wrap_environment_errors
from matinee.replay.segment import End
from matinee.spaces import MASK_KEY, Spaces

SEED_COUNT = 2**30
TERMINATED, TRUNCATED, LIFE_LOST = int(End.TERMINATED), int(End.TRUNCATED), int(End.LIFE_LOST)
EPISODE_OVER = TERMINATED | TRUNCATED
type ObservationRow = tuple[np.ndarray, np.ndarray | None]


def create_env_seeds(seed: int, generation: int, count: int, evaluation: bool = False) -> np.ndarray:
    """Distinct for each environment of each actor started; evaluation's are in a range that training never uses."""
    first = np.random.SeedSequence(seed).generate_state(1)[0].item() + generation * 1024
    return (first + np.arange(count)) % SEED_COUNT + SEED_COUNT * evaluation


class ObservationBatch(NamedTuple):
    """One row for each environment, in arrays that are never modified."""

    observations: np.ndarray
    masks: np.ndarray | None


class StepResult(NamedTuple):
    rewards: np.ndarray
    ends: np.ndarray
    finished: np.ndarray
    """The indices of the environments whose episode ended."""
    final: ObservationBatch | None
    """The final observation of each of those episodes."""


class VectorEnv(Protocol):
    current: ObservationBatch

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> StepResult:
        """Act and update `current`. Environments that are not `active` pause, if this was opened as `pausable`."""

    def close(self) -> None: ...


class AleVectorEnv:
    """All games in one of ALE's vector environments, which is fastest but cannot pause any of them."""

    def __init__(self, options: dict[str, Any], seeds: np.ndarray, threads: int = 1) -> None:
        self._games = ale_py.AtariVectorEnv(
            num_envs=len(seeds), num_threads=min(threads, len(seeds)), autoreset_mode=AutoresetMode.SAME_STEP,
            reward_clipping=False, **options,
        )  # fmt: skip
        observations, info = self._games.reset(seed=seeds)
        self.current, self._lives = ObservationBatch(observations, None), info["lives"]

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> StepResult:
        self.send(actions)
        return self.receive()

    def send(self, actions: np.ndarray) -> None:
        self._games.send(actions)

    def receive(self) -> StepResult:
        observations, rewards, terminated, truncated, info = self._games.recv()
        over = terminated | truncated
        ends = terminated * TERMINATED | truncated * TRUNCATED | ((info["lives"] < self._lives) & ~over) * LIFE_LOST
        self.current, self._lives = ObservationBatch(observations, None), info["lives"]
        finished = np.flatnonzero(over)
        final = ObservationBatch(info["final_obs"][finished], None) if len(finished) else None
        return StepResult(rewards, ends, finished, final)

    def close(self) -> None:
        self._games.close()


class PausableAleVectorEnv:
    """A separate emulator for each game, so that a paused one costs nothing during another's long episode."""

    def __init__(self, options: dict[str, Any], seeds: np.ndarray, threads: int = 1) -> None:
        with ThreadPoolExecutor(threads) as pool:  # Half of an emulator's start is its reset, which releases the GIL.
            self._games, self._threads = list(pool.map(partial(AleVectorEnv, options), seeds[:, None])), threads
        self._collect_observations()

    def _collect_observations(self) -> None:
        self.current = ObservationBatch(np.concatenate([game.current.observations for game in self._games]), None)

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> StepResult:
        count = len(self._games)
        rewards, ends, finals = np.zeros(count), np.zeros(count, int), []
        indices = range(count) if active is None else np.flatnonzero(active).tolist()
        for first in range(0, len(indices), self._threads):
            concurrent = indices[first : first + self._threads]
            for index in concurrent:
                self._games[index].send(actions[index : index + 1])
            for index in concurrent:
                (rewards[index],), (ends[index],), _, final = self._games[index].receive()
                finals += [final.observations] if final else []
        self._collect_observations()
        final = ObservationBatch(np.concatenate(finals), None) if finals else None
        return StepResult(rewards, ends, np.flatnonzero(ends & EPISODE_OVER), final)

    def close(self) -> None:
        for game in self._games:
            game.close()


class GymVectorEnv:
    def __init__(self, environment: Environment, spaces: Spaces, seeds: np.ndarray) -> None:
        self._spaces, self._is_discrete = spaces, spaces.action_space.kind == "Discrete"
        is_converted = spaces.masked or spaces.parts[0].path
        self._encoded_format = None if is_converted else (spaces.shape, np.dtype(spaces.dtype))
        random.seed(int(seeds[0]))
        np.random.seed(seeds[0])
        with wrap_environment_errors():
            self.envs = [environment.make() for _ in seeds]
            self._checker = validation.ObservationChecker(spaces, self.envs[0].observation_space)
            self._has_mask_method = self.envs[0].has_wrapper_attr("action_masks")
            self._latest = [self._reset(env, seed=int(seed)) for env, seed in zip(self.envs, seeds, strict=True)]
        self._emulators = [env.unwrapped.ale for env in self.envs if isinstance(env.unwrapped, ale_py.AtariEnv)]
        self._lives = self._count_lives()
        self.current = self._stack_observations(self._latest, range(len(seeds)))

    def _count_lives(self) -> np.ndarray:
        return np.array([emulator.lives() for emulator in self._emulators])

    def _reset(self, env: gymnasium.Env, **options: Any) -> ObservationRow:
        return self._read_observation(env, *validation.unpack_reset(env.reset(**options)), "reset")

    def _read_observation(
        self, env: gymnasium.Env, observation: Any, info: Any, method: str, terminal: bool = False
    ) -> ObservationRow:
        is_array = type(observation) is np.ndarray and type(info) is dict and MASK_KEY not in info
        if is_array and (observation.shape, observation.dtype) == self._encoded_format:
            return observation.copy(), None  # The common case needs no conversion.
        encoded = self._checker.encode(observation, method)
        mask = info.get(MASK_KEY) if self._is_discrete and isinstance(info, dict | Mapping) else None
        if not self._spaces.masked:
            if mask is not None:
                raise validation.create_error(method, f"info[{MASK_KEY!r}] =", mask, "one from the first reset() too")
            return encoded, None
        if mask is None and self._spaces.has_mask_key:
            mask = observation[MASK_KEY]
        elif mask is None and self._has_mask_method and not terminal:
            mask, method = env.get_wrapper_attr("action_masks")(), "action_masks"
        allowed = np.array(() if mask is None else mask, bool).ravel()
        if not allowed.any():  # A final state often allows nothing, and a maximum over nothing has no value.
            return encoded, np.ones(self._spaces.actions, bool)
        if len(allowed) != self._spaces.actions:
            raise validation.create_error(method, "the action mask", mask, f"a value for each of {env.action_space}")
        return encoded, allowed

    def _stack_observations(self, rows: list[ObservationRow], reset_rows: Collection[int] = ()) -> ObservationBatch:
        observations = np.array([row[0] for row in rows])
        self._checker.check_values(observations, reset_rows)
        return ObservationBatch(observations, np.array([row[1] for row in rows]) if self._spaces.masked else None)

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> StepResult:
        count = len(self.envs)
        rewards, ends, finished, finals = [0.0] * count, [0] * count, [], []
        decoded_actions = self._spaces.decode_actions(actions)
        with wrap_environment_errors():
            for index in range(count) if active is None else np.flatnonzero(active).tolist():
                env = self.envs[index]
                result = env.step(decoded_actions[index])
                try:
                    observation, reward, terminated, truncated, info = result
                    rewards[index], is_over = float(reward), bool(terminated or truncated)
                except (TypeError, ValueError):
                    observation, rewards[index], terminated, truncated, info = validation.unpack_step(result)
                    is_over = terminated or truncated
                row = self._read_observation(env, observation, info, "step", terminated)
                if is_over:
                    ends[index] = TERMINATED if terminated else TRUNCATED
                    finished.append(index)
                    finals.append(row)
                    row = self._reset(env)
                self._latest[index] = row
        validation.check_rewards(rewards)
        final = self._stack_observations(finals) if finals else None
        self.current, end_flags = self._stack_observations(self._latest, finished), np.array(ends)
        if self._emulators:
            previous, self._lives = self._lives, self._count_lives()
            end_flags[(self._lives < previous) & (end_flags == 0)] = LIFE_LOST
        return StepResult(np.array(rewards), end_flags, np.array(finished, int), final)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def open_vector_env(
    environment: Environment, spaces: Spaces, seeds: np.ndarray, threads: int = 1, pausable: bool = True
) -> VectorEnv:
    """`pausable` is needed if finished environments wait for the others."""
    if arguments := environment.vector_arguments:
        return (PausableAleVectorEnv if pausable else AleVectorEnv)(arguments, seeds, threads)
    return GymVectorEnv(environment, spaces, seeds)
