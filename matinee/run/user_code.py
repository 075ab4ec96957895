"""Find the user's own code, which must be uploaded to the other nodes."""

import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

JOB_FILES = "runtime_resources"
"""The directory in which Ray keeps a job's files, on every node, for as long as the job lasts."""
INSTALL_DIRECTORIES = {"site-packages", "dist-packages", JOB_FILES}


def find_user_code() -> list[str]:
    """Return the paths of the packages and top-level modules imported from outside Python's installation."""
    paths: set[Path] = set()
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None)
        if spec is None or spec.name != name or "." in name or name in ("matinee", "__main__"):
            continue
        if spec.submodule_search_locations is not None:
            paths.update(filter(is_user_path, map(Path, spec.submodule_search_locations)))
        elif spec.has_location and is_user_path(Path(spec.origin)):
            paths.update(_find_modules(Path(spec.origin).parent))
    return sorted(map(str, paths))


def is_user_path(path: Path) -> bool:
    is_standard = path.resolve().is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return not is_standard and INSTALL_DIRECTORIES.isdisjoint(path.parts) and path.exists()


def _find_modules(directory: Path) -> Iterator[Path]:
    """Yield every module, since imports may be lazy, but no other file: `directory` may be a home directory."""
    for file in directory.glob("*.py"):
        # Skip shadowed modules: Ray prepends uploads to a worker's sys.path, which would reverse the precedence.
        spec = PathFinder.find_spec(file.stem)
        if spec and spec.origin == str(file):
            yield file
