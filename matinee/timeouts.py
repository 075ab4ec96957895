"""Deadlines, polling, and interruption of the main thread when user code blocks it."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

POLL_SECONDS = 0.2


class Interrupted(BaseException):
    """Not an `Exception`, so that `except Exception` in the interrupted code does not catch it."""


@contextmanager
def interrupt_when(is_overdue: Callable[[], bool]) -> Iterator[None]:
    """Raise `Interrupted` in this block once `is_overdue()` is true. Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    finished = threading.Event()

    def handle_signal(*_: Any) -> None:
        if not finished.is_set() and is_overdue():
            finished.set()
            raise Interrupted

    def run_watchdog() -> None:
        while not finished.wait(POLL_SECONDS):
            if is_overdue():
                # SIGURG is ignored by default, so a late signal is harmless.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    previous_handler = signal.signal(signal.SIGURG, handle_signal)
    threading.Thread(target=run_watchdog, daemon=True, name="watchdog").start()
    try:
        yield
    finally:
        finished.set()
        signal.signal(signal.SIGURG, signal.SIG_DFL if previous_handler is None else previous_handler)


def create_deadline(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def wait_until[Result](
    condition: Callable[[], Result], timeout_seconds: float, interval_seconds: float = 0.05
) -> Result:
    """Poll `condition` until its result is true or the timeout expires, and return its last result."""
    is_expired = create_deadline(timeout_seconds)
    while not (result := condition()) and not is_expired():
        time.sleep(interval_seconds)
    return result
