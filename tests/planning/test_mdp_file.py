import gymnasium
import numpy as np
import pytest

from matinee.errors import InputError
from matinee.planning.api import solve
from matinee.planning.mdp_env import MdpEnv

MDP_TEXT = """
terminal = ["home"]
transitions = [
    ["in", "stay", "in", "2/3", 4],
    ["in", "stay", "home", "1/3", 5],
    ["in", "quit", "home", 1, 10],
    ["door", "enter", "in", 1, 0],
]
"""


def test_a_file_with_fractions_is_solved():
    env = MdpEnv(MDP_TEXT, "game")
    assert (env.state_names, env.action_names, env.gamma) == (["in", "door", "home"], ["stay", "quit", "enter"], None)
    assert solve(env, 1).values == pytest.approx([13, 13, 0])


def test_states_and_actions_keys_set_the_index_order():
    env = MdpEnv('states = ["home", "door"]\nactions = ["quit"]' + MDP_TEXT, "game")
    assert (env.state_names, env.action_names) == (["home", "door", "in"], ["quit", "stay", "enter"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MDP_TEXT.replace('"1/3"', "0.3"), "State 'in', action 'stay': probabilities sum to 0.966"),
        (MDP_TEXT.replace('"1/3"', '"1/0"'), "State 'in': the probability '1/0'"),
        (MDP_TEXT.replace('"1/3"', "1/3"), "line 5"),
        (MDP_TEXT.replace('"1/3"', "-1"), "-1 is not a valid probability"),
        (MDP_TEXT.replace("1, 10", "1"), "Row 3"),
        (MDP_TEXT.replace('"home", 1,', '"hom", 1,'), "'hom' has no transitions.*Did you mean home"),
        (MDP_TEXT.replace('"door"', '"home"'), "'home' is terminal"),
        (MDP_TEXT.replace('"door"', '"a\\nb"'), "non-printable character"),
        ("gama = 1" + MDP_TEXT, "Did you mean gamma"),
        ("gamma = 2" + MDP_TEXT, "from 0 to 1"),
        ("time_limit = 0" + MDP_TEXT, "at least 1"),
        ("start = { in = 0.5 }" + MDP_TEXT, "sum to 0.5"),
        ('start = "home"' + MDP_TEXT, "cannot start"),
        ('layout = [["in", "in"]]' + MDP_TEXT, "more than once"),
        ('layout = [["in"], []]' + MDP_TEXT, "equal-length"),
        ("", "`transitions` must be"),
    ],
)
def test_invalid_file_error_names_the_cause(text, message):
    with pytest.raises(InputError, match=f"^game.*{message}"):
        MdpEnv(text, "game")


def test_the_environment_samples_the_files_probabilities():
    env = MdpEnv("start = { in = 0.75, door = 0.25 }" + MDP_TEXT, "game")
    env.reset(seed=0)
    steps = [env.step(0)[:3] if env.reset()[0] == 0 else None for _ in range(4000)]
    frequencies = [steps.count(outcome) / 4000 for outcome in (None, (0, 4, False), (2, 5, True))]
    assert frequencies == pytest.approx([0.25, 0.5, 0.25], abs=0.03)


def test_the_action_mask_matches_the_state_and_is_enforced():
    env = MdpEnv('start = "door"' + MDP_TEXT, "game")
    mask = env.reset(seed=0)[1]["action_mask"]
    assert (mask.dtype, mask.tolist()) == (np.int8, [0, 0, 1])
    with pytest.raises(InputError, match="state 'door' has no action 'quit'"):
        env.step(1)
    assert env.step(2)[4]["action_mask"].tolist() == [1, 1, 0]
    env.step(1)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize(("setting", "length"), [("time_limit = 3", 3), ("", 200)])
def test_the_time_limit_truncates_and_does_not_terminate(setting, length):
    env = MdpEnv(f'{setting}\ntransitions = [["a", "go", "a", 1, 1]]', "loop")
    env.reset(seed=0)
    assert [env.step(0)[2:] for _ in range(length)] == [(False, False, {})] * (length - 1) + [(False, True, {})]
