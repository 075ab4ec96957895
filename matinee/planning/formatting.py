"""Formats values and policies as text: a grid for a grid world, otherwise a table."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from rich.cells import cell_len

from matinee.planning.exact import Solution
from matinee.planning.mdp import Mdp

ARROWS = {(-1, 0): "↑", (1, 0): "↓", (0, -1): "←", (0, 1): "→"}
NAMED_ARROWS = {"up": "↑", "down": "↓", "left": "←", "right": "→", "north": "↑", "south": "↓", "west": "←", "east": "→"}
TERMINAL_MARKER, WALL_MARKER, UNREACHABLE_MARKER = "■", "#", "·"


class SolutionFormatter:
    """Formats the per-state arrays of one MDP."""

    def __init__(self, mdp: Mdp) -> None:
        self._mdp = mdp

    def format_values(self, values: np.ndarray) -> str:
        if self._mdp.layout is None:
            return self._format_table({"value": _format_numbers(values)})
        return self._format_grid(_format_numbers(values))

    def format_solution(self, solution: Solution) -> str:
        if self._mdp.layout is None:
            actions = self._format_policy(solution.policy, self._mdp.action_names)
            return self._format_table({"value": _format_numbers(solution.values), "action": actions})
        arrows = self._arrows
        legend = ", ".join(f"{a} {name}" for a, name in zip(arrows, self._mdp.action_names, strict=True) if a != name)
        grid = self._format_grid(self._format_policy(solution.policy, arrows))
        return f"Values\n{self.format_values(solution.values)}\n\nPolicy{f' ({legend})' if legend else ''}\n{grid}"

    def _format_policy(self, policy: np.ndarray, labels: list[str]) -> list[str]:
        if policy.ndim == 1:
            cells = [labels[action] for action in policy.tolist()]
        elif self._mdp.layout is None:
            cells = [", ".join(f"{labels[a]} {p:.3g}" for a, p in enumerate(row) if p) for row in policy.tolist()]
        else:
            cells = ["".join(labels[a] for a, p in enumerate(row) if p) for row in policy.tolist()]
        return [TERMINAL_MARKER if terminal else cell for terminal, cell in zip(self._mdp.terminal, cells, strict=True)]

    def _format_table(self, columns: dict[str, list[str]]) -> str:
        aligned = [_pad_cells(["state", *self._mdp.state_names], align_right=False)]
        aligned += [_pad_cells([header, *cells], align_right=header == "value") for header, cells in columns.items()]
        return "\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True))

    def _format_grid(self, cells: list[str]) -> str:
        layout = self._mdp.layout
        assert layout is not None
        cells = [marker or cell for marker, cell in zip(self._markers, cells, strict=True)]
        padded = _pad_cells([*cells, WALL_MARKER], align_right=True)  # A wall's index is -1.
        lines = ["  ".join(padded[state] for state in row) for row in layout.tolist()]
        off_grid = np.setdiff1d(np.arange(len(cells)), layout)
        return "\n".join([*lines, *(f"{self._mdp.state_names[state]}: {cells[state]}" for state in off_grid)])

    @cached_property
    def _markers(self) -> list[str]:
        """The marker of each state in which the agent never acts, such as a hole or a cliff; "" for other states."""
        mdp, outcomes = self._mdp, self._mdp.outcomes
        # An MDP file lists its terminal states. A Gymnasium table flags only transitions, so markers are inferred.
        if mdp.terminal.any() or mdp.start is None:
            return [""] * mdp.state_count
        markers = np.full(mdp.state_count, UNREACHABLE_MARKER if outcomes.terminated.any() else "")
        possible = outcomes.probability > 0
        markers[outcomes.next_state[possible & outcomes.terminated]] = TERMINAL_MARKER
        markers[outcomes.next_state[possible & ~outcomes.terminated]] = ""
        markers[mdp.start > 0] = ""
        return markers.tolist()

    @cached_property
    def _arrows(self) -> list[str]:
        """Each action's arrow, from its name or its displacement. An action with no direction keeps its name."""
        mdp, outcomes, layout = self._mdp, self._mdp.outcomes, self._mdp.layout
        assert layout is not None
        position = np.full((2, mdp.state_count), np.nan)
        position[:, layout[layout >= 0]] = np.nonzero(layout >= 0)
        row_delta, column_delta = position[:, outcomes.next_state] - position[:, outcomes.state]
        # Opposite displacements cancel. The maximum over states, unlike the mean, is not biased by walls.
        displacement = np.zeros((mdp.action_count, 2))
        active = np.array(self._markers) == ""
        for delta in ARROWS:
            matches = (row_delta == delta[0]) & (column_delta == delta[1])
            probability = outcomes.probability * active[outcomes.state] * matches
            by_pair = np.bincount(mdp.pair_index, probability, mdp.available.size).reshape(mdp.available.shape)
            displacement += np.outer(by_pair.max(axis=1), delta)
        directions = np.sign(displacement.round(6)).astype(int).tolist()
        return [
            NAMED_ARROWS.get(name.lower()) or ARROWS.get((row_sign, column_sign), name)
            for name, (row_sign, column_sign) in zip(mdp.action_names, directions, strict=True)
        ]


def _format_numbers(values: np.ndarray) -> list[str]:
    """Format with four decimals, or more if the largest of `values` needs them for four significant digits."""
    max_abs = np.abs(values).max()
    decimals = max(4, 3 - int(np.floor(np.log10(max_abs)))) if max_abs > 1e-12 else 4
    return [f"{value:z.{decimals}f}" for value in values.tolist()]


def _pad_cells(cells: Sequence[str], align_right: bool) -> list[str]:
    widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
    max_width = max(widths)
    paddings = (" " * (max_width - width) for width in widths)
    return [padding + cell if align_right else cell + padding for padding, cell in zip(paddings, cells, strict=True)]
