"""Convert flags, TOML and Python keywords into checked values, and write settings as TOML."""

import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from matinee.config.addresses import redact_passwords
from matinee.config.fields import TINY, Setting
from matinee.config.other_libraries import describe_equivalent
from matinee.config.settings import Config, SettingValues
from matinee.errors import InputError, format_suggestion

MAX_FILE_BYTES = 1 << 20
MAX_NUMBER = 2**53
TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def parse_env_kwargs(text: str) -> dict[str, Any]:
    try:
        kwargs = json.loads(text)
    except (ValueError, RecursionError):
        kwargs = None
    if not isinstance(kwargs, dict):
        raise InputError(f"""env_kwargs must be a JSON object, such as '{{"is_slippery": false}}', not {text!r}""")
    return kwargs


def _check_range(setting: Setting, number: float, value: Any) -> None:
    if not math.isfinite(number):
        raise InputError(f"{setting.name} must be a number, not {value!r}")
    if number < (low := max(setting.low, -MAX_NUMBER)):
        raise InputError(f"{setting.name} must be {'above 0' if low == TINY else f'at least {low:,}'}, not {value}")
    if number > (high := min(setting.high, MAX_NUMBER)):
        raise InputError(f"{setting.name} must be at most {high:,.10g}, not {value}")


def _convert_scalar(setting: Setting, value: Any) -> Any:
    is_number, expected = setting.scalar_type in (int, float), TYPE_NAMES[setting.scalar_type]
    try:
        # float() also takes numpy's scalars, and text such as .5 and 1_000, which is not JSON.
        scalar = float(value) if is_number and not isinstance(value, bool) else value
        if is_number:
            _check_range(setting, scalar, value)
        scalar = msgspec.convert(scalar, setting.scalar_type, strict=not is_number)
    except (TypeError, ValueError, OverflowError, msgspec.ValidationError):
        raise InputError(f"{setting.name} must be {expected}, not {value!r}") from None
    if setting.choices and scalar not in setting.choices:
        raise InputError(f"{setting.name} must be one of {', '.join(map(str, setting.choices))}, not {value!r}")
    return scalar


def _convert_value(setting: Setting, value: Any) -> Any:
    if setting.name == "env_kwargs":
        try:
            return json.dumps(parse_env_kwargs(value if isinstance(value, str) else json.dumps(value)))
        except TypeError as error:
            raise InputError(f"env_kwargs must hold only JSON values: {error}") from None
    if setting.is_tuple:
        return tuple(_convert_scalar(setting, item) for item in (value if isinstance(value, list | tuple) else [value]))
    return _convert_scalar(setting, value)


def describe_unknown_setting(key: str, known: Mapping[str, Setting]) -> str:
    name = key.lstrip("-").replace("-", "_")
    return f"there is no setting {key!r}.{describe_equivalent(name) or format_suggestion(name, known)}"


def parse_settings(given: SettingValues, known: Mapping[str, Setting], source: object = None) -> dict[str, Any]:
    """Check and convert settings, and report all errors at once. A value of None is a setting that is not given."""
    values, errors = {}, []
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in known:
            errors.append(describe_unknown_setting(key, known))
        elif name in values:
            errors.append(f"{name} is given twice")
        elif value is not None:
            try:
                values[name] = _convert_value(known[name], value)
            except InputError as error:
                errors.append(str(error))
    if errors:
        raise InputError(f"{f'{source}: ' if source else ''}" + "\n".join(errors))
    return values


def read_toml(path: Path) -> dict[str, Any]:
    """The unchecked values of a settings file. Its `algo` determines which settings exist."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: a config file holds at most 1 MiB")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def format_toml(config: Config) -> str:
    values = {name: value for name, value in asdict(config).items() if value is not None}
    if config.redis:
        values["redis"] = redact_passwords(config.redis)
    return tomli_w.dumps(values)
