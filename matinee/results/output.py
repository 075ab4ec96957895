"""Name and write output files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matinee.errors import InputError
from matinee.files import replace_atomically


def to_file_name(text: str) -> str:
    """The text as one part of a path, which a shell needs no quotes for."""
    return re.sub(r"[^\w.=,+-]+", "-", text, flags=re.ASCII)[-120:].strip(".-") or "unnamed"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """`replace_atomically`, which raises InputError, and for a bad path before the block runs."""
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary:
            temporary.touch()
            yield temporary
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
