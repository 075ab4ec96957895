"""Sample a live run's replay from another program."""

import json
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, urlsplit

from matinee.errors import InputError
from matinee.replay.arrays import Arrays
from matinee.replay.reader import SegmentReader
from matinee.replay.sampler import Sampler
from matinee.replay.store import StoreRefused, StoreUnavailable

LIVE_FILE = "live.json"
PASSWORD_FILE = "redis.password"
"""Beside the socket of a run's own Redis, in a directory that only the run's owner can enter."""


def _add_own_password(url: str) -> str:
    """It goes only to the socket beside it, whatever a run directory names."""
    parts = urlsplit(url)
    if parts.scheme != "unix" or not (path := Path(parts.path).with_name(PASSWORD_FILE)).is_file():
        return url
    return f"unix://:{quote(path.read_text(), safe='')}@{parts.path}"


def attach(
    folder: str | Path, *, redis: str | None = None, n_step: int | None = None, alpha: float | None = None,
    seed: int | None = None,
) -> Sampler:  # fmt: skip
    """A sampler over the replay of the run that is writing `folder`. It does not affect the run.

    `redis` replaces the URL in the run directory, `n_step` shortens the run's returns; `alpha` turns on priorities.
    """
    from matinee.replay.redis_store import RedisStore

    try:
        live = json.loads((Path(folder) / LIVE_FILE).read_text())
        store = RedisStore(redis or _add_own_password(live["redis"]), live["run"])
        layout = store.get_layout()
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, KeyError):
        raise InputError(f"no run in local or cluster mode is writing {folder}") from None
    except (StoreUnavailable, StoreRefused, PermissionError) as error:
        raise InputError(f"cannot attach to {folder}: {error}") from None
    if layout.capacity == 1:
        raise InputError(f"the run in {folder} keeps no replay: its agent uses each step once")
    if n_step is not None and not 1 <= n_step <= layout.n_step:
        raise InputError(f"n_step must be from 1 to the run's own, {layout.n_step}, not {n_step}")
    sampler = Sampler(SegmentReader(store, replace(layout, n_step=n_step or layout.n_step)), Arrays(seed), alpha)
    sampler.refresh()
    return sampler
