"""Hashes of the user's code and the values that it reads, which identify an experiment.

They ignore comments, formatting, file names, a network's initial weights and state that the code itself changes.
"""

import dis
import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import pairwise
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium
import numpy as np

from matinee.run.user_code import is_user_path

MAX_DEPTH = 40
MUTATING_METHODS = {"append", "extend", "add", "clear", "update", "pop", "insert", "remove", "setdefault", "popleft"}
SCALARS = (type(None), bool, int, float, complex, str, bytes, range, PurePath, Enum, np.generic, gymnasium.Space)


def _is_user_module(name: str | None) -> bool:
    module = sys.modules.get(name or "")
    if name == "__main__" or module is None:
        return True
    file = getattr(module, "__file__", None)
    return file is not None and module.__name__.partition(".")[0] != "matinee" and is_user_path(Path(file))


def _is_written_method(value: Any) -> bool:
    """A dataclass's generated methods also hold the defaults of its base classes, which an upgrade may change."""
    if not isinstance(value, FunctionType) or "annotate" in value.__name__:
        return False
    return value.__module__ != "dataclasses" and "__create_fn__" not in inspect.unwrap(value).__code__.co_qualname


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


class _Describer:
    """Reduces an object to nested tuples of strings, and collects the names that its code uses and changes."""

    def __init__(self, first_pass: "_Describer | None" = None) -> None:
        self.used_names: set[str] = set(first_pass.used_names) if first_pass else set()
        self.mutable_names: set[tuple[str, str]] = set(first_pass.mutable_names) if first_pass else set()
        self._visited: dict[int, object] = {}
        """Keeps each object alive, so that its id is not reused."""

    def describe(self, value: Any, depth: int = 0) -> Any:
        describe = partial(self.describe, depth=depth + 1)
        if isinstance(value, SCALARS) or depth > MAX_DEPTH:
            return repr(value) if isinstance(value, SCALARS) else None
        if isinstance(value, np.ndarray):
            content = describe(value.tolist()) if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
            return value.shape, content
        if isinstance(value, set | frozenset):
            return sorted(repr(describe(item)) for item in value)
        if isinstance(value, CodeType):
            constants = value.co_consts[bool(value.co_flags & getattr(inspect, "CO_HAS_DOCSTRING", 0)) :]
            return value.co_code, value.co_names, describe(constants)
        if isinstance(value, list | Mapping | FunctionType | type) and not self._visit(value):
            return getattr(value, "__name__", None)
        if isinstance(value, list | tuple):
            return tuple(map(describe, value))
        if isinstance(value, Mapping):
            return sorted(repr((describe(key), describe(item))) for key, item in value.items())
        return self._describe_callable(value, depth + 1) or self._describe_instance(value, depth + 1)

    def _visit(self, value: object) -> bool:
        """Mark `value` as visited, to break reference cycles. Return False if it was already visited."""
        is_new = id(value) not in self._visited
        self._visited[id(value)] = value
        return is_new

    def _describe_variables(self, kind: str, variables: Mapping[str, Any], depth: int) -> Any:
        return [
            (name, self.describe(value, depth))
            for name, value in sorted(variables.items())
            if not {(kind, name), ("container", name)} & self.mutable_names
        ]

    def _describe_callable(self, value: Any, depth: int) -> Any:
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords), depth)
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__), depth)
        if isinstance(value, staticmethod | classmethod | property):
            return self.describe(value.fget if isinstance(value, property) else value.__func__, depth)
        if not isinstance(value, FunctionType | type) or not _is_user_module(value.__module__):
            return getattr(value, "__name__", None) if callable(value) or isinstance(value, ModuleType) else None
        if isinstance(value, FunctionType):
            return self._describe_function(value, depth)
        attributes = {
            name: attribute
            for name, attribute in vars(value).items()
            if not name.startswith(("__", "_abc")) or _is_written_method(attribute)
        }
        return self.describe(value.__bases__, depth), self._describe_variables("attribute", attributes, depth)

    def _describe_function(self, function: FunctionType, depth: int) -> Any:
        code, names = function.__code__, set[str]()
        for inner in _walk_code(code):
            names.update(inner.co_names)
            for first, second in pairwise(dis.get_instructions(inner)):
                is_closure_store = second.opname == "STORE_DEREF" and second.argval in code.co_freevars
                if second.opname == "STORE_ATTR":
                    self.mutable_names.add(("attribute", second.argval))
                elif second.opname == "STORE_GLOBAL" or is_closure_store:
                    self.mutable_names.add(("variable", second.argval))
                elif second.opname == "LOAD_ATTR" and second.argval in MUTATING_METHODS and "FAST" not in first.opname:
                    self.mutable_names.add(("container", str(first.argval)))
        self.used_names |= names
        variables = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not assigned yet.
                variables[name] = cell.cell_contents
        for name, module in list(variables.items()):
            if isinstance(module, ModuleType) and _is_user_module(module.__name__):
                variables[name] = {key: vars(module)[key] for key in sorted(names & vars(module).keys())}
        defaults = function.__defaults__, function.__kwdefaults__
        return self.describe((code, defaults), depth), self._describe_variables("variable", variables, depth)

    def _describe_instance(self, value: Any, depth: int) -> Any:
        kind, torch = self.describe(type(value), depth), sys.modules.get("torch")
        public = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
        if isinstance(value, gymnasium.Env):  # Its attributes are mostly the state of an episode.
            return kind, value.spec and self.describe((value.spec.id, value.spec.kwargs), depth)
        if torch and isinstance(value, torch.nn.Module):
            del public["training"]
            shapes = [(tuple(weight.shape), weight.requires_grad) for weight in value.parameters(recurse=False)]
            return kind, shapes, self.describe((public, dict(value.named_children())), depth)
        is_record = is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace)
        if is_record and public.keys() & self.used_names and not {"vars", "asdict", "__dict__"} & self.used_names:
            # A script's arguments also hold its seed and its output directory.
            public = {name: item for name, item in public.items() if name in self.used_names}
        if is_record or _is_user_module(type(value).__module__):
            return kind, self.describe(public, depth) if self._visit(value) else None
        return kind


def compute_fingerprint(value: Any) -> str:
    first_pass = _Describer()
    first_pass.describe(value)
    description = _Describer(first_pass).describe(value)
    return hashlib.sha256(repr(description).encode(errors="replace")).hexdigest()[:12]


def is_user_defined(value: Any) -> bool:
    return _is_user_module(getattr(value, "__module__", None))
