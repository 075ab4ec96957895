"""Stable-Baselines3 as its Atari example has it: python run_sb3.py WORKLOAD SECONDS [DEVICE]"""

import sys
from typing import Any

import gymnasium
import workloads
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack

workload, timer = workloads.WORKLOADS[sys.argv[1]], workloads.ThroughputTimer(float(sys.argv[2]))


class Torso(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, workload.hidden)
        self.layers = workload.build_torso()

    def forward(self, observations: Any) -> Any:
        return self.layers(observations)


if workload.convolutions:
    policy, env = "CnnPolicy", VecFrameStack(make_atari_env(workload.env), 4)
    network = {"features_extractor_class": Torso}
else:
    policy, env, network = "MlpPolicy", workload.env, {}
model = DQN(
    policy, env, workloads.LEARNING_RATE, workloads.CAPACITY, workloads.WARMUP, workloads.BATCH, gamma=workloads.GAMMA,
    train_freq=workloads.STEPS_PER_UPDATE,
    target_update_interval=workloads.TARGET_UPDATES * workloads.STEPS_PER_UPDATE,
    exploration_initial_eps=workloads.EPSILON, exploration_final_eps=workloads.EPSILON,
    device=(*sys.argv[3:], "cpu")[0],
    policy_kwargs=network | {"net_arch": [] if workload.convolutions else [workload.hidden] * 2},
)  # fmt: skip
model.learn(10**9, lambda *_: not timer.is_finished(model.num_timesteps))
