"""A real Prometheus, with the shipped config, scrapes real runs and answers the dashboard's and the alerts' queries."""

import json
import math
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml
from deploy.machines import REPOSITORY
from run.harness import find_free_port

from benchmarks.live_run import wait_for

DEPLOY = REPOSITORY / "deploy"


@contextmanager
def start_process(*command, log):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def start_prometheus(directory, target_port):
    """Yields a function from a query to its finite series."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{target_port}"]}]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{find_free_port()}"

    def run_query(query):
        try:
            with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as response:
                return [
                    series
                    for series in json.load(response)["data"]["result"]
                    if math.isfinite(float(series["value"][1]))
                ]
        except URLError as error:
            assert getattr(error, "code", 503) == 503, f"{query}: {error}"  # 503, or no answer: it is starting
            return []

    flags = [f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/data"]
    with start_process("prometheus", *flags, f"--web.listen-address={address}", log=directory / "prometheus.log"):
        yield run_query


@pytest.mark.parametrize(
    ("algo", "exploration", "losses"), [("dqn", "epsilon", {"loss", "Q"}), ("reinforce", "entropy", {"loss"})]
)
def test_every_panel_and_alert_finds_its_data_in_a_real_run(tmp_path, algo, exploration, losses):
    dashboard = json.loads((DEPLOY / "grafana/dashboards/matinee.json").read_text())
    queries = {
        panel["title"]: target["expr"].replace("$run", ".*").replace("$__rate_interval", "20s")
        for panel in dashboard["panels"]
        for target in panel.get("targets", [])
    }
    # Also each metric by itself: a query that joins several with `or` would hide a misspelt one.
    metric_names = set(re.findall(r"matinee_\w+", json.dumps(queries) + (DEPLOY / "prometheus/alerts.yml").read_text()))
    other_algorithm_metrics = {"matinee_entropy"} if algo == "dqn" else {"matinee_epsilon", "matinee_q_value"}
    pending_queries = {*queries.values(), *(metric_names - other_algorithm_metrics)}

    port, log = find_free_port(), tmp_path / "run.log"
    train = [Path(sys.executable).with_name("matinee"), "train", "CartPole-v1", "--algo", algo, "--actors", "1"]
    train += ["--max-minutes", "4", "--metrics-port", str(port), "--out", tmp_path / "watched"]
    with start_process(*train, log=log) as run, start_prometheus(tmp_path, port) as run_query:

        def are_all_answered():
            assert run.poll() is None, f"{pending_queries}\n{log.read_text()}"
            pending_queries.difference_update([query for query in pending_queries if run_query(query)])
            return not pending_queries

        wait_for(are_all_answered, lambda: f"data for {pending_queries}", interval_seconds=0.5)
        assert {series["metric"]["kind"] for series in run_query(queries["Exploration"])} == {exploration}
        assert {series["metric"]["kind"] for series in run_query(queries["Loss and Q-value"])} == losses
        assert {series["metric"]["role"] for series in run_query(queries["Time spent waiting"])} == {"actor", "learner"}
        (bottleneck,) = run_query(queries["What limits the run"])
        assert bottleneck["metric"]["advice"]
        assert 0 <= float(bottleneck["value"][1]) <= 1
        (name,) = {series["metric"]["run"] for series in run_query('{__name__=~"matinee_.*"}')}
        assert "watched" in name
        # Each rule's own expression, because most alerts take minutes to fire.
        rules = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
        wait_for(lambda: run_query("rate(matinee_updates_total[2m]) > 0"), "updates", 300, interval_seconds=0.5)
        assert [rule["alert"] for rule in rules if run_query(rule["expr"])] == []

        with urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            lint = subprocess.run(["promtool", "check", "metrics"], input=page.read(), capture_output=True)
        assert lint.returncode == 0, lint.stderr.decode()
