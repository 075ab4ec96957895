from dataclasses import replace

import pytest

from matinee.config import Task
from matinee.config.settings import overlay_settings
from matinee.errors import InputError
from matinee.run.preflight.resolution import Machine, resolve_config

ATARI = Task(images=True, atari=True)


def test_nature_has_the_papers_values():
    config = resolve_config({"preset": "nature"}, ATARI, Machine())
    assert (config.capacity, config.warmup, config.batch, config.samples_per_step) == (1_000_000, 50_000, 32, 8)
    assert (config.epsilon_end, config.epsilon_steps, config.target_period, config.n_step) == (0.1, 10**6, 2500, 1)
    assert (config.network, config.eval_epsilon, config.gamma, config.average_updates) == ("nature", 0.05, 0.99, 0)
    assert not (config.double or config.dueling or config.prioritized or config.calibrate)


@pytest.mark.parametrize(
    ("given", "sticky", "steps", "network"),
    [
        ({}, False, 320_000, "small"),
        ({}, True, 1_000_000, "medium"),
        ({"steps": 320_000}, True, 320_000, "small"),
        ({"steps": 320_001}, False, 320_001, "medium"),
    ],
)
def test_sticky_actions_get_a_longer_budget_and_the_values_follow_the_budget(given, sticky, steps, network):
    config = resolve_config(given, replace(ATARI, sticky_actions=sticky), Machine())
    assert (config.steps, config.network) == (steps, network)


def test_only_atari_clips_rewards_and_cuts_at_lives():
    for task in (ATARI, Task(images=True), Task()):
        config = resolve_config({}, task, Machine())
        assert config.clip_rewards == config.cut_at_lives == task.atari


@pytest.mark.parametrize(
    ("given", "past_budget"),
    [({}, False), ({"target_score": 1}, True), ({"max_minutes": 1}, True), ({"max_minutes": 1, "steps": 9}, False)],
)
def test_a_target_score_or_a_time_limit_without_steps_enables_past_budget(given, past_budget):
    assert resolve_config(given, Task(), Machine()).past_budget == past_budget


def test_flags_remove_the_file_settings_that_they_contradict():
    assert overlay_settings({"serial": True, "past_budget": True}, {"actors": 2, "steps": 9}) == {
        "actors": 2,
        "steps": 9,
    }
    assert overlay_settings({"actors": 4, "redis": "redis://x"}, {"serial": True}) == {"serial": True}


def test_a_learning_rate_given_to_q_learning_is_constant():
    config = resolve_config({"algo": "q-learning", "learning_rate": 0.5}, Task(countable=True), Machine())
    assert config.learning_rate_decay == 1


def test_reinforce_truncates_returns_only_where_whole_episodes_are_slow_or_may_not_end():
    def resolve_horizon(task, **given):
        return resolve_config({"algo": "reinforce", "gamma": 0.5, **given}, task, Machine()).horizon

    assert resolve_horizon(ATARI) == resolve_horizon(Task(time_limited=False)) == 5  # 0.5^5 is the first power under 5%
    assert (
        resolve_horizon(Task()) == resolve_horizon(ATARI, returns="episode") == resolve_horizon(ATARI, horizon=0) == 0
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"warmup": 500, "capacity": 200}, "must not exceed capacity"),
        ({"serial": True, "actors": 2}, "one actor"),
        ({"algo": "q-learning"}, "discrete observations"),
        ({"network": "nature"}, "takes images"),
        ({"algo": "reinforce", "horizon": 5, "max_lag": 0}, "need whole episodes"),
    ],
)
def test_incompatible_settings_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        resolve_config(given, Task(), Machine())


@pytest.mark.parametrize("algo", ["dqn", "reinforce", "q-learning"])
@pytest.mark.parametrize(
    ("kind", "actions"), [("Box", "continuous actions"), ("MultiDiscrete", "actions"), ("MultiBinary", "actions")]
)
def test_a_built_in_agent_refuses_an_action_space_that_is_not_discrete(algo, kind, actions):
    with pytest.raises(InputError, match=f"Arm-v0 has {actions}, a {kind} space; {algo} needs a Discrete action space"):
        resolve_config({"env": "Arm-v0", "algo": algo}, Task(countable=True, action_kind=kind), Machine())


def test_an_agent_accepts_only_the_action_spaces_that_it_declares():
    given = {"algo": "user_agents:PPOAgent"}
    assert resolve_config(given, Task(action_kind="Box"), Machine()).algo == given["algo"]
    with pytest.raises(InputError, match="needs a Box action space"):
        resolve_config(given, Task(), Machine())


@pytest.mark.parametrize(("algo", "preset"), [("dqn", "rainbow"), ("reinforce", "nature"), ("q-learning", "apex")])
def test_a_preset_that_the_agent_lacks_is_refused(algo, preset):
    with pytest.raises(InputError, match=f"preset must be one of fast.* for {algo}, not '{preset}'"):
        resolve_config({"algo": algo, "preset": preset}, Task(countable=True), Machine())
