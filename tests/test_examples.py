import re
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from results.toys import QUICK

import matinee
from benchmarks.live_run import wait_for
from matinee.run.storage.run_directory import RunDirectory

EXAMPLES = Path(__file__).parent.parent / "examples"
RANDOM_CARTPOLE_SCORE = 22
FREEWAY_UP, FREEWAY_DOWN = 1, 2


def run_example(name, *arguments, cwd, python_flags=()):
    command = [sys.executable, *python_flags, EXAMPLES / name, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def call_example(tmp_path, monkeypatch, capfd):
    """Return a function that runs an example as `__main__` in this process, which has already imported torch."""
    monkeypatch.chdir(tmp_path)

    def call_main(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return subprocess.CompletedProcess(name, 0, *capfd.readouterr())

    return call_main


def parse_score(result):
    return float(re.search(r"score (\S+) ±", result.stdout)[1])


def test_own_environment_learns_the_winning_strategy(call_example):
    result = call_example("own_environment.py")
    assert "takes [1, 2, 3]" in result.stdout and parse_score(result) == 1


def test_own_network_learns_cartpole(call_example):
    assert parse_score(call_example("own_network.py")) > 3 * RANDOM_CARTPOLE_SCORE


def test_new_algorithm_learns_cartpole_in_local_mode(tmp_path):
    result = run_example("new_algorithm.py", cwd=tmp_path)
    assert "local mode" in result.stderr and parse_score(result) > 3 * RANDOM_CARTPOLE_SCORE


def test_boltzmann_agent_learns_cartpole_through_ray_and_is_swept_over_its_own_setting(tmp_path):
    flags = ["--algo", "examples.boltzmann_agent:BoltzmannAgent", "--seeds=1", "--variant", "temperature=0.3"]
    flags += ["--variant", "temperature=1000", "serial=true", "samples-per-step=1"]
    command = [sys.executable, "-m", "matinee", "sweep", "CartPole-v1", *flags, "--steps=20000", "--parallel=2"]
    subprocess.run([*command, "--out", tmp_path], cwd=EXAMPLES.parent, check=True)
    cold, hot = (RunDirectory(next(tmp_path.glob(f"*/*temperature={value}/seed-0"))) for value in (0.3, 1000.0))
    assert cold.read_summary()["mode"] == "local" and cold.read_summary()["return_std"] > 0
    assert cold.read_summary()["score"] > 3 * RANDOM_CARTPOLE_SCORE > 1.5 * hot.read_summary()["score"]
    assert len((EXAMPLES / "boltzmann_agent.py").read_text().splitlines()) <= 100


def test_read_replay_samples_a_live_run_without_torch_or_ray(tmp_path):
    command = [sys.executable, "-m", "matinee", "train", "CartPole-v1", "--out", "live", "--max-minutes", "4"]
    with subprocess.Popen(command, cwd=tmp_path) as run:
        try:
            wait_for(lambda: (tmp_path / "live/progress.jsonl").exists() or run.poll() is not None, "the first record")
            assert run.poll() is None
            result = run_example("read_replay.py", "live", cwd=tmp_path, python_flags=["-X", "importtime"])
        finally:
            run.terminate()
    assert "(1000, 4)" in result.stdout and "mean reward 1.000" in result.stdout
    assert not re.search(r"\| +(torch|ray)$", result.stderr, re.MULTILINE)


def play_onnx(directory, game, episodes):
    model = matinee.export(directory, directory / "policy.onnx")
    result = run_example("play_onnx.py", model, game, "--episodes", episodes, cwd=directory)
    return parse_score(result)


def test_play_onnx_plays_the_exported_policy(tmp_path):
    """Freeway rewards only moving up, so the score shows whose actions were played."""
    policy, _ = matinee.train("FreewayNoFrameskip-v4", out=tmp_path, **QUICK)
    directory, scores = RunDirectory(tmp_path), []
    saved = directory.read_checkpoint()
    for action in (FREEWAY_UP, FREEWAY_DOWN):
        policy.network.head.bias.data[1:] = 100 * (torch.arange(3) == action)
        directory.checkpoints.write(replace(saved, policy=policy.network.to_bytes()))
        scores.append(play_onnx(tmp_path, "FreewayNoFrameskip-v4", 1))
    assert scores[0] > 15 and scores[1] == 0


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_every_example_is_listed_and_has_a_test(name):
    assert f"({name}.py)" in (EXAMPLES / "README.md").read_text()
    assert any(test_name.startswith(f"test_{name}_") for test_name in globals())


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_trained_pong_agent_scores_in_onnxruntime_as_in_eval(tmp_path):
    matinee.train("PongNoFrameskip-v4", out=tmp_path, target_score=18, max_minutes=20)
    eval_score = matinee.evaluate(tmp_path, episodes=20).mean
    assert eval_score > 15 and play_onnx(tmp_path, "PongNoFrameskip-v4", 20) == pytest.approx(eval_score, abs=3)
