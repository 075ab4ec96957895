"""The runs that a sweep consists of."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matinee.agents import Agent, get_known_settings
from matinee.agents.loading import AgentLike
from matinee.config.addresses import redact_passwords
from matinee.config.parsing import parse_settings
from matinee.config.settings import LOCAL_SETTINGS, SettingValues, overlay_settings
from matinee.errors import InputError
from matinee.results.output import to_file_name
from matinee.results.runs import format_value
from matinee.run.commands import select_agent
from matinee.run.storage.run_directory import RunDirectory

MAX_TRIALS = 100_000


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    env: str
    agent: Agent
    settings: dict[str, Any]
    name: Path
    """Its directory within the sweep's."""


class Agents:
    """The agents of a sweep, by name. Their classes become names in the settings."""

    def __init__(self, algo: AgentLike | None, file_values: SettingValues) -> None:
        self.default_name, agent = select_agent(algo, file_values)
        self.by_name = {self.default_name: agent}

    def add(self, algo: AgentLike) -> str:
        name, agent = select_agent(algo, {})
        if type(self.by_name.setdefault(name, agent)) is not type(agent):
            raise InputError(f"two agents are named {name}, so their runs would share a directory: rename one")
        return name

    def get_agent(self, variant: SettingValues) -> Agent:
        return self.by_name[variant.get("algo", self.default_name)]

    def parse_settings(self, values: SettingValues, source: object = None) -> dict[str, Any]:
        """Each must be a setting of at least one agent."""
        return parse_settings(values, get_known_settings(*self.by_name.values()), source)


def cross_variants(
    vary: Mapping[str, Sequence[Any]], variants: Sequence[SettingValues], agents: Agents
) -> list[dict[str, Any]]:
    for name, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"give a list of values for {name} to take")
    if math.prod(map(len, vary.values())) > MAX_TRIALS:
        raise InputError(f"a sweep has at most {MAX_TRIALS:,} runs")
    vary = {name: list(map(agents.add, values)) if name == "algo" else values for name, values in vary.items()}
    variants = [{**item, "algo": agents.add(item["algo"])} if "algo" in item else item for item in variants]
    grid = [agents.parse_settings(dict(zip(vary, values, strict=True))) for values in itertools.product(*vary.values())]
    crossed = []
    for variant, point in itertools.product(map(agents.parse_settings, variants or [{}]), grid):
        if duplicates := variant.keys() & point.keys():
            raise InputError(f"{min(duplicates)} is both varied and set by a variant")
        if (variant | point).keys() & {"env", "seed"}:
            raise InputError("environments are a sweep's first arguments, and seeds come from --seed and --seeds")
        crossed.append(variant | point)
    return crossed


def _describe_variant(variant: Mapping[str, Any]) -> str:
    return ",".join(f"{name}={redact_passwords(format_value(variant[name]))}" for name in sorted(variant)) or "base"


def _contains_other_experiment(directory: Path, agent: Agent, settings: SettingValues) -> bool:
    for path in directory.glob("seed-*"):
        with suppress(InputError):
            saved, names = RunDirectory(path).read_settings(), agent.describe_settings().keys() - LOCAL_SETTINGS
            return any(
                format_value(saved.get(name)) != format_value(settings[name]) for name in names & settings.keys()
            )
    return False


def _choose_directories(envs: Sequence[str], variants: list[dict[str, Any]], agents: Agents, out: Path) -> list[Path]:
    """For each pair of an environment and a variant. Where two names map to one path, the later one gets a hash."""
    directories: dict[str, Path] = {}
    for env, variant in itertools.product(envs, variants):
        text = _describe_variant(variant)
        plain = Path(to_file_name(env), to_file_name(text))
        hashed = plain.with_name(f"{plain.name}-{hashlib.sha256(repr((env, text)).encode()).hexdigest()[:8]}")
        # Some file systems ignore case.
        agent, settings = agents.get_agent(variant), variant | {"env": env}
        is_taken = str(plain).lower() in directories or _contains_other_experiment(out / plain, agent, settings)
        directory = hashed if is_taken or (out / hashed).exists() else plain
        directories[str(directory).lower()] = directory
    return list(directories.values())


def plan_trials(
    envs: Sequence[str], agents: Agents, settings: SettingValues, crossed: list[dict[str, Any]], seeds: int, out: Path
) -> list[Trial]:
    """Ordered by seed, so that an interrupted sweep has runs of every configuration."""
    if not envs or not all(isinstance(env, str) for env in envs):
        raise InputError("a sweep needs one or more environments, each named by its id")
    if not 1 <= seeds * len(envs) * len(crossed) <= MAX_TRIALS:
        raise InputError(f"seeds must be at least 1, and give at most {MAX_TRIALS:,} runs in all, not {seeds}")
    for names in (envs, map(_describe_variant, crossed)):
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise InputError(f"{name} is given {count} times, so its runs would share a directory")
    first = settings.get("seed", 0)
    directories = _choose_directories(envs, crossed, agents, out)
    configurations = list(zip(itertools.product(envs, crossed), directories, strict=True))
    trials = []
    for seed, ((env, variant), directory) in itertools.product(range(first, first + seeds), configurations):
        agent, values = agents.get_agent(variant), overlay_settings(settings, variant | {"seed": seed})
        known = {name: values[name] for name in values.keys() & get_known_settings(agent).keys()}
        trials.append(Trial(env, agent, known, directory / f"seed-{seed}"))
    return trials
