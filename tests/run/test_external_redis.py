"""One run on an external Redis server, given by --redis, recovers from a series of injected faults."""

import re
import select
import socket
import socketserver
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from run.harness import ExternalRedis, start_training

from matinee.replay.attach import attach

slow = pytest.mark.slow
PASSWORD = ExternalRedis.password


class LossyProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy that forwards an append to Redis, and closes the connection instead of forwarding the reply."""

    daemon_threads = True
    replies_to_drop = 0

    def __init__(self, redis_port):
        super().__init__(("127.0.0.1", 0), None)
        self.redis_port = redis_port
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.redis_port)) as server:
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 20):
                (server if source is client else client).sendall(data)
                if source is client and b"EVALSHA" in data and self.replies_to_drop:
                    server.recv(1)
                    self.replies_to_drop -= 1
                    return


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with closing(ExternalRedis(tmp_path_factory.mktemp("redis"))) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(server):
    with LossyProxy(server.port) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture(scope="module")
def run(proxy, tmp_path_factory):
    url = f"redis://:{PASSWORD}@127.0.0.1:{proxy.server_address[1]}/0"
    with start_training(tmp_path_factory.mktemp("shared") / "run", "--redis", url) as run:
        yield run


def assert_each_segment_is_stored_once(run):
    run.wait_for_increase("checkpoints_total")
    segments = [entry.data for entry in run.read_segments()]
    assert len(segments) == len(set(segments)) > 0


def assert_password_is_not_exposed(run):
    commands = " ".join(argument for process in run.list_processes() for argument in process.cmdline())
    directories = [run.directory, *map(Path, set(re.findall(r"/tmp/matinee-\w+", commands)))]
    assert PASSWORD not in commands + run.output + run.fetch_metrics()
    for path in (path for directory in directories for path in directory.rglob("*") if path.is_file()):
        with suppress(FileNotFoundError):
            assert PASSWORD.encode() not in path.read_bytes(), path


def test_an_append_whose_reply_is_lost_is_stored_once(run, proxy):
    proxy.replies_to_drop = 7
    run.wait_for(lambda: not proxy.replies_to_drop)
    run.assert_progress()
    assert_each_segment_is_stored_once(run)


def test_all_clients_reconnect_after_connections_are_dropped(run, server):
    assert server.client.client_kill_filter(_type="normal") >= 3
    run.assert_progress()
    assert_each_segment_is_stored_once(run)


@pytest.mark.parametrize(
    ("from_a_dump", "downtime_seconds"), [(False, 1), (True, 0), pytest.param(False, 60, marks=slow)]
)
def test_the_run_survives_a_restart_of_redis(run, server, from_a_dump, downtime_seconds):
    workers, restarts = run.list_processes(), run.read_metric("redis_restarts_total")
    if from_a_dump:
        server.client.save()
        run.assert_progress()
    dump, steps = Path(server.client.config_get("dir")["dir"], "dump.rdb"), run.read_metric("steps_total")
    server.close()
    time.sleep(downtime_seconds)
    server.start()
    dump.unlink(missing_ok=True)
    run.wait_for(lambda: run.read_metric("redis_restarts_total") > restarts)
    assert len(attach(run.directory, redis=server.url)) >= steps
    run.assert_progress()
    assert run.list_processes() == workers
    assert_each_segment_is_stored_once(run)


@slow
def test_the_run_survives_a_minute_without_replies(run, server):
    workers = run.list_processes()
    server.client.client_pause(60_000)
    run.wait_for(lambda: "Redis is reachable again" in run.output.rpartition("Waiting for")[2] and server.client.ping())
    run.assert_progress()
    assert run.list_processes() == workers
    assert_each_segment_is_stored_once(run)


def test_a_password_in_the_url_is_in_no_log_file_metric_or_process_list(run):
    assert_password_is_not_exposed(run)


def test_a_second_run_over_tls_shares_the_server_and_deletes_only_its_own_keys(run, server, tmp_path):
    server.client.set("the user's", "own")
    first_keys, restarts = set(server.client.keys()), run.read_metric("redis_restarts_total")
    url = f"rediss://127.0.0.1:{server.tls_port}?ssl_ca_certs={server.certificate}"
    with start_training(tmp_path / "second", "--redis", url, extra_env={"MATINEE_REDIS_PASSWORD": PASSWORD}) as second:
        assert set(server.client.keys()) > first_keys
        assert 'run="second"' in second.fetch_metrics()
        assert 'run="run"' in run.fetch_metrics()
        assert_password_is_not_exposed(second)
        second.driver.terminate()
        assert second.wait_for_exit() == 0
    assert set(server.client.keys()) == first_keys
    run.assert_progress()
    assert run.read_metric("redis_restarts_total") == restarts
