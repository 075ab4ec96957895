"""Open a run's directory, start its backend and its telemetry, run the driver, and shut everything down."""

import json
import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from matinee.errors import InputError
from matinee.replay.attach import LIVE_FILE
from matinee.replay.store import StoreFull, StoreRefused, StoreUnavailable
from matinee.run.backends.backend import Backend
from matinee.run.backends.cluster import warn_if_temporary
from matinee.run.driver import Driver, Listener
from matinee.run.preflight.memory import estimate_bytes_per_step
from matinee.run.preflight.plan import Plan
from matinee.run.storage.checkpoints import Checkpoint
from matinee.run.storage.description import find_changes
from matinee.run.storage.run_directory import RunDirectory
from matinee.run.storage.writer import RunWriter
from matinee.run.telemetry.display import Display
from matinee.run.telemetry.output import restore_stdout
from matinee.run.telemetry.prometheus import MetricsServer
from matinee.run.telemetry.tensorboard import TensorBoard

log = logging.getLogger(__name__)


def _read_start(plan: Plan, directory: RunDirectory) -> Checkpoint | None:
    """The checkpoint that this command starts from, if it fits the job."""
    job, start = plan.job, directory.checkpoints.read_latest()
    if start and start.spaces != job.spaces:
        name = job.config.env
        raise InputError(f"{name} no longer has the observations and actions that {directory.path} was trained on")
    if start and job.has_user_code:
        import torch

        with torch.random.fork_rng(devices=[]):
            job.override(device="cpu").build_algorithm(start.snapshot)  # Raises before the directory changes.
    return start


def _write_description(plan: Plan, directory: RunDirectory, start: Checkpoint | None, live: dict[str, str]) -> None:
    config, description = plan.job.config, plan.description
    if directory.contains_run():
        saved = directory.read_description(), directory.read_config(plan.job.agent)
        changes = find_changes(*saved, description, config, start.steps if start else 0)
        description = replace(description, changes=changes)
    directory.write_description(config, description)
    directory.rewind_logs(start)
    directory.write_text(LIVE_FILE, json.dumps(live))


def _open_directory(
    plan: Plan, directory: RunDirectory, start: Checkpoint | None, live: dict[str, str], stack: ExitStack
) -> RunWriter:
    try:
        writer = stack.enter_context(closing(RunWriter(directory, plan.job.data_spec.replay, start)))
        writer.write_with_priority(partial(_write_description, plan, directory, start, live))
    except OSError as error:
        raise InputError(f"cannot write to {directory.path}: {error.strerror}") from None
    stack.callback((directory.path / LIVE_FILE).unlink, missing_ok=True)
    warn_if_temporary(directory.path)
    return writer


def launch_run(
    plan: Plan, directory: RunDirectory | None, resuming: bool, started_at: float
) -> tuple[RunDirectory, dict[str, Any]]:
    """Size and run the job, in a new directory if none is given. Returns the directory and the summary."""
    config, start = plan.job.config, None
    with ExitStack() as stack:
        if resuming and directory:
            stack.enter_context(directory.lock())
            start = _read_start(plan, directory)
        if config.trace:
            stack.enter_context(restore_stdout())
        metrics = stack.enter_context(closing(MetricsServer(config.metrics_host, config.metrics_port)))
        backend = Backend(plan.job, stack)
        plan = plan.fit_to_hardware(backend.has_gpu(), backend.run_probe)
        job, config = plan.job, plan.job.config

        # Nothing was written until here, so a refused command leaves no directory.
        directory = directory or RunDirectory.create(config.env)
        if not resuming:
            stack.enter_context(directory.lock())
            directory.check_unused()
        live = {"metrics": metrics.url} | backend.register_directory(directory.path)
        writer = _open_directory(plan, directory, start, live, stack)
        metrics.run = directory.path.resolve().name
        log.info(
            "%s %s on %s in %s mode. Directory: %s  Metrics: %s", "Resuming" if start else "Training", config.algo,
            config.env, config.mode, directory.path, metrics.url,
        )  # fmt: skip

        try:
            driver = Driver(job, directory, backend.store, backend.supervisor, writer, start, started_at)
        except StoreUnavailable as error:
            raise InputError(f"cannot keep a run in {error}") from None
        except StoreRefused as error:
            raise InputError(str(error)) from None
        except StoreFull:
            assert backend.supervisor
            raise backend.supervisor.create_memory_error(None, estimate_bytes_per_step(job)) from None
        workers = backend.start_workers(job, start.snapshot if start else None, driver.stats)

        display = stack.enter_context(closing(Display(config, start.seconds if start else 0)))
        listeners: list[Listener] = [metrics.publish, display.show_progress]
        if config.tensorboard:
            tensorboard = stack.enter_context(closing(TensorBoard(directory.path, start.steps if start else 0)))
            listeners.append(tensorboard.write_scalars)
        return directory, driver.run(workers, backend.stop, listeners)
