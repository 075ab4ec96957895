"""Configurations of Redis: ACLs, URL options, memory limits, clusters and locales."""

import json
import re
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import redis
from counting_env import create_counting_job, open_store, play_segments
from run.harness import ExternalRedis, FaultInjectionRun, find_free_port, start_training

from benchmarks.live_run import wait_for
from matinee.errors import InputError
from matinee.replay.attach import attach
from matinee.replay.redis_store import RedisStore
from matinee.replay.segment import Layout
from matinee.replay.store import Status, StoreRefused
from matinee.run.backends.redis_server import RedisServer
from matinee.run.backends.redis_supervisor import RedisSupervisor
from matinee.run.cleanup import create_scratch_directory

DOCUMENTED_COMMANDS = (Path(__file__).parents[2] / "docs/replay.md").read_text().split("```text")[1].split("```")[0]


@pytest.fixture
def server(tmp_path):
    with closing(ExternalRedis(tmp_path)) as server:
        yield server


def use_every_command(url):
    job = create_counting_job(capacity=30)
    store = open_store(job, RedisStore(url, "run"))
    supervisor = RedisSupervisor(store, None)
    store.set(job.build_algorithm()[0].network.to_bytes(), version=0)
    play_segments(job.build_actor(store, 0, 0), 6)
    assert [entry.end for entry in store.read(0)] == [75, 90] and store.is_intact() and store.get_recent_episodes()
    assert supervisor.poll_status(store.get_status(), refill=None).steps == 90
    store.delete()


@pytest.mark.parametrize(
    "rules", ["+@all -@dangerous", " ".join(f"+{name}" for name in DOCUMENTED_COMMANDS.split())], ids=len
)
def test_an_acl_needs_only_the_documented_commands(server, rules):
    server.client.execute_command("ACL", "SETUSER", "matinee", "on", ">secret", "~matinee:*", *rules.split())
    use_every_command(f"redis://matinee:secret@127.0.0.1:{server.port}/1")


@pytest.mark.parametrize("query", ["protocol=3", "decode_responses=True", "protocol=3&health_check_interval=5"])
def test_options_that_change_the_types_of_replies_are_harmless(server, query):
    use_every_command(f"{server.url}?{query}")


def test_a_command_that_the_server_refuses_is_not_reported_as_data_loss(server):
    job = create_counting_job(capacity=30)
    store = open_store(job, RedisStore(server.url, "run"))
    server.client.execute_command("ACL", "SETUSER", "default", "-xdel")
    with pytest.raises(StoreRefused, match="refused a command"):
        play_segments(job.build_actor(store, 0, 0), 6)


def test_a_redis_cluster_is_refused_by_name(tmp_path):
    port = find_free_port()
    flags = ["--port", str(port), "--bind", "127.0.0.1", "--cluster-enabled", "yes", "--dir", tmp_path]
    with subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL) as process:
        try:
            wait_for((tmp_path / "nodes.conf").exists, "redis-server to start", 30)
            redis.Redis(port=port, host="127.0.0.1", protocol=2).ping()
            with pytest.raises(InputError, match="Redis Cluster"):
                RedisSupervisor(RedisStore(f"redis://127.0.0.1:{port}", "run"), None)
        finally:
            process.kill()


def test_the_runs_own_server_starts_under_a_locale_that_is_not_installed(monkeypatch):
    for name in ("LANG", "LC_ALL"):
        monkeypatch.setenv(name, "xx_XX.UTF-8")
    with create_scratch_directory() as directory, closing(RedisServer(directory)) as server:
        use_every_command(server.url)


def test_the_owner_attaches_to_a_cluster_runs_own_server_without_knowing_its_password(tmp_path):
    with create_scratch_directory() as directory, closing(RedisServer(directory, "127.0.0.1")) as server:
        job = create_counting_job()
        store = open_store(job, RedisStore(server.url, "run"))
        play_segments(job.build_actor(store, 0, 0), 2)
        (tmp_path / "live.json").write_text(
            json.dumps({"redis": RedisSupervisor(store, server).local_url, "run": "run"})
        )
        assert len(attach(tmp_path)) == 30


def test_an_append_that_is_retried_after_a_refill_is_stored_once(redis_url):
    store, layout = RedisStore(redis_url, "retried"), Layout((1,), "float32", 1, 2, 100, 0.9, 1, False, False, False)
    store.create(layout, Status(), [])
    store.append("actor", 0, b"first", 10)
    store.append("actor", 1, b"second", 10)
    store.create(layout, Status(steps=20), store.read(0))
    store.append("actor", 1, b"second", 10)
    store.append("actor", 2, b"third", 10)
    assert store.read(0) == [(10, b"first"), (20, b"second"), (30, b"third")]
    store.delete()


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{password}@127.0.0.1:{closed}",
        "redis://127.0.0.1:{closed}?password={password}",
        "redis://:{password}-mistyped@127.0.0.1:{port}",
        "redis://:{password}@127.0.0.1:{port}?colour=red",
        "redis://:{password}@127.0.0.1:port",
        "rediss://:{password}@127.0.0.1:{tls_port}",
    ],
)
def test_an_unusable_redis_exits_2_and_shows_no_password(url, server, call_cli, tmp_path):
    url = url.format(password=server.password, closed=find_free_port(), port=server.port, tls_port=server.tls_port)
    result = call_cli("train", "CartPole-v1", "--redis", url)
    assert result.returncode == 2
    assert "Redis" in result.stderr
    assert server.password not in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "runs").exists()


def test_a_redis_that_forbids_scripts_is_refused_at_the_start(server, call_cli):
    server.client.execute_command("ACL", "SETUSER", "default", "-@scripting")
    result = call_cli("train", "CartPole-v1", "--redis", server.url)
    assert result.returncode == 2
    assert "permission" in result.stderr


@pytest.mark.parametrize("policy", ["noeviction", pytest.param("allkeys-random", marks=pytest.mark.slow)])
def test_a_full_redis_is_named_with_a_capacity_that_fits(server, tmp_path, policy):
    client = server.client
    flags = ("--redis", server.url, "--env-kwargs", "{}", "--samples-per-step", 0.2, "--capacity", "1e6")
    with start_training(tmp_path / "run", *flags) as run:
        steps = run.read_metric("steps_total")
        client.config_set("maxmemory-policy", policy)
        client.config_set("maxmemory", client.info()["used_memory"] + 300_000)
        assert run.wait_for_exit(120) == 1
    assert "memory limit" in run.output
    assert "Traceback" not in run.output
    assert run.read_checkpoint().steps >= steps
    assert client.keys() == []
    assert 0 < int(re.search(r"--capacity (\d+)", run.output)[1]) < run.read_summary()["steps"]


@pytest.mark.slow
def test_the_capacity_that_a_full_redis_suggests_does_fit(server, tmp_path):
    server.client.config_set("maxmemory", "3mb")
    directory, flags = tmp_path / "run", ("--redis", server.url, "--samples-per-step", 0.2, "--hidden", 32)
    with closing(
        FaultInjectionRun(directory, "train", "CartPole-v1", "--out", directory, *flags, "--capacity", "1e6")
    ) as run:
        assert run.wait_for_exit(200) == 1
    capacity = int(re.search(r"--capacity (\d+)", run.output)[1])
    steps = run.read_checkpoint().steps + 3 * capacity
    with closing(
        FaultInjectionRun(directory, "resume", directory, *flags, "--capacity", capacity, "--steps", steps)
    ) as resumed:
        assert resumed.wait_for_exit(200) == 0, resumed.output


@pytest.mark.slow
def test_resume_removes_the_keys_that_a_killed_driver_left(server, tmp_path):
    with start_training(tmp_path / "run", "--redis", server.url) as run:
        run.driver.kill()
        run.wait_for_exit()
    abandoned = json.loads((run.directory / "live.json").read_text())["run"]
    assert server.client.ttl(f"matinee:{{{abandoned}}}:segments") > 0
    arguments = ("resume", run.directory, "--redis", server.url, "--steps", run.read_checkpoint().steps + 300)
    with closing(FaultInjectionRun(run.directory, *arguments)) as resumed:
        assert resumed.wait_for_exit() == 0
    assert server.client.keys() == []
