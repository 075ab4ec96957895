"""Live runs of the fault injection environment, and an external Redis server."""

import os
import secrets
import socket
import subprocess
from contextlib import closing, contextmanager, suppress

import redis
from run.fault_injection_env import ENV

from benchmarks.live_run import LiveRun, wait_for
from matinee.replay.archive import Archive
from matinee.run.storage.run_directory import RunDirectory

COMMON_FLAGS = (
    "--env-kwargs", '{"step_seconds": 0.001}', "--lanes", 4, "--segment-steps", 16, "--checkpoint-seconds", 1,
)  # fmt: skip
FLAGS_BY_ALGO = {"dqn": ("--warmup", 200, "--hidden", 32, "--batch", 32, "--samples-per-step", 2, "--prioritized")}
ALGOS = ("dqn", "reinforce", "q-learning")


class FaultInjectionRun(LiveRun):
    def __init__(self, directory, *arguments, extra_env=None, **options):
        self.fault_directory = directory.with_name(f"{directory.name}-faults")
        self.fault_directory.mkdir(exist_ok=True)
        env = os.environ | {"FAULT_DIRECTORY": str(self.fault_directory)} | (extra_env or {})
        super().__init__(directory, *arguments, env=env, **options)

    def inject_fault(self, fault):
        (self.fault_directory / fault).touch()

    def wait_for_increase(self, name, increment=1):
        before = self.read_metric(name)
        self.wait_for(lambda: self.read_metric(name) >= before + increment)

    def assert_progress(self):
        # More steps than actors may play ahead of a learner that has stopped.
        self.wait_for_increase("steps_total", 800)
        self.wait_for_increase("updates_total")

    def read_checkpoint(self):
        return RunDirectory(self.directory).read_checkpoint()

    def read_segments(self):
        return list(Archive(self.directory / "replay", capacity=10**9).read_entries(10**9))

    def wait_for_exit(self, timeout_seconds=60):
        """Return the driver's exit status, once all of the run's processes have exited."""
        self.list_processes()
        status = self.driver.wait(timeout_seconds)
        wait_for(lambda: not self.list_processes(), lambda: f"{self.list_processes()} to exit", 15)
        return status


@contextmanager
def start_training(directory, *flags, algo="dqn", **options):
    """Yield a live run that has saved a checkpoint with at least one update."""
    flags = ("--algo", algo, *COMMON_FLAGS, *FLAGS_BY_ALGO.get(algo, ()), "--max-minutes", 20, *flags)
    with closing(FaultInjectionRun(directory, "train", ENV, "--out", directory, *flags, **options)) as run:
        run.wait_for(lambda: run.read_metric("checkpoints_total") and run.read_checkpoint().snapshot.updates)
        yield run


def find_free_port():
    """Below the ephemeral range, from which any connection could take it before its server listens."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 12_000 + secrets.randbelow(10_000))) as probe:
            return probe.getsockname()[1]


class ExternalRedis:
    """A user's Redis server, with a password, on a plain port and a TLS port."""

    password = "c0rrect-h0rse"

    def __init__(self, directory):
        self.port, self.tls_port, self.certificate = find_free_port(), find_free_port(), directory / "certificate.pem"
        subprocess.run(
            ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes",
             "-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", directory / "key.pem",
             "-out", self.certificate], check=True, capture_output=True,
        )  # fmt: skip
        self._config_path = directory / "redis.conf"
        self._config_path.write_text(
            f'bind 127.0.0.1\nport {self.port}\nrequirepass {self.password}\nsave ""\ndir {directory}\n'
            f"tls-port {self.tls_port}\ntls-cert-file {self.certificate}\ntls-key-file {directory / 'key.pem'}\n"
            "tls-auth-clients no\n"
        )
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        self.process = subprocess.Popen(["redis-server", self._config_path], stdout=subprocess.DEVNULL)
        wait_for(self._responds_to_ping, "redis-server to start", 30, interval_seconds=0.02)

    def _responds_to_ping(self):
        try:
            return self.client.ping()
        except redis.RedisError:
            return False

    def close(self):
        self.process.kill()
        self.process.wait()
