"""An MDP file as a Gymnasium environment."""

from functools import lru_cache
from typing import Any

import gymnasium
import numpy as np

from matinee.errors import InputError
from matinee.planning.mdp_file import parse_mdp_file

# All environments of an actor are constructed from the same text.
_parse_cached = lru_cache(maxsize=1)(parse_mdp_file)


class MdpEnv(gymnasium.Env):
    """Samples the MDP that `text` describes. Observations and actions index `state_names` and `action_names`.

    Where actions differ by state, `info["action_mask"]` marks those available in the current state, and any other
    action raises InputError. In a terminal state the mask is all ones.
    """

    def __init__(self, text: str, name: str) -> None:
        mdp_file = _parse_cached(text, name)
        self.name = name
        self.mdp = mdp = mdp_file.mdp
        self.gamma = mdp_file.gamma
        self.time_limit = mdp_file.time_limit
        self.state_names = mdp.state_names
        self.action_names = mdp.action_names
        self.observation_space = gymnasium.spaces.Discrete(mdp.state_count)
        self.action_space = gymnasium.spaces.Discrete(mdp.action_count)
        self._action_masks = None if mdp.available.all() else mdp.available.T.astype(np.int8)
        possible = np.flatnonzero(mdp.outcomes.probability)
        self._sorted_outcomes = possible[np.argsort(mdp.pair_index[possible], kind="stable")]
        self._pair_offsets = np.searchsorted(mdp.pair_index[self._sorted_outcomes], np.arange(mdp.available.size + 1))
        self._state: int | None = None
        self._step_count = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = int(self.np_random.choice(self.mdp.state_count, p=self.mdp.start))
        self._step_count = 0
        return self._state, self._get_info(self._state)

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        mdp, state = self.mdp, self._state
        if state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before the first step, and after an episode terminates.")
        action = int(action)
        in_range = 0 <= action < mdp.action_count
        if not in_range or not mdp.available[action, state]:
            label = self.action_names[action] if in_range else action
            raise InputError(f"{self.name}: state {self.state_names[state]!r} has no action {label!r}.")
        outcome = self._sample_outcome(action * mdp.state_count + state)
        next_state, terminated = int(mdp.outcomes.next_state[outcome]), bool(mdp.outcomes.terminated[outcome])
        self._state = None if terminated else next_state
        self._step_count += 1
        truncated = not terminated and self._step_count >= self.time_limit
        return next_state, float(mdp.outcomes.reward[outcome]), terminated, truncated, self._get_info(next_state)

    def _sample_outcome(self, pair_index: int) -> int:
        candidates = self._sorted_outcomes[self._pair_offsets[pair_index] : self._pair_offsets[pair_index + 1]]
        cumulative = self.mdp.outcomes.probability[candidates[:-1]].cumsum()
        return candidates[cumulative.searchsorted(self.np_random.random(), side="right")]

    def _get_info(self, state: int) -> dict[str, Any]:
        return {} if self._action_masks is None else {"action_mask": self._action_masks[state].copy()}
