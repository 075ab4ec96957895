"""The user's network and algorithm are trained as written."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.request import urlopen

import pytest
import torch
from counting_env import create_counting_job
from results.toys import QUICK, Bandit
from torch import nn

import matinee
from matinee.agents.dqn.algorithm import DQN
from matinee.learner.devices import move_batch
from matinee.learner.warm_up import create_example_batch
from matinee.metrics import MetricsSnapshot
from matinee.run.commands import UserCode, reopen_run
from matinee.run.telemetry.prometheus import MetricsServer

CPU = torch.device("cpu")


def create_batch(job):
    batch = move_batch(create_example_batch(job.data_spec, job.spaces, 8), CPU)
    generator = torch.Generator().manual_seed(0)
    for observations in (batch.observations, batch.next_observations):
        observations.copy_(torch.randint(256, observations.shape, generator=generator))
    return batch._replace(rewards=torch.ones(8), discounts=torch.full((8,), 0.5))


class AuxiliaryLossDQN(DQN):
    gauge = "kl"

    def __init__(self, network, config):
        super().__init__(network, config)
        self.auxiliary = nn.Linear(1, 1)
        self.temperature = nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        loss = super().loss(batch)
        error = (self.auxiliary(batch.rewards[:1, None] * 0) - 3).square().sum() + (self.temperature + 2).square()
        return loss._replace(value=loss.value + error, gauge=error)


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_an_algorithms_own_parameters_are_trained_and_saved_and_its_gauge_is_logged(tmp_path, optimizer):
    settings = QUICK | dict(learning_rate=0.1, learning_rate_decay=1, samples_per_step=16, optimizer=optimizer)
    history = matinee.train(Bandit, out=tmp_path, algorithm=AuxiliaryLossDQN, **settings).history
    assert history[-1]["kl"] >= 0 and "q_value" not in history[-1]
    job, checkpoint = reopen_run(tmp_path, UserCode(env=Bandit))
    algorithm, _ = replace(job, algorithm=AuxiliaryLossDQN).build_algorithm(checkpoint.snapshot)
    assert (algorithm.auxiliary.bias.item(), algorithm.temperature.item()) == pytest.approx((3, -2), abs=0.05)
    assert algorithm.own_optimizer.moments[-1].count == checkpoint.snapshot.updates


def test_the_metrics_endpoint_is_empty_before_the_first_snapshot_and_then_has_an_algorithms_metrics():
    server = MetricsServer("127.0.0.1", 0)
    try:
        assert urlopen(server.url).read() == b""
        server.publish(MetricsSnapshot(agent_metrics={"kl/mean": 0.5}))
        assert b'matinee_kl_mean{run=""} 0.5' in urlopen(server.url).read()
    finally:
        server.close()


def test_a_gauge_cannot_replace_a_built_in_metric(tmp_path):
    with pytest.raises(matinee.InputError, match="metric cannot be named 'score'"):
        matinee.train(Bandit, out=tmp_path, algorithm=type("ScoreDQN", (DQN,), {"gauge": "score"}), **QUICK)


def test_a_parameter_that_is_created_after_init_is_reported(tmp_path):
    class LateParameterDQN(DQN):
        def loss(self, batch):
            self.late = nn.Parameter(torch.zeros(()))
            return super().loss(batch)

    with pytest.raises(matinee.RunError, match="late would not be trained"):
        matinee.train(Bandit, out=tmp_path, algorithm=LateParameterDQN, **QUICK)


def test_a_loaded_torso_is_trained_again_and_a_layer_that_the_user_froze_is_not(tmp_path):
    matinee.train(Bandit, out=tmp_path / "first", **QUICK)
    torso = matinee.load(tmp_path / "first").network.torso
    torso[0].requires_grad_(False)
    trained = matinee.train(Bandit, out=tmp_path / "second", network=torso, **QUICK).policy.network.torso
    assert trained[0].weight.equal(torso[0].weight) and not trained[2].weight.equal(torso[2].weight)


def test_a_subclass_with_two_forward_passes_gets_autograds_gradients_with_a_prefetch_thread():
    class TwoPassDQN(DQN):
        def loss(self, batch):
            loss = super().loss(batch._replace(next_observations=batch.observations))
            return loss._replace(value=loss.value + self.network(batch.next_observations).square().mean())

    job = create_counting_job(stacked=True, network="nature")
    reference, shared = (TwoPassDQN(job.build_network(), job.config) for _ in range(2))
    batch = create_batch(job)
    with ThreadPoolExecutor(1) as thread:
        shared.share_work(thread)
        reference.update(batch)
        shared.update(batch._replace(prepared=shared.prepare(batch)))
    for expected, actual in zip(reference.network.parameters(), shared.network.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)


@pytest.mark.parametrize("settings", [{"double": True}, {"target_network": False}])
def test_only_the_sampled_observations_pass_through_the_network_in_training_mode(settings):
    job = create_counting_job(network="custom", **settings)
    dqn = DQN(replace(job, torso=nn.Sequential(nn.BatchNorm1d(4, momentum=None))).build_network(), job.config)
    batch = create_batch(job)
    dqn.update(batch)
    (norm,) = dqn.network.torso
    assert norm.training and norm.num_batches_tracked == 1
    torch.testing.assert_close(norm.running_mean, batch.observations.mean(0))


def test_a_custom_image_torso_gets_the_threads_and_the_precision_of_a_built_in_one():
    built_in = create_counting_job(stacked=True, precision="bf16")
    torso = nn.Sequential(nn.Conv2d(4, 2, 32, 32), nn.Flatten())
    custom = replace(built_in.override(network="custom"), torso=torso)
    assert custom.is_costly and custom.count_learner_threads(16) == built_in.count_learner_threads(16) == 8
    network, dtypes = custom.build_network(), []
    network.torso.register_forward_hook(lambda module, inputs, outputs: dtypes.append(outputs.dtype))
    network(create_batch(custom).observations)
    assert dtypes == [torch.bfloat16]


def test_a_checkpoint_whose_keys_do_not_match_is_rejected_before_the_directory_changes(tmp_path):
    matinee.train(Bandit, out=tmp_path, algorithm=AuxiliaryLossDQN, **QUICK)

    class RenamedModuleDQN(DQN):
        def __init__(self, network, config):
            super().__init__(network, config)
            self.helper = nn.Linear(1, 1)

    with pytest.raises(matinee.InputError, match=r"lacks helper.bias, helper.weight.*also has auxiliary.bias"):
        matinee.resume(tmp_path, env=Bandit, algorithm=RenamedModuleDQN, accept_changes=True)
    assert json.loads((tmp_path / "summary.json").read_text())["stopped_by"] == "steps"


@pytest.mark.parametrize("change", [{"target_network": False}, {"average_updates": 0}, {"prioritized": True}])
def test_settings_that_add_or_remove_state_may_change_on_resume(tmp_path, change):
    matinee.train(Bandit, out=tmp_path, **QUICK)
    matinee.resume(tmp_path, env=Bandit, steps=320, **change)
    restored = {"target_network": True, "average_updates": 100, "prioritized": False}
    assert matinee.resume(tmp_path, env=Bandit, steps=384, **restored).history.summary["samples"] == 384 - 64
