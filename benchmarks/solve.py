"""Times `matinee solve` on MDPs of 100,000 states: python benchmarks/solve.py [--states N] [--only NAME]

Times are CPU seconds for reading the table or the file, and for solving. They exclude imports and environment creation.
`residual` is the Bellman residual: the largest change that one more sweep would make.
"""

import gc
import time
from collections.abc import Callable
from functools import partial

import gymnasium
import numpy as np
import tyro
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from matinee.planning.exact import solve_exactly
from matinee.planning.mdp import Mdp
from matinee.planning.mdp_file import parse_mdp_file
from matinee.planning.tables import read_table


class TableEnv(gymnasium.Env):
    """A transition table built from arrays of shape (states, actions, outcomes), with equally likely outcomes."""

    def __init__(self, targets: np.ndarray, rewards: np.ndarray, terminated: np.ndarray) -> None:
        state_count, action_count, outcome_count = targets.shape
        self.observation_space = gymnasium.spaces.Discrete(state_count)
        self.action_space = gymnasium.spaces.Discrete(action_count)
        columns = (array.ravel().tolist() for array in (targets, rewards, terminated))
        entries = zip([1 / outcome_count] * targets.size, *columns, strict=True)
        self.P = {
            s: {a: [next(entries) for _ in range(outcome_count)] for a in range(action_count)}
            for s in range(state_count)
        }


def make_lake(state_count: int) -> gymnasium.Env:
    return gymnasium.make("FrozenLake-v1", desc=generate_random_map(int(np.ceil(state_count**0.5)), p=0.9, seed=0))


def make_grid(state_count: int) -> TableEnv:
    """A slippery grid with a reward of -1 per step and a terminal state in the last corner."""
    side = int(np.ceil(state_count**0.5))
    row, column = np.divmod(np.arange(side * side)[:, None, None], side)
    moves = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])[(np.arange(4)[:, None] + [-1, 0, 1]) % 4]
    targets = (row + moves[..., 0]).clip(0, side - 1) * side + (column + moves[..., 1]).clip(0, side - 1)
    return TableEnv(targets, np.full(targets.shape, -1.0), targets == side * side - 1)


def make_chain(state_count: int) -> TableEnv:
    """A chain whose only reward is for reaching the last state."""
    targets = (np.arange(state_count)[:, None, None] + np.array([[-1], [1]])).clip(0, state_count - 1)
    return TableEnv(targets, 1.0 * (targets == state_count - 1), targets == state_count - 1)


def make_random(state_count: int) -> TableEnv:
    """Random transitions and rewards, with no terminal state."""
    rng = np.random.default_rng(0)
    targets = rng.integers(state_count, size=(state_count, 4, 3))
    return TableEnv(targets, rng.random(targets.shape), np.zeros(targets.shape, dtype=bool))


def format_mdp_file(env: TableEnv) -> str:
    rows = (
        f'["s{state}", "a{action}", "s{target}", {probability}, {reward:.3f}],\n'
        for state, row in env.P.items()
        for action, outcomes in row.items()
        for probability, target, reward, _ in outcomes
    )
    return f"transitions = [\n{''.join(rows)}]\n"


def time_solver(name: str, read_mdp: Callable[[], Mdp], gammas: tuple[float, ...]) -> None:
    for gamma in gammas:
        start_time = time.process_time()
        mdp = read_mdp()
        read_end = time.process_time()
        values = solve_exactly(mdp, gamma).values
        solve_end = time.process_time()
        residual = np.abs(mdp.compute_action_values(values, gamma).max(axis=0) - values).max()
        print(
            f"{name:8} {mdp.state_count:7} states  gamma {gamma:<6}  read {read_end - start_time:5.2f} s  "
            f"solve {solve_end - read_end:5.2f} s  residual {residual:.0e}",
            flush=True,
        )


def main(states: int = 100_000, only: str = "") -> None:
    gc.disable()  # As `matinee solve` does while it reads the MDP.
    for name, make_env in {"random": make_random, "chain": make_chain, "grid": make_grid, "lake": make_lake}.items():
        if only in name:
            time_solver(name, partial(read_table, make_env(states)), (0.99, 0.9999 if name == "random" else 1))
    if only in "file":
        text = format_mdp_file(make_random(states))
        time_solver("file", lambda: parse_mdp_file(text, "random").mdp, (0.99,))


if __name__ == "__main__":
    tyro.cli(main)
