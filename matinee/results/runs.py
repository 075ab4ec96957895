"""Find runs, and group those that differ only in their seed."""

import hashlib
import itertools
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from matinee.agents import BUILT_IN_AGENTS, get_known_settings
from matinee.config import Config, Task
from matinee.config.fields import get_effects
from matinee.errors import InputError
from matinee.metrics import MetricsSnapshot
from matinee.run.storage.description import Change, Component
from matinee.run.storage.run_directory import OWN_NAMES, RunDirectory

NOT_CONFIGURATION = ("env", "env_kwargs", "seed", "env_code")
COMMON_METRICS = {*MetricsSnapshot(episode_length_steps=0).to_record(), "loss", "learning_rate"}
NUMBERS = ("steps", "updates", "samples", "score", "loss", "mean", "std")

log = logging.getLogger(__name__)


def format_value(value: Any) -> str:
    """A setting's value as it is typed."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]
    progress: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    stopped_by: str | None
    components: dict[str, Component]

    @property
    def env(self) -> str:
        kwargs = json.dumps(json.loads(self.settings["env_kwargs"]), sort_keys=True)
        return self.settings["env"] + ("" if kwargs == "{}" else f" {kwargs}") + self.settings.get("env_code", "")

    @property
    def configuration(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name not in NOT_CONFIGURATION}

    @property
    def metric_names(self) -> list[str]:
        """Those of the agent, but for the loss and the learning rate."""
        return list(dict.fromkeys(name for record in self.progress for name in record if name not in COMMON_METRICS))

    def get_last(self, key: str) -> Any:
        return self.progress[-1].get(key) if self.progress else None


@dataclass(frozen=True)
class Group:
    """The seeds of one configuration in one environment."""

    env: str
    label: str
    runs: list[Run]

    @property
    def scores(self) -> list[float]:
        return [run.get_last("score") for run in self.runs if run.get_last("score") is not None]


def _read_records(directory: RunDirectory, name: str) -> list[dict[str, Any]]:
    records = [line for line in directory.read_records(name) if "steps" in line]
    for record, key in itertools.product(records, NUMBERS):
        if not isinstance(record.get(key, 0), int | float) and (record[key] is not None or key != "score"):
            raise InputError(f"{directory.path / name} is damaged: {key} is {record[key]!r}, expected a number")
    return records


def _apply_changes(settings: dict[str, Any], changes: list[Change], effects: dict[str, str], steps: int) -> None:
    """Undo the changes under which no step was played, and name the others, which make it another experiment."""
    effective = []
    for change in reversed(changes):
        if change.steps >= steps and change.name in settings:
            settings[change.name] = change.old
        elif 0 < change.steps < steps and change.name not in effects:
            effective.append(f"{change.name} {format_value(change.old)} until {change.steps:,}")
    settings["changed"] = "; ".join(reversed(effective)) or None


def read_run(path: Path) -> Run:
    directory = RunDirectory(path)
    description, saved = directory.read_description(), directory.read_settings()
    progress, evaluations = (_read_records(directory, name) for name in ("progress.jsonl", "evaluations.jsonl"))
    effects = get_effects(get_known_settings())
    if agent_type := BUILT_IN_AGENTS.get(saved["algo"]):
        config = directory.read_config()
        settings, has_replay = asdict(config), bool(agent_type().get_data_spec(config, Task()).replay)
    else:
        settings, effects, has_replay = asdict(Config()) | saved, description.effects, description.has_replay
    _apply_changes(settings, description.changes, effects, progress[-1]["steps"] if progress else 0)
    # A choice for the hardware must not split seeds, unless it is an on-policy batch size.
    automatic = {*description.automatic, *(name for name in ("learner_threads", "actor_threads") if not settings[name])}
    settings |= {name: "auto" for name in automatic & settings.keys() if name != "actors" or has_replay}
    settings = {name: value for name, value in settings.items() if effects.get(name) != "none"}
    # Format 1 has no fingerprints, so nothing shows that two such runs had the same code.
    unknown = Component("unknown", hashlib.sha256(str(path.resolve()).encode()).hexdigest())
    components = dict.fromkeys(description.given_in_python, unknown) | description.components
    return Run(str(path), settings, progress, evaluations, directory.read_summary().get("stopped_by"), components)


def _name_components(runs: list[Run]) -> list[Run]:
    """Add the user's components to the settings, by name, and by fingerprint where runs have one name for several.

    A setting that only other runs' agents have becomes None.
    """
    fingerprints = defaultdict(set)
    for run in runs:
        for role, component in run.components.items():
            fingerprints[role, run.env if role == "env" else component.name].add(component.fingerprint)

    def name_components(run: Run) -> Run:
        names: dict[str, str] = {}
        for role, component in run.components.items():
            is_ambiguous = len(fingerprints[role, run.env if role == "env" else component.name]) > 1
            suffix = f" #{component.fingerprint[:6]}" if is_ambiguous else ""
            names |= {"env_code": suffix} if role == "env" else {role: component.name + suffix}
        return replace(run, settings=run.settings | names)

    runs = list(map(name_components, runs))
    all_names = dict.fromkeys(name for run in runs for name in run.settings if name != "env_code")
    return [replace(run, settings=all_names | run.settings) for run in runs]


def _find_copies(runs: list[Run]) -> dict[str, str]:
    """For each run that repeats a longer or an earlier one, that one. In serial mode one seed gives one result."""
    originals: dict[str, Run] = {}
    copies = {}
    for run in sorted(runs, key=lambda run: -(run.get_last("steps") or 0)):
        first_line = None if run.settings["serial"] else run.progress[:1]
        original = originals.setdefault(repr((run.env, run.configuration, run.settings["seed"], first_line)), run)
        if original is not run:
            copies[run.name] = f"it repeats {original.name}"
    return copies


def find_runs(directories: Iterable[Path]) -> tuple[list[Run], dict[str, str]]:
    """The runs in or under these directories, each once, and the reason for each directory that is left out."""
    paths: dict[Path, Path] = {}
    for directory in directories:
        if not (found := sorted(file.parent for file in directory.rglob("run.json") if _is_run_directory(file.parent))):
            raise InputError(
                f"{directory} holds no run" if directory.exists() else f"there is no run directory {directory}"
            )
        paths |= {path.resolve(): path for path in found}
    if not paths:
        raise InputError("name at least one run's directory")
    runs, excluded = [], {}
    for path in paths.values():
        try:
            runs.append(read_run(path))
        except InputError as error:
            excluded[str(path)] = str(error)
    if not runs:
        raise InputError("\n".join(excluded.values()))
    runs = _name_components(runs)
    excluded |= _find_copies(runs)
    for name, reason in excluded.items():
        log.warning("%s is left out: %s", name, reason)
    return [run for run in runs if run.name not in excluded], excluded


def _is_run_directory(path: Path) -> bool:
    return any((path / name).exists() for name in OWN_NAMES)


def find_differing_settings(runs: Sequence[Run]) -> list[str]:
    """The settings of a configuration in which any two of the runs differ."""
    return [name for name in runs[0].configuration if len({format_value(run.settings[name]) for run in runs}) > 1]


def _find_distinguishing_settings(runs: Sequence[Run]) -> list[str]:
    """Just enough settings to distinguish configurations: for example `algo`, without those that follow from it."""

    def count_groups(names: list[str]) -> int:
        return len({(run.env, *(format_value(run.settings[name]) for name in names)) for run in runs})

    selected: list[str] = []
    for name in find_differing_settings(runs):
        if count_groups([*selected, name]) > count_groups(selected):
            selected.append(name)
    return selected


def group_runs(runs: Sequence[Run]) -> list[Group]:
    names = _find_distinguishing_settings(runs) or ["algo", "preset"]
    groups: dict[tuple[str, str], Group] = {}
    for run in runs:
        key = run.env, ", ".join(f"{name}={format_value(run.settings[name])}" for name in names)
        groups.setdefault(key, Group(*key, [])).runs.append(run)
    return list(groups.values())
