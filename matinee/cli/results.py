"""`matinee report`, `matinee sweep` and `matinee export`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from matinee.cli.training import SettingFlags
from matinee.errors import InputError

WordLists = Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(help_behavior_hint="")]


@dataclass(frozen=True)
class Report:
    """Compare runs in one HTML page, with its figures as PNG and PDF."""

    directories: Annotated[list[Path], tyro.conf.Positional, tyro.conf.arg(metavar="DIR...")]
    """Runs, finished or not, or directories with runs under them."""
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")] = Path("report")
    """Where report.html and the figures go."""

    def run(self) -> None:
        from matinee import api

        print(api.report(*self.directories, out=self.out))


@dataclass(frozen=True)
class Sweep:
    """Train seeds x environments x settings, then write the report. Started again, it continues where it stopped."""

    envs: Annotated[list[str], tyro.conf.Positional, tyro.conf.arg(metavar="ENV...")]
    """The environments."""
    settings: SettingFlags
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")] = Path("runs/sweep")
    """The directory for the runs and the report."""
    seeds: Annotated[int, tyro.conf.arg(metavar="N")] = 3
    """How many, counting up from --seed."""
    vary: Annotated[WordLists, tyro.conf.arg(metavar="SETTING VALUE...")] = field(default_factory=list)
    """Try each value. Given several times, it tries every combination."""
    variant: Annotated[WordLists, tyro.conf.arg(metavar="SETTING=VALUE...")] = field(default_factory=list)
    """Try these settings together. Give it once for each variant."""
    parallel: Annotated[int, tyro.conf.arg(metavar="N")] = 1
    """Runs at a time. Over 1, each has one actor and one learner thread unless you say otherwise."""
    config: Annotated[Path | None, tyro.conf.arg(metavar="FILE.toml")] = None
    """A file of settings for all runs."""

    def run(self) -> None:
        from matinee import api

        if not all(len(words) > 1 for words in self.vary) or len({words[0] for words in self.vary}) < len(self.vary):
            raise InputError("--vary takes a setting, once, and its values, such as: --vary learning-rate 1e-3 1e-4")
        if not all("=" in word for words in self.variant for word in words):
            raise InputError("--variant takes pairs, such as: --variant double=true n-step=3")
        vary = {name: [_parse_value(text) for text in values] for name, *values in self.vary}
        pairs = ([word.split("=", 1) for word in words] for words in self.variant)
        variants = [{name: _parse_value(text) for name, text in variant} for variant in pairs]
        options = {name: getattr(self, name) for name in ("out", "seeds", "parallel", "config")}
        print(api.sweep(*self.envs, vary=vary, variants=variants, **options, **self.settings))


def _parse_value(text: str) -> str | bool:
    return {"true": True, "false": False}.get(text.lower(), text)


@dataclass(frozen=True)
class Export:
    """Write a run's network as ONNX, with the input scaling inside."""

    directory: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """The run's directory."""
    onnx: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """The file to write."""
    best: tyro.conf.FlagCreatePairsOff[bool] = False
    """Export the checkpoint that scored best under --eval-seconds."""
    trust: tyro.conf.FlagCreatePairsOff[bool] = False
    """Import the module that the run's agent names."""

    def run(self) -> None:
        from matinee import api

        print(api.export(self.directory, self.onnx, best=self.best, trust=self.trust))
