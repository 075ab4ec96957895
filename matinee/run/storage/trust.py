"""A run directory or a config file may come from anyone, so a module that it names is imported only with consent."""

import hashlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from matinee.errors import InputError


def _get_record_path(name: str) -> Path:
    # With the working directory, which determines the module that a name refers to.
    digest = hashlib.sha256(f"{Path.cwd()}\0{name}".encode()).hexdigest()
    return platformdirs.user_state_path("matinee") / "trusted" / digest


def _imports_module(name: str) -> bool:
    return ":" in name and name.rpartition(":")[0] != "__main__"


def record_trust(name: str) -> None:
    """The user has given this environment or agent."""
    if _imports_module(name):
        with suppress(OSError):  # Without a record, they are asked again.
            _get_record_path(name).parent.mkdir(parents=True, exist_ok=True)
            _get_record_path(name).touch()


def is_trusted(name: str) -> bool:
    return not _imports_module(name) or _get_record_path(name).exists()


def require_trust(name: str, has_consent: bool, source: str, remedy: str = "add --trust") -> None:
    if not has_consent and not is_trusted(name):
        raise InputError(
            f"{source}, {name!r}, would import the module {name.rpartition(':')[0]!r} and run its code."
            f" If you trust it, {remedy}"
        )
