"""Resolve the given settings, the agent's defaults and the hardware into a complete `Config`."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from matinee.agents import Agent, load_agent
from matinee.config import Config, Task
from matinee.config.parsing import parse_settings
from matinee.config.settings import SettingValues
from matinee.errors import InputError
from matinee.run.preflight.sizing import MEASURED_SETTINGS, Costs, count_default_actors, fit_to_costs


@dataclass(frozen=True)
class Machine:
    cores: int = 2
    costs: Costs | None = None


def _get_defaults(agent: Agent, given: SettingValues, task: Task) -> dict[str, Any]:
    defaults = agent.get_defaults(task, given)
    try:
        return agent.settings_type.complete_defaults(parse_settings(defaults, agent.describe_settings()), task, given)
    except InputError as error:
        raise InputError(f"{type(agent).__name__}.get_defaults returned an invalid value: {error}") from None


def _get_all_defaults(agent: Agent, given: SettingValues, task: Task) -> dict[str, Any]:
    return asdict(agent.create_config(_get_defaults(agent, given, task)))


def _check_agent(agent: Agent, given: SettingValues, task: Task) -> None:
    algo, preset = given.get("algo", Config.algo), given.get("preset", Config.preset)
    if task.action_kind not in agent.action_spaces:
        actions = "continuous actions" if task.action_kind == "Box" else "actions"
        raise InputError(
            f"{given.get('env', 'the environment')} has {actions}, a {task.action_kind} space; {algo} needs a"
            f" {' or '.join(agent.action_spaces)} action space"
        )
    if preset not in agent.presets:
        raise InputError(f"preset must be one of {', '.join(agent.presets)} for {algo}, not {preset!r}")
    if given.get("trace") and not agent.supports_trace:
        raise InputError("--trace is for --algo q-learning and for `matinee solve`")


def infer_given(agent: Agent, saved: SettingValues, task: Task) -> set[str]:
    """The settings that the user must have given, for a run that did not record them."""
    inputs = {name: saved[name] for name in ("algo", "preset", "steps", "gamma") if name in saved}
    defaults = _get_all_defaults(agent, inputs, task)
    return {"algo", "preset", "steps"} | {name for name, value in saved.items() if value != defaults[name]}


def derive_changes(agent: Agent, old_given: SettingValues, new_given: SettingValues, task: Task) -> dict[str, Any]:
    """The defaults that differ now that `new_given` has replaced `old_given`, and that neither gives."""
    old, new = (_get_all_defaults(agent, given, task) for given in (old_given, new_given))
    changes = {name: value for name, value in new.items() if value != old[name]}
    if any(agent.describe_settings()[name].fixed for name in changes):
        return {}  # The new budget selects another recipe, whose values would not suit the saved network.
    return {name: value for name, value in changes.items() if name not in new_given}


def get_fixed_settings(given: SettingValues) -> set[str]:
    """The `MEASURED_SETTINGS` for which `given` has a value other than auto."""
    return {
        name for name in MEASURED_SETTINGS if given.get(name, "auto") != "auto" and (given[name] or name == "max_lag")
    }


def resolve_config(given: SettingValues, task: Task, machine: Machine, agent: Agent | None = None) -> Config:
    """Raises InputError if the result is invalid. `agent` defaults to the one that `given` names."""
    agent = agent or load_agent(given.get("algo", Config.algo))
    _check_agent(agent, given, task)
    values = _get_defaults(agent, given, task)
    values["past_budget"] = "steps" not in given and bool(given.keys() & {"target_score", "max_minutes"})
    values["serial"] = bool(given.get("trace"))
    if given.get("parallel_runs", 1) > 1:
        values.update(actors=1, learner_threads=1)
    config = agent.create_config(values | dict(given))
    if errors := list(config.find_errors(task)):
        raise InputError("\n".join(errors))
    if not agent.supports_gpu:
        config = replace(config, device="cpu", actor_device="cpu")
    replay = agent.get_data_spec(config, task).replay
    if machine.costs:
        fixed = get_fixed_settings(given) | ({"lanes", "actors"} if task.one_instance else set())
        costs = replace(machine.costs, cores=max(1, machine.costs.cores // config.parallel_runs))
        config = fit_to_costs(config, replay, fixed | ({"actors"} if config.actors else set()), costs, task.vectorized)
    return replace(config, actors=count_default_actors(config, bool(replay), machine.cores, task))
