"""Import a module that the user has named."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from matinee.errors import InputError


def import_user_module(name: str) -> ModuleType:
    """Searches the working directory last, so that a file there cannot shadow an installed package."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except Exception as error:
        advice = ". Name the module without its path and .py" if name.endswith(".py") or "/" in name else ""
        raise InputError(f"cannot import {name}: {error!r}{advice}") from None
