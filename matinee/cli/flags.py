"""The flags of settings: those of the built-in agents, and those of any agent that the command line names."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypedDict

import tyro

from matinee.config.fields import Setting
from matinee.config.other_libraries import describe_equivalent
from matinee.config.parsing import describe_unknown_setting, read_toml
from matinee.errors import InputError

METAVARS = {int: "N", float: "X", str: "TEXT", bool: "true|false"}


def _create_flag(setting: Setting) -> Any:
    """Values stay text, so that flags and config files go through one parser, which takes 1e6 for a count."""
    if setting.scalar_type is bool and not setting.is_tuple:
        return Annotated[bool, tyro.conf.arg(help=setting.help, help_behavior_hint="")]
    metavar = ("|".join(map(str, setting.choices)) or METAVARS[setting.scalar_type]) + "..." * setting.is_tuple
    argument = tyro.conf.arg(help=setting.help, help_behavior_hint="", metavar=metavar)
    return Annotated[list[str], argument] if setting.is_tuple else Annotated[str, argument]


def create_flags_type(settings: Mapping[str, Setting]) -> Any:
    flags = {name: _create_flag(setting) for name, setting in settings.items() if name != "env"}
    return Annotated[TypedDict("Settings", flags, total=False), tyro.conf.arg(name="")]  # type: ignore[operator]


def _find_agent_names(arguments: list[str]) -> Iterator[str]:
    """Those that the arguments give, or that a file among them names and the user trusts."""
    from matinee.run.storage import trust

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in ("--algo", "--config", "--out", "--vary", "--variant"):
        parser.add_argument(flag, action="append", nargs="*" if flag.startswith("--var") else "?", default=[])
    options, others = parser.parse_known_args(arguments)
    names = [*options.algo, *(name for words in options.vary if words[:1] == ["algo"] for name in words[1:])]
    names += [word.removeprefix("algo=") for words in options.variant for word in words if word.startswith("algo=")]
    yield from filter(None, names)
    directories = others if arguments[0] == "resume" else options.out if "--continue" in others else []
    saved = [Path(word, "config.toml").expanduser() for word in directories if word and not word.startswith("-")]
    for path in filter(Path.is_file, [] if options.algo else [*map(Path, filter(None, options.config)), *saved]):
        name = str(read_toml(path).get("algo", "dqn"))
        remedy = "add --trust" if arguments[0] == "resume" else f"give --algo {name}"
        trust.require_trust(name, arguments[0] == "resume" and "--trust" in others, f"the agent in {path}", remedy)
        yield name


def find_settings(arguments: list[str]) -> dict[str, Setting]:
    """Before the real parsing, which needs their flags. Refuses another library's flag with the name of ours."""
    from matinee.agents import get_known_settings, load_agent  # Here, because they import numpy.

    settings = get_known_settings(*map(load_agent, _find_agent_names(arguments)))
    for flag in (argument.partition("=")[0] for argument in arguments if argument.startswith("--")):
        name = flag.removeprefix("--").replace("-", "_")
        if name not in settings and describe_equivalent(name):
            raise InputError(describe_unknown_setting(flag, settings))
    return settings
