"""Parses the `--policy` argument."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from matinee.errors import InputError, format_suggestion
from matinee.planning.mdp import Mdp
from matinee.planning.policies import create_uniform_policy


def parse_policy(text: str, mdp: Mdp) -> np.ndarray:
    """Parse `uniform`, one action for all states, comma-separated actions by state, or the path of a JSON file."""
    if text == "uniform":
        return create_uniform_policy(mdp)
    if text.lower().endswith(".json"):
        return _read_json_policy(text, mdp)
    names = [text] if text in mdp.action_names else [name.strip() for name in text.split(",")]
    actions = [_parse_action(name, mdp) for name in names]
    if len(actions) == 1:
        return np.full(mdp.state_count, actions[0])
    if len(actions) == np.count_nonzero(~mdp.terminal):
        policy = np.zeros(mdp.state_count, dtype=int)
        policy[~mdp.terminal] = actions
        return policy
    return np.array(actions)


def _read_json_policy(path: str, mdp: Mdp) -> np.ndarray:
    try:
        document = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the policy in {path}: {error}") from error
    entries = document.get("policy") if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise InputError(f'{path} must contain a list indexed by state, or an object with such a list under "policy".')
    if not any(isinstance(entry, list) for entry in entries):
        return np.array([_parse_action(entry, mdp) for entry in entries])
    try:
        return np.array(entries, dtype=float)
    except (TypeError, ValueError) as error:
        message = f"{path} must contain {mdp.action_count} probabilities for every state, or for none."
        raise InputError(message) from error


def _parse_action(entry: Any, mdp: Mdp) -> int:
    """Return the action index of `entry`: an action name, or an integer in the environment's action space."""
    if type(entry) is int and 0 <= entry - mdp.action_offset < mdp.action_count:
        return entry - mdp.action_offset
    if entry in mdp.action_names:
        return mdp.action_names.index(entry)
    expected, suggestion = ", ".join(mdp.action_names), format_suggestion(str(entry), [*mdp.action_names, "uniform"])
    raise InputError(f"The policy contains the action {entry!r}, expected one of {expected}.{suggestion}")
