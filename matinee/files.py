"""Write a file or a directory so that it appears complete or not at all, even after a power failure."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Not every file system can sync a directory.
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path to create, which replaces `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.partial")
    _remove(temporary)
    try:
        yield temporary
        for written in [*temporary.glob("*"), temporary]:
            _sync(written)
        temporary.replace(path)
        with suppress(PermissionError):
            _sync(path.parent)
    finally:
        _remove(temporary)
