import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from run.fault_injection_env import ENV

import matinee
from matinee.errors import InputError
from matinee.replay.archive import Archive
from matinee.run import commands, driver
from matinee.run.storage.run_directory import RunDirectory

SMALL = dict(serial=True, lanes=4, segment_steps=16)
DQN = dict(SMALL, hidden=64, warmup=200, batch=32, samples_per_step=4, prioritized=True, gamma=0.5)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained") / "run"
    matinee.train(ENV, out=directory, steps=4000, epsilon_steps=1000, **DQN)
    return directory


@pytest.fixture
def directory(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def test_resume_restores_weights_target_optimizer_priorities_and_counts(directory):
    before = RunDirectory(directory).read_checkpoint()
    matinee.resume(directory)  # Its budget is spent, so what it saves is what it restored.
    after = RunDirectory(directory).read_checkpoint()
    assert len(RunDirectory(directory).checkpoints.list_paths()) > 1
    assert (after.steps, after.episodes, after.recent) == (before.steps, before.episodes, before.recent)
    assert (after.snapshot.updates, after.snapshot.samples) == (before.snapshot.updates, before.snapshot.samples)
    assert after.generations == before.generations + 1
    for part in ("network", "learner"):
        old, new = (safetensors.numpy.load(getattr(saved.snapshot, part)) for saved in (before, after))
        np.testing.assert_equal(new, old)
    assert {"target", "optimizer", "replay"} <= {name.split(".")[0] for name in new}
    assert len(new["replay.values"]) == 4000
    assert new["replay.values"].std() > 0


def test_schedules_logs_and_the_score_continue_after_a_resume(directory, monkeypatch):
    monkeypatch.setattr(driver, "LOG_SECONDS", 0)
    earlier = RunDirectory(directory).read_records()
    _, history = matinee.resume(directory, steps=5000)
    later = history[len(earlier) :]
    assert history[: len(earlier)] == earlier
    assert later[0]["steps"] == 4000
    assert later[0]["seconds"] > earlier[-1]["seconds"]
    assert min(line["score"] for line in later) > 9  # A random policy scores 5.
    assert {round(line["epsilon"], 6) for line in later[2:] if line["steps"] > 4000} == {0.01}
    # At least 4,000 of the 5,000 steps of its decay from 1e-3 to 2e-5 are over.
    assert max(line.get("learning_rate", 0) for line in later) <= 1e-3 * (1 - 0.98 * 0.79)
    assert history.summary["samples"] == pytest.approx(4 * (5000 - 200), abs=32)


@pytest.mark.parametrize("algo", ["reinforce", "q-learning"])
def test_algorithms_without_a_replay_keep_what_they_learned(algo, tmp_path, monkeypatch):
    _, first = matinee.train(ENV, out=tmp_path, algo=algo, steps=8000, gamma=0.1, **SMALL)
    monkeypatch.setattr(driver, "LOG_SECONDS", 0)
    _, history = matinee.resume(tmp_path, steps=8500)
    assert history.summary["updates"] > first.summary["updates"]
    assert min(line["score"] for line in history[len(first) :]) > 8


def test_resume_may_change_the_mode_and_the_actor_count(directory, call_cli):
    result = call_cli("resume", directory, "--actors", 2, "--steps", 6000, "--trust")
    assert result.returncode == 0, result.stderr
    summary = json.loads((directory / "summary.json").read_text())
    assert (summary["mode"], RunDirectory(directory).read_config().actors) == ("local", 2)
    assert summary["score"] > 9
    assert summary["samples"] == pytest.approx(4 * (summary["steps"] - 200), rel=0.05)


def test_actors_that_were_sized_automatically_are_resized_on_resume(tmp_path, monkeypatch):
    def write_description_only(plan, directory, resuming, started_at):
        directory.path.mkdir(exist_ok=True)
        directory.write_description(plan.job.config, plan.description)
        return plan.job.config.actors

    def count_actors(cores, directory, **settings):
        monkeypatch.setattr("matinee.hardware.count_cores", lambda: cores)
        return commands.start_run(
            commands.UserCode("CartPole-v1", "reinforce"), settings, tmp_path / directory, or_resume=True
        )

    monkeypatch.setattr("matinee.run.launch.launch_run", write_description_only)
    assert count_actors(12, "automatic") > count_actors(1, "automatic") == 1
    assert count_actors(12, "explicit", actors=3) == count_actors(2, "explicit") == 3


def test_continue_starts_a_run_and_then_resumes_it(tmp_path):
    def submit(steps):
        return commands.start_run(commands.UserCode(ENV), DQN | {"steps": steps}, tmp_path / "run", or_resume=True)[1]

    first, again, longer = submit(512), submit(512), submit(1024)
    assert (first["steps"], again["steps"], longer["steps"]) == (512, 512, 1024)
    assert first["updates"] == again["updates"] < longer["updates"]
    assert first["seconds"] < again["seconds"] < longer["seconds"]


def test_train_refuses_a_directory_that_holds_a_run(directory):
    with pytest.raises(InputError, match="already holds a run"):
        matinee.train(ENV, out=directory, **DQN)


def test_a_setting_that_the_checkpoint_depends_on_cannot_change(directory):
    with pytest.raises(InputError, match="hidden is 64 in this run"):
        matinee.resume(directory, hidden=32)


def test_resume_falls_back_on_the_checkpoint_before_a_damaged_one(directory, caplog):
    matinee.resume(directory, steps=4512)
    *_, earlier, latest = RunDirectory(directory).checkpoints.list_paths()
    (latest / "learner.safetensors").write_bytes(b"")
    _, history = matinee.resume(directory, steps=4256)
    assert f"{latest} is damaged" in caplog.text
    assert json.loads((earlier / "state.json").read_text())["steps"] <= history.summary["steps"] < 4512
    assert [line["steps"] for line in history] == sorted(line["steps"] for line in history)


def test_a_damaged_log_replay_or_best_checkpoint_does_not_stop_a_resume(directory):
    with (directory / "progress.jsonl").open("a") as log:
        log.write('[1]\n{}\n{"seconds": "soon"}\n{"seconds": 1, "ste')
    for path in (directory / "replay").iterdir():
        path.write_bytes(path.read_bytes()[:1000])
    (directory / "checkpoints/best/00000001").mkdir(parents=True)
    assert matinee.resume(directory, steps=5000).history.summary["score"] > 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 3}', "format 3, from a newer Matinee"),
        ('{"format": 1, "given_in_python": 3, "mdp": null}', "run.json is damaged"),
        ("[" * 100_000, "run.json is damaged"),
    ],
    ids=["newer", "wrong type", "nested"],
)
def test_a_directory_that_cannot_be_read_is_refused_by_name(directory, text, message):
    (directory / "run.json").write_text(text)
    for open_run in (matinee.load, matinee.evaluate, matinee.resume):
        with pytest.raises(InputError, match=message):
            open_run(directory)


def test_a_capacity_that_cannot_fit_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match=r"GB of memory.*Use --capacity \d+ or less"):
        matinee.train("ALE/Pong-v5", out=tmp_path / "run", capacity=10**10)
    assert not (tmp_path / "run").exists()


def test_a_trained_run_without_numbered_checkpoints_is_refused_and_nothing_is_erased(directory):
    for path in RunDirectory(directory).checkpoints.list_paths():
        shutil.rmtree(path)
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="no numbered checkpoint"):
        matinee.resume(directory)
    assert {path: path.read_bytes() for path in before} == before


def test_a_learning_rate_given_to_a_resume_of_q_learning_is_constant(tmp_path):
    matinee.train(ENV, out=tmp_path, algo="q-learning", steps=500, **SMALL)
    assert matinee.resume(tmp_path, learning_rate=0.5, steps=1000).history[-1]["learning_rate"] == 0.5


@pytest.mark.parametrize(("given", "epsilon_steps"), [({}, 10_000), ({"epsilon_steps": 200}, 200)])
def test_values_that_derive_from_the_budget_follow_it_unless_they_were_given(tmp_path, given, epsilon_steps):
    matinee.train(ENV, out=tmp_path, steps=2000, **DQN, **given)
    matinee.resume(tmp_path, steps=100_000, max_minutes=1e-6)
    assert RunDirectory(tmp_path).read_config().epsilon_steps == epsilon_steps


def test_short_resumes_leave_only_the_steps_that_the_checkpoints_need(tmp_path):
    settings = DQN | dict(capacity=2000, samples_per_step=0.1, checkpoint_seconds=1000)
    matinee.train(ENV, out=tmp_path, steps=10_000, **settings)
    for steps in range(20_000, 60_001, 10_000):
        matinee.resume(tmp_path, steps=steps)
    entries = list(Archive(tmp_path / "replay", 10**9).read_entries(10**9))
    assert 64 * len(entries) <= 3 * (2000 + 2 * 2048)
    for steps in RunDirectory(tmp_path).checkpoints.read_steps():
        assert 64 * len(list(Archive(tmp_path / "replay", 2000).read_entries(steps))) >= 2000 - 64


def test_a_run_without_a_saved_replay_warms_up_again(tmp_path):
    first = matinee.train(ENV, out=tmp_path, steps=512, save_replay=False, **DQN).history.summary
    assert not (tmp_path / "replay").exists()
    samples = matinee.resume(tmp_path, steps=1024).history.summary["samples"]
    assert samples - first["samples"] == pytest.approx(4 * (512 - 200), abs=32)


def test_the_size_of_real_observations_decides_whether_a_capacity_fits(tmp_path, monkeypatch):
    monkeypatch.setattr("matinee.hardware.get_memory_limit_bytes", lambda: 25 * 10**9)
    settings = dict(capacity=5e6, serial=True, max_minutes=2)
    with pytest.raises(InputError, match=r"needs about 12\d.\d GB"):
        matinee.train("probe_envs:Noise-v0", out=tmp_path / "refused", **settings)
    with pytest.raises(matinee.RunError, match=r"observations seen so far.*Use --capacity"):
        matinee.train("probe_envs:Noise-v0", out=tmp_path / "ended", env_kwargs={"blank_reset": True}, **settings)
