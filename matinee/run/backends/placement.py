"""Where Ray runs each part of a job, and how results and log messages come back from there."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple, Protocol

from matinee.errors import DeviceError, MatineeError, RunError, summarize_error
from matinee.replay.store import StoreFull
from matinee.run.job import Job
from matinee.run.preflight.sizing import Costs

PROBE_TIMEOUT_SECONDS = 120
Messages = list[tuple[int, str]]

log = logging.getLogger(__name__)


class Assignment(NamedTuple):
    job: Job
    """The job, with this worker's device."""
    options: dict[str, Any]
    """Keyword arguments for Ray's `.options()`."""
    threads: int
    """The number of torch threads, or of emulator threads for an evaluation."""


class Placement(Protocol):
    def run_probe(self, probe: Callable[[], Costs | None], on_gpu: bool) -> Costs | None:
        """Run `probe` with the learner's resources."""

    def assign(self, job: Job, role: str, index: int = 0) -> Assignment:
        """`role` is "actor", "learner" or "evaluation"."""

    def get_actor_count(self, job: Job) -> int:
        """Return the current target number of actors."""

    def is_waiting_for_resources(self, role: str, seconds: float) -> bool:
        """Whether a worker that has been pending for `seconds` lacks resources. If so, log which, or raise."""

    def should_move_learner(self) -> bool:
        """Whether a GPU has been added or removed since the learner was placed."""


@contextmanager
def capture_log() -> Iterator[Callable[[], Messages]]:
    """Buffer a worker's log messages for the driver. Yields a function that drains the buffer."""
    logger, handler = logging.getLogger("matinee"), BufferingHandler(capacity=1000)

    def drain_messages() -> Messages:
        records, handler.buffer = handler.buffer, []
        return [(record.levelno, record.getMessage()) for record in records]

    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False  # A root handler would print each message, which would then be forwarded twice.
    try:
        yield drain_messages
    finally:
        logger.removeHandler(handler)


def get_result(result_ref: Any, role: str, timeout: float | None = None) -> Any:
    """Return a remote call's result. An exception in the call ends the run, because it would recur after a restart."""
    import ray
    from ray.exceptions import RayTaskError

    try:
        return ray.get(result_ref, timeout=timeout)
    except RayTaskError as error:
        if isinstance(error.cause, MatineeError | StoreFull):
            raise error.cause from None
        remote_traceback = str(error).partition("\n")[2]  # The first line names Ray's process.
        raise RunError(f"the {role} failed:\n{remote_traceback}") from None


def _run_probe(probe: Callable[[], Costs | None]) -> tuple[Costs | None, Messages]:
    with capture_log() as drain_messages:
        return probe(), drain_messages()


def run_probe_task(probe: Callable[[], Costs | None], on_gpu: bool, options: dict[str, Any]) -> Costs | None:
    """Return None if the probe's process died or timed out: the workers will hit the same fault and report it."""
    import ray
    from ray.exceptions import RayError

    # A process keeps its CUDA context until it exits, which `max_calls` makes it do.
    result_ref = ray.remote(max_calls=int(on_gpu), max_retries=0)(_run_probe).options(**options).remote(probe)
    try:
        costs, messages = get_result(result_ref, "probe", PROBE_TIMEOUT_SECONDS)
    except (RayError, DeviceError) as error:
        ray.cancel(result_ref, force=True)
        cause = summarize_error(error)
        log.warning("The hardware could not be measured, so the run has one actor by default: %s", cause)
        return None
    for level, message in messages:
        log.log(level, "%s", message)
    return costs
