"""A score is what the saved policy scores."""

import json
import statistics

import gymnasium
import numpy as np
import pytest
from probe_envs import Geometric
from results.toys import QUICK, QUICK_TABULAR, FadeInEnv
from run.harness import find_free_port

import matinee
from matinee.actors.environments import Environment, describe_environment
from matinee.agents import load_agent
from matinee.replay.memory_store import MemoryStore
from matinee.replay.store import Status
from matinee.run.evaluation.target import TargetTest
from matinee.run.job import Job
from matinee.run.preflight.resolution import Machine, resolve_config
from matinee.run.storage.run_directory import RunDirectory


def collect_training_scores(seed, steps, **settings):
    """Episode scores of an actor without a learner. For every policy: mean 20, standard deviation 19.5."""
    environment = Environment("Geometric", factory=Geometric)
    spaces, task = describe_environment(environment)
    config = resolve_config(settings | {"serial": True, "seed": seed, "hidden": 1}, task, Machine())
    job, store = Job(load_agent(config.algo), config, environment, spaces), MemoryStore()
    store.create(job.layout, Status(limit=steps), [])
    store.set(job.build_algorithm()[0].network.to_bytes(), version=0)
    actor = job.build_actor(store, 0, 0)
    while actor.step():
        pass
    return [episode.score for episode in store.get_recent_episodes()]


@pytest.mark.parametrize(
    "settings", [dict(algo="reinforce", horizon=0), dict(algo="dqn")], ids=["rounds", "continuous"]
)
@pytest.mark.parametrize(("env_count", "seed_count"), [(1, 40), (16, 25), (128, 6)])
def test_the_training_score_is_not_biased_by_episode_length(settings, env_count, seed_count):
    windows = [
        collect_training_scores(seed, max(600, 200 * env_count), lanes=env_count, **settings)
        for seed in range(seed_count)
    ]
    standard_error = 19.5 / sum(map(len, windows)) ** 0.5
    assert statistics.fmean(map(statistics.fmean, windows)) == pytest.approx(20, abs=2.5 * standard_error)


def test_there_is_no_training_score_while_only_the_shortest_episodes_have_ended():
    assert collect_training_scores(0, 128 * 10, lanes=128) == []


def test_the_first_episodes_to_end_do_not_reach_a_target(tmp_path):
    settings = dict(env_kwargs={"reward": -1, "mean_length": 200}, lanes=128, target_score=-50, steps=30_000)
    summary = matinee.train(Geometric, out=tmp_path, serial=True, samples_per_step=0.1, **settings).history.summary
    assert summary["stopped_by"] == "steps" and summary["eval_score"] < -50


@pytest.mark.parametrize(
    ("win_rate", "expected_pass_counts"), [(0.65, range(2)), (0.7, range(30)), (0.74, range(60, 201))]
)
def test_the_sequential_test_is_not_passed_by_chance(win_rate, expected_pass_counts):
    random, test, pass_count = np.random.default_rng(0), TargetTest(0.7, 0, z=1.96, step_budget=75_000), 0
    for _ in range(200):
        scores, totals = (random.random(5000) < win_rate).astype(float), [2, 6, 16]
        while (verdict := test.decide(scores[: totals[0]], 45 * totals[0])) is None:
            totals = totals[1:] or [int(1.5 * totals[0])]
        pass_count += verdict
    assert pass_count in expected_pass_counts


def compute_win_rate(policy):
    """The exact probability of reaching the goal within FrozenLake's 100 steps."""
    env = gymnasium.make("FrozenLake-v1").unwrapped
    values = np.zeros(16)
    for _ in range(100):
        values = np.array(
            [
                sum(p * (r + (not terminated) * values[s2]) for p, s2, r, terminated in env.P[s][policy.act(s)])
                for s in range(16)
            ]
        )
    return values[0]


@pytest.mark.parametrize("seed_count", [1, pytest.param(20, marks=[pytest.mark.slow, pytest.mark.timeout(1500)])])
def test_frozen_lake_stops_with_a_policy_that_reaches_the_target(tmp_path, seed_count):
    settings = dict(algo="q-learning", serial=True, target_score=0.7, steps=1_000_000)
    results = [
        matinee.train("FrozenLake-v1", out=tmp_path / str(seed), seed=seed, **settings) for seed in range(seed_count)
    ]
    rates = [compute_win_rate(policy) for policy, history in results if history.summary["stopped_by"] == "target_score"]
    print(rates, [history.summary["steps"] for _, history in results])
    assert len(rates) >= 0.9 * seed_count and sum(rate < 0.65 for rate in rates) <= seed_count // 20


@pytest.mark.parametrize("serial", [True, False], ids=["serial", "local"])
def test_the_saved_policy_is_the_one_that_passed_and_a_resume_keeps_it(tmp_path, serial):
    settings = dict(algo="reinforce", lanes=32, target_score=150, serial=serial)
    summary = matinee.train("CartPole-v1", out=tmp_path, **settings).history.summary
    directory = RunDirectory(tmp_path)
    (record,) = directory.read_records("evaluations.jsonl")
    assert (summary["stopped_by"], summary["eval_score"]) == ("target_score", record["mean"])
    assert record["mean"] >= 150 and len(record["returns"]) >= 16
    assert matinee.evaluate(tmp_path, episodes=100).mean > 140
    saved = directory.read_checkpoint()
    assert saved.policy != saved.snapshot.network and matinee.load(tmp_path).network.to_bytes() == saved.policy
    again = matinee.resume(tmp_path, serial=True).history.summary
    assert (again["steps"], again["eval_score"]) == (summary["steps"], summary["eval_score"])
    matinee.resume(tmp_path, steps=1)
    assert (directory.read_checkpoint().policy, directory.read_checkpoint().snapshot) == (saved.policy, saved.snapshot)


@pytest.mark.parametrize("serial", [True, False], ids=["serial", "local"])
def test_an_environment_that_holds_a_port_is_trained_and_tested_with_one_instance(tmp_path, serial):
    settings = dict(
        env_kwargs={"port": find_free_port()}, algo="reinforce", target_score=10, serial=serial, max_minutes=2
    )
    summary = matinee.train("probe_envs:HoldsPort-v0", out=tmp_path, **settings).history.summary
    assert (summary["stopped_by"], summary["actor_restarts"]) == ("target_score", 0)
    assert (RunDirectory(tmp_path).read_config().actors, RunDirectory(tmp_path).read_config().lanes) == (1, 1)


def test_a_run_logs_that_it_continues_past_its_budget(tmp_path, caplog):
    matinee.train(
        FadeInEnv, out=tmp_path, **QUICK | dict(target_score=12, past_budget=True, steps=2000, max_minutes=0.1)
    )
    notices = [message for message in caplog.messages if "The run goes on" in message]
    assert notices and "the budget was 2,000" in notices[0] and "no longer rises" in notices[0]


def test_the_final_checkpoint_is_evaluated_and_may_be_the_best(tmp_path):
    summary = matinee.train(FadeInEnv, out=tmp_path / "a", eval_seconds=1000, **QUICK).history.summary
    assert (
        summary["eval_score"] == 11
        and RunDirectory(tmp_path / "a").read_checkpoint(best=True).steps == summary["steps"]
    )
    matinee.train(FadeInEnv, out=tmp_path / "b", **QUICK)
    assert json.loads((tmp_path / "b/summary.json").read_text())["eval_score"] is None


def test_an_evaluation_has_the_environments_own_time_limit(tmp_path):
    def make_env():
        return gymnasium.wrappers.TimeLimit(FadeInEnv(length=-1), 30_000)

    matinee.train(make_env, out=tmp_path / "factory", **QUICK_TABULAR)
    result = matinee.evaluate(tmp_path / "factory", env=make_env, episodes=1)
    assert (result.returns, result.protocol["step_cap"]) == ([30_000], 30_000)
    (tmp_path / "loop.toml").write_text('time_limit = 7\ntransitions = [["a", "stay", "a", 1, 1]]')
    matinee.train(str(tmp_path / "loop.toml"), out=tmp_path / "mdp", **QUICK)
    result = matinee.evaluate(tmp_path / "mdp", episodes=1)
    assert (result.returns, result.protocol["step_cap"]) == ([7], 7)


def test_the_protocol_names_the_environment_that_was_played(tmp_path):
    matinee.train("CartPole-v1", out=tmp_path, **QUICK)
    protocol = matinee.evaluate(tmp_path, env="CartPole-v0", episodes=1).protocol
    assert (protocol["env"], protocol["step_cap"]) == ("CartPole-v0", 200)
