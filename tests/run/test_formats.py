"""Run directories of released formats load completely. format_1/README.md says how they were written."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

import matinee
from matinee.run import commands
from matinee.run.storage.run_directory import RunDirectory

FORMAT_1 = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())
OBSERVATIONS = {
    "image_dqn": (np.arange(4 * 84 * 84) % 251).astype(np.uint8).reshape(4, 84, 84),
    "vector_dqn": [0.1, -0.2, 0.05, 0.3],
    "reinforce_soap": [0.1, -0.2, 0.05, 0.3],
    "q_learning": 14,
}


@pytest.fixture(autouse=True)
def fp32(monkeypatch):
    monkeypatch.setattr("matinee.hardware.has_native_bf16", lambda: False)


def assert_expected_state(path, name):
    expected, policy = EXPECTED[name], matinee.load(path)
    outputs = (policy.probabilities if name == "reinforce_soap" else policy.q_values)(OBSERVATIONS[name])
    assert outputs == pytest.approx(expected["outputs"], abs=1e-5)
    job, checkpoint = commands.reopen_run(path, commands.UserCode())
    algorithm, _ = job.override(device="cpu").build_algorithm(checkpoint.snapshot)
    state = algorithm.optimizer.state_dict() if name != "q_learning" else {}
    norms = {key: value.double().norm().item() for key, value in state.items()}
    assert norms == pytest.approx(expected["optimizer_norms"], rel=1e-6)
    assert (checkpoint.steps, checkpoint.snapshot.updates) == (expected["steps"], expected["updates"])


@pytest.mark.parametrize("name", EXPECTED)
def test_outputs_and_optimizer_state_are_the_same_before_and_after_a_migration(tmp_path, name):
    path = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    assert_expected_state(path, name)
    matinee.resume(path)  # Its budget is spent, so it only writes the current format.
    assert (RunDirectory(path).read_description().format, RunDirectory(path).read_description().changes) == (2, [])
    assert_expected_state(path, name)
    assert len(matinee.evaluate(path, episodes=1).returns) == 1


@pytest.mark.parametrize(
    ("name", "steps", "samples"), [("vector_dqn", 320, 4 * (320 - 128)), ("image_dqn", 160, 2 * 96)]
)
def test_a_resume_restores_the_replay(tmp_path, name, steps, samples):
    """Without it, a second warm-up would give no samples."""
    summary = matinee.resume(shutil.copytree(FORMAT_1 / name, tmp_path / name), steps=steps).history.summary
    assert (summary["steps"], summary["samples"]) == (steps, samples)


def test_a_game_keeps_the_fixed_frame_skip_that_it_was_trained_with():
    job, _ = commands.reopen_run(FORMAT_1 / "image_dqn", commands.UserCode())
    assert (job.config.env, job.environment.atari_options.frameskip) == ("Pong-v4", 4)


def test_a_report_includes_every_format_1_run(tmp_path):
    page = matinee.report(*(FORMAT_1 / name for name in EXPECTED), out=tmp_path).read_text()
    assert all(name in page for name in EXPECTED) and "left out" not in page


def test_optimizer_state_under_its_early_key_names_is_restored():
    job, checkpoint = commands.reopen_run(FORMAT_1 / "early_optimizer_keys", commands.UserCode())
    saved = safetensors.torch.load(checkpoint.snapshot.learner)
    first = job.build_algorithm(checkpoint.snapshot)[0].optimizer.moments[0]
    assert first.mean.any() and first.mean.equal(saved["optimizer.0.exp_avg"]) and first.count == 16
