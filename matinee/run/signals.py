"""Turn Ctrl-C and SIGTERM into a request to stop."""

import math
import signal
import threading
import time
from typing import Any

REASONS = {signal.SIGINT: "interrupt", signal.SIGTERM: "sigterm"}
GRACE_SECONDS = 3


class StopRequest:
    def __init__(self) -> None:
        self.reason: str | None = None
        signal_numbers = REASONS if threading.current_thread() is threading.main_thread() else ()
        self._previous_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in signal_numbers}
        self._deadline = math.inf
        self.install_handlers()

    def install_handlers(self) -> None:
        """Install the signal handlers. Call again after `ray.init`, which replaces the SIGTERM handler."""
        for signal_number in self._previous_handlers:
            signal.signal(signal_number, self._handle_signal)

    def is_overdue(self) -> bool:
        """Whether GRACE_SECONDS have passed since the request, as when Redis or an environment hangs."""
        return time.monotonic() > self._deadline

    def _handle_signal(self, signal_number: Any, _: Any) -> None:
        if self.reason is None:
            self.reason, self._deadline = REASONS[signal_number], time.monotonic() + GRACE_SECONDS
        elif self.reason == REASONS[signal_number] == "interrupt":
            raise KeyboardInterrupt  # A second Ctrl-C skips the graceful shutdown.

    def close(self) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)
