import json
import shlex
import signal
import subprocess
import sys

import pytest
from results.toys import start_user_ray

import matinee
from benchmarks.live_run import wait_for
from matinee.results.trials import Agents, cross_variants, plan_trials
from matinee.run.storage.run_directory import RunDirectory


def plan(envs, settings, seeds, vary, variants, out):
    agents = Agents(None, {})
    return plan_trials(envs, agents, settings, cross_variants(vary, variants, agents), seeds, out)


def test_a_plan_crosses_seeds_environments_variants_and_values(tmp_path):
    variants = [{"double": True}, {"double": False, "n-step": "3"}]
    trials = plan(["A", "B/C"], {"seed": 5, "gamma": 0.1, "steps": 9}, 2, {"gamma": ["0.5", 1]}, variants, tmp_path)
    assert len({trial.name for trial in trials}) == 2 * 2 * 2 * 2
    assert (trials[-1].env, str(trials[-1].name)) == ("B/C", "B-C/double=false,gamma=1.0,n_step=3/seed-6")
    assert trials[-1].settings == {"seed": 6, "gamma": 1, "steps": 9, "double": False, "n_step": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": {"gama": [1]}}, "Did you mean gamma"),
        ({"vary": {"gamma": [1, 2]}}, "at most 1"),
        ({"vary": {"gamma": [1, 1.0]}}, "gamma=1.0 is given 2 times"),
        ({"vary": {"seed": [1, 2]}}, "--seeds"),
        ({"vary": {"gamma": [1]}, "variants": [{"gamma": 0}]}, "both varied"),
        ({"seeds": 0}, "at least 1"),
        ({"parallel": 0}, "at least 1"),
    ],
)
def test_a_mistyped_sweep_is_refused_before_any_run(tmp_path, options, message):
    with pytest.raises(matinee.InputError, match=message):
        matinee.sweep("CartPole-v1", out=tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()


def test_a_failed_run_stops_nothing_and_a_finished_one_is_not_repeated(tmp_path, call_cli):
    command = shlex.split(
        "sweep CartPole-v1 --out s --seeds 1 --serial --vary algo q-learning dqn --parallel 2 --steps"
    )
    first = call_cli(*command, 500)
    assert first.returncode == 1 and "a table needs discrete" in first.stderr and "1 of 2 runs failed" in first.stderr
    summary = tmp_path / "s/CartPole-v1/algo=dqn/seed-0/summary.json"
    modified_ns = summary.stat().st_mtime_ns
    assert "algo=dqn/seed-0" in (tmp_path / "s/report/report.html").read_text()

    assert "1 of them already done" in call_cli(*command, 500).stderr
    changed = call_cli(*command, 600)
    assert changed.returncode == 2 and "steps was 500" in changed.stderr
    assert summary.stat().st_mtime_ns == modified_ns


@pytest.mark.parametrize("signal_number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_stopped_sweep_saves_its_run_and_resumes_it(tmp_path, matinee_command, signal_number):
    # The environment slows the run until the file `go` exists.
    (tmp_path / "slow.py").write_text(
        "import gymnasium, pathlib, time\n"
        "from results.toys import FadeInEnv\n"
        "class Slow(FadeInEnv):\n"
        "    def step(self, action):\n"
        "        time.sleep(0 if pathlib.Path('go').exists() else 0.05)\n"
        "        return super().step(action)\n"
        "gymnasium.register('Slow-v0', Slow)\n"
    )
    command = shlex.split("sweep slow:Slow-v0 --out s --seeds 1 --serial --algo q-learning")
    command += ["--lanes", "1", "--segment-steps", "8", "--steps", "2000"]
    run = RunDirectory(tmp_path / "s/slow-Slow-v0/base/seed-0")
    with subprocess.Popen([sys.executable, "-m", "matinee", *command], cwd=tmp_path) as sweep:

        def has_updated():
            assert sweep.poll() is None
            return any(record["updates"] for record in run.read_records())

        wait_for(has_updated, "the first update")
        sweep.send_signal(signal_number)
    assert sweep.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    wait_for(lambda: not (run.path / "live.json").exists(), "the run to exit")
    stopped = json.loads((run.path / "summary.json").read_text())
    assert stopped["stopped_by"] == "sigterm" and 0 < stopped["steps"] < 2000

    (tmp_path / "go").touch()
    assert matinee_command(*command).stdout == "s/report/report.html\n"
    steps = [line["steps"] for line in run.read_records()]
    assert stopped["steps"] in steps and steps == sorted(steps) and steps[-1] >= 2000


@pytest.mark.slow
def test_a_sweep_runs_on_a_ray_cluster(tmp_path, matinee_command):
    with start_user_ray(cpus=4) as address:
        options = shlex.split("--out s --seeds 2 --parallel 2 --steps 2000")
        result = matinee_command("sweep", "CartPole-v1", "--ray", address, *options)
    assert result.returncode == 0, result.stderr
    assert [json.loads(path.read_text())["mode"] for path in tmp_path.rglob("summary.json")] == ["cluster"] * 2
