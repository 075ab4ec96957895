import json
import time
from dataclasses import replace

import gymnasium
import pytest
from counting_env import create_counting_job

import matinee
from matinee import hardware
from matinee.results.runs import find_runs, group_runs
from matinee.run.preflight import plan as preflight
from matinee.run.preflight.probe import measure_costs
from matinee.run.storage.run_directory import RunDirectory


class SlowStepWrapper(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.05)
        return super().step(action)


@pytest.mark.parametrize("settings", [dict(masked=True), dict(algo="reinforce", horizon=2)])
def test_the_probe_times_each_part_on_the_cpu(settings):
    costs = measure_costs(create_counting_job(stacked=True, **settings), tries_gpu=False)
    assert min(costs.env_start, costs.env_step, costs.cpu_inference, costs.cpu_learning) > 0
    assert costs.gpu_inference is costs.gpu_learning is None


def test_a_slow_environment_gets_the_spare_cores_and_a_resume_measures_again(tmp_path, monkeypatch):
    def make_env():
        return SlowStepWrapper(gymnasium.make("CartPole-v1"))

    monkeypatch.setattr(hardware, "count_cores", lambda: 3)
    monkeypatch.setattr(preflight, "measure_costs", lambda *arguments: replace(measure_costs(*arguments), cores=3))
    directory = RunDirectory(tmp_path / "run")
    matinee.train(make_env, out=directory.path, steps=40, warmup=8, batch=8, lanes=1, segment_steps=4)
    config = directory.read_config()
    assert (config.actors, config.device, config.lanes) == (2, "cpu", 1)
    measured = json.loads((directory.path / "run.json").read_text())["automatic"]
    assert "actors" in measured and "lanes" not in measured
    (group,) = group_runs(find_runs([directory.path])[0])
    assert group.runs[0].configuration["actors"] == "auto"

    monkeypatch.setattr(hardware, "count_cores", lambda: 2)
    matinee.resume(directory.path, env=make_env, steps=48)
    assert (directory.read_config().actors, directory.read_config().device) == (1, "auto")
