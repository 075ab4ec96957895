import json
import logging
import urllib.request
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from user_agents import ACTION_SPACES, ActionEchoEnv, MemoryAgent, PPOAgent, UniformAgent

import matinee
from matinee.actors.environments import Environment, describe_environment
from matinee.agents import Agent
from matinee.agents.dqn import DQNAgent
from matinee.agents.dqn.algorithm import DQN
from matinee.agents.dqn.settings import DQNSettings
from matinee.metrics import MetricsSnapshot
from matinee.policy.batch_policy import BatchPolicy, Selection
from matinee.replay import ArraySpec, DataSpec, Sampler, Transitions
from matinee.replay.memory_store import MemoryStore
from matinee.replay.reader import SegmentReader
from matinee.replay.store import Status
from matinee.results.runs import find_runs, group_runs
from matinee.run.job import Job
from matinee.run.storage.run_directory import RunDirectory
from matinee.run.telemetry.prometheus import MetricsServer

COUNTING, MEMORY = "counting_env:Counting-v0", "user_agents:MemoryAgent"
SMALL = dict(serial=True, steps=300, warmup=100, hidden=8, batch=16, lanes=3, segment_steps=5, samples_per_step=1)
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items() if name != "serial"]


@pytest.fixture(scope="module")
def memory_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("memory")
    settings = SMALL | dict(increments=[0.5, 1, 2], tensorboard=True, env_kwargs={"masked": True}, capacity=120)
    return matinee.train(COUNTING, algo=MemoryAgent, out=directory, **settings).history


def test_recurrent_state_resets_with_each_episode_and_reaches_the_learner_as_an_extra(memory_run):
    assert memory_run.summary["updates"] > 10 and memory_run.summary["step_error"] == 0


def test_every_metric_reaches_the_log_tensorboard_and_the_report(memory_run, tmp_path):
    expected = {"train/batch size": 16, "memory_size": 3, "step_error": 0}
    assert expected.items() <= memory_run[-1].items() and "epsilon" not in memory_run[-1]
    events = EventAccumulator(str(memory_run.folder / "tensorboard")).Reload()
    assert {name: events.Scalars(name)[-1].value for name in expected} == expected
    matinee.report(memory_run.folder, out=tmp_path)
    assert set(find_runs([memory_run.folder])[0][0].metric_names) == {*expected, "q_value"}
    assert len(list(tmp_path.glob("*-metrics.png"))) == 1


def test_any_metric_name_is_served_as_a_valid_prometheus_name():
    with closing(MetricsServer("127.0.0.1", 0)) as server:
        server.publish(MetricsSnapshot(agent_metrics={'a/b "c"\n': 2.0, "loss": 1.0}))
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url).read().decode()
    assert 'matinee_a_b__c__{run=""} 2.0' in page and 'matinee_loss{run=""} 1.0' in page


def test_a_loaded_policy_and_its_onnx_model_carry_the_state(memory_run, tmp_path):
    policy, observation = matinee.load(memory_run.folder), np.array([1, 2, 3, 4], np.float32)
    for _ in range(2):
        policy.act(observation)
    assert policy._state["memory"].tolist() == [[1, 2, 4]]
    policy.reset()
    assert not policy._state["memory"].any()
    session = onnxruntime.InferenceSession(matinee.export(memory_run.folder, tmp_path / "policy.onnx"))
    inputs = {"observations": observation[None], "memory": np.ones((1, 3), np.float32)}
    q, memory = session.run(["q_values", "next_memory"], inputs)
    assert q[0] == pytest.approx(policy.q_values(observation), rel=1e-5) and memory.tolist() == [[1.5, 2, 3]]
    assert len(matinee.evaluate(memory_run.folder, episodes=7).returns) == 7


def test_an_agents_settings_have_flags_keys_help_and_range_checks(call_cli, tmp_path):
    assert "What each step adds" in " ".join(call_cli("train", "--algo", MEMORY, "--help").stdout.split())
    errors = call_cli("train", COUNTING, "--algo", MEMORY, "--increments", 1, 11, "--style", "odd")
    assert errors.returncode == 2
    assert "increments must be at most 10, not 11" in errors.stderr and "one of plain, fancy" in errors.stderr
    (tmp_path / "settings.toml").write_text(f'algo = "{MEMORY}"\nincrements = [3, 4]\nstyle = "fancy"')
    trained = call_cli(
        "train", COUNTING, "--algo", MEMORY, "--config=settings.toml", "--serial", "--out=run", *SMALL_FLAGS
    )
    assert trained.returncode == 0, trained.stderr
    assert "increments is (3.0, 4.0)" in call_cli("resume", "run", "--increments", 1).stderr
    assert call_cli("resume", "run", "--verbose", "--steps=400").returncode == 0
    assert call_cli("train", COUNTING, "--out=run", "--continue", "--steps=450", "--style=plain").returncode == 0
    config = RunDirectory(tmp_path / "run").read_config(MemoryAgent())
    assert (config.increments, config.style, config.verbose, config.steps) == ((3, 4), "plain", True, 450)


def test_a_module_that_a_file_names_is_imported_only_with_consent(call_cli, tmp_path, memory_run):
    (tmp_path / "untrusted_agent.py").write_text("open('imported', 'w')\nfrom user_agents import MemoryAgent")
    directory = RunDirectory(tmp_path / "run")
    memory_run.folder.copy(directory.path)
    config = directory.path / "config.toml"
    config.write_text(config.read_text().replace(MEMORY, "untrusted_agent:MemoryAgent"))
    commands = [
        ("eval", "run"), ("resume", "run"), ("export", "run", "--onnx=a.onnx"), ("train", COUNTING, "--config", config),
        ("sweep", COUNTING, "--config", config), ("train", COUNTING, "--out=run", "--continue"),
    ]  # fmt: skip
    for command in commands:
        assert "If you trust it" in call_cli(*command).stderr, command
    for function in (matinee.load, matinee.resume, lambda _: matinee.train(COUNTING, config=config)):
        with pytest.raises(matinee.InputError, match="If you trust it"):
            function("run")
    assert call_cli("report", "run").returncode == 0 and not (tmp_path / "imported").exists()
    (tmp_path / "run/config.toml").write_text(config.read_text().replace(COUNTING, "Counting-v0"))
    assert call_cli("eval", "run", "--trust").returncode == 0 and (tmp_path / "imported").exists()


def create_local_agent(scale):
    @dataclass(frozen=True)
    class Settings(DQNSettings):
        offset: float = 0.0

    class Algorithm(DQN):
        def loss(self, batch):
            return super().loss(batch)._replace(gauge={"offset": scale * self.config.offset})

    class LocalAgent(DQNAgent):
        settings_type = Settings

        def build_algorithm(self, network, settings):
            return Algorithm(network, settings)

    return LocalAgent


def test_a_class_that_no_module_defines_is_swept_and_must_be_given_again_unchanged(tmp_path):
    agent, options = create_local_agent(2), dict(out=tmp_path, seeds=1, vary={"offset": [1, 3]}, parallel=2, **SMALL)
    matinee.sweep("CartPole-v1", algo=agent, **options)
    groups = group_runs(find_runs([tmp_path])[0])
    assert {group.label: group.runs[0].get_last("offset") for group in groups} == {"offset=1.0": 2, "offset=3.0": 6}
    directory = groups[0].runs[0].name
    with pytest.raises(matinee.InputError, match="give it again as algo="):
        matinee.load(directory)
    with pytest.raises(matinee.InputError, match="cannot change"):
        matinee.resume(directory, algo=MemoryAgent)
    for change in (
        lambda: matinee.resume(directory, algo=create_local_agent(5)),
        lambda: matinee.sweep("CartPole-v1", algo=create_local_agent(5), **options),
    ):
        with pytest.raises(matinee.InputError, match="LocalAgent had other code or constants"):
            change()
    assert matinee.resume(directory, algo=agent, steps=400).history.summary["steps"] >= 400


def test_ppo_in_one_file_learns_continuous_actions_from_ordered_rollouts(tmp_path):
    policy, history = matinee.train("user_agents:ActionEcho-v0", algo=PPOAgent, serial=True, steps=5000, out=tmp_path)
    assert policy.act(np.zeros(2)) == pytest.approx([0.5, 0.5], abs=0.1)
    assert matinee.evaluate(tmp_path).mean > -0.06
    assert history.summary["ratio error"] < 1e-4
    assert "undefined" not in json.loads((tmp_path / "summary.json").read_text())


@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_segments_carry_the_action_spaces_own_dtype_and_shape(kind):
    environment, space, agent = (
        Environment("Echo", {"kind": kind}, factory=ActionEchoEnv),
        ACTION_SPACES[kind],
        UniformAgent(),
    )
    job, store = Job(agent, DQNSettings(lanes=2), environment, *describe_environment(environment)), MemoryStore()
    store.create(job.layout, Status(), [])
    actor = job.build_actor(store, 0, 0)
    while not actor.segments_sent:
        actor.step()
    sampler = Sampler(SegmentReader(store, job.layout))
    sampler.refresh()
    batch = sampler.sample(200)
    assert (batch.actions.dtype, batch.actions.shape[1:]) == (space.dtype, space.shape)
    if kind == "Box":
        played = batch.actions.clip(space.low, space.high)
        assert abs(batch.actions).max() > 4
    else:
        played = batch.actions + getattr(space, "start", 0)
    assert np.array_equal(played.reshape(200, -1), batch.next_observations)


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        (np.zeros(3, int), "returned a ndarray, expected a Selection"),
        (Selection(np.zeros((3, 1), int)), r"shape \(3, 1\), expected \(3,\)"),
        (Selection(np.array([0, 2, 1])), r"actions \[0, 2, 1\], expected integers in range"),
        (Selection(np.zeros(3)), "expected integers"),
        (Selection(np.zeros(3, int)), r"extra 'value' has the shape None, expected \(3,\)"),
        (Selection(np.zeros(3, int), {"value": np.full(3, np.nan)}), "extra 'value' is NaN"),
    ],
)
def test_an_invalid_selection_ends_the_run_with_its_cause(tmp_path, selection, cause):
    class ConstantPolicy(BatchPolicy):
        def select_actions(self, observations, masks, state):
            return selection

    class ConstantAgent(DQNAgent):
        def get_data_spec(self, settings, task):
            return DataSpec(Transitions(), settings, {"value": ArraySpec()})

        def build_policy(self, network, settings, *, evaluation):
            return ConstantPolicy(network)

    with pytest.raises(matinee.RunError, match=cause):
        matinee.train("CartPole-v1", algo=ConstantAgent, out=tmp_path, **SMALL)


FROZEN_DATACLASS = dataclass(frozen=True)


def create_settings(annotations, decorate=FROZEN_DATACLASS, **defaults):
    return decorate(type("Settings", (DQNSettings,), {"__annotations__": annotations, **defaults}))


@pytest.mark.parametrize(
    ("base", "members", "cause"),
    [
        (Agent, {}, "settings_type must be a subclass"),
        (Agent, {"settings_type": DQNSettings}, "must define get_data_spec, build_network"),
        (DQNAgent, {"settings_type": create_settings({"a": int}, lambda cls: cls, a=1)}, "lacks the decorator"),
        (DQNAgent, {"settings_type": create_settings({"out": int}, out=1)}, "setting out has the name of"),
        (DQNAgent, {"settings_type": create_settings({"a": dict}, a=None)}, "Settings.a has the type"),
        (DQNAgent, {"get_defaults": lambda *_: {"gama": 1}}, "get_defaults returned an invalid value.*gamma"),
    ],
)
def test_an_incomplete_agent_is_refused_before_anything_is_written(tmp_path, base, members, cause):
    with pytest.raises(matinee.InputError, match=cause):
        matinee.train("CartPole-v1", algo=type("Mine", (base,), members), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("algo", "cause"),
    [
        ("reinforc", "Did you mean reinforce"),
        ("no_such_module:Agent", "cannot import no_such_module"),
        ("agents/mine.py:Agent", "without its path and .py"),
        ("user_agents:MemoryAgnet", "Did you mean MemoryAgent"),
        ("user_agents:PPOAgent", "needs a Box action space"),
    ],
)
def test_a_wrong_agent_name_is_refused_with_its_cause(call_cli, algo, cause):
    result = call_cli("train", "CartPole-v1", "--algo", algo)
    assert result.returncode == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("flag", "ours"),
    [
        ("--lr", "--learning-rate"), ("--batch-size", "--batch"), ("--num-envs", "--lanes"),
        ("--buffer-size", "--capacity"), ("--learning-starts", "--warmup"), ("--total-timesteps", "--steps"),
    ],
)  # fmt: skip
def test_another_librarys_name_is_refused_with_ours(call_cli, flag, ours):
    result = call_cli("train", "CartPole-v1", flag, 8)
    assert result.returncode == 2 and f"({ours})" in result.stderr
    with pytest.raises(matinee.InputError, match=rf"\({ours}\)"):
        matinee.train("CartPole-v1", **{flag[2:].replace("-", "_"): 8})


def test_another_built_in_agents_setting_is_checked_and_then_ignored_with_a_warning(tmp_path, caplog):
    with pytest.raises(matinee.InputError, match="batch must be at least 1"):
        matinee.train("CartPole-v1", algo="reinforce", batch=0)
    with caplog.at_level(logging.WARNING):
        matinee.train("CartPole-v1", algo="reinforce", batch=8, serial=True, steps=10, out=tmp_path)
    assert "--batch has no effect under reinforce" in caplog.text
    assert "batch" not in RunDirectory(tmp_path).read_settings()
