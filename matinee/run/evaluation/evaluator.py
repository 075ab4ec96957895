"""Evaluations during a run: the periodic ones that keep the best checkpoint, and the tests of the target score."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from matinee.errors import InputError, MatineeError, RunError
from matinee.run.backends.worker_group import WorkerGroup
from matinee.run.evaluation.episodes import Evaluation, evaluate_weights
from matinee.run.evaluation.target import TargetSchedule, Verdict, is_sufficient
from matinee.run.job import Job
from matinee.run.storage.checkpoints import Checkpoint
from matinee.run.storage.run_directory import RunDirectory
from matinee.run.storage.writer import RunWriter

SELECTION_SEED = 2**31
"""Not `eval`'s default, so that the best checkpoint is not scored on the episodes that chose it."""
MAX_CONSECUTIVE_FAILURES = 6

log = logging.getLogger(__name__)


def _evaluate_periodically(
    weights: bytes, name: str, job: Job, threads: int, should_stop: Callable[[], bool]
) -> Evaluation | None:
    result = evaluate_weights(job, weights, name, job.config.eval_episodes, SELECTION_SEED, threads, should_stop)
    return None if should_stop() else result


def _format_result(checkpoint: Checkpoint, result: Evaluation) -> str:
    return f"{checkpoint.steps:,} steps: {result.mean:.2f} ± {result.std:.2f} over {len(result.returns)} episodes"


class Evaluator:
    """Runs one evaluation at a time."""

    def __init__(self, job: Job, directory: RunDirectory, writer: RunWriter, start: Checkpoint | None) -> None:
        self._config, self._directory, self._writer = job.config, directory, writer
        try:
            best = directory.checkpoints.get_best().read_latest()
        except InputError as error:
            log.warning("%s. The next evaluation will replace it.", error)
            best = None
        self._best_score = best.eval_score if best and best.eval_score is not None else -math.inf
        self._due_at = time.monotonic() + (job.config.eval_seconds or math.inf)
        self._running: tuple[Checkpoint, Future[Any]] | None = None
        self._consecutive_failures, self._observed_steps, self._is_test_due = 0, -1, False
        target = job.config.target_score
        self._schedule = None if target is None else TargetSchedule(job.config, target, start.steps if start else 0)
        has_passed = start and target is not None and start.eval_score is not None and start.eval_score >= target
        self.passed = start if has_passed else None
        """The checkpoint that has reached the target, with its `eval_score`."""

    @property
    def has_result(self) -> bool:
        return self._running is not None and self._running[1].done()

    def record_progress(self, steps: int, training_score: float | None, has_learned: bool) -> None:
        """A test becomes due only when `steps` changes, which in serial mode does not depend on the clock."""
        if self._schedule and steps != self._observed_steps:
            self._schedule.record_progress(steps, training_score)
            self._observed_steps, self._is_test_due = steps, has_learned and self._schedule.is_due(steps)

    def is_due(self) -> bool:
        return not self._running and (self._is_test_due or time.monotonic() >= self._due_at)

    def start(
        self, workers: WorkerGroup, checkpoint: Checkpoint, should_stop: Callable[[], bool], final: bool = False
    ) -> None:
        arguments = checkpoint.weights, f"at {checkpoint.steps} steps"
        # Tests go first, but through Ray they may follow each other without a gap.
        is_overdue = not self._config.serial and time.monotonic() >= self._due_at + self._config.eval_seconds
        if self._schedule and self._is_test_due and not (final or is_overdue):
            self._is_test_due, test = False, self._schedule.create_test(checkpoint.steps)
            self._running = checkpoint, workers.start_evaluation(partial(test.run, *arguments), should_stop)
            return
        self._running = checkpoint, workers.start_evaluation(partial(_evaluate_periodically, *arguments), should_stop)
        self._due_at = time.monotonic() + (self._config.eval_seconds or math.inf)

    def collect_result(self) -> float | None:
        """Record the running evaluation if it has ended, and return its mean if it was a complete one."""
        if not self._running or not self._running[1].done():
            return None
        (checkpoint, future), self._running = self._running, None
        if error := future.exception():
            self._handle_failure(error)
            return None
        result, self._consecutive_failures = future.result(), 0
        if self._schedule and isinstance(result, Verdict):
            self._schedule.record_test(result.evaluation)
            self._is_test_due &= self._schedule.is_due(self._observed_steps)
            if not result.passed:
                if is_sufficient(len(result.evaluation.returns), sum(result.evaluation.lengths)):
                    summary = _format_result(checkpoint, result.evaluation)
                    log.info("At %s, which does not show that the target is reached", summary)
                return None  # It stopped when its mean was low, so that mean is biased.
            result = result.evaluation
            self.passed = replace(checkpoint, eval_score=result.mean)
        if result is None:
            return None
        self._save_result(checkpoint, result)
        return result.mean

    def _handle_failure(self, error: BaseException) -> None:
        self._consecutive_failures += 1
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES and self._schedule:
            cause = f"{MAX_CONSECUTIVE_FAILURES} evaluations in a row failed"
            raise RunError(f"{cause}, so the target is untested: {error}")
        log.warning("An evaluation failed: %s", error if isinstance(error, MatineeError) else repr(error))

    def _save_result(self, checkpoint: Checkpoint, result: Evaluation) -> None:
        log.info("Evaluation at %s", _format_result(checkpoint, result))
        record = {"seconds": checkpoint.seconds, "steps": checkpoint.steps} | result.to_json()
        self._writer.submit("an evaluation", partial(self._directory.append_record, record, "evaluations.jsonl"))
        if self._config.eval_seconds and result.mean >= self._best_score:
            self._best_score = result.mean
            best = replace(checkpoint, eval_score=result.mean)
            self._writer.submit("the best checkpoint", partial(self._directory.checkpoints.get_best().write, best))
