"""`lerobot-rl COMMAND …`: finds the command, and prints a user's error without a traceback."""

import importlib.metadata
import logging
import os
import sys
from collections.abc import Sequence

from lerobot_rl.cli import consent
from lerobot_rl.errors import ConfigError, LeRobotRLError, suggestion

COMMANDS = {
    "train": "train a policy on a dataset, then score and film it",
    "eval": "score and film a checkpoint, or a random policy",
    "record": "record episodes of an operator, a scripted expert or a policy into a buffer",
    "hil": "learn with an operator in the loop: a learner and an actor on this machine",
    "learner": "train on the episodes that actors send, and serve them the weights",
    "actor": "run a learner's policy on a robot or a simulator, and send the episodes back",
    "classifier": "train a reward classifier on recorded episodes",
    "inspect": "show what is in a dataset, and what is wrong with it",
    "convert": "turn datasets into a buffer, an xArm pickle or a LeRobotDataset",
    "scan": "list the serial ports, or the servos on one",
    "calibrate": "calibrate an arm by moving it by hand",
    "workspace": "record the box in which an arm's gripper may move",
    "preview": "save a picture of what the cameras see, with their crops",
    "replay": "play a recorded episode again on an arm",
    "emulate": "serve an emulated arm, for when you have none",
    "doctor": "check rendering, video, extras, devices and serial ports",
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:<11}{summary}" for command, summary in COMMANDS.items())
        print(f"usage: lerobot-rl COMMAND [PATH …] [option=value …]\n\n{listing}\n\nCOMMAND --help lists its options.")
        return 0
    if name == "--version":
        print(importlib.metadata.version("lerobot_rl"))
        return 0
    handler = logging.StreamHandler()
    logging.getLogger("lerobot_rl").addHandler(handler)
    try:
        if name not in COMMANDS:
            raise ConfigError(f"There is no command '{name}'. {suggestion(name, COMMANDS)}")
        command = importlib.import_module(f"lerobot_rl.cli.commands.{name}")
        from lerobot_rl.cli.config import experiments, help, options

        options.refuse_dashes(rest)
        expanded = experiments.expand(rest) if name in options.LIKE_TRAIN else rest
        if {"-h", "--help"} & set(rest):
            print(f"{command.__doc__}\n{help.describe(name, expanded)}")
        else:
            with consent.given_by(rest):
                command.run(expanded)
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
