"""`matinee train` and `matinee resume`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from matinee.config import Config
from matinee.config.fields import describe_settings

if TYPE_CHECKING:
    from matinee.run.commands import Outcome

SettingFlags = dict[str, Any]
"""Replaced by the agents' flags when the command line is parsed."""


def _run_command(command: Callable[[], "Outcome"]) -> None:
    from matinee.run.telemetry.output import forward_output

    with forward_output([1]):
        directory, summary = command()
    score = "no score yet" if summary["score"] is None else f"score {summary['score']:.2f}"
    if summary["eval_score"] is not None:
        score = f"evaluation {summary['eval_score']:.2f}, training {score}"
    print(
        f"{directory.path}: {score} after {summary['steps']:,} steps and {summary['seconds']:.0f} s,"
        f" stopped by {summary['stopped_by']}"
    )
    if summary["stopped_by"] == "interrupt":
        raise KeyboardInterrupt


@dataclass(frozen=True)
class Train:
    """Train an agent. Flags override the config file, which overrides the preset."""

    env: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="ENV", help=describe_settings(Config)["env"].help)]
    settings: SettingFlags
    config: Annotated[Path | None, tyro.conf.arg(metavar="FILE.toml")] = None
    """A file of settings, such as a run's config.toml."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """The run's directory. By default, a new one under runs/."""
    or_resume: Annotated[bool, tyro.conf.FlagCreatePairsOff, tyro.conf.arg(name="continue")] = False
    """Resume the run if --out already holds it."""
    accept_changes: tyro.conf.FlagCreatePairsOff[bool] = False
    """With --continue, although the code or the MDP file has changed."""

    def run(self) -> None:
        started_at = time.monotonic()  # Before the imports, which are part of the wait.
        from matinee.run import commands

        code = commands.UserCode(self.env, self.settings.pop("algo", None), accept_changes=self.accept_changes)
        _run_command(lambda: commands.start_run(code, self.settings, self.out, self.config, self.or_resume, started_at))


@dataclass(frozen=True)
class Resume:
    """Continue a run from its latest checkpoint. Any limit given replaces all the earlier ones."""

    directory: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """The run's directory."""
    settings: SettingFlags
    trust: tyro.conf.FlagCreatePairsOff[bool] = False
    """Import the modules that the run's environment and agent name."""
    accept_changes: tyro.conf.FlagCreatePairsOff[bool] = False
    """Continue although the environment's or the agent's code has changed."""

    def run(self) -> None:
        started_at = time.monotonic()  # Before the imports, which are part of the wait.
        from matinee.run import commands

        algo = self.settings.pop("algo", None)
        code = commands.UserCode(algo=algo, trusted=self.trust, accept_changes=self.accept_changes)
        _run_command(lambda: commands.resume_run(self.directory, code, self.settings, started_at))
