"""Only the updates, in plain but tuned torch, on one batch: python run_bare.py WORKLOAD SECONDS fp32|bf16"""

import copy
import itertools
import sys

import torch
import workloads
from torch import nn

workload, timer = workloads.WORKLOADS[sys.argv[1]], workloads.ThroughputTimer(float(sys.argv[2]))
torch.set_flush_denormal(True)
network = workload.build_network(6 if workload.convolutions else 2).to(memory_format=torch.channels_last)
if workload.convolutions:
    observations = torch.randint(256, (workloads.BATCH, 4, 84, 84), dtype=torch.uint8).to(
        memory_format=torch.channels_last
    )
else:
    torch.set_num_threads(1)
    observations = torch.rand(workloads.BATCH, 4)
target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), workloads.LEARNING_RATE, fused=True)
actions, rewards = torch.randint(2, (workloads.BATCH, 1)), torch.rand(workloads.BATCH)

for steps in itertools.count(workloads.WARMUP, workloads.STEPS_PER_UPDATE):
    with torch.autocast("cpu", torch.bfloat16, enabled=sys.argv[3] == "bf16" and bool(workload.convolutions)):
        with torch.no_grad():
            td_target = rewards + workloads.GAMMA * target(observations / 255).amax(1)
        loss = nn.functional.huber_loss(network(observations / 255).gather(1, actions)[:, 0].float(), td_target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if timer.is_finished(steps):
        break
