"""Exact optimal values: policy iteration with linear solves, interleaved with sweeps of value iteration."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from matinee.errors import InputError
from matinee.planning.mdp import Mdp
from matinee.planning.policies import TIE_TOLERANCE, evaluate_policy, improve_policy, validate_gamma
from matinee.planning.termination import find_idle_actions, find_proper_policy

# Costs about as much as one evaluation of a large grid. A round of policy iteration may propagate a reward only one
# step, as a sweep does, but once the policy is optimal one evaluation replaces thousands of sweeps.
SWEEPS_PER_EVALUATION = 120
VALUE_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Solution:
    """A policy and its values, indexed by state."""

    values: np.ndarray
    policy: np.ndarray


def solve_exactly(mdp: Mdp, gamma: float) -> Solution:
    """Compute the optimal values and an optimal policy."""
    for solution in policy_iteration(mdp, gamma, max_sweeps=SWEEPS_PER_EVALUATION):  # noqa: B007
        pass
    if gamma == 1:
        return solution
    # Break ties by the lowest action index, so the policy does not depend on earlier iterations.
    return Solution(solution.values, improve_policy(mdp, solution.values, gamma))


def policy_iteration(
    mdp: Mdp, gamma: float, policy: np.ndarray | None = None, max_sweeps: int = 0
) -> Iterator[Solution]:
    """Yield successively better policies with their exact values. The last is optimal.

    Up to `max_sweeps` sweeps of value iteration precede each improvement; the textbook algorithm uses 0.
    """
    validate_gamma(gamma)
    idle_actions = find_idle_actions(mdp, mdp.available) if gamma == 1 else np.zeros_like(mdp.available)
    if policy is None:
        policy = _create_initial_policy(mdp, gamma, idle_actions)
    values = evaluate_policy(mdp, policy, gamma)
    yield Solution(values, policy)
    if policy.ndim == 2:
        policy = improve_policy(mdp, values, gamma)
        values = evaluate_policy(mdp, policy, gamma)
        yield Solution(values, policy)

    # With gamma = 1, delaying a negative reward by one step is a tie, so greedy improvement never finds that idling
    # forever is better. One correction suffices, because values only increase afterwards.
    should_idle = idle_actions.any(axis=0) & (values < 0)
    if should_idle.any():
        policy = np.where(should_idle, idle_actions.argmax(axis=0), policy)
        values = evaluate_policy(mdp, policy, gamma)
        yield Solution(values, policy)

    while True:
        tolerance = TIE_TOLERANCE * np.abs(values).max()
        residuals = mdp.compute_action_values(values, gamma).max(axis=0) - values
        # The error of every value is at most residuals.max() / (1 - gamma).
        if residuals.max() <= max(4 * tolerance, (1 - gamma) * VALUE_TOLERANCE * min(1, np.abs(values).max())):
            return
        lookahead_values = _run_sweeps(mdp, values, gamma, max_sweeps, tolerance)
        improved_policy = improve_policy(mdp, lookahead_values, gamma, policy)
        if np.array_equal(improved_policy, policy):
            return
        improved_values = evaluate_policy(mdp, improved_policy, gamma)
        gain = improved_values - values
        # An exact improvement has gain >= 0, so a negative gain measures rounding error, within which ties would cycle.
        if gain.max() <= max(tolerance, -2 * gain.min()):
            if residuals.max() > VALUE_TOLERANCE * np.abs(values).max():
                raise InputError(
                    f"The value of state {mdp.state_names[residuals.argmax()]!r} cannot converge in floating point: "
                    "episodes are too long. Use a smaller gamma."
                )
            return
        policy, values = improved_policy, improved_values
        yield Solution(values, policy)


def _create_initial_policy(mdp: Mdp, gamma: float, idle_actions: np.ndarray) -> np.ndarray:
    policy, no_path = find_proper_policy(mdp, mdp.available, idle_actions)
    if gamma == 1 and no_path.any():
        raise InputError(
            f"With gamma = 1 the value of state {mdp.state_names[no_path.argmax()]!r} cannot converge: under every "
            "policy, episodes from it never terminate and nonzero rewards recur. "
            "Use a gamma below 1, or add a path to a terminal state."
        )
    return policy


def _run_sweeps(mdp: Mdp, values: np.ndarray, gamma: float, max_sweeps: int, tolerance: float) -> np.ndarray:
    for _ in range(max_sweeps):
        previous, values = values, mdp.compute_action_values(values, gamma).max(axis=0)
        # Once all values change by the same amount, further sweeps do not change the greedy policy.
        if np.ptp(values - previous) <= tolerance:
            break
    return values
