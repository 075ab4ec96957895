import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from matinee.errors import InputError
from matinee.planning.api import policy_values, solve, start_value
from matinee.planning.exact import policy_iteration
from matinee.planning.sweeps import Sweeper
from matinee.planning.tables import read_table


class TableEnv(gymnasium.Env):
    def __init__(self, table):
        self.P = table
        actions = set().union(*table.values())
        self.observation_space = gymnasium.spaces.Discrete(len(table), start=min(table))
        self.action_space = gymnasium.spaces.Discrete(len(actions), start=min(actions))


def make_outcomes(target, reward=0, terminated=False):
    return [(1.0, target, reward, terminated)]


def build_dense_model(env):
    table = env.unwrapped.P
    transitions, rewards = np.zeros((len(table), len(table[0]), len(table))), np.zeros((len(table), len(table[0])))
    for state, row in table.items():
        for action, outcomes in row.items():
            for probability, target, reward, terminated in outcomes:
                rewards[state, action] += probability * reward
                transitions[state, action, target] += probability * (not terminated)
    return transitions, rewards


def assert_optimal(env, gamma):
    transitions, rewards = build_dense_model(env)
    solution, states = solve(env, gamma), np.arange(len(rewards))
    expected = np.linalg.solve(
        np.eye(len(states)) - gamma * transitions[states, solution.policy], rewards[states, solution.policy]
    )
    np.testing.assert_allclose(solution.values, expected, rtol=0, atol=1e-8)
    np.testing.assert_allclose((rewards + gamma * transitions @ expected).max(axis=1), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("gamma", [0, 0.9, 0.99, 0.9999, 1])
@pytest.mark.parametrize("name", ["FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalkingSlippery-v1", "Taxi-v4"])
def test_gymnasium_tables_equal_a_direct_solve(name, gamma):
    assert_optimal(gymnasium.make(name), gamma)


def test_a_large_frozen_lake_equals_a_direct_solve():
    assert_optimal(gymnasium.make("FrozenLake-v1", desc=generate_random_map(35, p=0.9, seed=1)), 0.999)


def test_a_large_random_mdp_equals_a_direct_solve():
    rng = np.random.default_rng(0)

    def sample_outcomes():
        return [(1 / 3, target, rng.normal(), False) for target in rng.integers(1500, size=3)]

    assert_optimal(TableEnv({state: {0: sample_outcomes(), 1: sample_outcomes()} for state in range(1500)}), 0.999)


def test_undiscounted_problems_match_exhaustive_search_or_are_rejected():
    rng, solved_count = np.random.default_rng(0), 0
    for _ in range(150):
        table = {state: {} for state in range(4)}
        for state, action in itertools.product(range(4), range(2)):
            # Only terminations have positive rewards, so no cycle's rewards cancel and a 2^20-step return is an oracle.
            terminated = rng.random(rng.integers(1, 3)) < 0.15
            rewards = [rng.integers(-3, 4) * np.pi if done else -(rng.random() < 0.4) * 1.0 for done in terminated]
            table[state][action] = [
                (1 / len(terminated), rng.integers(4), *fields) for fields in zip(rewards, terminated, strict=True)
            ]
        env = TableEnv(table)
        transitions, rewards = build_dense_model(env)
        returns = {}
        for policy in itertools.product(range(2), repeat=4):
            power, total = transitions[range(4), policy], rewards[range(4), policy]
            for _ in range(20):
                power, total = power @ power, total + power @ total
            returns[policy] = total
        expected = np.max(list(returns.values()), axis=0)
        if expected.min() < -1000:
            with pytest.raises(InputError, match="cannot converge"):
                solve(env, 1)
            continue
        solved_count += 1
        for solution in solve(env, 1), list(policy_iteration(read_table(env), 1))[-1]:
            np.testing.assert_allclose(solution.values, expected, atol=1e-8)
            np.testing.assert_allclose(returns[tuple(solution.policy)], expected, atol=1e-8)
    assert 100 < solved_count < 150


def test_an_undiscounted_policy_reaches_the_goal_although_a_self_loop_ties():
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    assert start_value(env, policy_values(env, solve(env, 1).policy, 1)) == pytest.approx(1)


def test_a_positive_reward_cycle_error_names_the_state():
    env = TableEnv(
        {
            0: {0: make_outcomes(0, 5, True), 1: make_outcomes(1)},
            1: {0: make_outcomes(0, 0, True), 1: make_outcomes(1, 0.001)},
        }
    )
    with pytest.raises(InputError, match="state '1' cannot converge"):
        solve(env, 1)


def test_a_negative_reward_absorbing_state_error_names_the_state():
    with pytest.raises(InputError, match="state '1' cannot converge"):
        solve(TableEnv({0: {0: make_outcomes(0, 1, True)}, 1: {0: make_outcomes(1, -1)}}), 1)


def test_oscillating_sweeps_raise_an_error():
    env = TableEnv({0: {0: make_outcomes(1, 1), 1: make_outcomes(0, 0, True)}, 1: {0: make_outcomes(0, -1)}})
    with pytest.raises(InputError, match="state '0': it oscillates by 1"):
        Sweeper(read_table(env), 1, 1e-6).value_iteration()


def test_a_fixed_point_that_no_policy_achieves_is_rejected():
    env = TableEnv({0: {0: make_outcomes(0), 1: make_outcomes(1, 1)}, 1: {0: make_outcomes(1, -2, True)}})
    assert solve(env, 1).values.tolist() == [0, -2]
    with pytest.raises(InputError, match="state '0': it stays at 1"):
        Sweeper(read_table(env), 1, 1e-6).value_iteration()


def test_a_terminated_transition_does_not_bootstrap():
    assert solve(TableEnv({0: {0: make_outcomes(1, 1, True)}, 1: {0: make_outcomes(1, 1)}}), 0.5).values.tolist() == [
        1,
        2,
    ]


def test_discrete_spaces_may_have_a_nonzero_start():
    env = TableEnv(
        {5: {-1: make_outcomes(5), 0: make_outcomes(6)}, 6: {-1: make_outcomes(6, 8, True), 0: make_outcomes(5)}}
    )
    solution = solve(env, 0.5)
    assert (solution.values.tolist(), solution.policy.tolist()) == ([4, 8], [0, -1])
    assert policy_values(env, [-1, -1], 0.5).tolist() == [0, 8]
    assert policy_values(env, [[0, 1], [0.5, 0.5]], 0.5) == pytest.approx([16 / 7, 32 / 7])


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ([(0.5, 3, 0, False)], "State '4', action '0': probabilities sum to 0.5"),
        ([(1.0, 3, 0)], r"State '4' has \[\(1.0, 3, 0\)\]"),
        (make_outcomes(9), "State '4' has invalid next state 9"),
        (make_outcomes(3, np.nan), "State '4', action '0': nan is not a valid reward"),
    ],
)
def test_invalid_table_error_names_the_state(outcomes, message):
    with pytest.raises(InputError, match=message):
        solve(TableEnv({3: {0: make_outcomes(3)}, 4: {0: outcomes}}), 0.9)


@pytest.mark.parametrize("seed", range(3))
def test_values_are_optimal_when_many_states_tie_within_rounding_error(seed):
    env = gymnasium.make("FrozenLake-v1", desc=generate_random_map(70, p=0.99, seed=seed))
    values = solve(env, 1).values
    for state, row in env.unwrapped.P.items():
        expected = max(sum(p * (r + values[s] * (not done)) for p, s, r, done in outcomes) for outcomes in row.values())
        assert values[state] == pytest.approx(expected, abs=1e-9)
    assert values.max() == pytest.approx(1)
