import copy

import pytest
import torch
from counting_env import SMALL_BTR, create_counting_job, open_store, play_segments

from matinee.learner.devices import move_batch
from matinee.learner.warm_up import warm_up
from matinee.replay.batches import get_trajectories
from matinee.replay.reader import SegmentReader
from matinee.replay.sampler import Sampler

DEVICES = [
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param(
        "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
    ),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [SMALL_BTR, dict(algo="reinforce", horizon=2)], ids=["btr", "reinforce"])
def test_the_compiled_loss_runs_on_real_batches_and_equals_the_eager_one(settings, device):
    job = create_counting_job(stacked=True, masked=True, compile="on", device=device, **settings)
    store, (compiled, _) = open_store(job), job.build_algorithm()
    store.set(compiled.network.to_bytes(), version=0)
    play_segments(job.build_actor(store, 0, 0), 1)
    if job.data_spec.replay:
        (sampler := Sampler(SegmentReader(store, job.layout), alpha=0.5)).refresh()
        rows = sampler.sample(job.config.batch)
        compiled.target.set_noise(False)
    else:
        rows = get_trajectories(next(SegmentReader(store, job.layout).read()), job.layout)
    compiled.network.set_noise(False)  # The compiler has its own random number generator.
    eager, batch = copy.deepcopy(compiled), move_batch(rows, compiled.device)
    warm_up(compiled, job.data_spec)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled.run_update(batch)
    eager.run_update(batch)
    assert any("CompiledFunctionBackward" in event.key for event in profile.key_averages())
    tolerance = 1e-4 if device == "cpu" else 2e-2  # cuDNN computes fp32 convolutions in TF32.
    metrics, expected_metrics = compiled.metric_totals.take_means(), eager.metric_totals.take_means()
    assert len(expected_metrics) == 2
    torch.testing.assert_close(metrics, expected_metrics, rtol=tolerance, atol=1e-6)
    actual, expected = (
        torch.cat(
            [weight.grad.flatten() for name, weight in algorithm.network.named_parameters() if "sigma" not in name]
        )
        for algorithm in (compiled, eager)
    )
    assert (actual - expected).norm() <= tolerance * expected.norm()


def test_without_a_compiler_the_run_continues_with_a_warning(matinee_command, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    result = matinee_command("train", "CartPole-v1", "--serial", "--compile", "on", "--steps", 1200)
    assert result.returncode == 0 and "could not be compiled" in result.stderr
    assert "Traceback" not in result.stderr and "stopped by steps" in result.stdout
