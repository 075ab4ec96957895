"""Runs one of the four methods for `matinee solve`, and prints its sweeps and its result."""

import json
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from matinee.planning.exact import Solution, policy_iteration, solve_exactly
from matinee.planning.formatting import SolutionFormatter
from matinee.planning.mdp import Mdp
from matinee.planning.policies import create_uniform_policy, evaluate_policy, improve_policy
from matinee.planning.policy_parser import parse_policy
from matinee.planning.sweeps import Sweeper

# Threshold for --trace without --theta: smaller changes barely affect the four printed decimals.
TRACE_THETA = 1e-5


@dataclass
class SolveRunner:
    """Executes one `matinee solve` command."""

    mdp: Mdp
    gamma: float
    method: str
    policy: str | None
    theta: float | None
    in_place: bool
    trace: bool
    json: bool
    sweep_count: int = 0

    def run(self) -> None:
        solution = self._solve()
        print(self._format_json(solution) if self.json else self._format_text(solution))

    def _solve(self) -> Solution:
        if self.method == "value-iteration":
            return self._run_value_iteration()
        policy = None if self.policy is None else parse_policy(self.policy, self.mdp)
        if self.method == "policy-iteration":
            return self._run_policy_iteration(policy)
        policy = create_uniform_policy(self.mdp) if policy is None else policy
        values = self._run_policy_evaluation(policy)
        if self.method == "policy-improvement":
            policy = improve_policy(self.mdp, values, self.gamma, policy)
        return Solution(values, policy)

    def _run_value_iteration(self) -> Solution:
        if self.theta is not None:
            return self._sweeper.value_iteration()
        if self.trace:
            self._sweeper.value_iteration()
        return solve_exactly(self.mdp, self.gamma)

    def _run_policy_evaluation(self, policy: np.ndarray) -> np.ndarray:
        if self.theta is not None:
            return self._sweeper.evaluate_policy(policy)
        if self.trace:
            self._sweeper.evaluate_policy(policy)
        return evaluate_policy(self.mdp, policy, self.gamma)

    def _run_policy_iteration(self, policy: np.ndarray | None) -> Solution:
        exact = self.theta is None
        rounds = policy_iteration(self.mdp, self.gamma, policy) if exact else self._sweeper.policy_iteration(policy)
        for round_number, solution in enumerate(rounds, 1):
            if self.trace:
                self._print_trace(f"Round {round_number}", self._formatter.format_solution(solution))
        return solution

    @cached_property
    def _sweeper(self) -> Sweeper:
        theta = TRACE_THETA if self.theta is None else self.theta
        return Sweeper(self.mdp, self.gamma, theta, self.in_place, self._on_sweep)

    @cached_property
    def _formatter(self) -> SolutionFormatter:
        return SolutionFormatter(self.mdp)

    def _on_sweep(self, sweep_number: int, values: np.ndarray, max_change: float) -> None:
        self.sweep_count += 1
        if self.trace:
            body = self._formatter.format_values(values)
            self._print_trace(f"Sweep {sweep_number}: largest change {max_change:.6g}", body)

    def _print_trace(self, title: str, body: str) -> None:
        print(f"{title}\n{body}\n", file=sys.stderr if self.json else sys.stdout)

    def _compute_start_value(self, solution: Solution) -> float | None:
        return None if self.mdp.start is None else float(self.mdp.start @ solution.values)

    def _format_text(self, solution: Solution) -> str:
        theta, sweep_count = self.theta, self.sweep_count
        precision = "exact" if theta is None else f"theta {theta:g}, {sweep_count} sweep{'s' * (sweep_count != 1)}"
        method = self.method.replace("-", " ").capitalize()
        parts = [f"{method}, gamma {self.gamma:.15g}, {precision}", self._formatter.format_solution(solution)]
        if (start_value := self._compute_start_value(solution)) is not None:
            parts.append(f"Value at the start: {start_value:z.10g}")
        return "\n\n".join(parts)

    def _format_json(self, solution: Solution) -> str:
        policy = solution.policy + self.mdp.action_offset if solution.policy.ndim == 1 else solution.policy
        document = {
            "values": solution.values.tolist(),
            "policy": policy.tolist(),
            "states": self.mdp.state_names,
            "actions": self.mdp.action_names,
            "gamma": self.gamma,
            "start_value": self._compute_start_value(solution),
            "sweeps": None if self.theta is None else self.sweep_count,
        }
        return json.dumps(document)
