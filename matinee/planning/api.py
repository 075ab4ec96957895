"""Exact solutions for an environment. Arrays are indexed by state, and actions are elements of `env.action_space`."""

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from matinee.errors import InputError
from matinee.planning.exact import Solution, solve_exactly
from matinee.planning.policies import evaluate_policy
from matinee.planning.tables import read_table


def solve(env: gymnasium.Env, gamma: float) -> Solution:
    """The optimal `values` and `policy` of an MdpEnv, or of an environment with a transition table."""
    mdp = read_table(env)
    solution = solve_exactly(mdp, gamma)
    return Solution(solution.values, solution.policy + mdp.action_offset)


def policy_values(env: gymnasium.Env, policy: ArrayLike, gamma: float) -> np.ndarray:
    """(S,) the exact state values of `policy`: one action per state (S,), or action probabilities (S, A)."""
    mdp, array = read_table(env), np.asarray(policy)
    return evaluate_policy(mdp, array - mdp.action_offset if array.ndim == 1 else array, gamma)


def start_value(env: gymnasium.Env, values: ArrayLike) -> float:
    """The mean of `values` (S,) under the initial state distribution."""
    start = read_table(env).start
    if start is None:
        raise InputError("The environment has no initial state distribution (`initial_state_distrib`).")
    return float(start @ np.asarray(values))
