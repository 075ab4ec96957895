"""A finite MDP, as a validated list of outcomes and as sparse matrices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from matinee.errors import InputError

# Accepts float32 rounding error in a sum of probabilities, but rejects typos.
SUM_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Outcomes:
    """The outcomes of all state-action pairs, as parallel arrays. State and action indices start at 0."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


@dataclass(frozen=True, eq=False)
class Mdp:
    """A finite MDP. A state without outcomes is terminal, and an action without outcomes is not available.

    Arrays indexed by action and state have shape (A, S), because a maximum over the first axis is faster.
    """

    state_names: list[str]
    action_names: list[str]
    outcomes: Outcomes
    start: np.ndarray | None = None
    """(S,) the initial state distribution, or None if unknown."""
    action_offset: int = 0
    """The environment's action at index 0: the `start` of its Discrete space."""
    layout: np.ndarray | None = None
    """For a grid world, the state index of each cell, or -1 for a wall."""

    def __post_init__(self) -> None:
        outcomes = self.outcomes
        for field_name, values, valid in (
            ("probability", outcomes.probability, outcomes.probability >= 0),
            ("reward", outcomes.reward, np.isfinite(outcomes.reward)),
        ):
            if not valid.all():
                index = valid.argmin()
                location = self._format_pair(self.pair_index[index])
                raise InputError(f"{location}: {values[index]:g} is not a valid {field_name}.")
        sums = self._probability_sums
        invalid_pairs = np.flatnonzero(self._has_outcomes.ravel() & (np.abs(sums - 1) > SUM_TOLERANCE))
        if invalid_pairs.size:
            first, other_count = int(invalid_pairs[0]), invalid_pairs.size - 1
            suffix = f" Other state-action pairs with this error: {other_count}." if other_count else ""
            raise InputError(f"{self._format_pair(first)}: probabilities sum to {sums[first]:.9g}, expected 1.{suffix}")

    @property
    def state_count(self) -> int:
        return len(self.state_names)

    @property
    def action_count(self) -> int:
        return len(self.action_names)

    @cached_property
    def pair_index(self) -> np.ndarray:
        """Each outcome's row in `transitions`: action * S + state."""
        return self.outcomes.action * self.state_count + self.outcomes.state

    @cached_property
    def terminal(self) -> np.ndarray:
        """(S,) mask of the states that have no outcomes."""
        return self._has_outcomes.sum(axis=0) == 0

    @cached_property
    def available(self) -> np.ndarray:
        """(A, S) mask of the actions that a policy may select. A terminal state accepts every action."""
        return self._has_outcomes | self.terminal

    @cached_property
    def transitions(self) -> sparse.csr_array:
        """(A * S, S) the transition probabilities, excluding outcomes that terminate."""
        continuing = ~self.outcomes.terminated & (self._normalized_probability > 0)
        shape = self.available.size, self.state_count
        # 32-bit indices make a sweep faster.
        indices = self.pair_index[continuing].astype(np.int32), self.outcomes.next_state[continuing].astype(np.int32)
        return sparse.csr_array((self._normalized_probability[continuing], indices), shape=shape)

    @cached_property
    def rewards(self) -> np.ndarray:
        """(A, S) the expected reward."""
        terms = self._normalized_probability * self.outcomes.reward
        expected = self._sum_by_pair(terms)
        # Terms that cancel must sum to exactly 0: with gamma = 1, a rounding error in a cycle makes values diverge.
        return np.where(np.abs(expected) <= 1e-15 * self._sum_by_pair(np.abs(terms)), 0.0, expected)

    @cached_property
    def termination_probability(self) -> np.ndarray:
        """(A, S) the probability that the episode terminates on this step."""
        return self._sum_by_pair(self._normalized_probability * self.outcomes.terminated) + self.terminal

    @cached_property
    def masked_rewards(self) -> np.ndarray:
        """(A, S) `rewards`, with -inf for unavailable actions, so that no maximum selects them."""
        return np.where(self.available, self.rewards, -np.inf)

    def compute_expectation(self, values: np.ndarray) -> np.ndarray:
        """(A, S) the expectation of `values` (S,) at the next state; 0 after termination."""
        return (self.transitions @ values).reshape(self.action_count, self.state_count)

    def compute_action_values(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """(A, S) q(s, a) = r(s, a) + gamma * sum over s' of p(s' | s, a) v(s')."""
        q = self.compute_expectation(gamma * values)
        q += self.masked_rewards
        return q

    def mix_transitions(self, weights: np.ndarray) -> sparse.csr_array:
        """(S, S) each state's rows of `transitions`, summed with `weights` (A, S)."""
        pairs = np.flatnonzero(weights)
        entries = weights.ravel()[pairs].astype(float), (pairs % self.state_count, pairs)
        return sparse.csr_array(entries, shape=(self.state_count, weights.size)) @ self.transitions

    @cached_property
    def _has_outcomes(self) -> np.ndarray:
        return self._sum_by_pair(np.ones(len(self.pair_index))) > 0

    @cached_property
    def _probability_sums(self) -> np.ndarray:
        return self._sum_by_pair(self.outcomes.probability).ravel()

    @cached_property
    def _normalized_probability(self) -> np.ndarray:
        return self.outcomes.probability / self._probability_sums[self.pair_index]

    def _sum_by_pair(self, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.pair_index, terms, self.action_count * self.state_count).reshape(self.action_count, -1)

    def _format_pair(self, pair_index: int) -> str:
        action, state = divmod(pair_index, self.state_count)
        return f"State {self.state_names[state]!r}, action {self.action_names[action]!r}"
