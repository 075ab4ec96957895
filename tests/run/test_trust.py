"""A run directory is untrusted input."""

import shutil
import sys
from pathlib import Path

import pytest

import matinee
from matinee.errors import InputError
from matinee.run import commands

FORMAT_1 = Path(__file__).with_name("format_1") / "vector_dqn"
MODULE = 'import gymnasium\ngymnasium.register("Untrusted-v0", gymnasium.spec("CartPole-v1").entry_point)\n'
ENV = "untrusted_env:Untrusted-v0"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """An untrusted run, whose environment names a module in the working directory."""
    directory = shutil.copytree(FORMAT_1, tmp_path / "run")
    (directory / "config.toml").write_text((directory / "config.toml").read_text().replace("CartPole-v1", ENV))
    (tmp_path / "untrusted_env.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield directory
    sys.modules.pop("untrusted_env", None)


@pytest.mark.parametrize("command", ["eval", "resume"])
def test_the_module_that_a_directory_names_is_not_imported_without_consent(directory, call_cli, command):
    Path("untrusted_env.py").write_text("open('imported', 'w')")
    result = call_cli(command, directory)
    assert result.returncode == 2
    assert "would import the module 'untrusted_env'" in result.stderr
    assert "--trust" in result.stderr
    assert not Path("imported").exists()


def test_load_needs_no_consent_because_it_imports_nothing(directory):
    matinee.load(directory)
    assert "untrusted_env" not in sys.modules


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("consent", [{"trusted": True}, {"env": ENV}], ids=["agreed", "named"])
def test_consent_is_recorded_for_that_working_directory_only(directory, monkeypatch, consent):
    commands.reopen_run(directory, commands.UserCode(**consent))
    assert commands.reopen_run(directory, commands.UserCode())[0].environment.spec.id == "Untrusted-v0"
    monkeypatch.chdir(directory)
    with pytest.raises(InputError, match="--trust"):
        commands.reopen_run(directory, commands.UserCode())


def test_a_directory_cannot_make_resume_contact_or_open_an_address(tmp_path):
    directory = shutil.copytree(FORMAT_1, tmp_path / "run")
    settings = (directory / "config.toml").read_text().replace('"127.0.0.1"', '"127.0.0.2"')
    (directory / "config.toml").write_text(settings + f'redis = "unix://{tmp_path}/absent.sock"\n')
    resumed, _ = commands.resume_run(directory, commands.UserCode(), {})
    assert (resumed.read_config().redis, resumed.read_config().metrics_host) == (None, "127.0.0.1")


@pytest.mark.parametrize("name", [".lock", ".run.json.partial", "progress.jsonl", "replay/0000000000000001.segments"])
def test_resume_writes_through_no_link_in_the_directory(tmp_path, name):
    directory = shutil.copytree(FORMAT_1, tmp_path / "run")
    (directory / name).unlink(missing_ok=True)
    (directory / name).symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="symbolic link"):
        matinee.resume(directory)
    assert not (tmp_path / "elsewhere").exists()
