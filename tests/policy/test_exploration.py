import numpy as np
import pytest
import torch

from matinee.agents.q_learning.algorithm import Table
from matinee.config import EpsilonGreedySettings
from matinee.errors import InputError
from matinee.policy.batch_policy import Progress
from matinee.policy.exploration import CategoricalPolicy, EpsilonGreedyPolicy, compute_epsilon
from matinee.policy.policy import Policy
from matinee.spaces import Part, Spaces

OBSERVATION, SAMPLE_COUNT = 6, 20_000


def build_table(outputs):
    """For the observations 5 and 6, and actions that start at 10. `outputs` is the row of `OBSERVATION`."""
    table = Table(Spaces((Part((), (), "int64", (2,), (5,)),), len(outputs), action_start=10))
    table.values[1] = torch.tensor(outputs)
    return table


def seed_policy(policy):
    policy.random = np.random.default_rng(0)
    return policy


def build_epsilon_greedy(q_values, evaluation=False, **settings):
    return seed_policy(EpsilonGreedyPolicy(build_table(q_values), EpsilonGreedySettings(**settings), evaluation))


def create_state(policy, env_count):
    state = policy.create_state(env_count)
    if state:
        policy.update_exploration(state, Progress(0, np.arange(env_count), env_count))
    return state


def select_actions(policy, state, env_count, masks=None):
    return policy.act(np.full((env_count, 1), OBSERVATION, np.float32), masks, state).actions


def measure_frequencies(policy, mask):
    masks = np.tile(np.array(mask, bool), (SAMPLE_COUNT, 1))
    actions = select_actions(policy, create_state(policy, SAMPLE_COUNT), SAMPLE_COUNT, masks)
    return np.bincount(actions, minlength=len(mask)) / SAMPLE_COUNT


def compute_schedule(step_counts, **settings):
    return [
        compute_epsilon(EpsilonGreedySettings(**settings), Progress(steps, np.arange(1), 1)) for steps in step_counts
    ]


def test_epsilon_decays_linearly_with_the_runs_steps_and_is_then_constant():
    schedule = compute_schedule([0, 50, 100, 10**9], epsilon_start=1, epsilon_end=0.2, epsilon_steps=100)
    assert schedule == pytest.approx([1, 0.6, 0.2, 0.2])


def test_an_exponential_epsilon_has_its_time_constant_and_ends_at_its_span():
    settings = dict(exploration="exponential", epsilon_end=0.2, epsilon_steps=100, steps=1000, epsilon_span=0.5)
    assert compute_schedule([0, 100, 500], **settings) == pytest.approx([1, 0.2 + 0.8 / np.e, 0])


@pytest.mark.parametrize("settings", [dict(epsilon_start=0.3), dict(evaluation=True, eval_epsilon=0.3)])
def test_exploration_is_uniform_over_allowed_actions(settings):
    policy = build_epsilon_greedy([9.0, -1.0, -2.0, -3.0], **settings)
    assert measure_frequencies(policy, [0, 1, 1, 1]) == pytest.approx([0, 0.8, 0.1, 0.1], abs=0.01)


def test_a_greedy_policy_returns_the_best_allowed_action_in_the_environments_numbering():
    policy = Policy(build_epsilon_greedy([9.0, -1.0, -2.0, -3.0], evaluation=True))
    assert (policy.act(OBSERVATION), policy.act(OBSERVATION, action_mask=[0, 0, 1, 1])) == (10, 12)


def test_a_categorical_policy_samples_its_softmax():
    policy = seed_policy(CategoricalPolicy(build_table(np.log([1, 3, 4]).tolist())))
    assert measure_frequencies(policy, [1, 1, 0]) == pytest.approx([0.25, 0.75, 0], abs=0.01)
    assert Policy(policy).probabilities(OBSERVATION) == pytest.approx([1 / 8, 3 / 8, 1 / 2])


@pytest.mark.parametrize("observation", [4, 7, [5, 6], "left"])
def test_an_observation_from_another_space_is_refused(observation):
    with pytest.raises(InputError, match="observation"):
        Policy(build_epsilon_greedy([0.0], evaluation=True)).act(observation)


@pytest.mark.parametrize("epsilon", [0.3, 1.0])
def test_repeated_actions_keep_epsilon_as_the_fraction_of_random_steps(epsilon):
    policy, env_count = build_epsilon_greedy([10.0, 0, 0, 0], epsilon_start=epsilon, longest_repeat=20), 200
    state = create_state(policy, env_count)
    actions = np.array([select_actions(policy, state, env_count) for _ in range(600)])[100:]
    assert (actions != 0).mean() == pytest.approx(epsilon * 3 / 4, rel=0.07)
    mean_length = sum(n**-0.5 for n in range(1, 21)) / sum(n**-1.5 for n in range(1, 21))
    if epsilon == 1:
        assert (actions[1:] != actions[:-1]).mean() == pytest.approx(3 / 4 / mean_length, rel=0.03)


def test_a_repeated_action_stops_once_the_mask_forbids_it():
    policy, env_count = build_epsilon_greedy([10.0, 0, 0, 0], longest_repeat=100), 50
    state, random = create_state(policy, env_count), np.random.default_rng(0)
    for _ in range(50):
        masks = random.integers(4, size=(env_count, 1)) != np.arange(4)
        assert masks[np.arange(env_count), select_actions(policy, state, env_count, masks)].all()
