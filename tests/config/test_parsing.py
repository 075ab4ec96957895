import runpy
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from matinee.agents import BUILT_IN_AGENTS, get_known_settings, load_agent
from matinee.config import Config, Task
from matinee.config.parsing import format_toml, parse_settings, read_toml
from matinee.errors import InputError
from matinee.run.preflight.resolution import Machine, resolve_config

SETTINGS = get_known_settings()


def parse_file(path, algo="dqn"):
    return parse_settings(read_toml(path), get_known_settings(load_agent(algo)), path)


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "settings.toml"


def test_counts_and_rates_accept_exponents_underscores_and_text():
    values = parse_settings(
        {"steps": "1e6", "capacity": 2e4, "warmup": "1_000", "learning-rate": "1e-4", "gamma": 1}, SETTINGS
    )
    assert values == {"steps": 1_000_000, "capacity": 20_000, "warmup": 1000, "learning_rate": 0.0001, "gamma": 1.0}
    assert type(values["steps"]) is type(values["capacity"]) is int


def test_all_errors_are_reported_at_once():
    with pytest.raises(InputError) as caught:
        parse_settings(
            {"gama": 0.9, "steps": 1.5, "batch": 0, "double": "maybe", "head": "c51", "seed": "nan"}, SETTINGS
        )
    assert str(caught.value).splitlines() == [
        "there is no setting 'gama'. Did you mean gamma?",
        "steps must be a whole number, not 1.5",
        "batch must be at least 1, not 0",
        "double must be true or false, not 'maybe'",
        "head must be one of scalar, iqn, not 'c51'",
        "seed must be a number, not 'nan'",
    ]


def test_an_unknown_algo_is_refused_with_the_valid_names():
    with pytest.raises(InputError, match="algo must be one of dqn, reinforce, q-learning or MODULE:CLASS, not 'ppo'"):
        load_agent("ppo")


def test_a_byte_order_mark_and_crlf_change_nothing(config_path):
    config_path.write_bytes(b"\xef\xbb\xbfgamma = 0.5\r\n[env_kwargs]\r\nis_slippery = false\r\n")
    assert parse_file(config_path) == {"gamma": 0.5, "env_kwargs": '{"is_slippery": false}'}


@pytest.mark.parametrize("algo", BUILT_IN_AGENTS)
def test_a_written_config_gives_the_same_run_on_another_machine(config_path, algo):
    task = Task(countable=True)
    config = resolve_config({"algo": algo, "env": 'a"b', "target_score": 3.0}, task, Machine(cores=2))
    config_path.write_text(format_toml(config))
    assert resolve_config(parse_file(config_path, algo), task, Machine(cores=64)) == config


def test_a_written_config_has_no_password():
    assert "secret" not in format_toml(Config(redis="rediss://me:secret@host:1/0?password=secret"))


@given(st.binary(max_size=200))
def test_any_bytes_give_settings_or_an_input_error(config_path, data):
    config_path.write_bytes(data)
    with suppress(InputError):
        assert parse_file(config_path).keys() <= SETTINGS.keys()


@given(
    st.sampled_from(sorted(SETTINGS)),
    st.sampled_from(["inf", "-1", "1e400", "9" * 5000, "[1]", "{a = 1979-05-27}", "07:32:00", "true", '"x"', "0", "3"]),
)
def test_any_toml_value_gives_a_config_or_an_input_error(config_path, name, value):
    config_path.write_text(f"{name} = {value}")
    algo = next(algo for algo in BUILT_IN_AGENTS if name in load_agent(algo).describe_settings())
    with suppress(InputError):
        config = resolve_config({"algo": algo} | parse_file(config_path), Task(), Machine())
        assert isinstance(getattr(config, name), SETTINGS[name].scalar_type)


def test_the_settings_page_is_current():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "docs/generate_settings.py"))
    assert generator["PAGE"].read_text() == generator["render_page"](), "run `make docs`"
