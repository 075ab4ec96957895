"""A `matinee` command in a subprocess: its processes, its /metrics and its directory. Tests use it too."""

import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from matinee.run.storage.run_directory import RunDirectory
from matinee.timeouts import wait_until

ROLE_BY_TITLE = {"ray::matinee_actor": "actor", "ray::matinee_learner": "learner", "redis-server": "redis"}
HTTP_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
"""Without proxies. Built once, because each one loads the system's CA certificates."""


def wait_for[Result](
    condition: Callable[[], Result],
    description: str | Callable[[], str],
    timeout_seconds: float = 120,
    interval_seconds: float = 0.1,
) -> Result:
    """Return the first true result of `condition`, or raise a `TimeoutError` that contains `description`."""
    if not (result := wait_until(condition, timeout_seconds, interval_seconds)):
        text = description() if callable(description) else description
        raise TimeoutError(f"timed out after {timeout_seconds:g} s waiting for {text}")
    return result


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def get_cpu_seconds(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


class LiveRun:
    """Finds processes only among the driver's descendants, so it never signals another run on the machine."""

    def __init__(self, directory: Path, *arguments: Any, prefix: tuple[str, ...] = (), **options: Any) -> None:
        self.directory = directory
        self._log_path = directory.with_name(f"{directory.name}-{time.monotonic_ns()}.log")
        with self._log_path.open("w") as output:
            self.driver = psutil.Popen(
                [*prefix, sys.executable, "-m", "matinee", *map(str, arguments)], stdin=subprocess.DEVNULL,
                stdout=output, stderr=output, start_new_session=True, **options,
            )  # fmt: skip
        self._seen: set[psutil.Process] = {self.driver}

    @property
    def output(self) -> str:
        return self._log_path.read_text()

    @property
    def has_exited(self) -> bool:
        return self.driver.poll() is not None

    def list_processes(self) -> list[psutil.Process]:
        """The live processes among all descendants seen so far, which includes orphans that were reparented."""
        with suppress(psutil.NoSuchProcess):
            self._seen.update(self.driver.children(recursive=True))
        self._seen = set(filter(is_alive, self._seen))
        return sorted(self._seen, key=lambda process: process.pid)

    def get_role(self, process: psutil.Process) -> str:
        with suppress(psutil.NoSuchProcess):
            title = Path(" ".join(process.cmdline()).partition(" ")[0]).name
            roles = (role for prefix, role in ROLE_BY_TITLE.items() if title.startswith(prefix))
            return "driver" if process.pid == self.driver.pid else next(roles, process.name())
        return "gone"

    def find_processes(self, role: str) -> list[psutil.Process]:
        return [process for process in self.list_processes() if self.get_role(process) == role]

    def fetch_metrics(self) -> str:
        """The text of /metrics, or an empty string while the run does not serve it."""
        with suppress(OSError):
            url = json.loads((self.directory / "live.json").read_text())["metrics"]
            with HTTP_OPENER.open(url, timeout=10) as reply:
                return reply.read().decode()
        return ""

    def read_metric(self, name: str) -> float:
        """The metric's sum over its labels. Waits until /metrics is served, and raises if the metric is absent."""
        families = text_string_to_metric_families(self.wait_for(self.fetch_metrics))
        values = [sample.value for family in families for sample in family.samples if sample.name == f"matinee_{name}"]
        if not values:
            raise LookupError(f"/metrics has no matinee_{name}")
        return sum(values)

    def wait_for[Result](self, condition: Callable[[], Result], timeout_seconds: float = 120) -> Result:
        """Return the first true result of `condition`. Raises, with the run's output, if the run exits before that."""

        def check_condition() -> Result:
            has_exited = self.has_exited  # First, since the condition may become true as the run exits.
            if not (result := condition()) and has_exited:
                raise RuntimeError(f"the run exited with status {self.driver.returncode}:\n{self.output}")
            return result

        return wait_for(check_condition, lambda: f"the run:\n{self.output}", timeout_seconds)

    def read_records(self) -> list[dict[str, Any]]:
        return RunDirectory(self.directory).read_records()

    def read_summary(self) -> dict[str, Any]:
        return json.loads((self.directory / "summary.json").read_text())

    def close(self) -> None:
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                # Cleanup processes exit by themselves once they have removed the run's scratch directories.
                if "matinee-cleanup" not in process.cmdline():
                    process.kill()
        self.driver.wait()
