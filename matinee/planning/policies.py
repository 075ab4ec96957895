"""Policy evaluation and policy improvement.

A policy is one action index per state, shape (S,), or action probabilities, shape (S, A).
"""

import numpy as np
from scipy import sparse

from matinee.errors import InputError
from matinee.planning.linear import EPSILON, solve_linear
from matinee.planning.mdp import SUM_TOLERANCE, Mdp
from matinee.planning.termination import find_idle_actions, find_proper_policy, find_recurrent_states

# Relative tolerance within which action values are treated as tied.
TIE_TOLERANCE = 32 * EPSILON


def validate_gamma(gamma: float) -> None:
    if not 0 <= gamma <= 1:
        raise InputError(f"gamma must be from 0 to 1, not {gamma:g}.")


def create_uniform_policy(mdp: Mdp) -> np.ndarray:
    """(S, A) the uniform distribution over each state's available actions."""
    return (mdp.available / mdp.available.sum(axis=0)).T


def compute_action_weights(mdp: Mdp, policy: np.ndarray) -> np.ndarray:
    """Validate `policy` and return its action probabilities, shape (A, S)."""
    if policy.shape == (mdp.state_count,):
        weights = (np.arange(mdp.action_count)[:, None] == policy).astype(float)
        reason = "is not a valid action"
    elif policy.shape == (mdp.state_count, mdp.action_count):
        weights = policy.T.astype(float)
        reason = "is not a list of probabilities that sum to 1"
    else:
        raise InputError(
            f"The policy has shape {policy.shape}, expected an action or {mdp.action_count} probabilities "
            f"for each of the {mdp.state_count} states."
        )
    sums = weights.sum(axis=0)
    valid = (np.abs(sums - 1) <= SUM_TOLERANCE) & (weights >= 0).all(axis=0)
    if not valid.all():
        raise InputError(f"The policy's entry for state {mdp.state_names[valid.argmin()]!r} {reason}.")
    for action, state in np.argwhere((weights > 0) & ~mdp.available)[:1]:
        choice = f"{mdp.action_names[action]!r} in state {mdp.state_names[state]!r}"
        raise InputError(f"The policy selects {choice}, where that action is not available.")
    return weights / sums


def evaluate_policy(mdp: Mdp, policy: np.ndarray, gamma: float) -> np.ndarray:
    """(S,) the exact state values of `policy`: the solution of v = r + gamma P v."""
    validate_gamma(gamma)
    weights = compute_action_weights(mdp, np.asarray(policy))
    chain, rewards = mdp.mix_transitions(weights), (weights * mdp.rewards).sum(axis=0)
    if gamma == 1:
        recurrent = find_recurrent_states(chain, (weights * mdp.termination_probability).any(axis=0))
        divergent = recurrent & (np.abs(rewards) > TIE_TOLERANCE * (weights * np.abs(mdp.rewards)).sum(axis=0))
        if divergent.any():
            state = np.where(divergent, rewards, -np.inf).argmax()
            raise InputError(
                f"With gamma = 1 the value of state {mdp.state_names[state]!r} cannot converge: it is recurrent "
                f"under a policy, with a reward of {rewards[state]:g} per visit. Use a gamma below 1."
            )
        # The recurrent states are idle, with value 0. Zero their rows, which would make the system singular.
        chain = sparse.diags_array((~recurrent).astype(float)) @ chain
    values = solve_linear(sparse.eye_array(mdp.state_count, format="csr") - gamma * chain, rewards)
    if not np.isfinite(values).all():
        state = np.isfinite(values).argmin()
        raise InputError(
            f"The value of state {mdp.state_names[state]!r} is not finite in float64: the rewards are too large or "
            "episodes are too long. Use smaller rewards or a smaller gamma."
        )
    return values + 0.0  # Converts -0.0 to 0.0.


def improve_policy(mdp: Mdp, values: np.ndarray, gamma: float, current_policy: np.ndarray | None = None) -> np.ndarray:
    """(S,) the greedy policy for `values`. Ties keep the action of `current_policy`, or else take the lowest index.

    With gamma = 1, a cycle can tie with a path to a terminal state, so ties are broken in favor of termination.
    """
    q = mdp.compute_action_values(values, gamma)
    max_q = q.max(axis=0)
    # With gamma < 1, values far from a reward are tiny but correctly ordered, so the tolerance is per state.
    tolerance = TIE_TOLERANCE * (np.abs(max_q).max() if gamma == 1 else np.abs(max_q))
    tied = q >= max_q - tolerance
    policy = tied.argmax(axis=0)
    if current_policy is not None and current_policy.ndim == 1:
        policy = np.where(tied[current_policy, np.arange(mdp.state_count)], current_policy, policy)
    if gamma == 1:
        idle = (mdp.rewards == 0) & (np.abs(max_q) <= tolerance)
        weights = compute_action_weights(mdp, policy)
        can_terminate = (weights * mdp.termination_probability).any(axis=0)
        recurrent = find_recurrent_states(mdp.mix_transitions(weights), can_terminate)
        if (recurrent & ~(weights * idle).any(axis=0)).any():
            return _break_cycles(mdp, max_q - q, float(tolerance), find_idle_actions(mdp, tied & idle))
    return policy


def _break_cycles(mdp: Mdp, regret: np.ndarray, tolerance: float, idle_actions: np.ndarray) -> np.ndarray:
    """(S,) a terminating policy of actions whose `regret` (A, S) is within rounding error, if one exists."""
    allowed = regret <= tolerance
    # Rounding error accumulates over long episodes, so the regret of a cycle's only exit can exceed `tolerance`.
    for factor in 10.0 ** np.arange(1, 7):
        policy, no_path = find_proper_policy(mdp, allowed, idle_actions)
        if not no_path.any():
            break
        allowed |= no_path & (regret <= factor * tolerance)
    return np.where(no_path, regret.argmin(axis=0), policy)
