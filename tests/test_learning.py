"""Whole runs, against answers that are known."""

import re
from pathlib import Path
from statistics import mode

import gymnasium
import numpy as np
import pytest
from toy_envs import ENCODINGS

import matinee
from matinee.planning.api import policy_values, solve, start_value
from matinee.planning.mdp_env import MdpEnv

ROBOT = Path(__file__).parents[1] / "examples/mdp/recycling_robot.toml"
LOCAL_MODE_SEEDS = [
    pytest.param({"serial": False, "seed": n}, id=f"seed {n}", marks=pytest.mark.slow) for n in range(3)
]


@pytest.fixture
def train(tmp_path):
    return lambda env, name="run", **settings: matinee.train(env, out=tmp_path / name, **{"serial": True} | settings)


@pytest.mark.parametrize(("algo", "reward"), [("dqn", 1), ("dqn", 5000), ("q-learning", 1)])
def test_a_time_limit_is_not_a_terminal_state(train, algo, reward):
    policy, _ = train("toy_envs:ForeverLimited-v0", algo=algo, gamma=0.9, steps=20_000, env_kwargs={"reward": reward})
    assert policy.q_values(0)[0] == pytest.approx(10 * reward, rel=0.02)


@pytest.mark.parametrize("run", [pytest.param({}, id="serial"), *LOCAL_MODE_SEEDS])
@pytest.mark.parametrize("algo", ["dqn", "q-learning"])
def test_values_on_a_small_mdp_are_the_true_ones(train, algo, run):
    env = MdpEnv(ROBOT.read_text(), "robot")
    policy, _ = train(str(ROBOT), algo=algo, steps=100_000, **run)
    solution = solve(env, env.gamma)
    learned = [policy.q_values(state)[action] for state, action in enumerate(solution.policy)]
    assert learned == pytest.approx(list(solution.values), rel=0.05)


@pytest.mark.parametrize("run", LOCAL_MODE_SEEDS)
@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi-v4"])
def test_q_learning_finds_a_policy_with_the_optimal_value(train, name, run):
    policy, _ = train(name, algo="q-learning", **run)
    env = gymnasium.make(name)
    mask = getattr(env.unwrapped, "action_mask", lambda state: None)
    greedy = [policy.act(state, mask(state)) for state in range(env.observation_space.n)]
    best = start_value(env, solve(env, 0.99).values)
    assert start_value(env, policy_values(env, greedy, 0.99)) == pytest.approx(best, rel=0.02)


def test_the_trace_is_the_textbook_rule_one_transition_at_a_time(train, capsys):
    policy, _ = train(
        "FrozenLake-v1", algo="q-learning", trace=True, steps=400, learning_rate=0.5, gamma=0.5,
        env_kwargs={"desc": ["SF", "HG"]},
    )  # fmt: skip
    q, lines = np.zeros((4, 4)), capsys.readouterr().out.splitlines()
    for line in lines:
        state, action, printed_value, next_state = re.fullmatch(
            r"Q\((\d), (\d)\) <- .* = (\S+) +s' = (\d)", line
        ).groups()
        pair, next_state = (int(state), int(action)), int(next_state)
        q[pair] += 0.5 * ((next_state == 3) + 0.5 * q[next_state].max() - q[pair])
        assert float(printed_value) == pytest.approx(q[pair], rel=1e-5)
    assert len(lines) == 400 and q.any()
    assert np.array_equal([policy.q_values(state) for state in range(4)], q)


@pytest.mark.parametrize(
    ("encoding", "algo"),
    [
        *((encoding, "dqn") for encoding in ENCODINGS),
        ("dict", "reinforce"),
        ("colour", "reinforce"),
        ("tuple", "q-learning"),
    ],
)
def test_every_kind_of_observation_is_learned(train, encoding, algo):
    settings = {"dqn": {"warmup": 200, "capacity": 2000}, "reinforce": {"horizon": 0}}.get(algo, {})
    policy, history = train("toy_envs:Echo-v0", algo=algo, steps=3000, env_kwargs={"encoding": encoding}, **settings)
    encode = ENCODINGS[encoding][1]
    assert [mode(policy.act(encode(bit)) for _ in range(50)) for bit in (0, 1)] == [5, 6]
    assert history.summary["episodes"] == history.summary["steps"]


@pytest.mark.parametrize("algo", ["dqn", "reinforce", "q-learning"])
def test_an_environment_that_never_ends_is_learned_from(train, algo):
    _, history = train("toy_envs:Forever-v0", algo=algo, steps=3000, gamma=0.9)
    assert history.summary["updates"] > 0 and history.summary["score"] is None


def test_an_environment_that_allows_one_instance_runs_with_one_instance(train):
    _, history = train("toy_envs:SingleInstance-v0", algo="q-learning", steps=100)
    assert history.summary["episodes"] == 20
    assert matinee.evaluate(history.folder, episodes=2).returns == [5, 5]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("ALE/Breakout-v5", {"steps": 1000, "warmup": 500}),
        ("CartPole-v1", {"steps": 3000}),
        ("CartPole-v1", {"algo": "reinforce", "target_score": 30}),
    ],
)
def test_one_seed_gives_one_result_in_serial_mode(train, env, settings):
    first, again, other = (
        train(env, str(index), seed=seed, **settings).policy.network.to_bytes() for index, seed in enumerate([1, 1, 2])
    )
    assert first == again != other


@pytest.mark.parametrize(("algo", "max_lag", "lag"), [("reinforce", 0, 0), ("q-learning", 2, 4)])
def test_ordered_algorithms_learn_from_each_step_once_through_ray(train, algo, max_lag, lag):
    policy, history = train("toy_envs:Echo-v0", algo=algo, steps=6000, serial=False, actors=2, max_lag=max_lag)
    # Without lag, what the later of the two actors plays before it is counted may be dropped.
    assert 6000 * (1 if max_lag else 0.9) <= history.summary["samples"] <= history.summary["steps"]
    assert max(line["weights_lag_updates"] for line in history) <= lag
    assert [policy.act(-7), policy.act(-6)] == [5, 6]
