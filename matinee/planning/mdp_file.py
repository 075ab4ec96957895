"""Parses MDP files (TOML). docs/planning.md specifies the format."""

import re
from dataclasses import dataclass
from fractions import Fraction
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import toml_rs  # Several times as fast as tomllib on a large table.

from matinee.errors import InputError, format_suggestion
from matinee.planning.mdp import SUM_TOLERANCE, Mdp, Outcomes

KEYS = ("transitions", "terminal", "start", "gamma", "time_limit", "states", "actions", "layout")
MAX_NESTING = 100
STRINGS_AND_COMMENTS = re.compile(
    r'"""(?:[^\\]|\\[\s\S])*?"{3,5}|' r"'''[\s\S]*?'{3,5}|" r'"(?:[^"\\\n]|\\.)*"|' r"'[^'\n]*'|#.*"
)
ROW_FORMAT = "[state, action, next state, probability, reward]"


@dataclass(frozen=True)
class MdpFile:
    """A parsed MDP file: the MDP and its settings."""

    mdp: Mdp
    gamma: float | None
    time_limit: int


def read_mdp_file(path: str | Path) -> MdpFile:
    """Read and validate the MDP file at `path`."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from error
    return parse_mdp_file(text, str(path))


def _measure_nesting_depth(text: str) -> int:
    """The maximum nesting depth of arrays, inline tables or dotted keys."""
    code = np.frombuffer(STRINGS_AND_COMMENTS.sub("", text).encode(errors="replace"), np.uint8)
    depth_deltas = np.isin(code, list(b"[{")).astype(np.int8) - np.isin(code, list(b"]}"))
    depths = np.concatenate([[0], depth_deltas[depth_deltas != 0].cumsum()])
    separators = np.flatnonzero(np.isin(code, list(b"\n,=")))
    dot_counts = np.bincount(separators.searchsorted(np.flatnonzero(code == ord("."))), minlength=1)
    # Subtract the running minimum, so that unmatched closing brackets do not offset later opening ones.
    return int(max((depths - np.minimum.accumulate(depths)).max(), dot_counts.max()))


def parse_toml(text: str, name: str) -> dict[str, Any]:
    if _measure_nesting_depth(text) > MAX_NESTING:  # toml_rs recurses, and would overflow the stack.
        raise InputError(f"{name} nests arrays or tables more than {MAX_NESTING} deep")
    try:
        return toml_rs.loads(text)
    except toml_rs.TOMLDecodeError as error:
        hint = 'names, and fractions such as "1/3", must be quoted'
        raise InputError(f"{name} is not valid TOML ({hint}): {error}") from error


def parse_mdp_file(text: str, name: str) -> MdpFile:
    """Parse and validate an MDP file's text. Error messages start with `name`."""
    document = parse_toml(text, name)
    try:
        return _parse_document(document)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _parse_document(document: dict[str, Any]) -> MdpFile:
    for key in document:
        if key not in KEYS:
            raise InputError(f"{key!r} is not a key of an MDP file ({', '.join(KEYS)}).{format_suggestion(key, KEYS)}")
    sources, row_actions, targets, probabilities, rewards = _parse_columns(document.get("transitions"))
    sources, row_actions, targets = (_parse_names(column, "transitions") for column in (sources, row_actions, targets))
    terminal_names = _parse_names(document.get("terminal", []), "terminal")
    cells = _parse_cells(document.get("layout", []))

    defined = dict.fromkeys([*sources, *terminal_names])
    layout_names = [name for row in cells for name in row if name]
    states = _assign_indices(_parse_names(document.get("states", layout_names), "states"), defined, "state")
    action_order = _parse_names(document.get("actions", []), "actions")
    actions = _assign_indices(action_order, dict.fromkeys(row_actions), "action")

    terminal = np.zeros(len(states), dtype=bool)
    terminal[_get_indices(terminal_names, states)] = True
    state, next_state = _get_indices(sources, states), _get_indices(targets, states)
    action = _get_indices(row_actions, actions)
    if terminal[state].any():
        raise InputError(f"State {sources[terminal[state].argmax()]!r} is terminal, so it cannot have transitions.")
    probability = _parse_numbers(probabilities, sources, "probability")
    reward = _parse_numbers(rewards, sources, "reward")
    outcomes = Outcomes(state, action, next_state, probability, reward, terminal[next_state])
    start = _parse_start(document.get("start"), states, terminal)
    mdp = Mdp(list(states), list(actions), outcomes, start, layout=_build_layout(cells, states))
    # The default is long enough to visit every state, and short enough that a continuing task has many episodes.
    time_limit = document.get("time_limit", max(200, 4 * len(states)))
    return MdpFile(mdp, _parse_gamma(document.get("gamma")), _parse_time_limit(time_limit))


def _parse_columns(rows: Any) -> list[list[Any]]:
    if not isinstance(rows, list) or not rows:
        raise InputError(f"`transitions` must be a list of rows {ROW_FORMAT}.")
    if set(map(type, rows)) != {list} or set(map(len, rows)) != {5}:
        row_number, row = next((n, row) for n, row in enumerate(rows, 1) if not isinstance(row, list) or len(row) != 5)
        raise InputError(f"Row {row_number} of `transitions` is {row!r}, expected {ROW_FORMAT}.")
    return [list(map(itemgetter(column), rows)) for column in range(5)]


def _parse_names(items: Any, key: str) -> list[str]:
    """Parse a name or a list of names. Integers are converted to strings."""
    items = items if isinstance(items, list) else [items]
    types = set(map(type, items))
    if not types <= {str, int}:
        invalid = next(item for item in items if type(item) not in (str, int))
        raise InputError(f"`{key}` contains {invalid!r}, expected a name (a string or an integer).")
    return list(map(str, items)) if int in types else items


def _assign_indices(explicit_order: list[str], defined: dict[str, None], kind: str) -> dict[str, int]:
    """Index the names in `explicit_order` first, then the rest of `defined` in order of appearance."""
    for name in explicit_order:
        if name not in defined:
            raise _create_undefined_error(kind, name, defined)
    for name in defined:
        if not name or not name.isprintable():
            raise InputError(f"The {kind} name {name!r} is empty or contains a non-printable character.")
    return {name: index for index, name in enumerate(dict.fromkeys([*explicit_order, *defined]))}


def _get_indices(names: list[str], index_by_name: dict[str, int]) -> np.ndarray:
    try:
        return np.fromiter(map(index_by_name.__getitem__, names), np.int64, len(names))
    except KeyError as error:
        raise _create_undefined_error("state", error.args[0], index_by_name) from None


def _create_undefined_error(kind: str, name: str, defined: dict[str, Any]) -> InputError:
    detail = " and is not listed in `terminal`" if kind == "state" else ""
    return InputError(f"{kind.capitalize()} {name!r} has no transitions{detail}.{format_suggestion(name, defined)}")


def _parse_numbers(items: list[Any], states: list[str], field_name: str) -> np.ndarray:
    """Parse numbers and quoted fractions. `states` and `field_name` are used in the error message."""
    if set(map(type, items)) <= {int, float}:
        return np.array(items, dtype=float)
    literals = list(map(str, items))
    numbers = {}
    for text in dict.fromkeys(literals):
        try:
            numbers[text] = float(Fraction(text))
        except (ValueError, ArithmeticError):
            location = f"State {states[literals.index(text)]!r}: the {field_name} {text!r}"
            raise InputError(f'{location} is neither a number nor a fraction such as "1/3".') from None
    return np.array([numbers[text] for text in literals])


def _parse_start(value: Any, states: dict[str, int], terminal: np.ndarray) -> np.ndarray:
    if value is None:
        return ~terminal / np.count_nonzero(~terminal)
    if isinstance(value, dict):
        names = list(value)
        weights = _parse_numbers(list(value.values()), names, "start probability")
    else:
        names = _parse_names(value, "start")
        weights = np.ones(len(names)) / len(names)
    indices = _get_indices(names, states)
    for name, index, weight in zip(names, indices, weights, strict=True):
        if not weight >= 0:
            raise InputError(f"State {name!r}: {weight:g} is not a valid start probability.")
        if weight and terminal[index]:
            raise InputError(f"State {name!r} is terminal, so an episode cannot start there.")
    if abs(weights.sum() - 1) > SUM_TOLERANCE:
        raise InputError(f"The probabilities in `start` sum to {weights.sum():.9g}, expected 1.")
    return np.bincount(indices, weights / weights.sum(), len(states))


def _parse_cells(layout: Any) -> list[list[str]]:
    if not isinstance(layout, list) or not all(isinstance(row, list) and len(row) == len(layout[0]) for row in layout):
        raise InputError('`layout` must be a list of equal-length rows of states, with "" for a wall.')
    return [_parse_names(row, "layout") for row in layout]


def _build_layout(cells: list[list[str]], states: dict[str, int]) -> np.ndarray | None:
    if not cells:
        return None
    indices = {**states, "": -1}
    layout = np.array([_get_indices(row, indices) for row in cells])
    counts = np.bincount(layout[layout >= 0], minlength=len(states))
    if counts.max() > 1:
        raise InputError(f"State {list(states)[counts.argmax()]!r} is in `layout` more than once.")
    return layout


def _parse_gamma(value: Any) -> float | None:
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise InputError(f"`gamma` must be a number from 0 to 1, not {value!r}.")
    return float(value)


def _parse_time_limit(value: Any) -> int:
    if type(value) not in (int, float) or not value >= 1 or value % 1:
        raise InputError(f"`time_limit` must be an integer number of steps, at least 1, not {value!r}.")
    return int(value)
