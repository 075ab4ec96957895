"""How a run handles a GPU's faults and fractions, with the faults injected on the CPU."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from counting_env import create_counting_job, open_store
from recorded_graphs import RecordedGraphs
from results.toys import QUICK, Bandit

import matinee
from matinee.agents.dqn.algorithm import DQN
from matinee.learner import learner
from matinee.policy.graphs import CapturedInference
from matinee.run.backends import cluster
from matinee.run.backends.cluster import ClusterPlacement, Node


def test_a_learner_and_an_actor_that_raise_a_cuda_error_are_restarted(tmp_path):
    class FailsOnce(torch.nn.Linear):
        def forward(self, inputs):
            marker = tmp_path / ("learner" if torch.is_grad_enabled() else "actor" if len(inputs) == 3 else "run")
            if not marker.exists() and (tmp_path / "run/live.json").exists():
                marker.touch()
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            return super().forward(inputs)

    settings = QUICK | dict(serial=False, lanes=3, steps=3000)
    summary = matinee.train("CartPole-v1", network=FailsOnce(4, 8), out=tmp_path / "run", **settings).history.summary
    assert (summary["stopped_by"], summary["learner_restarts"], summary["actor_restarts"]) == ("steps", 1, 1)


def test_any_other_exception_in_a_worker_ends_the_run_with_its_traceback(tmp_path):
    class Mistyped(DQN):
        def loss(self, batch):
            return batch.obsevations

    with pytest.raises(matinee.RunError, match=r"(?s)^the learner failed:.*in loss.*no attribute 'obsevations'"):
        matinee.train(Bandit, out=tmp_path, algorithm=Mistyped, **QUICK | dict(serial=False))


def test_a_learner_that_runs_out_of_gpu_memory_names_the_settings_to_lower(tmp_path):
    class TooLarge(DQN):
        def loss(self, batch):
            raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(matinee.RunError, match="out of GPU memory: lower --batch or --capacity"):
        matinee.train(Bandit, out=tmp_path, algorithm=TooLarge, **QUICK)


def test_a_replay_that_leaves_no_gpu_memory_for_an_update_falls_back_to_the_host(monkeypatch):
    def allocate(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    job = create_counting_job()
    dqn, _ = job.build_algorithm()
    dqn.device = torch.device("cuda")
    for name, value in dict(fits_on_device=lambda *_: True, DeviceArrays=allocate, warm_up=lambda *_: None).items():
        monkeypatch.setattr(learner, name, value)
    with closing(learner.open_dataset(dqn, job.data_spec, open_store(job), 0, {})) as dataset:
        assert dataset.prefetcher and not dataset.is_on_device


def test_captured_inference_uses_new_weights_at_any_batch_size():
    job, graphs = create_counting_job(stacked=True), RecordedGraphs()
    network = job.build_network().freeze()
    inference = CapturedInference(network, torch.device("cpu"), graphs)
    for seed, count in enumerate([6, 2, 6, 9]):
        images = np.random.default_rng(seed).integers(256, size=(count, *job.spaces.shape), dtype=np.uint8)
        network.load_bytes(job.override(seed=seed).build_network().to_bytes())
        np.testing.assert_allclose(inference([images])[0], network(torch.from_numpy(images)), atol=1e-6)
    assert graphs.captures == 2


@pytest.fixture
def assign_resources(monkeypatch):
    """Returns the devices, GPUs and CPUs of the learner and of each actor, on nodes with these CPUs and GPUs."""

    def assign_all(resources, **settings):
        nodes = [Node(f"{i:056d}", str(i), cpus, gpus, cpus, free) for i, (cpus, gpus, free) in enumerate(resources)]
        monkeypatch.setattr(cluster, "_list_alive_nodes", lambda: nodes)
        monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
        monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: nodes[0].id))
        monkeypatch.setattr("ray.util.placement_group", lambda *_, **__: SimpleNamespace(wait=lambda seconds: True))
        job = create_counting_job(stacked=True, **dict(serial=False, ray="auto", actors=0, device="auto") | settings)
        placement = ClusterPlacement(job)
        learner = placement.assign(job, "learner")
        actors = [placement.assign(job, "actor", index) for index in range(placement.get_actor_count(job))]
        return (learner.job.config.device, learner.options["num_gpus"]), [
            (actor.job.config.actor_device, actor.options.get("num_gpus", 0), actor.options["num_cpus"])
            for actor in actors
        ]

    return assign_all


def test_gpu_actors_share_a_clusters_only_gpu_with_the_learner_and_cpu_actors_take_the_other_cores(assign_resources):
    learner, actors = assign_resources([(12, 1, 1), (4, 0, 0)], actor_device="cuda", actor_threads=4)
    # The learner holds 3 of the first node's 12 CPUs.
    assert (learner, actors) == (("auto", 0.25), [("cuda", 0.25, 4)] * 2 + [("cpu", 0, 1)] * 5)


def test_with_a_second_gpu_the_learner_has_one_to_itself(assign_resources):
    learner, actors = assign_resources([(8, 2, 2)], actor_device="cuda", actor_gpu_fraction=0.5, actors=4)
    assert (learner, actors) == (("auto", 1), [("cuda", 0.5, 1)] * 2 + [("cpu", 0, 1)] * 2)


def test_a_learner_that_was_given_no_gpu_does_not_take_another_jobs(assign_resources):
    assert assign_resources([(4, 1, 0)])[0] == ("cpu", 0)
