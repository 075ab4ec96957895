"""Find the environment that the user named, and describe it."""

import math
import random
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import lz4.block
import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator

from matinee.actors import atari
from matinee.actors.atari import AtariOptions
from matinee.actors.validation import ObservationChecker, unpack_reset
from matinee.config.task import Task
from matinee.errors import InputError, MatineeError, RunError, format_suggestion
from matinee.imports import import_user_module
from matinee.spaces import MASK_KEY, ActionSpace, Part, Spaces
from matinee.timeouts import Interrupted, create_deadline, interrupt_when

SECOND_INSTANCE_TIMEOUT_SECONDS = 5
"""Plus a multiple of what the first took. A second instance may wait forever for a lock."""


@contextmanager
def wrap_environment_errors() -> Iterator[None]:
    try:
        yield
    except MatineeError:
        raise
    except SystemExit as error:
        raise RunError(f"the environment called sys.exit({error.code!r}):\n{traceback.format_exc().rstrip()}") from None
    except Exception as error:
        # Gymnasium's wrappers unpack the result before it can be checked.
        is_old_api = isinstance(error, ValueError) and "unpack (expected 5, got 4)" in str(error)
        advice = "\nstep() must return (observation, reward, terminated, truncated, info)" * is_old_api
        raise RunError(f"the environment failed:\n{traceback.format_exc().rstrip()}{advice}") from None


@contextmanager
def preserve_global_rng() -> Iterator[None]:
    """Environments may draw from `random` and `np.random`, which `GymVectorEnv` therefore seeds."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@dataclass(frozen=True)
class Environment:
    """All that any process needs to make an environment: exactly one of `spec`, `mdp_text` and `factory`."""

    name: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    spec: EnvSpec | None = None
    mdp_text: str | None = None
    factory: Callable[..., gymnasium.Env] | None = None

    @property
    def atari_options(self) -> AtariOptions | None:
        """The protocol, if this is the id of an Atari game."""
        return atari.read_options(self.spec, self.kwargs) if self.spec else None

    @property
    def vector_arguments(self) -> dict[str, Any] | None:
        """The arguments of ALE's vector environment, if it can play the game as asked."""
        if not (self.spec and (options := self.atari_options)) or atari.has_wrappers(self.spec):
            return None
        arguments = options.get_vector_arguments()
        return arguments and arguments | {"game": self.spec.kwargs["game"]}

    def make(self, **more_kwargs: Any) -> gymnasium.Env:
        if self.mdp_text is not None:
            from matinee.planning.mdp_env import MdpEnv

            return MdpEnv(self.mdp_text, self.name)
        if self.factory is not None:
            return self.factory(**self.kwargs, **more_kwargs)
        assert self.spec is not None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*out of date")
            if options := self.atari_options:
                rendering = {"render_mode": self.kwargs["render_mode"]} if "render_mode" in self.kwargs else {}
                return atari.make_game(self.spec, options, **rendering, **more_kwargs)
            return gymnasium.make(self.spec, disable_env_checker=True, **self.kwargs, **more_kwargs)


def find_environment(name: str, kwargs: dict[str, Any]) -> Environment:
    if name.endswith(".toml"):
        if kwargs:
            raise InputError("an MDP file takes no env_kwargs")
        try:
            return Environment(name, mdp_text=Path(name).read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read {name}: {error}") from None
    module, _, env_id = name.rpartition(":")
    if module:
        import_user_module(module)
    versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    spec = gymnasium.registry.get(env_id) or max(versions, key=lambda spec: spec.version or 0, default=None)
    if spec is None:
        raise InputError(f"there is no environment {env_id!r}.{format_suggestion(env_id, gymnasium.registry, 3)}")
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # An actor's __main__ is not the user's script, so it needs the class itself.
        spec = replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    atari.read_options(spec, kwargs)
    return Environment(name, kwargs, spec)


def _make_checked(environment: Environment) -> gymnasium.Env:
    try:
        env = environment.make()
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        advice = ' Install SWIG and a C++ compiler, then run in Matinee\'s directory: pip install ".[box2d]"'
        extra = advice if "box2d" in str(error).lower() else ""
        raise InputError(f"{environment.name} needs a package that is missing: {error}{extra}") from None
    except MatineeError:
        raise
    except Exception as error:
        raise InputError(f"cannot make {environment.name}: {error!r}") from None
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{environment.name} gave a {type(env).__name__}, not a gymnasium.Env")
    return env


def make_environment(env: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    return _make_checked(find_environment(env, kwargs))


def _iterate_parts(space: gymnasium.Space, path: tuple[str | int, ...] = ()) -> Iterator[Part]:
    match space:
        case gym_spaces.Dict():
            for key, inner in space.spaces.items():
                yield from _iterate_parts(inner, (*path, key))
        case gym_spaces.Tuple():
            for index, inner in enumerate(space.spaces):
                yield from _iterate_parts(inner, (*path, index))
        case gym_spaces.Box():
            yield Part(path, space.shape, str(space.dtype))
        case gym_spaces.Discrete():
            yield Part(path, (), "int64", (int(space.n),), (int(space.start),))
        case gym_spaces.MultiDiscrete():
            classes, starts = (tuple(values.ravel().tolist()) for values in (space.nvec, space.start))
            yield Part(path, space.shape, "int64", classes, starts)
        case gym_spaces.MultiBinary():
            size = int(np.prod(space.shape))
            yield Part(path, space.shape, "int8", (2,) * size, (0,) * size)
        case _:
            raise InputError(f"observations of type {type(space).__name__} are not supported")


def _describe_actions(space: gymnasium.Space) -> dict[str, Any]:
    """The fields of `Spaces`."""
    match space:
        case gym_spaces.Discrete():
            return {"actions": int(space.n), "action_start": int(space.start)}
        case gym_spaces.Box():
            kind, count, low, high = "Box", space.low.size, space.low, space.high
        case gym_spaces.MultiDiscrete():
            kind, count, low, high = "MultiDiscrete", int(space.nvec.sum()), space.start, space.start + space.nvec - 1
        case gym_spaces.MultiBinary():
            kind, count, low, high = "MultiBinary", math.prod(space.shape), np.zeros(space.shape), np.ones(space.shape)
        case _:
            raise InputError(f"actions of type {type(space).__name__} are not supported: use a Discrete action space")
    bounds = (tuple(bound.ravel().tolist()) for bound in (low, high))
    return {"actions": count, "action_space": ActionSpace(kind, space.shape, str(space.dtype), *bounds)}


def _measure_compression(frame: np.ndarray) -> float:
    return frame.nbytes / len(lz4.block.compress(np.ascontiguousarray(frame)))


def _describe_vector_game(environment: Environment, options: AtariOptions) -> tuple[Spaces, Task]:
    try:
        with closing(ale_py.AtariVectorEnv(num_envs=1, num_threads=1, **environment.vector_arguments or {})) as game:
            actions, first_frame = int(game.single_action_space.n), game.reset()[0][0, -1]  # type: ignore[attr-defined]
    except (TypeError, RuntimeError, ValueError, AssertionError) as error:
        raise InputError(f"cannot make {environment.name} with {environment.kwargs}: {error}") from None
    task = Task(
        images=True, atari=True, vectorized=True, sticky_actions=options.repeat_action_probability,
        frame_limit=options.max_num_frames_per_episode or None, frame_skip=options.mean_frame_skip,
        compression_ratio=_measure_compression(first_frame), action_count=actions,
    )  # fmt: skip
    return Spaces((Part((), options.shape, "uint8"),), actions, stack=options.stack_num), task


def _find_step_limit(env: Any) -> int | None:
    """The lowest of its `TimeLimit` wrappers."""
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        limits.append(vars(env).get("_max_episode_steps"))
        env = env.env
    return min(filter(None, limits), default=None)


def _describe_emulator(env: gymnasium.Env, options: AtariOptions | None) -> dict[str, Any]:
    """The fields of `Task` for a game that is played through Gymnasium's API."""
    game = env.unwrapped
    if not isinstance(game, ale_py.AtariEnv):
        return {}
    return dict(
        atari=game._obs_type != "ram", sticky_actions=round(game.ale.getFloat("repeat_action_probability"), 6),
        frame_limit=game.ale.getInt("max_num_frames_per_episode") or None,
        frame_skip=options.mean_frame_skip if options else 1,
    )  # fmt: skip


def describe_environment(environment: Environment) -> tuple[Spaces, Task]:
    """Make the environment once, to learn its spaces and what a preset needs to know."""
    options, start = environment.atari_options, time.monotonic()
    if options and environment.vector_arguments:
        return _describe_vector_game(environment, options)
    with preserve_global_rng(), closing(_make_checked(environment)) as env, wrap_environment_errors():
        observation_space = env.observation_space
        pixel_range = 1.0
        if isinstance(observation_space, gym_spaces.Box) and observation_space.is_bounded():
            pixel_range = float(observation_space.high.max()) - float(observation_space.low.min())
        spaces = Spaces(
            tuple(_iterate_parts(observation_space)), **_describe_actions(env.action_space),
            stack=options.stack_num if options and isinstance(env, atari.AtariPreprocessing) else 1,
            pixel_range=pixel_range if 0 < pixel_range < math.inf else 1.0,
        )  # fmt: skip
        observation, info = unpack_reset(env.reset(seed=0))
        encoded = ObservationChecker(spaces, observation_space).encode(observation, "reset")
        has_masks = MASK_KEY in info or spaces.has_mask_key or env.has_wrapper_attr("action_masks")
        spaces = replace(spaces, masked=has_masks and spaces.action_space.kind == "Discrete")
        step_limit, is_mdp = _find_step_limit(env), environment.mdp_text is not None
        if is_mdp:
            spaces = replace(spaces, **{name: env.get_wrapper_attr(name) for name in ("state_names", "action_names")})
            step_limit = env.get_wrapper_attr("time_limit")
        timeout_seconds = SECOND_INSTANCE_TIMEOUT_SECONDS + 3 * (time.monotonic() - start)
        one_instance = not (options or _allows_second_instance(environment, env, timeout_seconds))
        task = Task(
            images=spaces.images, countable=spaces.countable, time_limited=step_limit is not None,
            step_limit=step_limit, one_instance=one_instance,
            gamma=env.get_wrapper_attr("gamma") if is_mdp else None, size=spaces.shape[0] * spaces.actions,
            compression_ratio=_measure_compression(encoded[-1] if spaces.stack > 1 else encoded),
            action_kind=spaces.action_space.kind, action_count=spaces.actions, **_describe_emulator(env, options),
        )  # fmt: skip
        return spaces, task


def _allows_second_instance(environment: Environment, first: gymnasium.Env, timeout_seconds: float) -> bool:
    try:
        with interrupt_when(create_deadline(timeout_seconds)):
            if (second := environment.make()).unwrapped is first.unwrapped:
                return False
            with closing(second):
                second.reset(seed=0)
    except (Exception, SystemExit, Interrupted):
        return False
    return True
