"""Decide by a sequential test whether a policy has reached `target_score`, and when to test the next."""

import logging
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from matinee.actors.vector_envs import create_env_seeds
from matinee.config import Config
from matinee.run.evaluation.episodes import Evaluation, build_job_policy, play_episodes, summarize_episodes
from matinee.run.job import Job

MIN_EPISODES = 16
SUFFICIENT_EPISODES, SUFFICIENT_STEPS = 100, 25_000
"""A test passes only after one of these, so that a rare failure shows where episodes are cheap."""
MIN_STEP_BUDGET, STEP_BUDGET_SHARE = 75_000, 1 / 3
"""A test may play this many steps, or this share of the training steps so far."""
FALSE_PASS_RATE = 0.025
"""At each interim analysis of the first full test. The kth full test has this over √k."""
MIN_INTERVAL_FACTOR, MAX_INTERVAL_FACTOR = 0.35, 4
MIN_TEST_STEPS = 200
"""A test's fixed cost, in steps."""

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    passed: bool
    evaluation: Evaluation


@dataclass(frozen=True)
class TargetTest:
    """Plays growing batches of episodes, until their mean is `z` standard errors over the target or cannot be."""

    target: float
    seed: int
    z: float
    step_budget: float

    def decide(self, scores: np.ndarray, steps: int) -> bool | None:
        """Whether the policy passes, or None if that needs more episodes."""
        count, margin = len(scores), scores.mean() - self.target
        standard_error = scores.std(ddof=1) / math.sqrt(count)
        if margin + standard_error < 0:
            return False
        if not is_sufficient(count, steps):
            return None
        if margin >= self.z * standard_error:
            return True
        required_steps = steps * (self.z * standard_error / margin) ** 2 if margin > 0 else math.inf
        return None if max(required_steps, steps * 1.5) <= self.step_budget else False

    def run(self, weights: bytes, checkpoint: str, job: Job, threads: int, should_stop: Callable[[], bool]) -> Verdict:
        policy, batches, count = build_job_policy(job, weights, self.seed), [], 0
        total = min(2 * threads, MIN_EPISODES) if job.task.vectorized else 2
        while True:
            seeds = create_env_seeds(self.seed, 0, total, evaluation=True)[count:]
            batches += play_episodes(job, policy, seeds, threads, should_stop)
            evaluation = summarize_episodes(job, policy, batches, self.seed, checkpoint)
            passed = False if should_stop() else self.decide(np.array(evaluation.returns), sum(evaluation.lengths))
            if passed is not None:
                return Verdict(passed, evaluation)
            count, total = total, min(3 * total, MIN_EPISODES) if total < MIN_EPISODES else math.ceil(1.5 * total)


def is_sufficient(episode_count: int, steps: int) -> bool:
    return episode_count >= MIN_EPISODES and (episode_count >= SUFFICIENT_EPISODES or steps >= SUFFICIENT_STEPS)


class TargetSchedule:
    """Counts steps and never reads the clock, so that one seed gives one result in serial mode."""

    def __init__(self, config: Config, target: float, steps: int) -> None:
        self._config, self._target = config, target
        self._tested_at, self._test_steps, self._full_tests = steps, MIN_TEST_STEPS, 0
        self._lowest_score, self._test_score, self._training_score = math.inf, -math.inf, -math.inf
        self._history: list[tuple[int, float]] = []
        self._notice_steps = config.steps if config.past_budget else math.inf

    def record_progress(self, steps: int, training_score: float | None) -> None:
        if training_score is not None:
            self._training_score, self._lowest_score = training_score, min(self._lowest_score, training_score)
            if not self._history or steps > 1.01 * self._history[-1][0]:
                self._history.append((steps, training_score))
        if steps >= self._notice_steps:
            self._notice_steps = 2 * steps
            log.warning(
                "The target of %g is not reached after %s steps, and the budget was %s. %s The run goes on until it is"
                " reached or interrupted; --steps or --max-minutes would limit it.",
                self._target, f"{steps:,}", f"{self._config.steps:,}", self._describe_trend(steps),
            )  # fmt: skip

    def _describe_trend(self, steps: int) -> str:
        earlier, later = ([s for at, s in self._history if low < at / steps <= low + 0.25] for low in (0.5, 0.75))
        if not (earlier and later):
            return "Too few episodes have ended to tell whether the score still rises."
        old, new = statistics.fmean(earlier), statistics.fmean(later)
        trend = "still rises" if new - old > statistics.pstdev(later) else "no longer rises"
        return f"The training score {trend}: {old:,.2f} in the third quarter of them, {new:,.2f} in the last."

    def is_due(self, steps: int) -> bool:
        """An interval of √(cost · steps) balances the tests' cost with the delay, and shrinks near the target."""
        score = max(self._training_score, self._test_score)
        if score >= self._target or score == -math.inf:
            distance = float(score < self._target)
        else:
            distance = (self._target - score) / (self._target - self._lowest_score)
        factor = min(max(20 * distance**2, MIN_INTERVAL_FACTOR), MAX_INTERVAL_FACTOR)
        return steps - self._tested_at >= factor * math.sqrt(self._test_steps * max(steps, 1))

    def create_test(self, steps: int) -> TargetTest:
        """On seeds that no training environment, earlier test or default `eval` uses."""
        self._tested_at = steps
        z = statistics.NormalDist().inv_cdf(1 - FALSE_PASS_RATE / math.sqrt(1 + self._full_tests))
        step_budget = max(MIN_STEP_BUDGET, STEP_BUDGET_SHARE * steps)
        return TargetTest(self._target, ((1 + steps) << 32) + self._config.seed, z, step_budget)

    def record_test(self, evaluation: Evaluation) -> None:
        steps = sum(evaluation.lengths)
        self._test_score, self._lowest_score = evaluation.mean, min(self._lowest_score, evaluation.mean)
        self._test_steps = max(steps, MIN_TEST_STEPS)
        self._full_tests += is_sufficient(len(evaluation.returns), steps)
