"""Declare a setting, and describe the settings of a dataclass. Flags, TOML keys and the reference come from these."""

import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal

from matinee.errors import InputError

TINY = 1e-12
"""As `low`, it means above 0."""
Effect = Literal["learning", "execution", "none"]


@dataclass(frozen=True)
class Setting:
    name: str
    annotation: Any
    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    fixed: bool = False
    local: bool = False
    effect: Effect = "learning"

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def _required_type(self) -> Any:
        is_union = typing.get_origin(self.annotation) in (types.UnionType, typing.Union)
        options = [option for option in typing.get_args(self.annotation) if option is not type(None)]
        return options[0] if is_union and len(options) == 1 else self.annotation

    @property
    def is_tuple(self) -> bool:
        return typing.get_origin(self._required_type) is tuple

    @property
    def _item_type(self) -> Any:
        return typing.get_args(self._required_type)[0] if self.is_tuple else self._required_type

    @property
    def choices(self) -> tuple[Any, ...]:
        return typing.get_args(self._item_type) if typing.get_origin(self._item_type) is Literal else ()

    @property
    def scalar_type(self) -> type:
        return type(self.choices[0]) if self.choices else self._item_type


def setting(
    default: Any,
    help: str,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    fixed: bool = False,
    local: bool = False,
    effect: Effect = "learning",
) -> Any:
    """A dataclass field that is a flag, a TOML key and a keyword.

    Args:
        low: The inclusive lower bound of a number.
        high: The inclusive upper bound.
        fixed: `resume` refuses another value, because the checkpoint or the replay would not fit it.
        local: It describes the machine or names an address, so `resume` never takes it from the run directory.
        effect: Reports separate runs that differ in "learning" or "execution" settings, and name a change on
            `resume` only for "learning".
    """
    return field(default=default, metadata=dict(help=help, low=low, high=high, fixed=fixed, local=local, effect=effect))


@cache
def describe_settings(settings_type: type) -> dict[str, Setting]:
    """By name. A field that only replaces an inherited default keeps the inherited help and bounds."""
    metadata: dict[str, Any] = {}
    for base in reversed(settings_type.__mro__):
        declared = vars(base).get("__dataclass_fields__", {})
        metadata |= {name: item.metadata for name, item in declared.items() if "effect" in item.metadata}
    settings = {}
    for item in fields(settings_type):
        annotation = typing.get_type_hints(settings_type)[item.name] if isinstance(item.type, str) else item.type
        settings[item.name] = Setting(item.name, annotation, **metadata.get(item.name, {}))
        if settings[item.name].scalar_type not in (bool, int, float, str):
            raise InputError(
                f"{settings_type.__name__}.{item.name} has the type {annotation}, expected bool, int, float, str or a"
                " Literal, or a tuple[X, ...] or X | None of one of them"
            )
    return settings


def get_effects(settings: Mapping[str, Setting]) -> dict[str, str]:
    """Of those whose effect is not "learning"."""
    return {name: item.effect for name, item in settings.items() if item.effect != "learning"}
