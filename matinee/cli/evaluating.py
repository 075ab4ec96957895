"""`matinee eval`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro


@dataclass(frozen=True)
class Eval:
    """Play a run's latest checkpoint on seeds that training did not use."""

    directory: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """The run's directory."""
    episodes: int = 10
    """How many to play."""
    seed: int = 0
    """Chooses the episodes."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print mean, std, returns and the protocol as JSON."""
    best: tyro.conf.FlagCreatePairsOff[bool] = False
    """Play the checkpoint that scored best under --eval-seconds."""
    video: Annotated[Path | None, tyro.conf.arg(metavar="FILE.mp4|FILE.gif")] = None
    """Record the first episode at its real speed."""
    video_seconds: Annotated[float | None, tyro.conf.arg(metavar="S")] = None
    """End the video after this long. By default an MP4 has the whole episode, and a GIF up to 30 s."""
    trust: tyro.conf.FlagCreatePairsOff[bool] = False
    """Import the modules that the run's environment and agent name."""

    def run(self) -> None:
        from matinee import api
        from matinee.run.telemetry.output import forward_output

        with forward_output([1]):
            result = api.evaluate(
                self.directory, episodes=self.episodes, seed=self.seed, best=self.best, video=self.video,
                video_seconds=self.video_seconds, trust=self.trust,
            )  # fmt: skip
        print(json.dumps(result.to_json()) if self.json else result)
