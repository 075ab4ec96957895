"""Progress on stderr: a live display on a terminal, and plain lines elsewhere."""

import datetime
import logging
from collections import deque
from functools import partial

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from matinee.config import Config
from matinee.metrics import MetricsSnapshot

LINE_SECONDS = 10

console = Console(stderr=True, highlight=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    """Puts messages above the live display, as plain text."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(Text(record.getMessage()))


def enable_console_logging() -> None:
    logger = logging.getLogger("matinee")
    if not logger.handlers:
        logger.addHandler(ConsoleHandler())
        logger.setLevel(logging.INFO)


def _format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e9))))


class Display:
    def __init__(self, config: Config, start_seconds: float) -> None:
        self._config, self._start_seconds = config, start_seconds
        self._recent: deque[MetricsSnapshot] = deque(maxlen=20)
        self._next_line_seconds = start_seconds + 2
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        if console.is_terminal and not config.trace:
            self._live.start()

    def show_progress(self, snapshot: MetricsSnapshot, is_logged: bool) -> None:
        config = self._config
        self._recent.append(snapshot)
        oldest = self._recent[0]
        elapsed = max(snapshot.seconds - oldest.seconds, 1e-9)
        step_rate = (snapshot.steps - oldest.steps) / elapsed
        update_rate = (snapshot.updates - oldest.updates) / elapsed
        remaining = [] if config.past_budget or not step_rate else [(config.steps - snapshot.steps) / step_rate]
        if config.max_minutes:
            remaining.append(config.max_minutes * 60 - (snapshot.seconds - self._start_seconds))
        line = (
            f"{_format_duration(snapshot.seconds)}  steps {snapshot.steps:,}"
            f"{'' if config.past_budget else f' of {config.steps:,}'}"
            f"  score {'-' if snapshot.score is None else f'{snapshot.score:,.2f}'}"
            f"{'' if config.target_score is None else f' of {config.target_score:g}'}"
            f"  {step_rate:,.0f} steps/s  {update_rate:,.0f} updates/s  lag {snapshot.weights_lag_updates:.0f}"
            f"{f'  {_format_duration(max(min(remaining), 0))} left' if remaining else ''}"
        )
        if self._live.is_started:
            bar = ProgressBar(config.steps, snapshot.steps, width=60)
            wrapped = partial(Text, no_wrap=False, overflow="fold")
            self._live.update(Group(wrapped(line), bar, wrapped(f"\n{snapshot.bottleneck}", "dim")), refresh=True)
        elif is_logged and snapshot.seconds >= self._next_line_seconds:
            self._next_line_seconds = snapshot.seconds + LINE_SECONDS
            console.print(Text(f"{line}  ({snapshot.bottleneck})" if snapshot.updates else line))

    def close(self) -> None:
        self._live.stop()
