"""Clean up processes and directories when the driver exits, even on SIGKILL."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class CleanupProcess:
    """A shell that runs `command`, with `argument` as $1, when its stdin closes: on any exit of this process."""

    def __init__(self, command: str, argument: str) -> None:
        # A scheduler sends SIGTERM to every process of a job, and SIGKILL may follow.
        script = f"trap '' TERM; read _; {command}"
        self._shell = subprocess.Popen(
            ["sh", "-c", script, "matinee-cleanup", argument], stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True,
        )  # fmt: skip

    def cancel(self) -> None:
        self._shell.kill()
        self._shell.communicate()


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a temporary directory with mode 0700. It is in /tmp, because TMPDIR can be too long for a socket path."""
    with tempfile.TemporaryDirectory(prefix="matinee-", dir="/tmp", ignore_cleanup_errors=True) as directory:
        cleanup = CleanupProcess('sleep 3; rm -rf "$1"', directory)
        try:
            yield Path(directory)
        finally:
            cleanup.cancel()
