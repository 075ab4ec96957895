"""RLlib's DQN in one process. Its own model has no LayerNorm: python run_rllib.py WORKLOAD SECONDS"""

import os
import secrets
import sys
from unittest import mock

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))

import gymnasium
import numpy as np
import ray
import workloads
from ray._private.node import Node
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune.registry import register_env

workload, timer = workloads.WORKLOADS[sys.argv[1]], workloads.ThroughputTimer(float(sys.argv[2]))


def make_env(_: object) -> gymnasium.Env:
    if not workload.convolutions:
        return workload.make_env()
    scaled = gymnasium.spaces.Box(0, 1, (84, 84, 4))
    return gymnasium.wrappers.TransformObservation(
        workload.make_env(), lambda stack: np.moveaxis(stack, 0, -1) / np.float32(255), scaled
    )


# The dashboard would ask cloud metadata addresses where it is.
with mock.patch.object(Node, "start_api_server"):
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
register_env("work", make_env)
if workload.convolutions:
    filters = [[*layer, "valid"] for layer in workload.convolutions]
    model = DefaultModelConfig(conv_filters=filters, head_fcnet_hiddens=[workload.hidden])
else:
    model = DefaultModelConfig(fcnet_hiddens=[workload.hidden] * 2, fcnet_activation="relu", head_fcnet_hiddens=[])
algorithm = (
    DQNConfig()
    .environment("work")
    .env_runners(rollout_fragment_length=workloads.STEPS_PER_UPDATE)
    .rl_module(model_config=model)
    .training(
        lr=workloads.LEARNING_RATE, gamma=workloads.GAMMA, train_batch_size_per_learner=workloads.BATCH, double_q=False,
        dueling=False, epsilon=[(0, workloads.EPSILON), (1, workloads.EPSILON)],
        num_steps_sampled_before_learning_starts=workloads.WARMUP,
        target_network_update_freq=workloads.TARGET_UPDATES * workloads.STEPS_PER_UPDATE,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": workloads.CAPACITY},
    )
    .reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0)
    .build_algo()
)  # fmt: skip
while not timer.is_finished(algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]):
    pass
