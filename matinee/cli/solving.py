"""The `matinee solve` command. Imports are deferred so that `--help` is fast."""

import gc
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import tyro

from matinee.errors import InputError

if TYPE_CHECKING:
    from matinee.planning.mdp import Mdp

DEFAULT_GAMMA = 0.99

Method = Literal["value-iteration", "policy-iteration", "policy-evaluation", "policy-improvement"]


@dataclass(frozen=True)
class Solve:
    """Compute the values and an optimal policy of a known MDP by dynamic programming."""

    env: tyro.conf.Positional[str]
    """A Gymnasium id with a transition table, such as FrozenLake-v1, or an MDP file that ends in .toml."""
    gamma: float | None = None
    """The discount factor, from 0 to 1. Default: the MDP file's `gamma`, or else 0.99."""
    theta: float | None = None
    """Convergence threshold: stop once a sweep changes every value by less than this. Default: solve exactly."""
    method: Method | None = None
    """Default: value-iteration, or policy-evaluation if --policy is given."""
    policy: str | None = None
    """The policy to evaluate, improve or start from: uniform, one action, A,B,... by state, or a file from --json."""
    in_place: bool = False
    """Update values in place during a sweep, in state order (Gauss-Seidel). Requires --theta."""
    trace: bool = False
    """Print the values after each sweep, and each round of policy iteration. With --json they go to stderr."""
    json: bool = False
    """Print one JSON object, with `values` and `policy` as lists indexed by state."""
    env_kwargs: str = "{}"
    """Keyword arguments for the environment, as a JSON object: '{"is_slippery": false}'."""

    def run(self) -> None:
        from matinee.planning.runner import SolveRunner

        if self.method == "value-iteration" and self.policy is not None:
            raise InputError("Value iteration takes no --policy. To start from one, use --method policy-iteration.")
        if self.in_place and self.theta is None:
            raise InputError("--in-place requires --theta: the exact solution does not depend on the update order.")
        # A large table has millions of tuples and no reference cycles; the garbage collector would rescan them.
        gc.disable()
        try:
            mdp, file_gamma = self._load_mdp()
        finally:
            gc.enable()
        gamma = next(gamma for gamma in (self.gamma, file_gamma, DEFAULT_GAMMA) if gamma is not None)
        method = self.method or ("value-iteration" if self.policy is None else "policy-evaluation")
        SolveRunner(mdp, gamma, method, self.policy, self.theta, self.in_place, self.trace, self.json).run()

    def _load_mdp(self) -> "tuple[Mdp, float | None]":
        from matinee.config.parsing import parse_env_kwargs

        kwargs = parse_env_kwargs(self.env_kwargs)
        if self.env.lower().endswith(".toml"):
            from matinee.planning.mdp_file import read_mdp_file

            if kwargs:
                raise InputError("An MDP file takes no --env-kwargs.")
            mdp_file = read_mdp_file(self.env)
            return mdp_file.mdp, mdp_file.gamma

        from matinee.actors.environments import make_environment
        from matinee.planning.tables import read_table

        with closing(make_environment(self.env, kwargs)) as env:
            return read_table(env), None
