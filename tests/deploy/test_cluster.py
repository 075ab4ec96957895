"""`ray up` with the shipped SSH file, and the commands of docs/cluster.md, against machines made of namespaces.

Needs root, sshd, rsync, tmux, iproute2 and util-linux. The tests share one cluster and run in order.
"""

import json
import re
import shlex
import subprocess
from contextlib import contextmanager
from functools import partial

import pytest
from deploy.machines import HOME, REPOSITORY, USER, Network
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.live_run import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CLUSTER_FILE = f"{HOME}/cluster.yaml"
HEAD, WORKER, GPU_WORKER, LATE_WORKER = 10, 11, 12, 13

wait_for_cluster = partial(wait_for, timeout_seconds=300, interval_seconds=1)

CORRIDOR = """
import gymnasium

class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(3)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {}

    def step(self, action):
        from rules import REWARD

        self.position += 1
        return self.position, REWARD, self.position == 2, False, {}

gymnasium.register("Corridor-v0", Corridor)
"""


class Cluster:
    def __init__(self, network):
        self.network = network
        self.client = network.client
        self.head = network.boot_node(HEAD, {"CPU": 1})
        self.worker = network.boot_node(WORKER, {"CPU": 1})
        # Ray is only told of this GPU. That is enough to schedule the learner there, which then computes on the CPU.
        self.gpu_worker = network.boot_node(GPU_WORKER, {"CPU": 1, "GPU": 1})
        self.late_worker = None
        workers = ", ".join(network.get_address(number) for number in (WORKER, GPU_WORKER, LATE_WORKER))
        text = (REPOSITORY / "deploy/ray/ssh.yaml").read_text()
        values = {"HEAD_ADDRESS": self.head.address, "WORKER_ADDRESS": workers, "SSH_USER": USER}
        for placeholder, value in values.items():
            text = text.replace(placeholder, value)
        (self.client.home / "cluster.yaml").write_text(text)

    def run_ray(self, arguments, check=True):
        return self.client.run(f"ray {arguments}", REPOSITORY, check)

    def run_on_head(self, command, flags="", check=True):
        """What the command printed, without the launcher's echo of the command itself."""
        output = self.run_ray(f"exec {CLUSTER_FILE} {flags} {shlex.quote(command)}", check)
        return "\n".join(line for line in output.splitlines() if "command_runner.py" not in line)

    @contextmanager
    def open_tunnel(self, arguments):
        # `timeout` forwards its signal to the whole process group, which includes ssh.
        script = f"timeout 1200 ray {arguments} & read; kill $!"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(self.client.build_command(script, REPOSITORY), stdin=subprocess.PIPE, **quiet):
            yield

    def read_metric(self, name):
        """As seen from the client, through the tunnel. 0 while there is no answer."""
        page = self.client.run("curl --silent --max-time 10 http://127.0.0.1:9471/metrics", check=False)
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return next((sample.value for sample in samples if sample.name == f"matinee_{name}"), 0)

    def fetch_summary(self, run):
        self.run_ray(f"rsync-down {CLUSTER_FILE} '~/runs/{run}' {HOME}/")
        return json.loads((self.client.home / run / "summary.json").read_text())


def hosts_role(node, role):
    return any(re.match(f"ray::matinee_{role}", title) for title in node.list_processes())


def runs_ray(node):
    return any("raylet" in title or "gcs_server" in title for title in node.list_processes())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("machines"))
    try:
        cluster = Cluster(network)
        cluster.run_ray(f"up --yes {CLUSTER_FILE}")
        wait_for_cluster(lambda: "/3.0 CPU" in cluster.run_on_head("ray status", check=False), "both workers")
        yield cluster
    finally:
        network.close()


def test_every_node_has_its_own_installation(cluster):
    for node in (cluster.head, cluster.worker, cluster.gpu_worker):
        module_path = node.run("~/matinee/venv/bin/python -I -c 'import matinee.replay as m; print(m.__file__)'")
        assert module_path.startswith(f"{HOME}/matinee/venv/")


def test_ray_refuses_a_user_without_the_token(cluster):
    status = "curl --silent --output /dev/null --write-out '%{http_code}' http://127.0.0.1:8265/api/jobs/"
    assert cluster.head.run(status) == "401"
    assert cluster.head.run(f'{status} --header "Authorization: Bearer $(cat ~/.ray/auth_token)"') == "200"
    assert cluster.client.run(status.replace("127.0.0.1", cluster.head.address), check=False) == "000"


def write_corridor(directory):
    directory.mkdir()
    (directory / "corridor.py").write_text(CORRIDOR)
    (directory / "rules.py").write_text("REWARD = 3.5\n")


def test_a_module_that_only_the_head_has_reaches_the_workers(cluster):
    write_corridor(cluster.client.home / "mine")
    cluster.run_ray(f"rsync-up {CLUSTER_FILE} {HOME}/mine/ '~/mine/'")
    address = f"{cluster.head.address}:6380"
    cluster.run_on_head(f"cd mine && matinee train corridor:Corridor-v0 --ray {address} --steps 3000 --out ~/runs/exec")
    summary = cluster.fetch_summary("exec")
    assert (summary["mode"], summary["score"]) == ("cluster", 2 * 3.5)


def test_a_submitted_job_outlives_the_connection(cluster):
    write_corridor(cluster.client.home / "job")
    train = "matinee train corridor:Corridor-v0 --ray auto --steps 3000 --out '~/runs/job'"
    with cluster.open_tunnel(f"dashboard {CLUSTER_FILE}"):
        wait_for_cluster(lambda: "8265" in cluster.client.run("ss -ltn"), "the tunnel")
        address = "--address http://127.0.0.1:8265"
        cluster.run_ray(f"job submit {address} --submission-id mine --no-wait --working-dir {HOME}/job -- {train}")
    assert "succeeded" in cluster.run_on_head("ray job logs --follow mine")
    assert cluster.fetch_summary("job")["score"] == 2 * 3.5


def test_a_request_for_too_many_actors_reports_the_missing_cpus_and_still_trains(cluster):
    output = cluster.run_on_head("matinee train CartPole-v1 --ray auto --actors 5 --steps 4000 --out ~/runs/many")
    assert "CPUs missing: 3." in output  # 5 actors and the learner, on 3
    assert cluster.fetch_summary("many")["updates"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ray auto --redis redis://127.0.0.1:1", "the other nodes cannot reach that --redis"),
        ("--ray 127.0.0.1:1", "cannot join the Ray cluster at 127.0.0.1:1"),
        ("--ray ray://127.0.0.1:10001", "run this on one of the cluster's nodes"),
    ],
)
def test_an_address_that_cannot_work_is_refused(cluster, flags, message):
    output = cluster.run_on_head(f"timeout 100 matinee train CartPole-v1 {flags}; echo status $?")
    assert message in output
    assert "status 2" in output
    assert "Traceback" not in output


def test_the_users_own_redis_serves_the_cluster_and_is_left_empty(cluster):
    server = f"redis-server --bind {cluster.worker.address} --requirepass mine --save '' --daemonize yes"
    cluster.worker.run(server)
    url = f"redis://:mine@{cluster.worker.address}:6379"
    cluster.run_on_head(f"matinee train CartPole-v1 --ray auto --redis {url} --steps 4000 --out ~/runs/own")
    assert cluster.fetch_summary("own")["updates"] > 0
    redis_cli = f"redis-cli --no-auth-warning -h {cluster.worker.address} -a mine"
    assert "cmdstat_xadd" in cluster.worker.run(f"{redis_cli} info commandstats")
    assert cluster.worker.run(f"{redis_cli} dbsize").strip() == "0"


def test_pong_trains_while_nodes_fail_and_join(cluster):
    def assert_progress():
        steps, updates = cluster.read_metric("steps_total"), cluster.read_metric("updates_total")
        wait_for_cluster(lambda: cluster.read_metric("steps_total") > steps + 1000, "more steps")
        wait_for_cluster(lambda: cluster.read_metric("updates_total") > updates, "more updates")

    flags = "--warmup 1000 --samples-per-step 1 --checkpoint-seconds 10 --max-minutes 15 --out runs/pong"
    cluster.run_on_head(f"matinee train PongNoFrameskip-v4 --ray auto {flags} &> pong.log", "--tmux")
    with cluster.open_tunnel(f"exec {CLUSTER_FILE} -p 9471 'sleep infinity'"):
        wait_for_cluster(
            lambda: cluster.read_metric("checkpoints_total") and cluster.read_metric("updates_total"), "a checkpoint"
        )
        assert hosts_role(cluster.gpu_worker, "learner")
        wait_for_cluster(
            lambda: hosts_role(cluster.head, "actor") and hosts_role(cluster.worker, "actor"), "an actor on each CPU"
        )

        (port,) = re.findall(rf"{cluster.head.address}:(\d+) .*redis-server", cluster.head.run("ss -ltnp"))
        assert "NOAUTH" in cluster.worker.run(f"redis-cli -h {cluster.head.address} -p {port} ping", check=False)

        cluster.network.crash_node(cluster.worker)
        wait_for_cluster(lambda: cluster.read_metric("actors") == 1, "the actor count to fall")
        assert_progress()
        assert cluster.read_metric("learner_restarts_total") == 0

        cluster.late_worker = cluster.network.boot_node(LATE_WORKER, {"CPU": 1})
        wait_for_cluster(lambda: hosts_role(cluster.late_worker, "actor"), "an actor on the new node")
        wait_for_cluster(lambda: cluster.read_metric("actors") == 2, "the run to count it")
        assert_progress()

        updates, saved = cluster.read_metric("updates_total"), cluster.read_metric("checkpoints_total")
        wait_for_cluster(
            lambda: cluster.read_metric("checkpoints_total") >= saved + 2, "a checkpoint begun after those updates"
        )
        cluster.network.crash_node(cluster.gpu_worker)
        wait_for_cluster(
            lambda: hosts_role(cluster.head, "learner") or hosts_role(cluster.late_worker, "learner"), "a new learner"
        )
        assert cluster.read_metric("learner_restarts_total") >= 1
        assert cluster.read_metric("updates_total") >= updates
        assert_progress()
        steps = cluster.read_metric("steps_total")

    cluster.run_on_head("tmux send-keys C-c")
    wait_for_cluster((cluster.head.home / "runs/pong/summary.json").exists, "the run's end")
    summary = cluster.fetch_summary("pong")
    assert summary["mode"] == "cluster"
    assert summary["steps"] >= steps
    print(summary)
    evaluation = cluster.client.run("matinee eval pong --episodes 1 --json 2> /dev/null")
    assert -21 <= json.loads(evaluation)["mean"] <= 21
    wait_for_cluster(
        lambda: not any("redis-server" in title for title in cluster.head.list_processes()),
        "Redis to stop",
        timeout_seconds=30,
    )


def test_a_learner_that_needs_a_gpu_says_that_there_is_none(cluster):
    cluster.network.crash_node(cluster.gpu_worker)
    wait_for_cluster(
        lambda: "ALIVE" not in cluster.run_on_head(f"ray list nodes --filter node_ip={cluster.gpu_worker.address}"),
        "Ray",
    )
    output = cluster.run_on_head("matinee train CartPole-v1 --ray auto --device cuda --max-minutes 0.2", check=False)
    assert "The learner waits for a GPU, and the cluster has none." in output


def test_ray_down_stops_the_head_and_the_workers_follow(cluster):
    worker = cluster.late_worker or cluster.worker
    assert runs_ray(cluster.head) and runs_ray(worker)
    cluster.run_ray(f"down --yes {CLUSTER_FILE}")
    assert not runs_ray(cluster.head)
    wait_for_cluster(lambda: not runs_ray(worker), "the worker to notice")
