"""Tests that need a GPU. `make bench-gpu` runs them."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from counting_env import SMALL_BTR, assert_true_transitions, create_counting_job, open_store, play_segments
from recorded_graphs import get_captured_update
from user_agents import MemoryDQN

import matinee
from matinee.agents.dqn.algorithm import DQN
from matinee.errors import RunError
from matinee.learner import learner as learner_module
from matinee.learner.devices import DeviceArrays, start_download, wrap_device_errors
from matinee.learner.learner import create_update, open_dataset
from matinee.policy.graphs import CudaGraphs
from matinee.replay.reader import SegmentReader
from matinee.replay.sampler import Sampler
from matinee.run.storage.run_directory import RunDirectory

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
CUDA = torch.device("cuda")


@pytest.fixture(params=[True, False], ids=["replay on the GPU", "replay on the host"])
def build_update(request, monkeypatch):
    """A function that returns a result of `create_update`, and the algorithm that it trains."""
    monkeypatch.setattr(learner_module, "fits_on_device", lambda device, layout: request.param)

    def build_with_settings(algorithm=DQN, **settings):
        defaults = dict(stacked=True, masked=True, prioritized=True, batch=32, hidden=64, capacity=1000)
        job = create_counting_job(**defaults | settings)
        store = open_store(job)
        play_segments(job.build_actor(store, 0, 0), 4)
        dqn = algorithm(job.build_network(CUDA), job.config)
        dataset = open_dataset(dqn, job.data_spec, store, 0, {})
        request.addfinalizer(dataset.close)
        assert (dataset.is_on_device, dataset.prefetcher is None) == (request.param, request.param)
        return create_update(dqn, dataset, CudaGraphs()), dqn

    return build_with_settings


def run_updates(update, dqn, update_count):
    """Returns the norm of the change in the head's weights."""
    initial_weight = dqn.network.head.weight.detach().clone()
    for _ in range(update_count):
        update()
    return (dqn.network.head.weight.detach() - initial_weight).norm().item()


def create_policy(job, device="cpu", evaluation=True):
    return job.agent.create_policy(job.build_network(device), job.config, None, evaluation)


@pytest.mark.parametrize("alpha", [None, 0.5])
def test_a_captured_sampler_draws_new_valid_transitions_as_the_replay_fills(alpha):
    job = create_counting_job(stacked=True, masked=True, capacity=1000)
    store = open_store(job)
    actor, sampler = job.build_actor(store, 0, 0), Sampler(SegmentReader(store, job.layout), DeviceArrays(CUDA), alpha)
    play_segments(actor, 1)
    sampler.refresh()
    graphs = CudaGraphs()
    graphs.warm_up(lambda: (sampler.sample(256), None))
    replay = graphs.capture(lambda: (sampler.sample(256), None))
    for _ in range(5):
        play_segments(actor, 1)
        sampler.refresh()
        first, second = (assert_true_transitions(replay()[0], 0.5, 3) for _ in range(2))
        assert first != second and replay()[0].ids.max() >= len(sampler) - 15


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("optimizer", ["adam", "soap", "rmsprop", "sgd"])
def test_the_graph_agrees_with_the_eager_update_and_follows_the_learning_rate(build_update, optimizer, precision):
    update, dqn = build_update(
        optimizer=optimizer, precision=precision, double=True, dueling=True, max_gradient_norm=10.0
    )
    assert run_updates(update, dqn, 10) > 0 and not get_captured_update(update).failed
    dqn.set_learning_rate(0)
    assert run_updates(update, dqn, 3) == 0


def test_a_replayed_update_does_not_synchronize_with_the_gpu(build_update):
    update, dqn = build_update(precision="auto")
    run_updates(update, dqn, 10)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            dqn.set_learning_rate(1e-4)
            update()
            dqn.after_update(0)
            download = start_download(dqn.network.state_dict(), CUDA)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(value, dqn.network.state_dict()[name].cpu()) for name, value in download().items())


def test_learning_continues_after_a_capture_has_failed(build_update, caplog):
    class SynchronizingDQN(DQN):
        def loss(self, batch):
            batch.rewards.sum().item()
            return super().loss(batch)

    update, dqn = build_update(SynchronizingDQN)
    run_updates(update, dqn, 10)
    assert get_captured_update(update).failed and "could not be captured" in caplog.text
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert 0 < run_updates(update, dqn, 3) < torch.inf and torch.rand(1, device=CUDA) != torch.rand(1, device=CUDA)


def test_a_gpu_snapshot_resumes_on_the_cpu_and_then_on_the_gpu():
    store, snapshot = open_store(create_counting_job(stacked=True)), None
    for generation, device in enumerate(["cuda", "cpu", "cuda"]):
        job = create_counting_job(stacked=True, prioritized=True, device=device, precision="auto")
        with closing(job.build_learner(store, snapshot)) as learner:
            initial_updates = learner.updates
            play_segments(job.build_actor(store, 0, generation), 3)
            play_segments(job.build_actor(store, 1, 10 + generation), 3)
            while learner.step() or learner.is_due():
                pass
            snapshot = learner.create_snapshot()
        assert snapshot.updates > initial_updates + 6


@pytest.mark.parametrize("algo", ["dqn", "reinforce"])
def test_a_whole_run_learns_on_the_gpu(matinee_command, tmp_path, algo):
    flags = ["--device", "cuda", "--actor-device", "cuda", "--target-score", 100, "--max-minutes", 2, "--out", "run"]
    result = matinee_command("train", "CartPole-v1", "--algo", algo, *flags)
    assert result.returncode == 0 and "eagerly" not in result.stderr, result.stderr
    assert json.loads((tmp_path / "run/summary.json").read_text())["stopped_by"] == "target_score"


@pytest.mark.parametrize("settings", [dict(), SMALL_BTR], ids=["small", "btr"])
def test_captured_inference_follows_new_weights_and_agrees_with_the_cpu(settings):
    job = create_counting_job(stacked=True, **settings | {"hidden": 64})
    images = np.random.default_rng(0).integers(256, size=(12, *job.spaces.shape), dtype=np.uint8)
    gpu_policy = create_policy(job.override(precision="auto"), CUDA)
    for seed, count in enumerate([8, 3, 12]):
        cpu_policy = create_policy(job.override(seed=seed))
        gpu_policy.network.load_bytes(cpu_policy.network.to_bytes())
        expected = cpu_policy.run_network(images[:count], {})
        assert np.linalg.norm(gpu_policy.run_network(images[:count], {}) - expected) < 0.03 * np.linalg.norm(expected)


def test_a_captured_policy_draws_new_noise_at_each_step():
    job = create_counting_job(noisy=True)
    policy = create_policy(job, CUDA, evaluation=False)
    assert len({policy.run_network(np.ones((1, 4), np.float32), {}).tobytes() for _ in range(5)}) == 5


def test_btrs_update_is_captured_with_its_noise(build_update):
    update, dqn = build_update(**SMALL_BTR)
    for _ in range(10):
        update()
    assert not get_captured_update(update).failed
    metrics = dqn.metric_totals.take_means()
    assert np.isfinite([metrics["loss"], metrics["q_value"]]).all()


def test_an_update_with_extras_is_captured_and_each_replay_adds_to_its_metrics(build_update):
    class UpdateCountingDQN(MemoryDQN):
        def __init__(self, network, config):
            super().__init__(network, config)
            self.register_buffer("update_count", torch.zeros(()))

        def loss(self, batch):
            loss = super().loss(batch)
            metrics = {"step_error": loss.gauge["step_error"], "update_count": self.update_count.add_(1)}
            return loss._replace(gauge=metrics)

    update, dqn = build_update(UpdateCountingDQN, algo="user_agents:MemoryAgent", stacked=False)
    for expected_count in (5.5, 15.5):  # The means of 1 to 10, and of 11 to 20.
        run_updates(update, dqn, 10)
        metrics = dqn.metric_totals.take_means()
        assert (metrics["step_error"], metrics["update_count"]) == (0, expected_count)
    assert not get_captured_update(update).failed


def test_a_replay_that_exhausts_gpu_memory_falls_back_to_the_host(monkeypatch, caplog):
    monkeypatch.setattr(learner_module, "fits_on_device", lambda device, layout: True)
    job = create_counting_job(stacked=True, capacity=100_000_000, device="cuda")
    with caplog.at_level("INFO", "matinee"), closing(job.build_learner(open_store(job), None)) as learner:
        assert learner._dataset.prefetcher and not learner._dataset.is_on_device
        assert "stays on the host" in caplog.text


def test_a_batch_that_exhausts_gpu_memory_is_reported():
    job = create_counting_job(stacked=True, network="resnet", resnet_width=16, batch=8192, capacity=8192, device="cuda")
    torch.cuda.set_per_process_memory_fraction(0.02)
    try:
        with pytest.raises(RunError, match="lower --batch"), wrap_device_errors("learner"):
            job.build_learner(open_store(job), None)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_same_seed_gives_the_same_weights_in_serial_mode(tmp_path):
    settings = dict(serial=True, steps=1024, warmup=256, lanes=2, seed=3)
    first, second = (matinee.train("ALE/Pong-v5", out=tmp_path / name, **settings) for name in "ab")
    assert RunDirectory(tmp_path / "a").read_config().actor_device == "cuda"
    assert first.policy.network.to_bytes() == second.policy.network.to_bytes()


def test_a_learner_and_an_actor_are_restarted_after_a_cuda_error(tmp_path):
    class FailOnceLinear(torch.nn.Linear):
        def forward(self, inputs):
            inputs.sum().item()  # Prevents a capture, so that this runs at every step.
            marker = tmp_path / ("learner" if self.training else "actor")
            if inputs.is_cuda and (tmp_path / "run/checkpoints").exists() and not marker.exists():
                marker.touch()
                inputs[torch.tensor([10**6], device=inputs.device)].sum().item()
            return super().forward(inputs)

    settings = dict(
        device="cuda", actor_device="cuda", actors=1, checkpoint_seconds=1, samples_per_step=1, steps=40_000
    )
    _, history = matinee.train("CartPole-v1", network=FailOnceLinear(4, 16), out=tmp_path / "run", **settings)
    assert history.summary["stopped_by"] == "steps"
    assert history.summary["learner_restarts"] + history.summary["actor_restarts"] == 2
