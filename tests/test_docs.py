"""Check every `matinee` command in the README and the docs, and run them and the Python snippets at small sizes.

A page runs from top to bottom in a directory of its own. A run that it opens without training it gets a stub. A block
under the line `<!-- not run -->` is only parsed.
"""

import importlib
import re
import shlex
import shutil
import textwrap
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

import matinee
from matinee import api, cli
from matinee.agents import get_known_settings
from matinee.cli.flags import find_settings
from matinee.config.parsing import parse_settings
from matinee.results import sweep, trials  # noqa: F401  Before any patch, which sweep would import and keep.
from matinee.run import commands
from matinee.run.storage.run_directory import RunDirectory

ROOT = Path(__file__).parent.parent
PAGES = [str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]]
BLOCK = re.compile(r"^(<!-- not run -->\n)? *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(rf"(?:^\$? *|[ '])matinee ((?:{'|'.join(cli.COMMANDS)}) .*)")
ATARI = re.compile(r"ALE/|NoFrameskip|pong|breakout", re.IGNORECASE)
UNSET_LOCATION_SETTINGS = dict.fromkeys(["ray", "redis", "actors", "device", "metrics_host", "metrics_port"])


def parse_command(line):
    """The arguments of the `matinee` command in `line`, also where another command, such as `ray exec`, runs it."""
    if line.lstrip().startswith("#") or not (match := COMMAND.search(line)):
        return None
    quoted = line[: match.start(1)].count("'") % 2
    text = match[1].rpartition("'")[0] if quoted else match[1]
    return shlex.split(re.split(r" (?:\||2?>|&+|;)(?: |$)", text)[0], comments=True)


def parse_steps(page):
    """Yield (should_run, step), where a step is a command's arguments or a snippet's code."""
    for not_run, language, text in BLOCK.findall((ROOT / page).read_text(encoding="utf-8")):
        if language == "python":
            yield not not_run, compile(textwrap.dedent(text), page, "exec")
        elif language in ("sh", "bash", "console", "shell"):
            lines = text.replace("\\\n", " ").splitlines()
            command_lines = [line for line in lines if language != "console" or line.startswith("$")]
            yield from ((not not_run, arguments) for arguments in map(parse_command, command_lines) if arguments)


def shrink_settings(env, settings):
    settings = settings | UNSET_LOCATION_SETTINGS | {"serial": True, "steps": 16 if settings.get("trace") else 128}
    settings |= {"warmup": 64, "capacity": 256, "batch": 16, "samples_per_step": 1, "lanes": 1}
    if isinstance(env, str) and ATARI.search(env) and not settings.get("env_kwargs"):
        settings["env_kwargs"] = {"max_num_frames_per_episode": 200}
    return settings


@pytest.fixture(scope="module")
def provide_run(tmp_path_factory):
    start = commands.start_run

    @cache
    def train_once(env):
        return start(commands.UserCode(env), shrink_settings(env, {}), tmp_path_factory.mktemp("stub"))[0].path

    def copy_run_if_missing(path):
        path = Path(path)
        if not path.exists() and not any(Path().glob(str(path))):
            shutil.copytree(train_once("PongNoFrameskip-v4" if ATARI.search(str(path)) else "CartPole-v1"), path)

    return copy_run_if_missing


@pytest.fixture
def small_runs(tmp_path, monkeypatch, provide_run):
    def wrap_attribute(owner, name, wrapper):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))

    def start(original, code, settings, out, *more, **options):
        # Always under this directory, and afresh, since a page may show several ways to make one run.
        out = out and Path(str(out).lstrip("~/"))
        if out and out.resolve().is_relative_to(tmp_path / "runs"):
            shutil.rmtree(out, ignore_errors=True)
        return original(code, shrink_settings(code.env, settings), out, *more, **options)

    def resume(original, path, code, settings, *more, **options):
        provide_run(path)
        return original(path, code, shrink_settings(None, settings), *more, **options)

    def read_checkpoint(original, directory, best=False):
        provide_run(directory.path)
        return original(directory)  # A short run has no best one.

    def report(original, directories, out):
        directories = list(directories)
        for directory in directories:
            provide_run(directory)
        return original([path for directory in directories for path in Path().glob(str(directory))], out)

    def plan(original, *arguments):
        first = original(*arguments)[0]
        return [
            replace(
                first,
                settings=parse_settings(shrink_settings(first.env, first.settings), get_known_settings(first.agent)),
            )
        ]

    wrap_attribute(commands, "start_run", start)
    wrap_attribute(commands, "resume_run", resume)
    wrap_attribute(RunDirectory, "read_checkpoint", read_checkpoint)
    wrap_attribute(importlib.import_module("matinee.results.report"), "write_report", report)
    wrap_attribute(trials, "plan_trials", plan)
    wrap_attribute(api, "evaluate_weights", lambda original, job, weights, name, _, *more, **options: original(
        job, weights, name, 1, *more, **options
    ))  # fmt: skip
    for name in ("examples", "docs", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_commands_are_found_in_quotes_and_before_pipes_and_comments():
    assert parse_command("ray exec a.yaml 'cd b && matinee train X --out c'") == ["train", "X", "--out", "c"]
    assert parse_command("$ matinee eval 'a b' --json | jq .mean  # why") == ["eval", "a b", "--json"]
    assert parse_command("pip install matinee") is None


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    text = BLOCK.sub("", (ROOT / page).read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", text)
    assert [link for link in links if not (ROOT / page).parent.joinpath(link).exists()] == []


@pytest.mark.parametrize("page", [page for page in PAGES if any(parse_steps(page))])
def test_commands_and_snippets_run(page, small_runs):
    names = {"__name__": "docs"}
    for should_run, step in parse_steps(page):
        if not isinstance(step, list):
            if should_run:
                exec(step, names)
            continue
        print("matinee", shlex.join(step))
        if "--help" in step:
            continue
        command = cli.parse_arguments(step)
        parse_settings(getattr(command, "settings", {}), find_settings(step))
        # A module that is not here stands for the reader's own.
        module = getattr(command, "env", "").rpartition(":")[0]
        if should_run and (not module or importlib.util.find_spec(module.partition(".")[0])):
            command.run()


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_snippet_is_found(page):
    """Counted without the parser that runs them, so that none escapes it."""
    text = (ROOT / page).read_text(encoding="utf-8")
    in_blocks = "".join(re.split(r"^ *```.*\n", text, flags=re.MULTILINE)[1::2])
    command_count = len(re.findall(rf"(?<![\w/.])matinee (?:{'|'.join(cli.COMMANDS)}) ", in_blocks))
    assert len(list(parse_steps(page))) == command_count + text.count("```python")


def test_the_api_that_the_docs_name_exists():
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"\bmatinee\.(\w+)\(", text)) <= set(matinee.__all__)
