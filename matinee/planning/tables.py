"""Reads the transition table of a Gymnasium environment."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import gymnasium
import numpy as np

from matinee.errors import InputError
from matinee.planning.mdp import Mdp, Outcomes
from matinee.planning.mdp_env import MdpEnv

TABLE_FORMAT = "P[state][action] = [(probability, next state, reward, terminated), ...]"


def read_table(env: gymnasium.Env) -> Mdp:
    """Read the MDP in `env.unwrapped.P`. Wrappers, including the time limit, are ignored."""
    unwrapped = env.unwrapped
    if isinstance(unwrapped, MdpEnv):
        return unwrapped.mdp
    name = env.spec.id if env.spec else type(unwrapped).__name__
    table = getattr(unwrapped, "P", None)
    if table is None:
        raise InputError(f"{name} has no transition table, {TABLE_FORMAT}. `matinee train` learns without one.")
    states = _get_discrete_range(unwrapped.observation_space, name)
    actions = _get_discrete_range(unwrapped.action_space, name)
    outcomes = _read_outcomes(table, states, actions)
    distribution: Any = getattr(unwrapped, "initial_state_distrib", None)
    start = np.asarray(distribution, dtype=float) if np.shape(distribution) == (len(states),) else None
    layout = _infer_layout(unwrapped, len(states))
    return Mdp(list(map(str, states)), list(map(str, actions)), outcomes, start, actions.start, layout)


def _get_discrete_range(space: gymnasium.Space, name: str) -> range:
    if not isinstance(space, gymnasium.spaces.Discrete):
        raise InputError(f"Solving requires Discrete observations and actions, but {name} has {space}.")
    return range(int(space.start), int(space.start + space.n))


def _read_outcomes(table: Any, states: range, actions: range) -> Outcomes:
    cells: list[Any] = []
    for state in states:
        try:
            row = table[state]
            cells += [row.get(a, ()) for a in actions] if isinstance(row, Mapping) else [row[a] for a in actions]
        except (LookupError, TypeError) as error:
            raise InputError(f"State '{state}' is missing or malformed, expected {TABLE_FORMAT}.") from error
    columns = _flatten_outcomes(cells)
    if columns is None:
        index = next(i for i, cell in enumerate(cells) if _flatten_outcomes([cell]) is None)
        raise InputError(f"State '{states[index // len(actions)]}' has {cells[index]!r}, expected {TABLE_FORMAT}.")
    probability, target, reward, terminated = columns
    source, action = np.divmod(np.repeat(np.arange(len(cells)), list(map(len, cells))), len(actions))
    target = target - states.start
    valid = (target >= 0) & (target < len(states)) & (target == np.floor(target))
    if not valid.all():
        index = valid.argmin()
        raise InputError(f"State '{states[source[index]]}' has invalid next state {target[index] + states.start:g}.")
    return Outcomes(source, action, target.astype(np.int64), probability, reward, terminated != 0)


def _flatten_outcomes(cells: list[Any]) -> np.ndarray | None:
    """Convert lists of 4-tuples to a (4, N) array without a Python loop. Return None if `cells` is malformed."""
    try:
        entries = list(chain.from_iterable(cells))
        if not set(map(len, entries)) <= {4}:
            return None
        return np.fromiter(chain.from_iterable(entries), float, 4 * len(entries)).reshape(-1, 4).T.copy()
    except (TypeError, ValueError):
        return None


def _infer_layout(unwrapped: gymnasium.Env, state_count: int) -> np.ndarray | None:
    """Infer a row-major grid from `nrow` and `ncol`, `shape` or `desc`. Return None if none matches `state_count`."""
    for shape in (
        (getattr(unwrapped, "nrow", 0), getattr(unwrapped, "ncol", 0)),
        getattr(unwrapped, "shape", None),
        getattr(getattr(unwrapped, "desc", None), "shape", None),
    ):
        if isinstance(shape, tuple | list) and len(shape) == 2 and shape[0] * shape[1] == state_count:
            return np.arange(state_count).reshape(shape)
    return None
