"""Tianshou's collector and update, alternating: python run_tianshou.py WORKLOAD SECONDS"""

import itertools
import sys
from typing import Any

import torch
import workloads
from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step

workload, timer = workloads.WORKLOADS[sys.argv[1]], workloads.ThroughputTimer(float(sys.argv[2]))
action_space = workload.make_env().action_space


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = workload.build_network(int(action_space.n))

    def forward(self, observations: Any, state: Any = None, info: Any = None) -> tuple[torch.Tensor, Any]:
        return self.layers(torch.as_tensor(observations) / (255 if workload.convolutions else 1)), state


policy = DiscreteQLearningPolicy(model=Network(), action_space=action_space, eps_training=workloads.EPSILON)
algorithm = DQN(
    policy=policy, optim=AdamOptimizerFactory(lr=workloads.LEARNING_RATE), gamma=workloads.GAMMA, is_double=False,
    target_update_freq=workloads.TARGET_UPDATES,
)  # fmt: skip
by_frame = {"ignore_obs_next": True, "save_only_last_obs": True, "stack_num": 4} if workload.convolutions else {}
replay = VectorReplayBuffer(workloads.CAPACITY, workloads.STEPS_PER_UPDATE, **by_frame)
collector = Collector(algorithm, DummyVectorEnv([workload.make_env] * workloads.STEPS_PER_UPDATE), replay, True)
collector.collect(workloads.WARMUP, random=True, reset_before_collect=True)
with policy_within_training_step(policy):
    for steps in itertools.count(workloads.WARMUP, workloads.STEPS_PER_UPDATE):
        collector.collect(workloads.STEPS_PER_UPDATE)
        algorithm.update(replay, workloads.BATCH)
        if timer.is_finished(steps):
            break
