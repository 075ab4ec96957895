"""Find the agent that `--algo` names."""

import inspect
import sys
from functools import reduce
from typing import Any

from matinee.agents.base import Agent
from matinee.agents.dqn import DQNAgent
from matinee.agents.q_learning import QLearningAgent
from matinee.agents.reinforce import ReinforceAgent
from matinee.config import Config
from matinee.config.fields import Setting
from matinee.errors import InputError, format_suggestion
from matinee.imports import import_user_module

BUILT_IN_AGENTS: dict[str, type[Agent]] = {"dqn": DQNAgent, "reinforce": ReinforceAgent, "q-learning": QLearningAgent}
MAIN_PREFIX = "__main__:"
"""Starts the name of a class that another program cannot import."""
REQUIRED_METHODS = ("get_data_spec", "build_network", "build_policy", "build_algorithm")
COMMAND_OPTIONS = {
    "out", "config", "help", "trust", "accept_changes", "algorithm", "folder", "seeds", "vary", "variant", "variants",
    "parallel", "settings",
}  # fmt: skip
"""A setting with one of these names could not be given."""

type AgentLike = str | type[Agent]


def _find_class(module: Any, qualified_name: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), qualified_name.split("."), module)


def get_agent_name(algo: AgentLike) -> str:
    """The value of the setting `algo`."""
    if isinstance(algo, str):
        return algo
    if not (isinstance(algo, type) and issubclass(algo, Agent)):
        raise InputError(f"algo must be a name or a subclass of matinee.agents.Agent, not {algo!r}")
    names = {agent_type: name for name, agent_type in BUILT_IN_AGENTS.items()}
    is_importable = _find_class(sys.modules.get(algo.__module__), algo.__qualname__) is algo
    return names.get(algo, f"{algo.__module__}:{algo.__qualname__}" if is_importable else MAIN_PREFIX + algo.__name__)


def _import_agent_type(name: str) -> type[Agent]:
    module_name, _, class_name = name.rpartition(":")
    if not module_name:
        suggestion = format_suggestion(name, BUILT_IN_AGENTS)
        raise InputError(f"algo must be one of {', '.join(BUILT_IN_AGENTS)} or MODULE:CLASS, not {name!r}.{suggestion}")
    module = import_user_module(module_name)
    agent_type = _find_class(module, class_name)
    if agent_type is None and name.startswith(MAIN_PREFIX):
        raise InputError(f"the agent {class_name} was given as a class: give it again as algo=... in Python")
    if not (isinstance(agent_type, type) and issubclass(agent_type, Agent)):
        agents = [key for key, value in vars(module).items() if isinstance(value, type) and issubclass(value, Agent)]
        suggestion = format_suggestion(class_name, agents)
        raise InputError(f"{module_name} has no subclass of matinee.agents.Agent named {class_name!r}.{suggestion}")
    return agent_type


def _check_agent(agent: Agent) -> None:
    name, settings_type = type(agent).__name__, getattr(agent, "settings_type", None)
    if not (isinstance(settings_type, type) and issubclass(settings_type, Config)):
        raise InputError(f"{name}.settings_type must be a subclass of matinee.config.Config, not {settings_type!r}")
    for base in settings_type.__mro__:
        if "__dataclass_fields__" not in vars(base) and inspect.get_annotations(base):
            raise InputError(f"{base.__name__} lacks the decorator @dataclass(frozen=True)")
    if reserved := COMMAND_OPTIONS & agent.describe_settings().keys():
        raise InputError(f"{name}'s setting {min(reserved)} has the name of a command's option: rename it")
    if missing := [method for method in REQUIRED_METHODS if getattr(type(agent), method) is getattr(Agent, method)]:
        raise InputError(f"{name} must define {', '.join(missing)}")


def load_agent(algo: AgentLike) -> Agent:
    """Imports the module that `algo` names, so the user must have named it or trusted it."""
    name = get_agent_name(algo)
    agent = (algo if isinstance(algo, type) else BUILT_IN_AGENTS.get(name) or _import_agent_type(name))()
    _check_agent(agent)
    return agent


def get_known_settings(*agents: Agent) -> dict[str, Setting]:
    """The settings of `agents`, and those of the built-in agents, so that one file or sweep can serve several."""
    known: dict[str, Setting] = {}
    for agent in [*agents, *(agent_type() for agent_type in BUILT_IN_AGENTS.values())]:
        known |= {name: item for name, item in agent.describe_settings().items() if name not in known}
    return known
