"""The built-in policies for discrete actions."""

import math
from typing import Any

import numpy as np

from matinee.config import EpsilonGreedySettings
from matinee.policy.batch_policy import BatchPolicy, Progress, Selection, State
from matinee.policy.networks import Network

MIN_REPEAT_EPSILON = 0.2
"""Below this ε, repeated random actions would spoil the episodes of a policy that has started to learn."""


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def sample_categorical(logits: np.ndarray, masks: np.ndarray | None, random: np.random.Generator) -> Selection:
    """From softmax(`logits`) [B, actions] over the allowed actions, with the extra log_probs."""
    log_probs = compute_log_softmax(logits if masks is None else np.where(masks, logits, -np.inf))
    actions = (log_probs + random.gumbel(size=logits.shape)).argmax(1)
    return Selection(actions, {"log_probs": log_probs[np.arange(len(actions)), actions]})


def compute_epsilon(settings: EpsilonGreedySettings, progress: Progress) -> float | np.ndarray:
    if settings.epsilon_span < 1 and progress.steps >= settings.epsilon_span * settings.steps:
        return 0.0
    if settings.exploration == "ladder":
        return 0.4 ** (1 + 7 * progress.env_indices / max(progress.env_count - 1, 1))
    elapsed = progress.steps / settings.epsilon_steps
    fraction = 1 - math.exp(-elapsed) if settings.exploration == "exponential" else min(elapsed, 1)
    return settings.epsilon_start + (settings.epsilon_end - settings.epsilon_start) * fraction


class DiscretePolicy(BatchPolicy):
    def compute_scores(
        self, observations: np.ndarray, state: State, epsilon: float | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The network's outputs [B, actions], and which rows explore, with probability `epsilon`. Those are all 0."""
        explores = self.random.random(len(observations)) < epsilon
        if explores.all():
            return np.zeros((len(observations), self.spaces.actions)), explores
        return self.run_network(observations, state) * ~explores[:, None], explores


class CategoricalPolicy(DiscretePolicy):
    """Samples from the network's logits."""

    output_names = ("logits",)

    def select_actions(self, observations: np.ndarray, masks: np.ndarray | None, state: State) -> Selection:
        return sample_categorical(self.compute_scores(observations, state, self.epsilon)[0], masks, self.random)

    def describe_protocol(self) -> dict[str, Any]:
        return {"actions": "sampled"}


class EpsilonGreedyPolicy(DiscretePolicy):
    """In training, a random action is repeated for n steps with probability ∝ n^-1.5 (after Dabney et al. 2021).

    Independent random actions cancel out, whereas repeated ones reach distant states. ε stays the fraction of steps
    that are random.
    """

    output_names = ("q_values",)

    def __init__(self, network: Network, settings: EpsilonGreedySettings, evaluation: bool) -> None:
        super().__init__(network)
        self._settings, self._evaluation, self.epsilon = settings, evaluation, settings.eval_epsilon
        lengths = np.arange(1.0, settings.longest_repeat + 1)
        probabilities = lengths**-1.5 / (lengths**-1.5).sum()
        self._repeat_distribution, self._mean_repeat = probabilities.cumsum()[:-1], probabilities @ lengths

    def create_state(self, batch_size: int) -> State:
        if self._evaluation:
            return {}
        zeros = np.zeros(batch_size, int)
        return {"epsilon": np.ones(batch_size), "repeats_left": zeros, "actions": zeros.copy()}

    def reset_state(self, state: State, indices: np.ndarray) -> None:
        """ε and a repeated action continue into the next episode."""

    def update_exploration(self, state: State, progress: Progress) -> None:
        state["epsilon"][:] = compute_epsilon(self._settings, progress)

    def collect_metrics(self, state: State) -> dict[str, float]:
        return {"epsilon": round(float(state["epsilon"].mean()), 12)}

    def describe_protocol(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon}

    def _select_greedy(
        self, observations: np.ndarray, masks: np.ndarray | None, state: State, epsilon: float | np.ndarray
    ) -> np.ndarray:
        scores, explores = self.compute_scores(observations, state, epsilon)
        if masks is not None:
            scores = np.where(masks, scores, -np.inf)
        # Ties are broken at random, except in a greedy row of an evaluation.
        noise = self.random.random(scores.shape)
        is_best = scores == scores.max(1, keepdims=True)
        return np.where(is_best, noise * explores[:, None] if self._evaluation else noise, -1).argmax(1)

    def select_actions(self, observations: np.ndarray, masks: np.ndarray | None, state: State) -> Selection:
        if self._evaluation:
            return Selection(self._select_greedy(observations, masks, state, self.epsilon))
        epsilon = state["epsilon"]
        if self._settings.longest_repeat == 1 or epsilon.max() <= MIN_REPEAT_EPSILON:
            return Selection(self._select_greedy(observations, masks, state, epsilon))
        continues = state["repeats_left"] > 0
        if masks is not None:
            continues &= masks[np.arange(len(masks)), state["actions"]]
        start_draws, length_draws = self.random.random((2, len(observations)))
        starts = ~continues & (start_draws < epsilon / (epsilon + self._mean_repeat * (1 - epsilon)))
        actions = self._select_greedy(observations, masks, state, continues | starts)
        actions = np.where(continues, state["actions"], actions)
        left = (state["repeats_left"] - 1) * continues + self._repeat_distribution.searchsorted(length_draws) * starts
        return Selection(actions, state={"actions": actions, "repeats_left": left})
