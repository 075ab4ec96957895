"""The store in Redis: a stream of segments, a hash of counts, and the weights."""

import hashlib
import json
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from typing import Any

import msgspec
import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from matinee.config.addresses import PASSWORD_VARIABLE, redact_passwords
from matinee.errors import InputError
from matinee.replay.segment import Layout
from matinee.replay.store import (
    NO_EPISODES,
    READ_COUNT,
    Entry,
    Episode,
    EpisodeReport,
    Status,
    StoreFull,
    StoreRefused,
    StoreUnavailable,
    join_windows,
)

KEYS = ("status", "segments", "sizes", "episodes", "writers", "weights")
STATUS_FIELDS = [field.name for field in fields(Status)]
SOCKET_SECONDS = 10
KEY_TTL_SECONDS = 3600
REPLY_OPTIONS = ("protocol", "decode_responses", "legacy_responses")
CLUSTER_ERRORS = (exceptions.AskError, exceptions.ClusterDownError, exceptions.ClusterCrossSlotError)
TRANSIENT_ERRORS = (exceptions.ReadOnlyError, exceptions.NoScriptError, exceptions.MasterDownError)
TRANSIENT_MESSAGES = ("BUSY", "LOADING", "READONLY", "NOREPLICAS", "MISCONF", "UNBLOCKED", "equal or smaller")
"""XADD returns the last of these after another client has added to the stream. The driver then restores the stream."""
MAX_DIGESTS = 1024
"""`create` resets the writers' sequence numbers, so a retry of one of its last entries is detected by its SHA-1."""

# "%d" throughout, because Lua writes large numbers with an exponent.
APPEND = """
local status, segments, sizes, episodes, writers = unpack(KEYS)
local writer, sequence, data, steps = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local state = redis.call('HMGET', status, 'steps', 'limit', 'consumed_steps', 'capacity')
if not state[1] then return false end
local total = tonumber(state[1])
local last_sequence = redis.call('HGET', writers, writer)
if sequence <= tonumber(last_sequence or -1) or total >= tonumber(state[2]) then return total end
if not last_sequence and redis.call('HDEL', writers, redis.sha1hex(data)) == 1 then
  redis.call('HSET', writers, writer, ARGV[2])
  return total
end
total = total + steps
redis.call('XADD', segments, string.format('%d-0', total), 'data', data)
redis.call('HSET', writers, writer, ARGV[2])
redis.call('RPUSH', sizes, string.format('%d %d %d', total, steps, #data))
local held_steps, held_bytes = steps, #data
local evict_until = math.min(total - tonumber(state[4]), tonumber(state[3]))
while true do
  local entry_end, entry_steps, entry_bytes = string.match(redis.call('LINDEX', sizes, 0), '(%d+) (%d+) (%d+)')
  if tonumber(entry_end) > evict_until then break end
  redis.call('LPOP', sizes)
  redis.call('XDEL', segments, entry_end .. '-0')
  held_steps, held_bytes = held_steps - entry_steps, held_bytes - entry_bytes
end
redis.call('HSET', status, 'steps', string.format('%d', total))
redis.call('HINCRBY', status, 'held_steps', string.format('%d', held_steps))
redis.call('HINCRBY', status, 'held_bytes', string.format('%d', held_bytes))
redis.call('HINCRBY', status, 'episodes', ARGV[5])
if ARGV[7] then redis.call('HSET', episodes, ARGV[6], string.format('[%d,%s]', total, ARGV[7])) end
return total
"""
SET_IF_PRESENT = """
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
return redis.call('HSET', KEYS[1], unpack(ARGV))
"""


@dataclass(frozen=True)
class Server:
    """Fields of the server's INFO reply."""

    identity: str
    memory_bytes: int | None
    max_memory_bytes: int
    evicted_keys: int


def _remove_reply_options(url: str) -> str:
    """Return `url` without the REPLY_OPTIONS, which would change the types of replies."""
    address, _, query = url.partition("?")
    options = [option for option in query.split("&") if option.partition("=")[0] not in REPLY_OPTIONS]
    return f"{address}?{'&'.join(options)}" if any(options) else address


def _is_transient(error: redis.ResponseError) -> bool:
    return isinstance(error, TRANSIENT_ERRORS) or any(word in str(error) for word in TRANSIENT_MESSAGES)


def _parse_end(entry_id: bytes) -> int:
    return int(entry_id.partition(b"-")[0])


class RedisStore:
    def __init__(self, url: str, run: str, password: str | None = None) -> None:
        self.url, self.run = url, run
        # The braces are a hash tag, which keeps a run's keys on one shard behind a proxy.
        self._keys = {name: f"matinee:{{{run}}}:{name}" for name in KEYS}
        self._password = os.environ.get(PASSWORD_VARIABLE, "") if password is None else password
        try:
            pool = redis.ConnectionPool.from_url(
                _remove_reply_options(url), password=self._password, protocol=2, socket_timeout=SOCKET_SECONDS,
                socket_connect_timeout=3, retry=Retry(NoBackoff(), 1),
            )  # fmt: skip
            self._redis: Any = redis.Redis.from_pool(pool)
        except ValueError:
            raise InputError(
                "the Redis URL must look like redis://:PASSWORD@HOST:PORT/DB, rediss://... or unix:///PATH,"
                " with any of / ? # @ in the password percent-encoded"
            ) from None
        self._append = self._redis.register_script(APPEND)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker opens its own connections, with the driver's password."""
        return RedisStore, (self.url, self.run, self._password)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            if "maxmemory" in str(error):
                raise StoreFull from None
            server_name = f"Redis at {redact_passwords(self.url)}"
            if isinstance(error, CLUSTER_ERRORS) and not isinstance(error, exceptions.MasterDownError):
                raise InputError(self._describe_cluster()) from None
            if isinstance(error, redis.ResponseError) and not _is_transient(error):
                raise StoreRefused(f"{server_name} refused a command: {error}") from None
            raise StoreUnavailable(f"{server_name}: {error}") from None

    def _require_reply(self, reply: Any) -> Any:
        """Call this outside `_translate_errors`, which would prefix the server's name a second time."""
        if reply is None:
            raise StoreUnavailable(f"Redis at {redact_passwords(self.url)} does not hold the run {self.run}")
        return reply

    def create(self, layout: Layout, status: Status, entries: Iterable[Entry]) -> None:
        self.delete()
        held_steps = held_bytes = 0
        previous = max(0, status.steps - layout.capacity)
        digests: deque[str] = deque(maxlen=MAX_DIGESTS)
        with self._translate_errors():
            pipeline = self._redis.pipeline(transaction=False)
            for end, data in entries:
                pipeline.xadd(self._keys["segments"], {"data": data}, id=f"{end}-0")
                pipeline.rpush(self._keys["sizes"], f"{end} {end - previous} {len(data)}")
                held_steps, held_bytes, previous = held_steps + end - previous, held_bytes + len(data), end
                digests.append(hashlib.sha1(data, usedforsecurity=False).hexdigest())
                if len(pipeline) >= 2 * READ_COUNT:
                    pipeline.execute()
            if digests:
                pipeline.hset(self._keys["writers"], mapping=dict.fromkeys(digests, 0))
            pipeline.execute()
            state = asdict(status) | {"held_steps": held_steps, "held_bytes": held_bytes}
            state |= {"capacity": layout.capacity, "layout": json.dumps(asdict(layout))}
            self._redis.hset(self._keys["status"], mapping=state)

    def get_layout(self) -> Layout:
        with self._translate_errors():
            text = self._redis.hget(self._keys["status"], "layout")
        return msgspec.json.decode(self._require_reply(text), type=Layout)

    def get_status(self) -> Status:
        with self._translate_errors():
            values = self._redis.hmget(self._keys["status"], STATUS_FIELDS)
        return Status(*(int(self._require_reply(value)) for value in values))

    def get_recent_episodes(self) -> list[Episode]:
        with self._translate_errors():
            pipeline = self._redis.pipeline().hvals(self._keys["episodes"]).hget(self._keys["status"], "actors")
            windows, actor_count = pipeline.execute()
        return join_windows(map(json.loads, windows), int(self._require_reply(actor_count)))

    def append(self, writer: str, sequence: int, data: bytes, steps: int, episodes: EpisodeReport = NO_EPISODES) -> int:
        window = [episodes.actor, json.dumps(episodes.window)] if episodes.window else []
        arguments: list[Any] = [writer, sequence, data, steps, episodes.finished_count, *window]
        with self._translate_errors():
            total_steps = self._append(list(self._keys.values()), arguments)
        return self._require_reply(total_steps)

    def read(self, after: int, wait_seconds: float = 0) -> list[Entry]:
        # Split the wait, because one blocking read longer than SOCKET_SECONDS would time out.
        attempt_count = math.ceil(wait_seconds / (SOCKET_SECONDS / 2)) or 1
        for _ in range(attempt_count):
            if entries := self._read_once(after, math.ceil(wait_seconds / attempt_count * 1000)):
                break
        return entries

    def _read_once(self, after: int, block_milliseconds: int) -> list[Entry]:
        with self._translate_errors():
            pipeline = self._redis.pipeline(transaction=False)
            pipeline.xread({self._keys["segments"]: f"{after}-{2**64 - 1}"}, READ_COUNT, block_milliseconds or None)
            streams, steps = pipeline.hget(self._keys["status"], "steps").execute()
        entries = [
            Entry(_parse_end(name), values.get(b"data", b""))
            for _, stream_entries in streams or ()
            for name, values in stream_entries
        ]
        # An entry with end > steps is from another client, and would move the reader's cursor past unread steps.
        return [entry for entry in entries if entry.end <= int(steps or 0)]

    def set(self, weights: bytes | None = None, **fields: int) -> None:
        if weights is not None:
            fields["weights_bytes"] = len(weights)
        pairs = [part for pair in fields.items() for part in pair]
        with self._translate_errors():
            pipeline = self._redis.pipeline()
            if weights is not None:
                pipeline.set(self._keys["weights"], weights, ex=KEY_TTL_SECONDS)
            replies = pipeline.eval(SET_IF_PRESENT, 1, self._keys["status"], *pairs).execute()
        self._require_reply(replies[-1])

    def get_weights(self) -> tuple[int, bytes]:
        with self._translate_errors():
            pipeline = self._redis.pipeline().hget(self._keys["status"], "version").get(self._keys["weights"])
            version, data = pipeline.execute()
        return int(self._require_reply(version)), self._require_reply(data)

    def renew_ttl(self) -> Server:
        """Reset the keys' TTL, which removes them after a driver is killed, and return the server's INFO fields."""
        with self._translate_errors():
            pipeline = self._redis.pipeline(transaction=False)
            for key in self._keys.values():
                pipeline.expire(key, KEY_TTL_SECONDS)
            pipeline.execute()
            try:
                info = self._redis.info()
            except redis.ResponseError:  # An ACL without @dangerous forbids INFO.
                return Server("", None, 0, 0)
        if info.get("cluster_enabled"):
            raise InputError(self._describe_cluster())
        return Server(str(info["run_id"]), info["used_memory"], info.get("maxmemory", 0), info["evicted_keys"])

    def _describe_cluster(self) -> str:
        return f"{redact_passwords(self.url)} is a node of a Redis Cluster, which is not supported: use one server"

    def is_intact(self) -> bool:
        """Whether all the run's keys exist, and no foreign entry at the stream's end blocks the next append."""
        with self._translate_errors():
            pipeline = self._redis.pipeline().hmget(self._keys["status"], "steps", "held_steps", "version")
            pipeline.xlen(self._keys["segments"]).llen(self._keys["sizes"]).exists(self._keys["weights"])
            pipeline.xrevrange(self._keys["segments"], count=1)
            (steps, held_steps, version), segments, sizes, weights_keys, last = pipeline.execute()
        return (
            held_steps is not None
            # Compare lengths, because the next append recreates an evicted key.
            and (int(held_steps) == 0 or segments >= sizes > 0)
            and (int(version) < 0 or weights_keys == 1)
            and all(_parse_end(name) <= int(steps) for name, _ in last)
        )

    def delete(self) -> None:
        with self._translate_errors():
            self._redis.unlink(*self._keys.values())
