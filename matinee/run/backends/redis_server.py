"""A run's own redis-server."""

import os
import secrets
import shutil
import socket
import subprocess
from pathlib import Path

from matinee.config.addresses import PASSWORD_VARIABLE
from matinee.errors import RunError
from matinee.replay.attach import PASSWORD_FILE
from matinee.replay.redis_store import RedisStore
from matinee.replay.store import StoreUnavailable
from matinee.run.cleanup import CleanupProcess
from matinee.timeouts import wait_until

INSTALL_HINT = (
    "install it with `apt install redis-server`, `brew install redis` or `conda install -c conda-forge redis-server`"
)
START_TIMEOUT_SECONDS = 15


def is_installed() -> bool:
    return shutil.which("redis-server") is not None


def _is_reachable(store: RedisStore) -> bool:
    try:
        store.renew_ttl()
    except StoreUnavailable:
        return False
    return True


class RedisServer:
    """Listens on a Unix socket in `directory` and, if `host` is given, on a TCP port of `host` with a password."""

    def __init__(self, directory: Path, host: str | None = None) -> None:
        self._directory = directory
        # Without requirepass, Redis rejects AUTH unless it includes a user name.
        self.url = self.socket_url = f"unix://{'default@' * (PASSWORD_VARIABLE in os.environ)}{directory}/redis.sock"
        settings = ['save ""', "appendonly no", f"dir {directory}", f"unixsocket {directory}/redis.sock", "port 0"]
        if host:
            with socket.create_server((host, 0)) as probe:
                port, password = probe.getsockname()[1], secrets.token_hex(24)
            settings += [f"bind {host}", f"port {port}", f"requirepass {password}"]
            self.url = f"redis://:{password}@{host}:{port}"
            (directory / PASSWORD_FILE).write_text(password)
        # Use a file, because arguments would expose the password in the process list.
        (directory / "redis.conf").write_text("\n".join(settings))
        self._start()

    def _start(self) -> None:
        with (self._directory / "redis.log").open("w") as log:
            # Use a new session, so that the server survives Ctrl-C until the final checkpoint.
            self._process = subprocess.Popen(
                ["redis-server", self._directory / "redis.conf"], stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                start_new_session=True, env=os.environ | {"LC_ALL": "C"},  # It exits if its locale is not installed.
            )  # fmt: skip
        self._cleanup = CleanupProcess('kill -9 "$1"', str(self._process.pid))
        store = RedisStore(self.url, "probe")
        timed_out = not wait_until(lambda: self._has_exited() or _is_reachable(store), START_TIMEOUT_SECONDS, 0.01)
        if timed_out or self._has_exited():
            self.close()
            raise RunError(f"redis-server did not start:\n{self.read_log_tail()}")

    def _has_exited(self) -> bool:
        return self._process.poll() is not None

    def read_log_tail(self) -> str:
        return (self._directory / "redis.log").read_text(errors="replace")[-1000:]

    def restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self._cleanup.cancel()
        self._process.kill()
        self._process.wait()
