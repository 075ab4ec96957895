"""Forward the output of environments and libraries to the log, at a bounded rate."""

import fcntl
import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path

POLL_SECONDS = 0.2
WINDOW_SECONDS, MAX_WINDOW_BYTES = 10, 4096
RAY_MARKERS = (":job_id:", ":actor_name:", ":task_name:")

log = logging.getLogger(__name__)
_original_descriptors: dict[int, int] = {}


class _OutputReader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._window_end, self._allowed_bytes, self._omitted_bytes = 0.0, 0, 0

    def forward(self, is_last: bool = False) -> None:
        is_window_over = time.monotonic() >= self._window_end
        if self._omitted_bytes and (is_last or is_window_over):
            log.info("(%s more bytes of output are not shown.)", f"{self._omitted_bytes:,}")
            self._omitted_bytes = 0
        if is_window_over:
            self._window_end, self._allowed_bytes = time.monotonic() + WINDOW_SECONDS, MAX_WINDOW_BYTES
        if size := os.fstat(self._descriptor).st_size:
            data = os.pread(self._descriptor, self._allowed_bytes, 0)
            size = max(size, len(data))
            os.ftruncate(self._descriptor, 0)
            self._allowed_bytes -= len(data)
            self._omitted_bytes += size - len(data)
            lines = [line for line in data.decode(errors="replace").splitlines() if not line.startswith(RAY_MARKERS)]
            if any(lines):
                log.info("%s", "\n".join(lines))


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


@contextmanager
def forward_output(descriptors: Sequence[int], path: Path | None = None) -> Iterator[None]:
    """Redirect these file descriptors to a file, at `path` or a temporary one, which a thread reads and truncates.

    A pipe would deadlock native code that fills it while it holds the GIL.
    """
    with path.open("a+b") if path else tempfile.TemporaryFile("a+b") as file, ExitStack() as stack:
        # TemporaryFile does not set O_APPEND, without which writers keep their offset after a truncation.
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        reader, finished = _OutputReader(file.fileno()), threading.Event()

        def poll_output() -> None:
            while not finished.wait(POLL_SECONDS):
                _flush_streams()
                reader.forward()

        stack.callback(reader.forward, is_last=True)
        stack.callback(reader.forward)
        _flush_streams()
        for descriptor in descriptors:
            original = os.dup(descriptor)
            _original_descriptors[descriptor] = original
            stack.callback(_original_descriptors.pop, descriptor, None)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.callback(_flush_streams)
        thread = threading.Thread(target=poll_output, daemon=True, name="output")
        thread.start()
        stack.callback(thread.join)
        stack.callback(finished.set)
        yield


@contextmanager
def restore_stdout() -> Iterator[None]:
    """Within `forward_output`, send `print` to the original stdout."""
    if 1 not in _original_descriptors:
        yield
        return
    with (
        os.fdopen(_original_descriptors[1], "w", encoding=sys.stdout.encoding, closefd=False) as stdout,
        redirect_stdout(stdout),
    ):
        yield
