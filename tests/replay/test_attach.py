import json
import subprocess
import sys

import pytest
from counting_env import assert_true_transitions, create_counting_job, open_store, play_segments

from matinee.errors import InputError
from matinee.replay import attach
from matinee.timeouts import wait_until

READER_SCRIPT = """
import sys
from counting_env import assert_true_transitions
from matinee.replay import attach

uniform, prioritized = attach(sys.argv[1], seed=0), attach(sys.argv[1], n_step=1, alpha=0.5)
env_ids = set()
while uniform.version <= 0 or len(env_ids) < 6 or uniform.reader.position < 2000:
    for replay, n_step in (uniform, 3), (prioritized, 1):
        replay.refresh(wait_seconds=60)
        env_ids |= {state.env_id for state in assert_true_transitions(replay.sample(100), 0.5, n_step)}
print(len(uniform), len(env_ids), uniform.reader.skipped_count, sorted({"torch", "ray"} & sys.modules.keys()))
"""


def test_another_program_samples_correct_transitions_from_a_live_run_without_torch_or_ray(tmp_path):
    flags = "--actors 2 --lanes 3 --segment-steps 5 --gamma 0.5 --n-step 3 --capacity 500 --warmup 100 --hidden 8"
    command = [sys.executable, "-m", "matinee", "train", "counting_env:Counting-v0", *flags.split(), "--steps", "1e9"]
    directory, log = tmp_path / "run", tmp_path / "log"
    command += ["--samples-per-step", "1", "--env-kwargs", '{"masked": true}', "--out", directory]
    with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output) as run:
        try:
            wait_until(lambda: (directory / "progress.jsonl").exists() or run.poll() is not None, 90)
            assert (directory / "progress.jsonl").exists() and run.poll() is None, log.read_text()
            reader = subprocess.run(
                [sys.executable, "-c", READER_SCRIPT, directory], capture_output=True, text=True, timeout=200
            )
        finally:
            run.terminate()
    assert reader.stdout == "500 6 0 []\n", reader.stderr + log.read_text()
    with pytest.raises(InputError, match="no run"):
        attach(directory)


def write_live_file(directory, store, url=None):
    (directory / "live.json").write_text(json.dumps({"redis": url or store.url, "run": store.run}))


def test_attaching_changes_nothing_in_the_run(redis_store, tmp_path):
    job = create_counting_job()
    play_segments(job.build_actor(open_store(job, redis_store), 0, 0), 3)
    write_live_file(tmp_path, redis_store, url=f"unix://{tmp_path}/elsewhere.sock")
    initial_status = redis_store.get_status()
    assert_true_transitions(attach(tmp_path, redis=redis_store.url, n_step=2).sample(50), 0.5, 2)
    assert redis_store.get_status() == initial_status
    with pytest.raises(InputError, match="cannot attach"):
        attach(tmp_path)


@pytest.mark.parametrize("n_step", [0, -1, 4])
def test_returns_longer_than_the_runs_are_refused(redis_store, tmp_path, n_step):
    write_live_file(tmp_path, open_store(create_counting_job(), redis_store))
    with pytest.raises(InputError, match="from 1 to the run's own, 3"):
        attach(tmp_path, n_step=n_step)


def test_a_run_without_a_replay_is_refused(redis_store, tmp_path):
    write_live_file(tmp_path, open_store(create_counting_job(algo="reinforce"), redis_store))
    with pytest.raises(InputError, match="keeps no replay"):
        attach(tmp_path)


def test_a_serial_run_is_refused(tmp_path):
    (tmp_path / "live.json").write_text('{"metrics": "http://127.0.0.1:1"}')
    with pytest.raises(InputError, match="local or cluster mode"):
        attach(tmp_path)
