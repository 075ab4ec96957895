import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch
from results.toys import QUICK, Bandit
from torch import nn

import matinee
from matinee.agents.dqn.algorithm import DQN


def test_train_returns_the_policy_that_load_gives_and_the_log(tmp_path):
    policy, history = matinee.train(lambda: Bandit(start=-1), out=tmp_path, **QUICK | {"steps": 2000})
    observation = np.array([0.5, 0.5])
    assert policy.act(observation) == 1
    assert (policy.q_values(observation) == matinee.load(tmp_path).q_values(observation)).all()
    assert history == [json.loads(line) for line in (tmp_path / "progress.jsonl").read_text().splitlines()]
    assert (history.folder, history.summary["stopped_by"]) == (tmp_path, "steps")


def test_training_is_reproducible_and_leaves_the_process_state_unchanged(tmp_path):
    def get_process_state():
        handlers = [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, torch.get_num_threads(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()

    before = get_process_state()
    first = matinee.train("CartPole-v1", out=tmp_path / "a", **QUICK).policy
    with ThreadPoolExecutor() as thread:
        second = thread.submit(matinee.train, "CartPole-v1", out=tmp_path / "b", **QUICK).result().policy
    assert first.network.to_bytes() == second.network.to_bytes() and get_process_state() == before


def test_a_users_module_is_copied_and_trained_and_must_be_given_again(tmp_path):
    module = nn.Sequential(nn.Linear(2, 8), nn.ReLU())
    weights = module[0].weight.clone()
    policy, _ = matinee.train(Bandit, out=tmp_path, network=module, **QUICK)
    assert module[0].weight.equal(weights) and not policy.network.torso[0].weight.equal(weights)
    assert matinee.resume(tmp_path, env=Bandit, network=module, steps=512).history[-1]["steps"] >= 512
    with pytest.raises(matinee.InputError, match="network="):
        matinee.load(tmp_path)
    with pytest.raises(matinee.InputError, match="network="):
        matinee.resume(tmp_path, env=Bandit)
    with pytest.raises(matinee.InputError, match="env="):
        matinee.evaluate(tmp_path, network=module)
    with pytest.raises(matinee.InputError, match="does not fit"):
        matinee.load(tmp_path, network=nn.Linear(2, 5))


class CallCountingDQN(DQN):
    def __init__(self, network, config):
        super().__init__(network, config)
        self.register_buffer("calls", torch.zeros(()))

    def loss(self, batch):
        self.calls += 1
        return super().loss(batch)._replace(gauge=self.calls.clone())


def test_a_users_algorithm_keeps_its_buffers_across_a_resume(tmp_path):
    first = matinee.train(Bandit, out=tmp_path, algorithm=CallCountingDQN, **QUICK).history[-1]
    with pytest.raises(matinee.InputError, match="algorithm="):
        matinee.resume(tmp_path, env=Bandit)
    second = matinee.resume(tmp_path, env=Bandit, algorithm=CallCountingDQN, steps=300).history[-1]
    assert first["updates"] < second["q_value"] <= second["updates"]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Bandit(), {}, "a function that makes an environment, not a Bandit"),
        (lambda: 3, {}, "not a gymnasium.Env"),
        (Bandit, {"gama": 1}, "Did you mean gamma"),
        (Bandit, {"network": nn.Linear(7, 3)}, r"floats of shape \('B', 2\)"),
        (Bandit, {"network": nn.Linear}, "torch.nn.Module"),
        (Bandit, {"algorithm": "dqn"}, "algo="),
        (lambda: gymnasium.make("Pendulum-v1"), {}, "continuous actions"),
    ],
)
def test_bad_arguments_are_refused_before_a_directory_is_made(tmp_path, env, options, message):
    with pytest.raises(matinee.InputError, match=message):
        matinee.train(env, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


SCRIPT = """
import gymnasium, matinee
from torch import nn
from results.toys import start_user_ray

class ScriptEnv(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None): return 0, {}
    def step(self, action): return 0, float(action), True, False, {}

class Torso(nn.Linear):
    pass

gymnasium.register("ScriptEnv-v0", "__main__:ScriptEnv")
policy, history = matinee.train("ScriptEnv-v0", steps=2000, network=Torso(1, 8))
print(history.summary["mode"], policy.act(0))
with start_user_ray():
    import ray
    reference = ray.put("still here")
    policy, history = matinee.train(lambda: ScriptEnv(), steps=2000)
    print(history.summary["mode"], policy.act(0), ray.get(reference))
"""


def test_classes_without_a_file_reach_the_actors_in_our_ray_and_then_in_the_users(tmp_path):
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "local 1\nlocal 1 still here\n", result.stderr
