"""Environments are created as specified, and their outputs are validated."""

import json
import threading
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import GlobalGenerators
from results.toys import QUICK

import matinee
from matinee.actors import environments
from matinee.actors.environments import Environment, describe_environment, find_environment
from matinee.actors.vector_envs import open_vector_env
from matinee.run.storage.run_directory import RunDirectory

VECTOR, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (20, 30, 3), np.uint8)


class ScriptedEnv(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, step_result=None, reset_result=None):
        self.observation_space, self.step_result, self.reset_result = space, step_result, reset_result

    def reset(self, *, seed=None, options=None):
        return (self.observation_space.sample(), {}) if self.reset_result is None else self.reset_result

    def step(self, action):
        return self.step_result


def step_once(**kwargs):
    environment = Environment("ScriptedEnv", kwargs, factory=ScriptedEnv)
    with closing(open_vector_env(environment, describe_environment(environment)[0], np.arange(2))) as envs:
        return envs.step(np.zeros(2, int))


def create_result(observation, reward=0.0, terminated=False, info=None):
    return observation, reward, terminated, False, info or {}


@pytest.mark.parametrize(
    ("space", "step_result", "message"),
    [
        (spaces.Discrete(4), create_result(-1), r"the observation -1, expected Discrete\(4\)"),
        (spaces.Discrete(4), create_result(4, terminated=True), r"the observation 4, expected Discrete\(4\)"),
        (spaces.Discrete(4), create_result(1.5), r"the observation 1.5, expected Discrete\(4\)"),
        (spaces.MultiBinary(2), create_result([0, 2]), r"an observation whose element 1 is 2, expected MultiBinary"),
        (spaces.Dict(a=VECTOR), create_result({"b": 0}), r"the observation \{'b': 0\}, expected Dict"),
        (VECTOR, create_result([0, np.nan]), r"an observation whose element 1 is nan, expected Box"),
        (VECTOR, create_result([0, 0, 0]), r"the observation \[0, 0, 0\], expected Box"),
        (VECTOR, create_result(None), r"the observation None, expected Box"),
        (IMAGE, create_result(np.zeros((3, 20, 30), np.uint8)), r"the observation an array of shape \(3, 20, 30\)"),
        (IMAGE, create_result(np.full((20, 30, 3), 0.5)), r"the pixel 0.5, expected Box"),
        (IMAGE, create_result(np.full((20, 30, 3), 300)), r"the pixel 300, expected Box"),
        (VECTOR, create_result([0, 0], np.nan), r"the reward nan"),
        (VECTOR, create_result([0, 0], None), r"the reward None, expected one number"),
        (VECTOR, create_result([0, 0], np.zeros(2)), r"the reward array\(\[0., 0.\]\), expected one number"),
        (VECTOR, create_result([0, 0], terminated=np.ones(2, bool)), r"terminated = array"),
        (VECTOR, ([0, 0], 0.0, False, {}), r"the value .* old Gym API"),
        (VECTOR, create_result([0, 0], info={"action_mask": [1, 0]}), r"info\['action_mask'\] = \[1, 0\]"),
    ],
)
def test_an_invalid_step_is_refused_with_the_method_the_value_and_the_space(space, step_result, message):
    with pytest.raises(matinee.RunError, match=rf"^the environment's step\(\) returned {message}"):
        step_once(space=space, step_result=step_result)


@pytest.mark.parametrize(
    ("reset_result", "message"),
    [
        (np.zeros(2), r"the value .*, expected \(observation, info\)"),
        (([0, np.inf], {}), "an observation whose element 1 is inf"),
        (
            ([0, 0], {"action_mask": [1, 1, 1]}),
            r"the action mask \[1, 1, 1\], expected a value for each of Discrete\(2\)",
        ),
    ],
)
def test_an_invalid_reset_is_refused_with_the_method_and_the_value(reset_result, message):
    with pytest.raises(matinee.RunError, match=rf"^the environment's reset\(\) returned {message}"):
        step_once(space=VECTOR, reset_result=reset_result)


def test_arrays_of_one_element_count_as_that_element():
    step = step_once(space=VECTOR, step_result=create_result(np.zeros((1, 2)), np.array([0.5]), np.array([True])))
    assert (step.rewards.tolist(), step.finished.tolist()) == ([0.5, 0.5], [0, 1])


def test_a_continuous_action_space_is_described_and_not_refused():
    described, task = describe_environment(find_environment("Pendulum-v1", {}))
    assert (task.action_kind, described.action_space.low, described.action_space.high) == ("Box", (-2,), (2,))


def test_nan_in_an_evaluation_gives_no_score(tmp_path):
    matinee.train(lambda: ScriptedEnv(VECTOR, create_result([0, 0], 1, True)), out=tmp_path, **QUICK)
    with pytest.raises(matinee.RunError, match="nan"):
        matinee.evaluate(tmp_path, env=lambda: ScriptedEnv(VECTOR, create_result([np.nan, 0], 1, True)))


class IllegalActionEnv(gymnasium.Env):
    """In state s, the action s is illegal."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(4))
        return self.get_observation(), {}

    def get_observation(self):
        return self.state

    def step(self, action):
        assert action != self.state, "an illegal action was played"
        return self.get_observation(), float(action), True, False, {}


class MaskMethodEnv(IllegalActionEnv):
    def action_masks(self):
        return np.arange(4) != self.state


class MaskKeyEnv(IllegalActionEnv):
    observation_space = spaces.Dict(state=spaces.Discrete(4), action_mask=spaces.MultiBinary(4))

    def get_observation(self):
        return {"state": self.state, "action_mask": np.arange(4) != self.state}


@pytest.mark.parametrize("env", [MaskMethodEnv, MaskKeyEnv])
def test_a_mask_from_a_method_or_an_observation_is_applied(tmp_path, env):
    policy, _ = matinee.train(lambda: gymnasium.Wrapper(env()), out=tmp_path, **QUICK)
    assert len(matinee.evaluate(tmp_path, env=env, episodes=40).returns) == 40
    if env is MaskKeyEnv:
        assert [policy.act({"state": 0, "action_mask": np.arange(4) == legal}) for legal in range(4)] == [0, 1, 2, 3]


def test_a_factory_that_returns_one_object_or_waits_for_a_lock_gets_one_instance(monkeypatch):
    class LockingEnv(MaskMethodEnv):
        def __init__(self):
            lock.acquire()

        def close(self):
            lock.release()

    monkeypatch.setattr(environments, "SECOND_INSTANCE_TIMEOUT_SECONDS", 0.1)
    lock, shared = threading.Lock(), MaskMethodEnv()
    factories = [lambda: shared, lambda: gymnasium.Wrapper(shared), LockingEnv, MaskMethodEnv]
    tasks = [describe_environment(Environment("", factory=factory))[1] for factory in factories]
    assert [task.one_instance for task in tasks] == [True, True, True, False]


def test_one_seed_gives_one_result_with_the_global_generators(tmp_path):
    first, second = (matinee.train(GlobalGenerators, out=tmp_path / name, **QUICK).policy for name in "ab")
    assert first.network.to_bytes() == second.network.to_bytes()
    first_result, second_result = (matinee.evaluate(tmp_path / "a", env=GlobalGenerators) for _ in range(2))
    assert first_result == second_result


@pytest.mark.parametrize("mode", [("--serial",), ()], ids=["serial", "local"])
def test_an_environments_output_goes_to_stderr_at_a_bounded_rate(matinee_command, mode):
    # Each step prints 1,101 bytes from Python and 17 natively, so 6,400 steps of either exceed the bound.
    flags = ("--env-kwargs", '{"fault": "print"}', "--steps", 6400, "--warmup", 6000, "--hidden", 8, "--out", "run")
    result = matinee_command("train", "probe_envs:Faulty-v0", *flags, *mode)
    assert result.returncode == 0 and result.stdout.startswith("run: ") and len(result.stdout.splitlines()) == 1
    assert "from Python" in result.stderr or "from native code" in result.stderr
    assert len(result.stderr) < 100_000
    if mode:
        assert len(json.loads(matinee_command("eval", "run", "--json").stdout)["returns"]) == 10


@pytest.mark.parametrize(
    ("fault", "limits", "message"),
    [
        ("hang", {"hang_seconds": 1}, r"hung for \d+ s, in step at .*probe_envs.py"),
        ("exit", {}, r"called sys.exit\(0\)"),
    ],
)
def test_a_serial_run_whose_environment_hangs_or_exits_saves_and_reports_the_cause(tmp_path, fault, limits, message):
    settings = QUICK | limits | {"env_kwargs": {"fault": fault, "after_steps": 100}}
    with pytest.raises(matinee.RunError, match=message):
        matinee.train("probe_envs:Faulty-v0", out=tmp_path, **settings)
    directory = RunDirectory(tmp_path)
    assert directory.read_checkpoint().snapshot.updates and directory.read_summary()["stopped_by"] == "error"


def test_max_minutes_ends_a_serial_run_whose_environment_hangs(tmp_path, caplog):
    settings = QUICK | {"env_kwargs": {"fault": "hang", "after_steps": 1}, "max_minutes": 0.05, "hang_seconds": 1000}
    history = matinee.train("probe_envs:Faulty-v0", out=tmp_path, **settings).history
    assert history.summary["stopped_by"] == "max_minutes"
    assert "the environment hung" in caplog.text
