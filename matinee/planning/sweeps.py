"""The textbook's iterative algorithms, which sweep over the states until every value changes by less than theta."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from matinee.errors import InputError
from matinee.planning import policies
from matinee.planning.exact import Solution, policy_iteration, solve_exactly
from matinee.planning.mdp import Mdp


@dataclass(frozen=True)
class Sweeper:
    """Runs the iterative algorithms on one MDP."""

    mdp: Mdp
    gamma: float
    theta: float
    in_place: bool = False
    """Update values in place, in state order (Gauss-Seidel), instead of synchronously (Jacobi)."""
    on_sweep: Callable[[int, np.ndarray, float], None] | None = None
    """Called with each sweep's number, its values and its largest change."""

    def __post_init__(self) -> None:
        policies.validate_gamma(self.gamma)
        if not self.theta > 0:
            raise InputError(f"theta must be above 0, not {self.theta:g}. Omit it for the exact solution.")

    def value_iteration(self) -> Solution:
        """v(s) <- max over a of q(s, a), from v = 0."""
        # Sweeps cannot distinguish slow convergence from divergence, but the exact method can.
        exact = solve_exactly(self.mdp, 1) if self.gamma == 1 else None
        values = self._sweep_until_converged(np.zeros(self.mdp.state_count), None)
        if exact is not None:
            self._validate_fixed_point(values, exact.values)
        return Solution(values, policies.improve_policy(self.mdp, values, self.gamma))

    def evaluate_policy(self, policy: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """v(s) <- sum over a of policy(a | s) q(s, a), from `values` or 0."""
        if self.gamma == 1:
            policies.evaluate_policy(self.mdp, policy, 1)  # Raises if the sweeps would diverge.
        initial_values = np.zeros(self.mdp.state_count) if values is None else values
        return self._sweep_until_converged(initial_values, policies.compute_action_weights(self.mdp, policy))

    def policy_iteration(self, policy: np.ndarray | None = None) -> Iterator[Solution]:
        """Yield each policy with its values until a policy repeats. Each evaluation starts from the previous values."""
        if self.gamma == 1:
            # A non-terminating policy can be greedy for approximate values, so improvement uses the exact values.
            for exact in policy_iteration(self.mdp, 1, policy):
                yield Solution(self.evaluate_policy(exact.policy), exact.policy)
            return
        if policy is None:
            policy = next(policy_iteration(self.mdp, self.gamma)).policy
        values, seen = None, set()
        while (key := hash(policy.tobytes())) not in seen:
            seen.add(key)
            values = self.evaluate_policy(policy, values)
            yield Solution(values, policy)
            policy = policies.improve_policy(self.mdp, values, self.gamma, policy)

    def _sweep_until_converged(self, values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        reference_values = values
        for sweep_number in count(1):
            with np.errstate(over="ignore", invalid="ignore"):
                previous, values = values, self._run_sweep(values, weights)
                changes = np.abs(values - previous)
            state = changes.argmax()
            max_change = float(changes[state])
            if not np.isfinite(max_change):
                raise InputError(f"The value of state {self.mdp.state_names[state]!r} overflows float64.")
            if self.on_sweep:
                self.on_sweep(sweep_number, values, max_change)
            # The second condition stops the loop if theta is below floating-point resolution.
            if max_change < self.theta or max_change <= policies.TIE_TOLERANCE * np.abs(values).max():
                break
            if self.gamma == 1 and np.abs(values - reference_values).max() <= 1e-9 * max_change:
                raise self._create_convergence_error(state, f"oscillates by {max_change:g} indefinitely")
            if sweep_number.bit_count() == 1:  # Brent's cycle detection.
                reference_values = values
        return values

    def _run_sweep(self, values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        mdp = self.mdp
        if not self.in_place:
            return _compute_backup(mdp.compute_action_values(values, self.gamma), weights)
        values = values.copy()
        offsets, targets, probabilities = mdp.transitions.indptr, mdp.transitions.indices, mdp.transitions.data
        for state in range(mdp.state_count):
            pairs = range(state, len(offsets) - 1, mdp.state_count)
            rows = (slice(offsets[pair], offsets[pair + 1]) for pair in pairs)
            expected = np.array([probabilities[row] @ values[targets[row]] for row in rows])
            q = mdp.masked_rewards[:, state] + self.gamma * expected
            values[state] = _compute_backup(q, None if weights is None else weights[:, state])
        return values

    def _validate_fixed_point(self, values: np.ndarray, exact: np.ndarray) -> None:
        """Reject a fixed point above `exact`: a zero-reward cycle can defer a cost beyond every finite horizon."""
        scale = np.abs(values).max()
        converged = np.abs(self._run_sweep(values, None) - values) <= policies.TIE_TOLERANCE * scale
        excess = values - exact
        if converged.all() and excess.max() > 1e-6 * scale:
            state = excess.argmax()
            raise self._create_convergence_error(state, f"stays at {values[state]:g}, which no policy achieves")

    def _create_convergence_error(self, state: int | np.integer, reason: str) -> InputError:
        return InputError(
            f"With gamma = 1 these sweeps cannot converge to the value of state {self.mdp.state_names[state]!r}: "
            f"it {reason}. Use a gamma below 1, or the exact method, with no --theta and no --trace."
        )


def _compute_backup(q: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The maximum of `q` over the first axis, or its weighted mean if `weights` is given."""
    return q.max(axis=0) if weights is None else (weights * np.where(weights > 0, q, 0)).sum(axis=0)
