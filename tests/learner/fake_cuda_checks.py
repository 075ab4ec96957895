"""Updates and inference on fake CUDA tensors, which raise on a read of a value and on an operand from the host.

Autograd's engine needs a driver, so gradients are placeholders here. test_devices.py runs backward passes on `meta`.
"""

import pytest
import torch
from counting_env import SMALL_BTR, create_counting_job, open_store, play_segments
from recorded_graphs import HostTensors, NoGraphs, open_gpu_dataset
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from matinee.agents.dqn.algorithm import DQN
from matinee.learner.algorithm import Loss
from matinee.learner.devices import move_batch
from matinee.learner.learner import create_update
from matinee.learner.warm_up import create_example_batch

pytestmark = pytest.mark.filterwarnings("ignore:CUDA is not available")
CUDA = torch.device("cuda", 0)
AGENTS = {
    "vector dqn": dict(double=True, dueling=True, masked=True, action_gap=0.5, average_updates=8, max_gradient_norm=1),
    "image dqn": dict(stacked=True, frame_changes=True, prioritized=True),
    "apex": dict(stacked=True, network="nature", optimizer="rmsprop", prioritized=True),
    "btr": dict(SMALL_BTR, stacked=True, masked=True),
    "reinforce": dict(algo="reinforce", stacked=True, masked=True, optimizer="soap", horizon=2),
    "reinforce on episodes": dict(algo="reinforce", returns="episode", baseline="mean"),
    "extras": dict(algo="user_agents:MemoryAgent", masked=True, prioritized=True),
}


@pytest.fixture
def move_to_fake_cuda(monkeypatch):
    """Enters the fake mode, and returns the network with fake CUDA tensors."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def move_network(network):
        def set_placeholder_gradients(loss):
            assert loss.is_cuda and loss.requires_grad
            for parameter in network.parameters():
                parameter.grad = torch.empty_like(parameter)

        monkeypatch.setattr(torch.Tensor, "backward", set_placeholder_gradients)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        mode.__enter__()
        for module in network.modules():
            for name, buffer in module._buffers.items():
                module._buffers[name] = mode.from_tensor(buffer).to(CUDA)
            for name, parameter in module._parameters.items():
                module._parameters[name] = torch.nn.Parameter(mode.from_tensor(parameter.detach()).to(CUDA))
        return network

    yield move_network
    mode.__exit__(None, None, None)


@pytest.mark.parametrize("settings", AGENTS.values(), ids=AGENTS)
def test_an_update_and_inference_use_only_the_device(move_to_fake_cuda, settings):
    job = create_counting_job(**settings)
    store, has_replay = open_store(job), bool(job.data_spec.replay)
    if has_replay:
        play_segments(job.build_actor(store, 0, 0), 4)
    network = move_to_fake_cuda(job.build_network())
    algorithm = job.agent.build_algorithm(network, job.config)
    algorithm.optimizer._fused = False  # The fused step has no fake kernel.
    batch = move_batch(create_example_batch(job.data_spec, job.spaces, 8), CUDA)
    if has_replay:
        update = create_update(
            algorithm, open_gpu_dataset(job.data_spec, store, algorithm, is_on_device=True), NoGraphs()
        )
    with HostTensors() as host:
        algorithm.set_learning_rate(0.1)
        update() if has_replay else algorithm.run_update(batch)
        algorithm.after_update(0)
        with torch.no_grad():
            outputs = network.freeze()(batch.observations)
    assert host.operators == []
    assert [loss.device for loss in algorithm.metric_totals.get_losses()] == [CUDA]
    assert (outputs.device, outputs.shape) == (CUDA, (8, 4))


@pytest.mark.parametrize(
    ("transform", "error"),
    [(lambda x: x * x.max().item(), DataDependentOutputException), (lambda x: x * torch.ones(8), RuntimeError)],
    ids=["host synchronization", "host operand"],
)
def test_a_loss_that_uses_the_host_is_detected(move_to_fake_cuda, transform, error):
    job = create_counting_job()
    dqn = DQN(move_to_fake_cuda(job.build_network()), job.config)
    batch = move_batch(create_example_batch(job.data_spec, job.spaces, 8), CUDA)
    with pytest.raises(error):
        dqn.run_update(batch._replace(rewards=transform(batch.rewards)))


def test_gradient_clipping_works_on_mps():
    job = create_counting_job(max_gradient_norm=1.0)
    dqn, _ = job.build_algorithm()
    with FakeTensorMode():
        weight = torch.nn.Parameter(torch.empty(2, device="mps"))
        dqn.device, dqn._trained_parameters, dqn._optimizers = weight.device, [weight], []
        one = torch.ones((), device="mps")
        one.backward = lambda: setattr(weight, "grad", torch.ones_like(weight))
        dqn.loss = lambda batch: Loss(one, one)
        dqn.update(None)
    assert weight.grad.device.type == "mps"
