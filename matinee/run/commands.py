"""Start, resume and reopen runs, for both the command line and the Python API."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from matinee import hardware
from matinee.actors.environments import Environment, describe_environment, find_environment
from matinee.agents import Agent, get_known_settings, load_agent
from matinee.agents.loading import AgentLike, get_agent_name
from matinee.config import Config
from matinee.config.parsing import parse_env_kwargs, parse_settings, read_toml
from matinee.config.settings import SettingValues, overlay_settings
from matinee.errors import InputError
from matinee.run.job import Job
from matinee.run.preflight.plan import Resumed, create_plan
from matinee.run.storage import trust
from matinee.run.storage.checkpoints import Checkpoint
from matinee.run.storage.description import check_same_components
from matinee.run.storage.run_directory import RunDirectory
from matinee.run.telemetry.display import enable_console_logging

EnvLike = str | Callable[..., Any]
PathLike = str | Path
Outcome = tuple[RunDirectory, dict[str, Any]]
LIMITS = ("steps", "target_score", "max_minutes")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UserCode:
    """What a command was given besides settings. A run directory holds no code, so opening it may need them again."""

    env: EnvLike | None = None
    algo: AgentLike | None = None
    torso: Any = None
    algorithm: Any = None
    trusted: bool = False
    """Whether modules that the run directory names may be imported."""
    accept_changes: bool = False
    """Whether a run may be resumed with other code than it was trained with."""


def select_agent(algo: AgentLike | None, file_values: SettingValues) -> tuple[str, Agent]:
    """The agent, and its name, that the user gave, or else the one in a config file."""
    name = get_agent_name(file_values.get("algo", Config.algo) if algo is None else algo)
    trust.require_trust(name, algo is not None, "the agent that the file names", f"give --algo {name}")
    agent = load_agent(algo or name)
    trust.record_trust(name)
    return name, agent


def load_saved_agent(directory: RunDirectory, code: UserCode) -> Agent:
    name = directory.read_settings()["algo"]
    # By the class's own name, because a script's class may have been moved to a module since.
    if code.algo is not None and get_agent_name(code.algo).rpartition(":")[2] != name.rpartition(":")[2]:
        raise InputError(f"algo is {name!r} in this run, and cannot change")
    trust.require_trust(name, code.trusted or code.algo is not None, "this run's agent")
    return select_agent(code.algo or name, {})[1]


def _load_environment(env: EnvLike | None, settings: SettingValues) -> Environment:
    kwargs = parse_env_kwargs(settings.get("env_kwargs", "{}"))
    if isinstance(env, str):
        environment = find_environment(env, kwargs)
        if environment.spec:
            trust.record_trust(env)
        return environment
    if not callable(env):
        raise InputError(
            f"env must be a Gymnasium id or a function that makes an environment, not a {type(env).__name__}"
        )
    return Environment(getattr(env, "__name__", type(env).__name__), kwargs, factory=env)


def _load_saved_environment(directory: RunDirectory, code: UserCode) -> Environment:
    description, settings = directory.read_description(), directory.read_settings()
    name = settings["env"]
    if description.mdp is not None and (code.env is None or (code.env == name and not Path(name).exists())):
        return Environment(name, mdp_text=description.mdp)
    if code.env is None:
        if "env" in description.given_in_python:
            raise InputError(f"{directory.path} was trained on a Python function: give it again as env=... in Python")
        trust.require_trust(name, code.trusted or name.endswith(".toml"), "this run's environment")
    return _load_environment(name if code.env is None else code.env, settings)


def start_run(
    code: UserCode, given: SettingValues, out: PathLike | None = None, config_file: PathLike | None = None,
    or_resume: bool = False, started_at: float | None = None,
) -> Outcome:  # fmt: skip
    from matinee.run.launch import launch_run  # Here, so that `load` and `eval` do not import Redis's client.

    started_at = started_at or time.monotonic()
    hardware.make_idle_threads_sleep()
    enable_console_logging()
    directory = None if out is None else RunDirectory(out)
    file_values = read_toml(Path(config_file)) if config_file else {}
    if or_resume and not directory:
        raise InputError("--continue needs --out, the directory to start or resume")
    resumed = directory if directory and or_resume and directory.contains_run() else None
    algo, agent = select_agent(code.algo, (resumed.read_settings() if resumed else {}) | file_values)
    named = parse_settings(given, get_known_settings(agent))
    settings = overlay_settings(parse_settings(file_values, get_known_settings(agent), config_file), named)
    if resumed:
        return resume_run(resumed.path, replace(code, algo=type(agent)), settings | {"algo": None}, started_at)
    if directory:
        directory.check_unused()
    environment = _load_environment(code.env, settings)
    settings |= {"env": environment.name, "algo": algo}
    plan = create_plan(agent, environment, settings, named, code.torso, code.algorithm)
    return launch_run(plan, directory, False, started_at)


def _merge_resumed_settings(agent: Agent, resumed: Resumed, named: SettingValues) -> dict[str, Any]:
    saved, automatic, settings = resumed.settings, resumed.description.automatic, agent.describe_settings()
    old = asdict(agent.create_config(saved))
    if changed := [name for name in old if settings[name].fixed and named.get(name, old[name]) != old[name]]:
        raise InputError("\n".join(f"{name} is {old[name]!r} in this run, and cannot change" for name in changed))
    kept = {name: value for name, value in saved.items() if not settings[name].local and name not in automatic}
    for name in ("redis", "ray"):
        if name in saved and name not in named:
            log.warning("This run used --%s %s; give that again if you want it.", name, saved[name])
    if "ray" in saved.keys() ^ named.keys() or (saved.get("serial") and named.get("serial") is False):
        kept.pop("actors", None)
    if named.keys() & LIMITS:
        # New limits replace all the old ones, one of which may have ended the run.
        kept = {name: value for name, value in kept.items() if name not in LIMITS[1:]} | {"past_budget": True}
    if "capacity" in named and "warmup" in kept:
        kept["warmup"] = min(kept["warmup"], named["capacity"])
    return overlay_settings(kept, named)


def resume_run(path: PathLike, code: UserCode, given: SettingValues, started_at: float | None = None) -> Outcome:
    from matinee.run.launch import launch_run

    started_at = started_at or time.monotonic()
    hardware.make_idle_threads_sleep()
    enable_console_logging()
    directory = RunDirectory(path)
    agent, description = load_saved_agent(directory, code), directory.read_description()
    named = parse_settings({**given, "env": code.env if isinstance(code.env, str) else None}, get_known_settings(agent))
    resumed = Resumed(directory.read_settings(agent), description)
    directory.check_resumable()
    settings = _merge_resumed_settings(agent, resumed, named) | {"algo": get_agent_name(type(agent))}
    if code.algorithm is None and "algorithm" in description.given_in_python:
        raise InputError(f"{directory.path} has an algorithm of your own: give it again as algorithm=... in Python")
    if code.torso is not None and settings.get("network") != "custom":
        raise InputError(f"network is {settings.get('network')!r} in this run, and cannot change")
    environment = _load_saved_environment(directory, code)
    plan = create_plan(agent, environment, settings, named, code.torso, code.algorithm, resumed)
    if not code.accept_changes:
        remedy = "To continue with the change, give --accept-changes (accept_changes=True in Python)."
        check_same_components(description, plan.description.components, environment.mdp_text, directory.path, remedy)
    return launch_run(plan, directory, True, started_at)


def reopen_run(path: PathLike, code: UserCode, best: bool = False) -> tuple[Job, Checkpoint]:
    """A finished or live run's job and checkpoint, for evaluation."""
    enable_console_logging()
    directory = RunDirectory(path)
    checkpoint, agent = directory.read_checkpoint(best), load_saved_agent(directory, code)
    environment = _load_saved_environment(directory, code)
    spaces, task = describe_environment(environment)
    if spaces != checkpoint.spaces:
        raise InputError(
            f"{environment.name} does not have the observations and actions that {directory.path} was trained on"
        )
    spaces = replace(spaces, pixel_range=checkpoint.spaces.pixel_range)
    return Job(agent, directory.read_config(agent), environment, spaces, task, code.torso), checkpoint
