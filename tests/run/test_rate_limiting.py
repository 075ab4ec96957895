"""Local runs hold samples_per_step, on any number of CPUs."""

import os
import subprocess
import sys

import pytest
from run.harness import start_training

SCRIPT = """
import gymnasium, matinee
from gymnasium.envs.classic_control import CartPoleEnv

class Short(CartPoleEnv):
    def step(self, action):
        observation, *_ = super().step(action)
        return observation, 7.0, True, False, {}

gymnasium.register("Short-v0", Short)
summary = matinee.train("Short-v0", steps=6000, warmup=500, samples_per_step=3, hidden=16).history.summary
print(summary["mode"], summary["score"], summary["samples"] / (summary["steps"] - 500))
"""


def test_one_actor_plays_a_scripts_own_environment_at_the_set_samples_per_step(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    mode, score, samples_per_step = result.stdout.split()
    assert (mode, float(score)) == ("local", 7)
    assert float(samples_per_step) == pytest.approx(3, rel=0.05)


@pytest.mark.slow
def test_eight_actors_on_one_cpu_start_and_keep_the_samples_per_step(tmp_path):
    one_cpu = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))
    with start_training(tmp_path / "run", "--actors", 8, "--samples-per-step", 8, prefix=one_cpu) as run:
        run.wait_for(lambda: run.read_metric("actors") == 8)
        # Enough that the 8 x 3 segments of 64 steps in flight are under 5%.
        run.wait_for(lambda: run.read_metric("steps_total") > 40_000)
        assert run.read_metric("samples_total") / (run.read_metric("steps_total") - 200) == pytest.approx(8, rel=0.05)
        assert run.read_metric("actor_restarts_total") == 0
