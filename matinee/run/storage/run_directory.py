"""A run's directory. Only the driver writes it."""

import fcntl
import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gymnasium

from matinee.actors import atari
from matinee.agents import BUILT_IN_AGENTS, Agent, get_known_settings, load_agent
from matinee.config import Config
from matinee.config.fields import describe_settings
from matinee.config.parsing import format_toml, parse_env_kwargs, parse_settings, read_toml
from matinee.errors import InputError
from matinee.files import replace_atomically
from matinee.run.storage.checkpoints import Checkpoint, Checkpoints, check_format
from matinee.run.storage.description import Description

OWN_NAMES = ("config.toml", "progress.jsonl", "summary.json", "checkpoints", "replay")
WRITTEN_IN_PLACE = (".lock*", ".*.partial", "progress.jsonl*", "evaluations.jsonl*", "replay/*")
"""Each with a wildcard, without which glob skips a dangling link."""
MAX_UNSAVED_SECONDS = 15
"""A run writes its first checkpoint within about 5 s of its first update."""

log = logging.getLogger(__name__)


def _migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """State what format 1 did regardless of its settings."""
    if settings.get("network") == "custom":
        settings["precision"] = "fp32"
    spec, kwargs = gymnasium.registry.get(settings["env"]), parse_env_kwargs(settings.get("env_kwargs", "{}"))
    options = spec and atari.read_options(spec, {name: kwargs[name] for name in kwargs.keys() & {"obs_type"}})
    if options and options.frameskip != atari.STANDARD_FRAME_SKIP:
        settings["env_kwargs"] = json.dumps(kwargs | {"frameskip": atari.STANDARD_FRAME_SKIP})
    return settings


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()  # `ray job submit` passes ~ on unexpanded.
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @staticmethod
    def create(env: str) -> "RunDirectory":
        """An empty directory under runs/, named after the environment and the time."""
        stem = re.sub(r"[^\w.-]+", "-", env.removesuffix(".toml")).strip(".-")[-60:] + time.strftime("-%Y%m%d-%H%M%S")
        number = 1
        while True:
            path = Path("runs", stem if number == 1 else f"{stem}-{number}")
            try:
                path.mkdir(parents=True)
                return RunDirectory(path)
            except FileExistsError:
                number += 1
            except OSError as error:
                raise InputError(f"cannot make {path}: {error.strerror}") from None

    def contains_run(self) -> bool:
        return (self.path / "run.json").is_file()

    def check_unused(self) -> None:
        if self.contains_run():
            raise InputError(
                f"{self.path} already holds a run. Continue it with `matinee resume {self.path}`, or use another --out"
            )
        if existing := [name for name in OWN_NAMES if (self.path / name).exists()]:
            raise InputError(f"{self.path} holds {existing[0]}, which a run would overwrite. Choose another --out")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The lock is released when this process ends, even by SIGKILL."""
        # A directory may come from anyone, and a link in it could lead a write to any of the user's files.
        if links := [path for pattern in WRITTEN_IN_PLACE for path in self.path.glob(pattern) if path.is_symlink()]:
            raise InputError(f"{links[0]} is a symbolic link, which a run will not write through")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"the run in {self.path} is still alive: stop it first") from None
            except OSError as error:  # Some network file systems have no locks.
                log.warning("Cannot lock %s (%s): take care not to run it twice at once.", self.path, error.strerror)
            yield

    def write_text(self, name: str, text: str) -> None:
        with replace_atomically(self.path / name) as temporary:
            temporary.write_bytes(text.encode())

    def write_description(self, config: Config, description: Description) -> None:
        """Neither file is replaced until both are written."""
        with replace_atomically(self.path / "run.json") as temporary:
            temporary.write_text(json.dumps(asdict(description)))
            self.write_text("config.toml", format_toml(config))

    def read_description(self) -> Description:
        path = self.path / "run.json"
        if not self.contains_run():
            raise InputError(
                f"{self.path} holds no run" if self.path.exists() else f"there is no run directory {self.path}"
            )
        try:
            values = json.loads(path.read_bytes())
            check_format(values["format"], path)
            return Description.from_json(values)
        except (OSError, ValueError, LookupError, TypeError, RecursionError, OverflowError) as error:
            raise InputError(f"{path} is damaged: {error!r}") from None

    def read_settings(self, agent: Agent | None = None) -> dict[str, Any]:
        """The settings of `agent`, by default the run's. Nothing is imported: a user's agent's are left unchecked."""
        is_format_1, path = self.read_description().format == 1, self.path / "config.toml"
        values = {"algo": Config.algo} | read_toml(path)
        if not all(isinstance(values.get(name), str) for name in ("env", "algo")):
            raise InputError(f"{path} is damaged: it names no env or algo")
        if agent is None and ":" in values["algo"]:
            common = describe_settings(Config)
            return values | parse_settings({name: values[name] for name in common if name in values}, common, path)
        agent = agent or load_agent(values["algo"])
        values = parse_settings(values, get_known_settings(agent), path)  # Format 1 stored all agents' settings.
        own = {name: value for name, value in values.items() if name in agent.describe_settings()}
        return _migrate_settings(own) if is_format_1 else own

    def read_summary(self) -> dict[str, Any]:
        """Empty for a run that is still running, or was killed."""
        with suppress(OSError, ValueError, TypeError, RecursionError):
            return dict(json.loads((self.path / "summary.json").read_bytes()))
        return {}

    def check_resumable(self) -> None:
        """Without a checkpoint a run starts from step 0 and empties its logs, which suits only a new one."""
        if self.checkpoints.list_paths():
            return
        seconds = [line["seconds"] for line in self.read_records() if line.get("updates")]
        has_finished = self.read_summary().get("updates") and self.read_summary().get("stopped_by") != "error"
        if (
            self.checkpoints.get_best().list_paths()
            or has_finished
            or (seconds and seconds[-1] - seconds[0] > MAX_UNSAVED_SECONDS)
        ):
            raise InputError(
                f"{self.path} has been trained, but {self.checkpoints.directory} has no numbered checkpoint."
                " Restore one (a copy of one under best/ will do), or train into another --out"
            )

    def read_config(self, agent: Agent | None = None) -> Any:
        """`agent` is required if the run's is not a built-in one."""
        settings = self.read_settings(agent)
        return (agent or BUILT_IN_AGENTS[settings["algo"]]()).create_config(settings)

    def read_checkpoint(self, best: bool = False) -> Checkpoint:
        self.read_description()
        checkpoint = (self.checkpoints.get_best() if best else self.checkpoints).read_latest()
        if checkpoint is None:
            advice = ": train with --eval-seconds to keep one" if best else " yet"
            raise InputError(f"{self.path} has no {'best ' * best}checkpoint{advice}")
        return checkpoint

    def read_records(self, name: str = "progress.jsonl") -> list[dict[str, Any]]:
        """A log's records, without any that a kill or a concurrent write left incomplete."""
        records = []
        path = self.path / name
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                record = json.loads(line)
                if record["seconds"] >= 0 and record.get("updates", 0) >= 0:
                    records.append(record)
        return records

    def append_record(self, record: dict[str, Any], name: str = "progress.jsonl") -> None:
        with (self.path / name).open("a") as file:
            file.write(json.dumps(record) + "\n")

    def rewind_logs(self, start: Checkpoint | None) -> None:
        """Drop what was logged after the checkpoint that the run resumes from."""
        seconds, updates = (start.seconds, start.snapshot.updates) if start else (0, 0)
        (self.path / "summary.json").unlink(missing_ok=True)
        for name in ("progress.jsonl", "evaluations.jsonl"):
            if (self.path / name).exists():
                kept = [
                    line
                    for line in self.read_records(name)
                    if line["seconds"] <= seconds and line.get("updates", 0) <= updates
                ]
                self.write_text(name, "".join(json.dumps(line) + "\n" for line in kept))
