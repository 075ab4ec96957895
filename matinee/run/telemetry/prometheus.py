"""The /metrics page."""

import errno
from collections.abc import Iterator
from dataclasses import fields

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from matinee.errors import InputError
from matinee.metrics import ADVICE, AGENT_METRIC_HELP, MetricsSnapshot, to_identifier

DEFAULT_PORT = 9471
FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily}


class MetricsServer(Collector):
    """Serves only the latest snapshot, so a dead actor leaves no stale series."""

    def __init__(self, host: str, port: int) -> None:
        self.run = ""
        self._snapshot: MetricsSnapshot | None = None
        """None until the first: after a resume, zeros would look like a reset of every counter."""
        registry = CollectorRegistry()
        registry.register(self)
        for candidate in [port] if port else [DEFAULT_PORT, 0]:
            try:
                self._server, _ = start_http_server(candidate, host, registry)
                break
            except OSError as error:
                if port or not candidate or error.errno != errno.EADDRINUSE:
                    raise InputError(f"cannot serve /metrics on {host} port {candidate}: {error.strerror}") from None
        self.url = f"http://{host}:{self._server.server_port}/metrics"

    def publish(self, snapshot: MetricsSnapshot, is_logged: bool = False) -> None:
        self._snapshot = snapshot

    def _create_metric(self, name: str, value: float, kind: str, help: str) -> Metric:
        metric = FAMILIES[kind](f"matinee_{name}", help, labels=["run"])
        metric.add_metric([self.run], value)
        return metric

    def collect(self) -> Iterator[Metric]:
        if (snapshot := self._snapshot) is None:
            return
        for name, value in {to_identifier(name): value for name, value in snapshot.agent_metrics.items()}.items():
            yield self._create_metric(name, value, "gauge", AGENT_METRIC_HELP.get(name, "A metric of the agent."))
        for item in fields(snapshot):
            if item.metadata and getattr(snapshot, item.name) is not None:
                yield self._create_metric(item.name, getattr(snapshot, item.name), **item.metadata)
        for name, text in (("work_seconds", "Time at work."), ("wait_seconds", "Time waiting for the other side.")):
            by_role = CounterMetricFamily(f"matinee_{name}", text, labels=["run", "role"])
            for role, seconds in getattr(snapshot, name).items():
                by_role.add_metric([self.run, role], seconds)
            yield by_role
        bottleneck = GaugeMetricFamily(
            "matinee_bottleneck_info", "Fraction of its time that one side waits.", labels=["run", "limit", "advice"]
        )
        limit, wait_fraction = snapshot.bottleneck
        bottleneck.add_metric([self.run, limit, ADVICE[limit]], wait_fraction)
        yield bottleneck

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
