import json
import os
import resource

import pytest
import torch

CARTPOLE = ("train", "CartPole-v1")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("train", "PongNoFrameSkip-v4"), "Did you mean PongNoFrameskip-v4"),
        (("train", "nowhere:Thing-v0"), "cannot import nowhere"),
        (("train", "Pendulum-v1"), "continuous actions"),
        (("train", "ALE/Pong-v5", "--env-kwargs", '{"frame_skip": 2}'), "Did you mean frameskip"),
        ((*CARTPOLE, "--env-kwargs", '{"wind": 2}'), "wind"),
        ((*CARTPOLE, "--gama", "0.9"), "--gamma"),
        ((*CARTPOLE, "--gamma", "1.5"), "gamma must be at most 1"),
        ((*CARTPOLE, "--config", "missing.toml"), "cannot read missing.toml"),
        ((*CARTPOLE, "--preset", "nature", "--algo", "reinforce"), "preset must be one of fast for reinforce"),
        pytest.param(
            (*CARTPOLE, "--device", "cuda"), "finds no such GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
        (("eval", "."), "holds no run"),
        (("resume", "nothing"), "no run directory"),
    ],
)  # fmt: skip
def test_bad_input_exits_2_naming_the_cause_and_leaves_nothing(call_cli, tmp_path, arguments, cause):
    result = call_cli(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_without_redis_training_is_serial_and_actors_are_refused(call_cli, tmp_path):
    env_without_redis = os.environ | {"PATH": str(tmp_path)}
    refused = call_cli(*CARTPOLE, "--actors", 2, env=env_without_redis)
    assert refused.returncode == 2 and "apt install redis-server" in refused.stderr

    (tmp_path / "settings.toml").write_text("steps = 1\nseed = 7")
    arguments = (*CARTPOLE, "--config", "settings.toml", "--steps", "1.6e3", "--out", "run")
    result = call_cli(*arguments, env=env_without_redis)
    assert result.returncode == 0 and result.stderr.count("No redis-server") == 1
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["mode"], summary["steps"], summary["stopped_by"]) == ("serial", 1600, "steps")
    assert "seed = 7" in (tmp_path / "run/config.toml").read_text()

    again = call_cli(*arguments)
    assert again.returncode == 2 and "matinee resume run" in again.stderr


def test_help_imports_nothing_heavy(matinee_command):
    result = matinee_command("train", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--samples-per-step" in result.stdout and "tyro" in imported
    assert not imported & {"torch", "ray", "gymnasium", "scipy", "matplotlib"}


@pytest.mark.parametrize("flags", [("--hidden", 16384), ("--capacity", "1e8")])
def test_a_limit_on_address_space_gives_a_clear_error(matinee_command, flags):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9, 6 * 10**9))

    result = matinee_command(*CARTPOLE, "--serial", *flags, preexec_fn=limit_memory)
    assert result.returncode == 2 and flags[0] in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("text", ["a = " + "[" * 20_000, "a = " + "{b = " * 20_000, "a." * 20_000 + "b = 1"], ids=len)
def test_deep_nesting_in_an_mdp_file_is_refused(matinee_command, tmp_path, text):
    (tmp_path / "deep.toml").write_text(text)
    result = matinee_command("solve", "deep.toml")
    assert result.returncode == 2 and "more than 100 deep" in result.stderr
