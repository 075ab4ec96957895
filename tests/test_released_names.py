"""The names of release 0.1.0. Programs outside the project use them."""

import hashlib
import inspect
import pkgutil
import re
from contextlib import closing
from pathlib import Path

import pytest

import matinee
from matinee.agents import BUILT_IN_AGENTS, get_known_settings, load_agent
from matinee.metrics import MetricsSnapshot
from matinee.replay import Batch
from matinee.run.telemetry.prometheus import MetricsServer

SETTINGS = """
    env env_kwargs algo preset seed steps target_score max_minutes past_budget serial actors lanes redis ray device
    precision learner_threads metrics_host metrics_port checkpoint_seconds hang_seconds eval_seconds eval_episodes
    tensorboard trace gamma clip_rewards cut_at_lives segment_steps max_lag network hidden calibrate frame_changes
    optimizer learning_rate learning_rate_decay learning_rate_span adam_momentum optimizer_epsilon max_gradient_norm
    exploration epsilon_start epsilon_end epsilon_steps longest_repeat eval_epsilon capacity warmup batch
    samples_per_step n_step target_network target_period double dueling average_updates action_gap loss prioritized
    priority_alpha priority_beta returns discount_gradient horizon baseline value_weight standardize entropy_bonus
"""
CHOICES = {
    "device": "auto cpu cuda mps",
    "precision": "auto fp32 bf16",
    "network": "mlp small medium nature table custom",
    "optimizer": "adam soap rmsprop sgd",
    "exploration": "decay ladder",
    "loss": "huber squared",
    "returns": "to-go episode",
    "baseline": "none mean value",
}
FLAGS = {
    "train": "--config --out --continue",
    "resume": "--trust",
    "eval": "--episodes --seed --json --best --video --video-seconds --trust",
    "solve": "--gamma --theta --method --policy --in-place --trace --json --env-kwargs",
    "sweep": "--out --seeds --vary --variant --parallel --config",
    "report": "--out",
    "export": "--onnx --best",
}
PARAMETERS = {
    "matinee.train": "env out config network algorithm settings",
    "matinee.resume": "folder env network algorithm trust settings",
    "matinee.load": "folder best network seed",
    "matinee.evaluate": "folder episodes seed best video video_seconds env network trust",
    "matinee.sweep": "envs out seeds vary variants parallel config settings",
    "matinee.report": "folders out",
    "matinee.export": "folder onnx best network",
    "matinee.replay.attach": "folder redis n_step alpha seed",
    "matinee.planning.api.solve": "env gamma",
    "matinee.planning.api.policy_values": "env policy gamma",
    "matinee.planning.api.start_value": "env values",
}
CLASSES = """
    matinee:MatineeError matinee:InputError matinee:RunError matinee.config:Config matinee.policy.networks:DeepNetwork
    matinee.learner.algorithm:GradientAlgorithm matinee.learner.algorithm:Loss matinee.planning.mdp_env:MdpEnv
"""
METRICS = """
    steps_total frames_total updates_total samples_total episodes_total actor_restarts_total learner_restarts_total
    redis_restarts_total segments_skipped_total checkpoints_total checkpoint_failures_total score
    episode_length_steps loss q_value entropy epsilon learning_rate replay_transitions replay_bytes
    replay_age_seconds weights_version weights_lag_updates actors checkpoint_age_seconds redis_memory_bytes
    redis_memory_limit_bytes gpu_busy_ratio gpu_memory_bytes work_seconds_total wait_seconds_total bottleneck_info
"""
RECORD_KEYS = "seconds steps updates samples episodes score loss learning_rate episode_length_steps weights_lag_updates"
SUMMARY_KEYS = "mode stopped_by actor_restarts learner_restarts redis_restarts snapshot_seconds saving_cpu_seconds"
FILES = """
    config.toml run.json progress.jsonl summary.json replay/*.segments checkpoints/*/network.safetensors
    checkpoints/*/learner.safetensors checkpoints/*/state.json
"""
EXAMPLE_DIGESTS = {
    "new_algorithm.py": "eb501527d27456d2",
    "own_environment.py": "94d22853656526b2",
    "own_network.py": "340da41930afb2b3",
    "play_onnx.py": "303e7556feeb797e",
    "read_replay.py": "d9208b2a9a4b2c8b",
}


def test_settings_and_their_choices():
    agents = list(map(load_agent, ["dqn", "reinforce", "q-learning"]))
    assert set(SETTINGS.split()) <= get_known_settings().keys()
    assert {"fast", "nature", "apex"} <= set(BUILT_IN_AGENTS["dqn"].presets)
    for name, choices in CHOICES.items():
        current = {choice for agent in agents for choice in get_known_settings(agent)[name].choices}
        assert set(choices.split()) <= current, name


@pytest.mark.parametrize("command", FLAGS)
def test_commands_and_flags(call_cli, command):
    settings = [
        f"--{name.replace('_', '-')}" for name in SETTINGS.split()[1:] if command in ("train", "resume", "sweep")
    ]
    assert {*FLAGS[command].split(), *settings} <= set(re.findall(r"--[a-z-]+", call_cli(command, "--help").stdout))


def test_python_names_and_keywords():
    for name, parameters in PARAMETERS.items():
        current = inspect.signature(pkgutil.resolve_name(":".join(name.rsplit(".", 1)))).parameters
        assert [parameter for parameter in current if parameter in parameters.split()] == parameters.split(), name
    assert all(inspect.isclass(pkgutil.resolve_name(name)) for name in CLASSES.split())
    assert Batch._fields[:5] == ("observations", "actions", "rewards", "next_observations", "discounts")


def test_files_keys_metrics_and_attributes_of_results(tmp_path):
    agent_metrics = {}
    for algo, names in (("reinforce", "entropy"), ("dqn", "q_value epsilon")):
        policy, history = matinee.train("CartPole-v1", algo=algo, serial=True, steps=1600, out=tmp_path / algo)
        assert set(f"{RECORD_KEYS} {names}".split()) <= history[-1].keys()
        assert set(f"{RECORD_KEYS} {names} {SUMMARY_KEYS}".split()) <= history.summary.keys()
        agent_metrics |= {name: history[-1][name] for name in (*names.split(), "loss", "learning_rate")}
    assert [pattern for pattern in FILES.split() if not any(history.folder.glob(pattern))] == []
    assert {"act", "q_values", "probabilities", "epsilon"} <= set(dir(policy))
    evaluation, keys = (
        matinee.evaluate(history.folder, episodes=1),
        {"mean", "std", "returns", "lengths", "capped", "protocol"},
    )
    assert keys <= evaluation.to_json().keys() and keys <= set(dir(evaluation))
    optional = dict.fromkeys(["score", "episode_length_steps", "redis_memory_bytes", "redis_memory_limit_bytes"], 1)
    seconds = dict.fromkeys(["work_seconds", "wait_seconds"], {"actor": 1})  # noqa: RUF024
    with closing(MetricsServer("127.0.0.1", 0)) as server:
        server.publish(MetricsSnapshot(agent_metrics=agent_metrics, **optional, **seconds))
        served = {sample.name for family in server.collect() for sample in family.samples}
    assert {f"matinee_{name}" for name in METRICS.split()} <= served


@pytest.mark.parametrize("name", EXAMPLE_DIGESTS)
def test_the_examples_that_test_examples_runs_are_the_released_ones(name):
    digest = hashlib.sha256((Path(__file__).parent.parent / "examples" / name).read_bytes()).hexdigest()
    assert digest.startswith(EXAMPLE_DIGESTS[name]), "keep the released version under tests/, and run it too"
