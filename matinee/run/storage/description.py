"""`run.json`: what a run's settings do not say about the experiment, and how `resume` has changed it."""

import difflib
import hashlib
import sys
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import msgspec
from gymnasium.envs.registration import load_env_creator

from matinee.actors.environments import Environment
from matinee.agents import BUILT_IN_AGENTS, Agent
from matinee.config import Config
from matinee.config.settings import LOCAL_SETTINGS
from matinee.errors import InputError
from matinee.run.storage.checkpoints import FORMAT
from matinee.run.storage.fingerprints import compute_fingerprint, is_user_defined


class Component(NamedTuple):
    """The user's own environment, agent, network or algorithm."""

    name: str
    fingerprint: str
    python: str = ""
    """The version whose bytecode was hashed."""

    def differs_from(self, other: "Component") -> bool:
        return self.fingerprint != other.fingerprint if self.python == other.python else self.name != other.name


class Change(NamedTuple):
    steps: int
    """The new value holds from this step on."""
    name: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Description:
    format: int = FORMAT
    given_in_python: list[str] = field(default_factory=list)
    mdp: str | None = None
    """The text of the MDP file."""
    given: list[str] | None = None
    """The settings that the user gave. Format 1 did not record them."""
    automatic: list[str] = field(default_factory=list)
    """The settings that were chosen for the hardware."""
    components: dict[str, Component] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    effects: dict[str, str] = field(default_factory=dict)
    """`Setting.effect` where it is not "learning", so that a report need not import the agent."""
    has_replay: bool = True

    @staticmethod
    def from_json(values: dict[str, Any]) -> "Description":
        """Raises TypeError or ValueError if the values are malformed."""
        if values["format"] == 1:
            values = {"automatic": ["actors"] if values.get("actors_fitted") else []} | values
        description = msgspec.convert(values, Description)
        if description.mdp is not None:
            description.components.setdefault("env", _describe_mdp(description.mdp))
        return description


def _describe_mdp(text: str) -> Component:
    from matinee.planning.mdp_file import parse_toml

    return Component(
        "MDP", hashlib.sha256(repr(sorted(parse_toml(text, "the MDP file").items())).encode()).hexdigest()[:12]
    )


def _describe_code(name: str, value: Any) -> Component:
    return Component(name, compute_fingerprint(value), "{}.{}".format(*sys.version_info))


def find_components(
    environment: Environment, agent: Agent, torso: Any = None, algorithm: Any = None
) -> dict[str, Component]:
    components = {}
    if environment.mdp_text is not None:
        components["env"] = _describe_mdp(environment.mdp_text)
    elif environment.factory:
        components["env"] = _describe_code(environment.name, environment.factory)
    elif spec := environment.spec:
        entry_points = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
        creators = [load_env_creator(entry) if isinstance(entry, str) else entry for entry in entry_points]
        if any(map(is_user_defined, creators)) or ":" in environment.name:
            arguments = [spec.kwargs, spec.max_episode_steps, *(wrapper.kwargs for wrapper in spec.additional_wrappers)]
            components["env"] = _describe_code(environment.name, (creators, arguments))
    if type(agent) not in BUILT_IN_AGENTS.values():
        components["agent"] = _describe_code(type(agent).__name__, type(agent))
    if torso is not None:
        components["network"] = _describe_code(type(torso).__name__, torso)
    if algorithm is not None:
        components["algorithm"] = _describe_code(algorithm.__name__, algorithm)
    return components


def find_changes(
    saved: Description, old_config: Config, current: Description, config: Config, steps: int
) -> list[Change]:
    """A run's earlier changes, and those that a `resume` makes at `steps`."""
    old, new = asdict(old_config), asdict(config)
    for role in saved.components.keys() & current.components.keys():
        before, after = saved.components[role], current.components[role]
        if before.differs_from(after):
            old[f"{role}_code"], new[f"{role}_code"] = before.fingerprint, after.fingerprint
    names = [name for name in new if old[name] != new[name] and name not in (*LOCAL_SETTINGS, *current.automatic)]
    earlier = [change._replace(steps=min(change.steps, steps)) for change in saved.changes]
    return earlier + [Change(steps, name, old[name], new[name]) for name in names]


def _format_first_difference(old_text: str, new_text: str) -> str:
    lines = difflib.unified_diff(old_text.splitlines(), new_text.splitlines(), n=0, lineterm="")
    changed = [line[:200] for line in list(lines)[2:] if not line.startswith("@@")]
    return "".join(f"\n  {line}" for line in changed[:6])


def check_same_components(
    saved: Description, components: dict[str, Component], mdp_text: str | None, directory: object, remedy: str
) -> None:
    """Format 1 has no fingerprints of code, so any passes."""
    for role, new in components.items():
        old = saved.components.get(role)
        if old is None and role == "algorithm" and role not in saved.given_in_python:
            raise InputError(f"{directory} was trained with a built-in algorithm, not with {new.name}. {remedy}")
        if old is None or not old.differs_from(new):
            continue
        if saved.mdp is not None and mdp_text is not None:
            difference = _format_first_difference(saved.mdp, mdp_text)
            raise InputError(f"the MDP file has changed since {directory} was trained. {remedy}{difference}")
        what = f"was {old.name}, not {new.name}" if old.name != new.name else f"{old.name} had other code or constants"
        raise InputError(f"when {directory} was trained, its {role} {what}. {remedy}")
