import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from matinee import cli, hardware
from matinee.run.backends.redis_server import RedisServer
from matinee.run.cleanup import create_scratch_directory

# As the command line does. It has no effect after a test module has imported torch.
hardware.make_idle_threads_sleep()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

LONG_MODULES = (
    "test_recovery", "test_external_redis", "test_termination", "test_examples", "test_monitoring", "test_scores",
    "test_learning", "test_api", "test_sweep", "test_identity",
)  # fmt: skip
"""Those whose tests share a live run come first, where work stealing does not split them and start a second run."""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Put long tests first in each xdist worker's initial queue, which is an equal, contiguous slice of `items`."""
    worker_count = getattr(config, "workerinput", {}).get("workercount", 1)
    short_items = [item for item in items if item.path.stem not in LONG_MODULES]
    ordered = []
    for index in range(worker_count):
        ordered += [item for name in LONG_MODULES[index::worker_count] for item in items if item.path.stem == name]
        short_count = max(0, len(items) * (index + 1) // worker_count - len(ordered))
        ordered += short_items[:short_count]
        del short_items[:short_count]
    items[:] = ordered


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Keep trust records out of the user's home, and let commands import the environments in tests/."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))


@pytest.fixture(scope="session")
def redis_url():
    with create_scratch_directory() as directory, closing(RedisServer(directory)) as server:
        yield server.url


@pytest.fixture
def matinee_command(tmp_path):
    """Return a function that runs `matinee` in a subprocess, in `tmp_path`."""

    def run_command(*arguments, **options):
        command = [sys.executable, "-m", "matinee", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **{"cwd": tmp_path, "timeout": 240} | options)

    return run_command


@pytest.fixture
def call_cli(tmp_path, monkeypatch, capfd):
    """Like `matinee_command`, but in this process, which has already imported torch and Gymnasium."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(cli, "setproctitle", lambda title: None)

    def call_main(*arguments, env=None):
        command, status = ["matinee", *map(str, arguments)], 0
        capfd.readouterr()
        with mock.patch.object(sys, "argv", command), mock.patch.dict(os.environ, env or {}):
            try:
                cli.main()
            except SystemExit as exit_request:
                status = exit_request.code
        return subprocess.CompletedProcess(command, status, *capfd.readouterr())

    return call_main
