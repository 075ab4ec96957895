"""The `matinee` command."""

import os
import sys
from dataclasses import make_dataclass
from typing import Any

import tyro
from setproctitle import setproctitle

from matinee import hardware
from matinee.cli.evaluating import Eval
from matinee.cli.flags import create_flags_type, find_settings
from matinee.cli.results import Export, Report, Sweep
from matinee.cli.solving import Solve
from matinee.cli.training import Resume, Train
from matinee.config.addresses import redact_passwords
from matinee.errors import MatineeError

COMMANDS: dict[str, Any] = {
    "train": Train,
    "resume": Resume,
    "eval": Eval,
    "solve": Solve,
    "sweep": Sweep,
    "report": Report,
    "export": Export,
}
TRAINING_COMMANDS = ("train", "resume", "sweep")
INTERRUPTED = 130


def main() -> None:
    hardware.make_idle_threads_sleep()  # Before a user's agent imports torch.
    arguments = sys.argv[1:]
    redacted = [redact_passwords(argument) for argument in arguments]
    try:
        if redacted != arguments:
            os.environ["SPT_NOENV"] = "1"
            setproctitle(" ".join(["matinee", *redacted]))
            # Parsed first without the passwords, so that no error message can quote them.
            parse_arguments(redacted)
        parse_arguments(arguments).run()
    except MatineeError as error:
        print(f"matinee: {redact_passwords(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # The reader of our output, such as `head`, has closed it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def parse_arguments(arguments: list[str]) -> Train:
    commands, is_training = dict(COMMANDS), arguments and arguments[0] in TRAINING_COMMANDS
    flags = [("settings", create_flags_type(find_settings(arguments) if is_training else {}))]
    for name in TRAINING_COMMANDS:
        namespace = {"__doc__": COMMANDS[name].__doc__}
        commands[name] = make_dataclass(name, flags, bases=(COMMANDS[name],), namespace=namespace, frozen=True)
    return tyro.extras.subcommand_cli_from_dict(
        commands, args=arguments, prog="matinee", description="Fast actor-learner reinforcement learning."
    )
