from dataclasses import replace

import pytest

from matinee.config.task import Task
from matinee.run.preflight.resolution import Machine, resolve_config
from matinee.run.preflight.sizing import MEASURED_SETTINGS, Costs, count_learner_threads

ATARI = Task(images=True, atari=True, vectorized=True)
SMALL = Costs(16, True, env_start=0.2, env_step=500e-6, cpu_inference=100e-6, cpu_learning=1e-3)
SMALL_ON_GPU = replace(SMALL, gpu_inference=200e-6, gpu_learning=20e-6)
RESNET_ON_GPU = replace(SMALL, cpu_inference=6e-3, cpu_learning=0.1, gpu_inference=500e-6, gpu_learning=80e-6)


def resolve_measured(costs, task=ATARI, **given):
    return resolve_config(given, task, Machine(costs.cores, costs))


@pytest.mark.parametrize("costs", [SMALL, SMALL_ON_GPU, RESNET_ON_GPU])
@pytest.mark.parametrize("preset", ["fast", "nature", "apex", "btr"])
def test_no_learning_setting_depends_on_the_hardware(preset, costs):
    unmeasured = resolve_config({"preset": preset}, ATARI, Machine())
    defaults = {name: getattr(unmeasured, name) for name in MEASURED_SETTINGS}
    assert replace(resolve_measured(costs, preset=preset), **defaults) == unmeasured


def test_a_cheap_network_acts_on_every_core_that_the_gpu_learner_leaves():
    config = resolve_measured(SMALL_ON_GPU)
    assert (config.device, config.actor_device, config.actors, config.compile) == ("cuda", "cpu", 14, "off")
    assert config.actors * config.lanes * config.segment_steps <= config.capacity / 10


def test_a_costly_network_acts_on_the_gpu_and_a_long_run_compiles():
    config = resolve_measured(RESNET_ON_GPU, preset="btr")
    # 1.5 x 12,500 steps/s x 500 µs is 9.4 emulator threads.
    assert (config.actor_device, config.actors, config.actor_threads, config.compile) == ("cuda", 2, 5, "on")
    assert resolve_measured(RESNET_ON_GPU, preset="btr", max_minutes=2).compile == "off"


def test_actors_stay_on_the_cpu_if_the_probe_did_not_verify_the_gpus_outputs():
    config = resolve_measured(replace(RESNET_ON_GPU, gpu_inference=None), preset="btr")
    assert (config.device, config.actor_device) == ("cuda", "cpu")


def test_given_values_are_kept_and_auto_is_not_a_given_value():
    config = resolve_measured(
        RESNET_ON_GPU, preset="btr", lanes=5, actors=3, max_lag=0, compile="off", actor_device="auto"
    )
    assert (config.lanes, config.actors, config.max_lag) == (5, 3, 0)
    assert (config.compile, config.actor_device) == ("off", "cuda")


@pytest.mark.parametrize(("env_step", "actors"), [(100e-6, 2), (900e-6, 8), (1.0, 15)])
def test_cores_are_split_where_actors_and_a_cpu_learner_balance(env_step, actors):
    """8 learner threads take 8,000 steps/s."""
    assert resolve_measured(replace(SMALL, env_step=env_step)).actors == actors


def test_on_policy_batches_do_not_grow_with_the_machine():
    config, unmeasured = (
        resolve_measured(RESNET_ON_GPU, algo="reinforce"),
        resolve_config({"algo": "reinforce"}, ATARI, Machine()),
    )
    assert replace(config, device="auto", actor_device="auto", compile="auto") == unmeasured


def test_a_cluster_keeps_its_device_and_its_cpu_actors_elastic():
    config = resolve_measured(SMALL_ON_GPU, ray="auto")
    assert (config.device, config.actors) == ("auto", 0)


def test_a_serial_learner_on_two_cores_does_not_use_torchs_threads():
    config = resolve_config({"serial": True}, ATARI, Machine())
    assert [count_learner_threads(config, True, cores, is_costly=True) for cores in (2, 6)] == [1, 6]
