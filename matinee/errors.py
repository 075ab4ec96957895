"""User-facing exceptions, and helpers that format their messages."""

import difflib
import importlib
import textwrap
from collections.abc import Iterable
from types import ModuleType


class MatineeError(Exception):
    """An error whose message is all that the user needs: it is shown without a traceback."""

    exit_status = 1


class InputError(MatineeError):
    """An invalid setting, file or environment."""

    exit_status = 2


class RunError(MatineeError):
    """A failure that ends the run."""


class DeviceError(RunError):
    """A CUDA error, which leaves its process unusable but may not recur in a new one."""


def format_suggestion(name: str, known: Iterable[str], count: int = 1) -> str:
    """Return a sentence that suggests up to `count` close matches of `name` in `known`, or "" if there are none."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=count, cutoff=0.5)
    return f" Did you mean {' or '.join(by_lower_case[match] for match in nearest)}?" if nearest else ""


def summarize_error(error: BaseException) -> str:
    """Return the error's type and the start of its message, on one line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300, placeholder=" ...")


def create_missing_extra_error(module: str, extra: str) -> InputError:
    return InputError(f'{module} is not installed. In Matinee\'s directory, run: pip install ".[{extra}]"')


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or raise an InputError that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise create_missing_extra_error(module, extra) from error
