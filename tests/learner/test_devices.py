import numpy as np
import pytest
import torch
from counting_env import SMALL_BTR, create_counting_job, open_store, play_segments
from recorded_graphs import HostTensors, NoGraphs, open_gpu_dataset

from matinee import hardware
from matinee.agents.dqn.algorithm import DQN
from matinee.errors import InputError
from matinee.learner.devices import choose_device, fits_on_device, start_download, to_device
from matinee.learner.learner import create_update
from matinee.replay.segment import Layout

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "settings",
    [
        dict(optimizer="sgd", target_network=False, loss="squared"),
        dict(stacked=True, network="nature", optimizer="rmsprop"),
        dict(SMALL_BTR, stacked=True, masked=True),
        dict(
            stacked=True, masked=True, prioritized=True, double=True, dueling=True, action_gap=0.5, max_gradient_norm=1
        ),
    ],
)
def test_insertion_sampling_and_updates_never_synchronize_with_the_device(settings):
    """Tensors on the meta device have no values, so anything that reads one raises."""
    job = create_counting_job(**settings)
    store = open_store(job)
    play_segments(job.build_actor(store, 0, 0), 10)
    dqn = DQN(job.build_network("meta"), job.config)
    update = create_update(dqn, open_gpu_dataset(job.data_spec, store, dqn, is_on_device=True), NoGraphs())
    with HostTensors() as host:
        update()
        update()
        dqn.run_periodic_updates(0)
        dqn.after_update(0)
    assert host.operators == []
    assert all(parameter.grad.is_meta for parameter in dqn.network.parameters())


@pytest.mark.parametrize(
    "has_gpu, prefers_gpu, expected", [(True, True, "cuda"), (True, False, "cpu"), (False, True, "cpu")]
)
def test_auto_selects_a_gpu_only_if_it_is_available_and_preferred(monkeypatch, has_gpu, prefers_gpu, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert choose_device("auto", prefers_gpu).type == expected


def test_a_gpu_that_runs_no_kernel_is_not_used_and_the_cause_is_reported(monkeypatch, caplog):
    def raise_kernel_error(size, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(hardware, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    assert choose_device("auto", True) == CPU and "no kernel image" in caplog.text
    with pytest.raises(InputError, match=r"--device cuda: .*no kernel image"):
        choose_device("cuda")


def test_requesting_an_unavailable_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="--device cuda"):
        choose_device("cuda", True)


@pytest.mark.parametrize("free_bytes, fits", [(80e9, True), (12e9, False)])
def test_a_million_atari_frames_stay_on_a_gpu_only_with_enough_free_memory(monkeypatch, free_bytes, fits):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 80e9))
    layout = Layout((84, 84), "uint8", 4, 6, 1_000_000)
    assert (fits_on_device(torch.device("cuda"), layout), fits_on_device(CPU, layout)) == (fits, False)


def test_a_download_holds_the_values_at_its_start():
    weights = torch.ones(3, requires_grad=True)
    finish_download = start_download({"weights": weights}, CPU)
    weights.data.zero_()
    assert finish_download()["weights"].tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("error")
def test_a_read_only_array_is_copied_to_the_device():
    host = np.frombuffer(b"\x01\x02", np.uint8)
    assert to_device(host, CPU).add_(1).tolist() == [2, 3] and host.tolist() == [1, 2]


def test_an_algorithms_own_modules_and_buffers_are_moved_to_the_networks_device():
    class AuxiliaryStateDQN(DQN):
        def __init__(self, network, config):
            super().__init__(network, config)
            self.auxiliary = torch.nn.Linear(1, 1)
            self.register_buffer("beta", torch.zeros(()))

    job = create_counting_job()
    algorithm = AuxiliaryStateDQN(job.build_network("meta"), job.config)
    assert algorithm.auxiliary.weight.is_meta and algorithm.beta.is_meta
    assert algorithm.own_optimizer.moments[0].mean.is_meta
