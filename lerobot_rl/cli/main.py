"""`lerobot-rl COMMAND …`: finds the command, and prints a user's error without a traceback."""

import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from lerobot_rl.errors import ConfigError, LeRobotRLError, check_known

COMMANDS = {
    "train": "train a policy on a dataset, then score and film it",
    "eval": "score and film a checkpoint, or a random policy",
    "compare": "summarise groups of runs over their seeds, and plot their curves",
    "record": "record episodes of an operator, a scripted expert or a policy into a buffer",
    "hil": "learn with an operator in the loop: a learner and an actor on this machine",
    "learner": "train on the episodes that actors send, and serve them the weights",
    "actor": "run a learner's policy on a robot or a simulator, and send the episodes back",
    "classifier": "train a reward classifier on recorded episodes",
    "inspect": "show what is in a dataset, and what is wrong with it",
    "edit": "mark episodes as successes or failures, drop, trim or retitle them; or undo that",
    "view": "review and edit the episodes of a dataset or a run, in a browser",
    "convert": "turn datasets into a buffer, an xArm pickle or a LeRobotDataset",
    "cache": "list the cache of imported datasets, or prune it",
    "repair": "copy the sound episodes out of a damaged buffer",
    "scan": "list the serial ports, or the servos on one",
    "ids": "give new servos their ids, one at a time",
    "setup": "set an arm up under a name: its port, calibration, cameras, workspace and leader",
    "calibrate": "calibrate an arm by moving it by hand",
    "workspace": "record the box in which an arm's gripper may move",
    "preview": "save a picture of what the cameras see, with their crops",
    "teleoperate": "drive an arm by hand, and record nothing",
    "replay": "play a recorded episode again on an arm",
    "emulate": "serve an emulated arm, for when you have none",
    "doctor": "check rendering, video, extras, devices and serial ports",
}


def main(arguments: Sequence[str] | None = None) -> int:
    _never_fail_to_print()
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:<13}{summary}" for command, summary in COMMANDS.items())
        print(f"usage: lerobot-rl COMMAND [PATH …] [option=value …]\n\n{listing}\n\nCOMMAND --help lists its options.")
        return 0
    if name == "--version":
        print(importlib.metadata.version("lerobot_rl"))
        return 0
    return report(_run, name, rest)


def _run(name: str, arguments: list[str]) -> None:
    check_known([name], COMMANDS, "There is no command")
    command = importlib.import_module(f"lerobot_rl.cli.commands.{name}")
    flags = [argument for argument in arguments if argument in ("-h", "-m") or argument.startswith("--")]
    rest = [argument for argument in arguments if argument not in flags]
    if unknown := [flag for flag in flags if flag not in ("-h", "--help", "-m", "--multirun")]:
        raise ConfigError(
            f"'{unknown[0]}' is not understood. Options are written without dashes, as in seed=1 or config_dir=FOLDER."
        )
    if {"-h", "--help"} & set(flags):
        from lerobot_rl.cli.config.help import describe

        print(f"{command.__doc__}\n{describe(command.Options, rest)}")
    elif flags:
        from lerobot_rl.cli.config.multirun import run_all

        run_all(command, rest)
    else:
        command.run(rest)


def _never_fail_to_print() -> None:
    """A terminal that lacks a character, as a Latin-1 one does, gets a question mark in its place."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def report(function: Callable[..., object], *arguments: Any) -> int:
    """Call a function with the library's warnings on show. Returns the exit status."""
    _never_fail_to_print()
    handler = logging.StreamHandler()
    logging.getLogger("lerobot_rl").addHandler(handler)
    try:
        function(*arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `head`; Python would otherwise fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except LeRobotRLError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        logging.getLogger("lerobot_rl").removeHandler(handler)
    return 0
