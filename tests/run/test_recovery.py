"""One local run for each algorithm recovers from a series of injected faults."""

import ipaddress
import json
import socket

import psutil
import pytest
from run.harness import ALGOS, start_training

from benchmarks.live_run import is_alive, wait_for
from matinee.replay.attach import attach
from matinee.replay.reader import SegmentReader
from matinee.replay.redis_store import RedisStore

ALGO_PARAMS = [algo if algo == "dqn" else pytest.param(algo, marks=pytest.mark.slow) for algo in ALGOS]


@pytest.fixture(scope="module", params=ALGO_PARAMS)
def algo(request):
    return request.param


@pytest.fixture(scope="module")
def run(algo, tmp_path_factory):
    directory = tmp_path_factory.mktemp("deaths") / "run"
    # The variable is for the user's Redis, and must not affect the run's own server.
    extra_env = {"MATINEE_REDIS_PASSWORD": "unused"}
    with start_training(directory, "--actors", 2, "--hang-seconds", 3, algo=algo, extra_env=extra_env) as run:
        yield run


@pytest.fixture(autouse=True)
def wait_for_all_actors(run):
    run.wait_for(lambda: run.read_metric("actors") == 2)


def connect_to_store(run):
    live = json.loads((run.directory / "live.json").read_text())
    return RedisStore(live["redis"], live["run"])


def test_process_titles_name_each_role(run):
    titles = [" ".join(process.cmdline()) for process in run.list_processes()]
    assert sum("matinee_actor" in title for title in titles) == 2
    assert sum("matinee_learner" in title for title in titles) == 1


def test_a_local_run_uses_only_loopback_and_unix_sockets(run):
    sockets = [connection for process in run.list_processes() for connection in process.net_connections("inet")]
    assert any(connection.status == psutil.CONN_LISTEN for connection in sockets)
    for host in {
        endpoint.ip for connection in sockets for endpoint in (connection.laddr, connection.raddr) if endpoint
    }:
        address = ipaddress.ip_address(host)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, host
    (server,) = run.find_processes("redis")
    assert {connection.family for connection in server.net_connections("all")} == {socket.AF_UNIX}


def test_a_local_run_starts_no_ray_dashboard(run):
    started_by_driver = {process.name() for process in run.driver.children()}
    assert started_by_driver == {"sh", "redis-server", "gcs_server", "raylet"}


def test_new_weights_reach_the_actors(run):
    store, version = connect_to_store(run), run.read_metric("weights_version")
    reader = SegmentReader(store, store.get_layout())
    run.wait_for(lambda: any(decoded.segment.version > version + 10 for decoded in reader.read()))
    # Two actors may each be three segments ahead, and a segment is worth four updates at most.
    run.wait_for(lambda: run.read_metric("weights_lag_updates") <= 2 * 3 * 4)


def test_a_killed_actor_is_restarted_with_fresh_seeds(run):
    def read_seeds():
        return (run.fault_directory / "seeds").read_text().split()

    before, restarts = len(read_seeds()), run.read_metric("actor_restarts_total")
    run.find_processes("actor")[0].kill()
    run.assert_progress()
    run.wait_for(lambda: run.read_metric("actor_restarts_total") > restarts and len(read_seeds()) >= before + 4)
    assert len(set(read_seeds())) == len(read_seeds())


def test_a_hung_actor_is_killed_and_restarted(run):
    restarts = run.read_metric("actor_restarts_total")
    run.inject_fault("hang")
    (marker,) = run.wait_for(lambda: list(run.fault_directory.glob("hung-*")))
    hung = psutil.Process(int(marker.name.removeprefix("hung-")))
    run.assert_progress()
    run.wait_for(lambda: run.read_metric("actor_restarts_total") > restarts and not is_alive(hung))
    assert "It hung for" in run.output


def test_a_killed_learner_resumes_from_its_last_state(run):
    store, saved = connect_to_store(run), run.read_checkpoint().snapshot.updates
    actors, restarts = set(run.find_processes("actor")), run.read_metric("learner_restarts_total")
    run.find_processes("learner")[0].kill()
    run.wait_for(lambda: run.read_metric("learner_restarts_total") > restarts)
    version_at_kill = store.get_status().version
    run.wait_for(lambda: store.get_status().version != version_at_kill)
    assert store.get_status().version >= saved > 0
    run.assert_progress()
    assert set(run.find_processes("actor")) == actors


@pytest.mark.parametrize("fault", ["kill", pytest.param("suspend", marks=pytest.mark.slow)])
def test_the_runs_own_redis_is_restarted_and_refilled(run, algo, fault):
    steps, restarts = run.read_metric("steps_total"), run.read_metric("redis_restarts_total")
    (server,) = run.find_processes("redis")
    getattr(server, fault)()
    run.wait_for(lambda: run.read_metric("redis_restarts_total") > restarts)
    assert connect_to_store(run).get_status().steps >= steps
    if algo == "dqn":
        assert len(attach(run.directory)) >= steps
    run.assert_progress()
    wait_for(lambda: not is_alive(server), "the old server to exit", 30)


def test_a_malformed_segment_is_counted_and_skipped(run):
    skipped = run.read_metric("segments_skipped_total")
    connect_to_store(run).append("another program", 0, b"\x80\x04not a segment", steps=5)
    run.wait_for(lambda: run.read_metric("segments_skipped_total") == skipped + 1)
    run.assert_progress()


def test_a_live_run_cannot_be_resumed_twice(run, call_cli):
    second = call_cli("resume", run.directory, "--trust")
    assert second.returncode == 2
    assert "still alive" in second.stderr
    run.assert_progress()
