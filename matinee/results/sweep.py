"""Run a sweep. Each trial is a separate `matinee train` process, so a failure does not affect the others."""

import json
import logging
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
import tomli_w
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from matinee.actors.environments import find_environment
from matinee.agents import Agent, get_known_settings
from matinee.agents.loading import MAIN_PREFIX, get_agent_name
from matinee.config.parsing import parse_env_kwargs
from matinee.errors import InputError, RunError
from matinee.results.output import write_atomically
from matinee.results.report import write_report
from matinee.results.runs import format_value
from matinee.results.trials import Trial
from matinee.run.cleanup import CleanupProcess, create_scratch_directory
from matinee.run.commands import LIMITS
from matinee.run.signals import StopRequest
from matinee.run.storage.description import Component, check_same_components, find_components
from matinee.run.storage.run_directory import RunDirectory
from matinee.run.telemetry.display import console

POLL_SECONDS = 0.2
DISPLAY_SECONDS = 2
LOG_FILE = "log.txt"
RUN_WITH_CLASS = """
import pathlib, pickle, sys, matinee.cli
agent_type = pickle.loads(pathlib.Path(sys.argv.pop(1)).read_bytes())
globals()[agent_type.__name__] = agent_type
matinee.cli.main()
"""
"""The command line, in a program whose `__main__` has an agent that no module defines."""
PARALLEL_DEFAULTS = (("actors", 1), ("learner_threads", 1))

log = logging.getLogger(__name__)


def _is_done(directory: Path) -> bool:
    return RunDirectory(directory).read_summary().get("stopped_by") in LIMITS


class TrialProcess:
    """A trial's process, which starts its run or resumes it."""

    def __init__(self, trial: Trial, out: Path, settings_file: Path) -> None:
        self.trial, self.directory = trial, out / trial.name
        # In a private file, because a Redis URL may hold a password.
        settings_file.write_text(tomli_w.dumps(trial.settings), encoding="utf-8")
        algo, program = get_agent_name(type(trial.agent)), ["-m", "matinee"]
        if algo.startswith(MAIN_PREFIX):
            settings_file.with_suffix(".pickle").write_bytes(cloudpickle.dumps(type(trial.agent)))
            program = ["-c", RUN_WITH_CLASS, str(settings_file.with_suffix(".pickle"))]
        flags = ["--continue", f"--algo={algo}", f"--config={settings_file}", f"--out={self.directory}"]
        search_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
        self.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / LOG_FILE).open("ab") as output:
            # Its own session, so that a Ctrl-C reaches it once, through `close`.
            self.process = subprocess.Popen(
                [sys.executable, "-P", *program, "train", *flags, trial.env], stdin=subprocess.DEVNULL, stdout=output,
                stderr=output, start_new_session=True, env=os.environ | {"PYTHONPATH": search_path},
            )  # fmt: skip
        self._cleanup = CleanupProcess('kill "$1"', str(self.process.pid))

    def describe_progress(self) -> str:
        for line in RunDirectory(self.directory).read_records()[-1:]:
            score = "no score" if line["score"] is None else f"score {line['score']:,.2f}"
            return f"{score} after {line['steps']:,} steps"
        return "starting"

    def describe_failure(self) -> str:
        path, status = self.directory / LOG_FILE, self.process.returncode
        lines = path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        cause = lines[-1].removeprefix("matinee: ") if lines and status > 0 else f"ended with status {status}"
        return f"{cause} (see {path})"

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()
        self._cleanup.cancel()


def _check_shared_settings(trials: Sequence[Trial], settings: Mapping[str, Any], out: Path) -> None:
    """Finished runs are not repeated, so the settings that all runs share must stay as they were."""
    path, known = out / "sweep.json", get_known_settings(*{trial.agent for trial in trials})
    names = [name for name in settings.keys() & known.keys() if name != "seed" and known[name].effect != "none"]
    current = json.loads(json.dumps({name: settings[name] for name in names}))  # Tuples become lists, as in the file.
    if path.exists() and any(out.glob("*/*/*/run.json")):
        try:
            previous = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
        # Format 1 stored the defaults of --parallel as though they were given.
        previous = {
            name: value for name, value in previous.items() if name in current or (name, value) not in PARALLEL_DEFAULTS
        }
        if changed := sorted(name for name in previous | current if previous.get(name) != current.get(name)):
            values = (f"{name} was {format_value(previous.get(name, 'not given'))}" for name in changed)
            raise InputError(f"{out} holds a sweep in which {', and '.join(values)}. Give the same, or another --out")
    with write_atomically(path) as partial:
        partial.write_text(json.dumps(current, sort_keys=True), encoding="utf-8")


def _check_components(trials: Sequence[Trial], out: Path) -> None:
    """Finished runs are not repeated, so their environments and agents must stay as they were."""

    @cache
    def find_current(env: str, kwargs: str, agent: Agent) -> tuple[dict[str, Component], str | None]:
        environment = find_environment(env, parse_env_kwargs(kwargs))
        return find_components(environment, agent), environment.mdp_text

    for trial in trials:
        try:
            saved = RunDirectory(out / trial.name).read_description()
            current = find_current(trial.env, trial.settings.get("env_kwargs", "{}"), trial.agent)
        except InputError:
            continue  # It has not started, or its own command will report this.
        check_same_components(saved, *current, out / trial.name, "Undo the change, or give another --out.")


def _run_trials(trials: Sequence[Trial], out: Path, parallel: int) -> list[TrialProcess]:
    """Returns the trials that failed."""
    waiting = deque(trial for trial in trials if not _is_done(out / trial.name))
    ended, failed = len(trials) - len(waiting), []
    log.info("Sweep of %d runs in %s, %d of them already done.", len(trials), out, ended)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    running: list[TrialProcess] = []
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with progress, ExitStack() as stack:
        bar, displayed_at = progress.add_task("", total=len(trials), completed=ended), 0.0
        scratch, stop = stack.enter_context(create_scratch_directory()), stack.enter_context(closing(StopRequest()))
        stack.callback(_stop_trials, running)
        while waiting or running:
            while waiting and len(running) < parallel:
                running.append(TrialProcess(waiting.popleft(), out, scratch / f"{len(waiting)}.toml"))
            time.sleep(POLL_SECONDS)
            if stop.reason:
                log.info("Stopping. The same command continues from here.")
                raise KeyboardInterrupt
            for child in [child for child in running if child.process.poll() is not None]:
                running.remove(child)
                child.close()
                ended, done = ended + 1, _is_done(child.directory)
                failed += [] if done else [child]
                outcome = child.describe_progress() if done else f"failed: {child.describe_failure()}"
                log.info("[%d/%d] %s: %s", ended, len(trials), child.trial.name, outcome)
            if time.monotonic() - displayed_at >= DISPLAY_SECONDS:
                states = "\n".join(f"{child.trial.name}: {child.describe_progress()}" for child in running)
                progress.update(bar, completed=ended, description=states)
                displayed_at = time.monotonic()
    return failed


def _stop_trials(processes: list[TrialProcess]) -> None:
    for child in processes:
        child.process.terminate()  # All save at once.
    for child in processes:
        child.close()


def run_sweep(trials: Sequence[Trial], settings: Mapping[str, Any], out: Path, parallel: int) -> Path:
    """Run the trials that have not finished, and return the report. `settings` are those that all trials share."""
    with RunDirectory(out).lock():
        _check_components(trials, out)
        _check_shared_settings(trials, settings, out)
        failed = _run_trials(trials, out, parallel)
        started = [out / trial.name for trial in trials if RunDirectory(out / trial.name).contains_run()]
        page = write_report(started, out / "report") if started else None
    if page is None or failed:
        all_refused = all(child.process.returncode == InputError.exit_status for child in failed) and not page
        raise (InputError if all_refused else RunError)(
            f"{len(failed)} of {len(trials)} runs failed; the same command tries them again."
            + (f" The report is {page}" if page else "")
        )
    return page
