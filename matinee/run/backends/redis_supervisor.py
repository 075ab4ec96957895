"""Detect Redis outages and data loss, restart the run's own server, and restore the run's data."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from matinee.errors import RunError
from matinee.replay.redis_store import RedisStore, Server
from matinee.replay.store import Status, StoreFull, StoreUnavailable
from matinee.run.backends.redis_server import RedisServer

CHECK_INTERVAL_SECONDS = 1.0
TIMEOUT_SECONDS = 600
MAX_CONSECUTIVE_FAILURES = 6

log = logging.getLogger(__name__)


class RedisSupervisor:
    def __init__(self, store: RedisStore, own_server: RedisServer | None) -> None:
        self._store, self._own_server = store, own_server
        self.server: Server = store.renew_ttl()
        self.local_url = own_server.socket_url if own_server else None
        self.restarts = 0
        self._checked_at = time.monotonic()
        self._unavailable_since: float | None = None
        self._steps_at_failures: deque[int] = deque(maxlen=MAX_CONSECUTIVE_FAILURES)

    def poll_status(self, last: Status, refill: Callable[[], None]) -> Status | None:
        """Return the store's status, or None while Redis is unavailable. Call `refill` if it has lost the run."""
        status = None
        with suppress(StoreUnavailable):
            status = self._store.get_status()
        is_check_due = time.monotonic() - self._checked_at >= CHECK_INTERVAL_SECONDS
        if status and status.steps >= last.steps and not self._unavailable_since and not is_check_due:
            return status
        try:
            is_lost = not self._store.is_intact() or self._store.get_status().steps < last.steps
            previous_server, self.server = self.server, self._store.renew_ttl()
            self._checked_at = time.monotonic()
            if is_lost:
                is_same_server = self.server.identity == previous_server.identity
                if is_same_server and self.server.evicted_keys > previous_server.evicted_keys:
                    raise StoreFull
                log.warning("Redis has lost the run's data, which is being restored.")
                refill()
                self.restarts += 1
            elif self._unavailable_since:
                log.info("Redis is reachable again.")
            self._unavailable_since = None
            return self._store.get_status()
        except StoreUnavailable as error:
            if self._own_server:
                self._restart_server(self._own_server, last.steps)
            else:
                self._record_outage(error)
            return None

    def _restart_server(self, server: RedisServer, steps: int) -> None:
        self._steps_at_failures.append(steps)
        if self._steps_at_failures.count(steps) == MAX_CONSECUTIVE_FAILURES:
            raise RunError(
                f"Redis died {MAX_CONSECUTIVE_FAILURES} times in a row without a new step. If the system"
                " killed it for lack of memory, resume with a lower --capacity."
                f" Its log ends:\n{server.read_log_tail()}"
            )
        log.warning("Redis died or hung, and is being restarted.")
        server.restart()

    def _record_outage(self, error: StoreUnavailable) -> None:
        if self._unavailable_since is None:
            self._unavailable_since = time.monotonic()
            log.warning("Waiting for %s", error)
        if time.monotonic() - self._unavailable_since > TIMEOUT_SECONDS:
            raise RunError(f"timed out after {TIMEOUT_SECONDS // 60} minutes waiting for {error}")

    def create_memory_error(self, last: Status | None, bytes_per_step: float) -> RunError:
        with suppress(StoreUnavailable):
            self.server = self._store.renew_ttl()
        limit, held_bytes = self.server.max_memory_bytes, last.held_bytes if last else 0
        available_bytes = max(limit - max((self.server.memory_bytes or 0) - 1.5 * held_bytes, 0), limit / 10)
        if last and last.held_steps:
            # Eviction has freed memory, but held_bytes did not fit.
            bytes_per_step = held_bytes / last.held_steps
            available_bytes = min(available_bytes or math.inf, 1.5 * held_bytes)
        # Divide by 2, because Redis rounds allocations up and buffers its replies.
        suggested_capacity = int(float(f"{available_bytes / 2 / bytes_per_step:.2g}"))
        limit_text = f" (maxmemory {limit / 1e6:,.0f} MB)" if limit else ""
        return RunError(
            f"Redis reached its memory limit{limit_text}, and refused or evicted this run's data."
            f" Raise maxmemory, or resume with --capacity {suggested_capacity}, which would fit"
        )
