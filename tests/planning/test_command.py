import json
import subprocess
import sys
from pathlib import Path

import pytest

from matinee.cli.solving import Solve
from matinee.errors import InputError

EXAMPLES = Path(__file__).parents[2] / "examples" / "mdp"
ROBOT_FILE, GRID_FILE = str(EXAMPLES / "recycling_robot.toml"), str(EXAMPLES / "gridworld.toml")
# high = 2 + 0.9 (0.7 high + 0.3 low), and low = 0.9 high
ROBOT_VALUES = [2 / 0.127, 1.8 / 0.127]


@pytest.fixture
def solve_text(capsys):
    def run_solve(env, **options):
        Solve(env, **options).run()
        return capsys.readouterr().out

    return run_solve


@pytest.fixture
def solve_json(solve_text):
    return lambda env, **options: json.loads(solve_text(env, json=True, **options))


@pytest.mark.parametrize("method", [None, "policy-iteration"])
@pytest.mark.parametrize("options", [{}, {"trace": True}, {"theta": 1e-12}, {"theta": 1e-300, "in_place": True}])
def test_all_methods_and_options_find_the_optimum(solve_json, method, options):
    robot = solve_json(ROBOT_FILE, method=method, **options)
    assert robot["values"] == pytest.approx(ROBOT_VALUES, abs=1e-9)
    assert [robot["actions"][action] for action in robot["policy"]] == ["search", "recharge"]
    distances = [min(row + column, 6 - row - column) for row in range(4) for column in range(4)]
    assert solve_json(GRID_FILE, method=method, **options)["values"] == pytest.approx(
        [-distance for distance in distances]
    )


@pytest.mark.parametrize(
    ("in_place", "expected"), [(False, [2 + 0.9 * 1.7, 1.9]), (True, [2 + 0.9 * 1.94, 0.9 * 3.746])]
)
def test_the_trace_shows_each_sweep_up_to_theta(solve_text, in_place, expected):
    sweeps = solve_text(ROBOT_FILE, theta=1.7, trace=True, in_place=in_place).split("Sweep ")[1:]
    assert len(sweeps) == 2 + in_place
    assert [float(line.split()[1]) for line in sweeps[1].splitlines()[2:4]] == pytest.approx(expected, abs=1e-4)


def test_the_gamma_flag_overrides_the_file(solve_json):
    assert solve_json(ROBOT_FILE, gamma=0)["values"] == [2, 1]


@pytest.mark.parametrize("options", [{}, {"theta": 1e-10}])
def test_the_uniform_policy_has_the_textbook_values(solve_json, options):
    assert solve_json(GRID_FILE, policy="uniform", **options)["values"][:8] == pytest.approx(
        [0, -14, -20, -22, -14, -18, -20, -20]
    )


def test_improvement_is_greedy_for_the_given_policys_values(solve_json):
    improved = solve_json(ROBOT_FILE, policy="wait", method="policy-improvement")
    assert (improved["values"], improved["policy"]) == (pytest.approx([10, 10]), [0, 1])


def test_a_policy_is_read_from_names_or_from_json(solve_json, solve_text, tmp_path):
    (tmp_path / "best.json").write_text(solve_text(ROBOT_FILE, json=True))
    for policy in "search, recharge", str(tmp_path / "best.json"):
        assert solve_json(ROBOT_FILE, policy=policy)["values"] == pytest.approx(ROBOT_VALUES)


def test_grid_policies_are_printed_as_arrows(solve_text):
    assert "←  ↑  ↑  ↑\n←  ■  ←  ■\n↑  ↓  ←  ■\n■  →  ↓  ■" in solve_text("FrozenLake-v1")
    assert "→  " * 11 + "↓\n↑  " + "·  " * 10 + "■" in solve_text("CliffWalking-v1")
    assert "■  ←  ←" in solve_text(GRID_FILE)


def test_env_kwargs_are_passed_to_the_environment(solve_json):
    assert solve_json("FrozenLake-v1", env_kwargs='{"is_slippery": false}')["values"][0] == pytest.approx(0.99**5)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "no transition table"),
        ("absent.toml", {}, "Cannot read absent.toml"),
        (ROBOT_FILE, {"gamma": 1}, "state 'high' cannot converge"),
        (ROBOT_FILE, {"gamma": 1, "theta": 0.1}, "state 'high' cannot converge"),
        (GRID_FILE, {"policy": "up", "theta": 0.1}, "state '1' cannot converge"),
        (ROBOT_FILE, {"gamma": 1.5}, "from 0 to 1"),
        (ROBOT_FILE, {"theta": 0}, "above 0"),
        (ROBOT_FILE, {"policy": "recharge"}, "'recharge' in state 'high'"),
        (ROBOT_FILE, {"policy": "serch"}, "Did you mean search"),
        (ROBOT_FILE, {"policy": "wait,wait,wait"}, "each of the 2 states"),
    ],
)
def test_invalid_input_error_names_the_cause(env, options, message):
    with pytest.raises(InputError, match=message):
        Solve(env, **options).run()


def test_importing_the_command_does_not_import_numerical_libraries():
    code = "import sys, matinee.cli.solving; print({'numpy', 'scipy', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
