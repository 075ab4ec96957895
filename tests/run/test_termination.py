"""However a run ends, it keeps a checkpoint, reports the cause, and leaves no process or scratch directory."""

import os
import re
import signal
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from run.harness import FaultInjectionRun, start_training

import matinee
from benchmarks.live_run import wait_for
from matinee.run.storage.run_directory import RunDirectory

slow = pytest.mark.slow
MODES = [pytest.param(("--serial",), id="serial"), pytest.param((), id="local", marks=slow)]


def signal_driver(run, signal_number):
    run.driver.send_signal(signal_number)


def signal_group(run, signal_number):
    os.killpg(run.driver.pid, signal_number)


def signal_every_process(run, signal_number):
    """As a batch scheduler does."""
    for process in run.list_processes():
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def find_scratch_directories(run):
    arguments = [argument for process in run.list_processes() for argument in process.cmdline()]
    return {Path(match) for argument in arguments for match in re.findall(r"/tmp/matinee-\w+", argument)}


def assert_saves_within_10_seconds(run, send_signal):
    run.wait_for_increase("steps_total")
    steps, updates = run.read_metric("steps_total"), run.read_checkpoint().snapshot.updates
    send_signal()
    run.wait_for((run.directory / "summary.json").exists, timeout_seconds=10)
    assert run.read_checkpoint().steps == run.read_summary()["steps"] >= steps
    assert run.read_checkpoint().snapshot.updates >= updates


@pytest.mark.parametrize(
    ("signal_number", "send_signal", "status", "reason"),
    [
        pytest.param(signal.SIGINT, signal_group, 130, "interrupt", id="ctrl-c"),
        pytest.param(signal.SIGTERM, signal_group, 0, "sigterm", id="sigterm-group"),
        pytest.param(signal.SIGTERM, signal_driver, 0, "sigterm", id="sigterm-driver", marks=slow),
        pytest.param(signal.SIGTERM, signal_every_process, 0, "sigterm", id="sigterm-all", marks=slow),
    ],
)
def test_a_signal_saves_a_checkpoint_and_leaves_nothing(tmp_path, signal_number, send_signal, status, reason):
    with start_training(tmp_path / "run") as run:
        scratch = find_scratch_directories(run)
        assert_saves_within_10_seconds(run, lambda: send_signal(run, signal_number))
        assert run.wait_for_exit(20) == status, run.output
    assert run.read_summary()["stopped_by"] == reason
    assert "Traceback" not in run.output
    assert scratch
    assert not any(directory.exists() for directory in scratch)


def test_sigterm_saves_a_serial_run_whose_environment_hangs(tmp_path):
    with start_training(tmp_path / "run", "--serial") as run:

        def hang_and_terminate():
            run.inject_fault("hang")
            run.wait_for(lambda: list(run.fault_directory.glob("hung-*")))
            run.driver.terminate()

        assert_saves_within_10_seconds(run, hang_and_terminate)
        assert run.wait_for_exit() == 0


@slow
def test_sigterm_saves_while_redis_is_unresponsive(tmp_path):
    with start_training(tmp_path / "run") as run:

        def suspend_redis_and_terminate():
            run.find_processes("redis")[0].suspend()
            time.sleep(1)  # By now the driver and the learner wait for a reply.
            run.driver.terminate()

        assert_saves_within_10_seconds(run, suspend_redis_and_terminate)
        assert run.wait_for_exit() == 0


def test_a_killed_driver_leaves_nothing_and_its_run_resumes(tmp_path):
    with start_training(tmp_path / "run") as run:
        scratch = find_scratch_directories(run)
        run.driver.kill()
        assert run.wait_for_exit() == -signal.SIGKILL
        wait_for(lambda: not any(directory.exists() for directory in scratch), f"the removal of {scratch}", 15)
    before = run.read_checkpoint()
    _, history = matinee.resume(run.directory, steps=before.steps + 500, serial=True, trust=True)
    assert history.summary["steps"] >= before.steps + 500
    assert history.summary["updates"] > before.snapshot.updates
    for name in ("seconds", "steps", "updates"):
        assert [line[name] for line in history] == sorted(line[name] for line in history)


@slow
@pytest.mark.parametrize("role", ["raylet", "gcs_server"])
def test_a_killed_ray_daemon_ends_the_run_with_that_cause(tmp_path, role):
    with start_training(tmp_path / "run") as run:
        steps = run.read_metric("steps_total")
        run.find_processes(role)[0].kill()
        assert run.wait_for_exit(120) == 1
    assert "Ray" in run.output.splitlines()[-1]
    assert "Traceback" not in run.output
    assert run.read_checkpoint().steps >= steps


@pytest.mark.parametrize("mode", [pytest.param(("--serial",), id="serial", marks=slow), pytest.param((), id="local")])
def test_an_error_in_the_environment_ends_the_run_and_is_shown(tmp_path, mode):
    with start_training(tmp_path / "run", *mode) as run:
        steps = run.read_metric("steps_total")
        run.inject_fault("raise")
        assert run.wait_for_exit() == 1
    assert "ValueError: injected fault" in run.output
    assert "in apply_faults" in run.output
    assert run.read_summary()["stopped_by"] == "error"
    assert run.read_checkpoint().steps >= steps


@slow
def test_an_actor_that_crashes_repeatedly_ends_the_run_with_its_stack(tmp_path):
    with start_training(tmp_path / "run") as run:
        run.inject_fault("crash")
        assert run.wait_for_exit(200) == 1
    assert "Actor 0 failed 6 times in a row" in run.output
    assert "Segmentation fault" in run.output
    assert "in apply_faults" in run.output


@pytest.mark.parametrize("mode", MODES)
def test_a_non_finite_loss_ends_the_run_and_keeps_the_last_good_checkpoint(tmp_path, mode):
    with start_training(tmp_path / "run", *mode) as run:
        updates = run.read_checkpoint().snapshot.updates
        run.inject_fault("overflow")
        assert run.wait_for_exit() == 1
    assert "non-finite" in run.output
    assert "Traceback" not in run.output
    assert run.read_summary()["stopped_by"] == "error"
    assert run.read_checkpoint().snapshot.updates >= updates
    assert np.isfinite(matinee.load(run.directory).q_values(0)).all()


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 4 MB, mounted in a namespace of its own."""
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=4m small "$0" && echo mounted && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, disk]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace_process:
        if not namespace_process.stdout.readline():
            pytest.skip("this user may not make mount namespaces")
        (tmp_path / "run").symlink_to(f"/proc/{namespace_process.pid}/root{disk}")
        yield tmp_path / "run"


def fill_disk(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


@pytest.mark.parametrize("mode", MODES)
def test_a_full_disk_is_reported_and_leaves_the_checkpoints_intact(small_disk, mode):
    with start_training(small_disk, *mode, "--no-save-replay") as run:
        run.wait_for(lambda: fill_disk(small_disk) or run.read_metric("checkpoint_failures_total"))
        intact = run.read_checkpoint()
        run.assert_progress()
        assert re.search("Could not save a checkpoint .*No space left on device", run.output)
        assert run.read_checkpoint() == intact

        (small_disk / "filler").unlink()
        run.wait_for(lambda: run.read_checkpoint().steps > intact.steps)
        failures = run.read_metric("checkpoint_failures_total")
        run.wait_for(lambda: fill_disk(small_disk) or run.read_metric("checkpoint_failures_total") > failures)
        run.driver.terminate()
        assert run.wait_for_exit() == 1
    assert "the last checkpoint could not be saved: No space left on device" in run.output

    with closing(FaultInjectionRun(small_disk, "resume", small_disk)) as refused:
        assert refused.wait_for_exit() == 2
        assert "No space left on device" in refused.output
    (small_disk / "filler").unlink()
    steps = RunDirectory(small_disk).read_checkpoint().steps + 300
    assert matinee.resume(small_disk, steps=steps, serial=True, trust=True).history.summary["steps"] >= steps


def test_checkpoints_take_priority_over_the_replay_on_a_small_disk(small_disk, caplog):
    settings = dict(serial=True, network="mlp", hidden=1, warmup=64, batch=4, samples_per_step=0.1, lanes=1)
    matinee.train("probe_envs:Noise-v0", out=small_disk, steps=1000, checkpoint_seconds=0.1, **settings)
    assert "Could not save the whole replay" in caplog.text and "a checkpoint" not in caplog.text
    assert (
        matinee.resume(small_disk, steps=1500).history.summary["steps"]
        == RunDirectory(small_disk).read_checkpoint().steps
        == 1500
    )
