"""The files under deploy/, checked by the programs that read them."""

import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest
import yaml

REPOSITORY = Path(__file__).parents[2]
DEPLOY = REPOSITORY / "deploy"


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_cluster_file(name):
    return yaml.safe_load((DEPLOY / "ray" / name).read_text())


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # the classic format opens in every Grafana
def test_the_dashboard_is_what_its_generator_writes():
    generator = runpy.run_path(str(DEPLOY / "grafana/generate.py"))
    assert (DEPLOY / "grafana/dashboards/matinee.json").read_text() == generator["render_dashboard"](), (
        "run `make docs`"
    )


def test_every_panel_uses_the_provisioned_data_source_and_follows_the_run_selector():
    (source,) = yaml.safe_load((DEPLOY / "grafana/provisioning/datasources/prometheus.yaml").read_text())["datasources"]
    panels = json.loads((DEPLOY / "grafana/dashboards/matinee.json").read_text())["panels"]
    row_titles = [panel["title"] for panel in panels if panel["type"] == "row"]
    assert row_titles == ["Learning", "Throughput", "Replay", "Health"]
    for panel in (panel for panel in panels if panel["type"] != "row"):
        assert panel["datasource"]["uid"] == source["uid"]
        for target in panel["targets"]:
            assert target["expr"].count("matinee_") == target["expr"].count('run=~"$run"') > 0


def test_promtool_accepts_the_config_and_its_rules():
    assert "4 rules found" in run_command("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_alerts_fire_when_they_should_and_only_then():
    assert "SUCCESS" in run_command("promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yml")


@pytest.mark.parametrize("name", ["ssh.yaml", "aws.yaml"])
def test_cluster_files_pass_rays_schema_and_stay_safe_with_its_defaults_filled_in(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(read_cluster_file(name))
    validate_config(config)
    commands = " ".join(command for key in config if key.endswith("_commands") for command in config[key])
    assert config["auth_mode"] == "token"
    assert "security_group" not in config["provider"]
    assert "0.0.0.0" not in commands
    assert "pip install" not in commands, "one of Ray's default set-up commands came through"
    assert all((REPOSITORY / source).exists() for source in config["file_mounts"].values())


def test_the_ssh_file_refuses_a_public_address():
    (check,) = read_cluster_file("ssh.yaml")["initialization_commands"]

    def run_check(address):
        environment = os.environ | {"SSH_CONNECTION": f"10.0.0.1 50000 {address} 22"}
        return subprocess.run(["bash", "-c", check], env=environment, capture_output=True, text=True)

    assert run_check("192.168.1.5").returncode == 0
    refusal = run_check("1.2.3.4")
    assert refusal.returncode == 1
    assert "1.2.3.4 is public" in refusal.stderr


def test_aws_workers_are_given_the_heads_image(tmp_path):
    config = read_cluster_file("aws.yaml")
    on_head = tmp_path / "ray_bootstrap_config.yaml"
    on_head.write_text(json.dumps(config))
    (pin_image,) = config["head_setup_commands"]
    run_command(
        "bash", "-c", f"cloud-init() {{ echo ami-123; }}; {pin_image}", env=os.environ | {"HOME": str(tmp_path)}
    )
    for node_type in config["available_node_types"].values():
        node_type["node_config"]["ImageId"] = "ami-123"
    assert json.loads(on_head.read_text()) == config


@pytest.mark.slow
def test_compose_accepts_its_file_and_keeps_everything_on_loopback():
    command = ["docker-compose", "-f", DEPLOY / "compose.yaml"]
    assert sorted(run_command(*command, "config", "--services").split()) == ["grafana", "prometheus"]
    services = json.loads(run_command(*command, "--profile", "train", "config", "--format", "json"))["services"]
    assert "--web.listen-address=127.0.0.1:9090" in services["prometheus"]["command"]
    assert services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    build = services["train"]["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()
    for service in services.values():
        assert "ports" not in service
        assert all(Path(volume["source"]).is_dir() for volume in service["volumes"] if volume["type"] == "bind")
