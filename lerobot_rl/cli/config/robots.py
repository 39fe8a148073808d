"""`robot=NAME` on the command line: an arm's saved set-up, as a command's options."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from lerobot_rl.cli.config.arguments import Argument, last_of
from lerobot_rl.errors import ConfigError, spelled
from lerobot_rl.robots.setups import Setup
from lerobot_rl.runs.named_robot import with_setup
from lerobot_rl.runs.options import groups_of


class NamedRobot(NamedTuple):
    kind: type  # of the command's options
    setup: Setup
    in_person: bool  # and not in an experiment's file, which cannot ask for an arm to move

    @classmethod
    def among(cls, arguments: Sequence[Argument], kind: type) -> Self | None:
        robot = last_of(arguments, "robot") if hasattr(kind, "robot") else None
        if robot is None or robot.text == "null":
            return None
        if (env := last_of(arguments, "env")) and spelled(env.word) != "robot":
            if bool(env.origin) == bool(robot.origin):
                raise ConfigError(f"{robot.origin}robot={robot.word} is an arm, so it cannot go with env={env.word}.")
            if robot.origin:  # the command line wins over a file
                return None
        return cls(kind, Setup.load(robot.word), not robot.origin)

    def arguments(self, arguments: Sequence[Argument]) -> list[Argument]:
        """With the arm as the env. The arm that a person names is not redirected by a file, such as an old config."""
        if "env" not in groups_of(self.kind):
            return list(arguments)
        covered = {f"env.{name}" for name in self.setup.env} | {f"teleop.{name}" for name in self.setup.leader}
        covered |= {"env.id"}

        def is_overruled(argument: Argument) -> bool:
            return self.in_person and bool(argument.origin) and ".".join(argument.name.split(".")[:2]) in covered

        return [*(each for each in arguments if not is_overruled(each)), Argument("env", "robot")]

    def defaults(self, arguments: Sequence[Argument], saved: Mapping[str, Any]) -> dict[str, Any]:
        """What the arguments then change."""
        groups = groups_of(self.kind)
        if "env" in groups:
            chosen = last_of(arguments, "teleop")
            teleop = spelled(chosen.word) if chosen else groups["teleop"].name if "teleop" in groups else None
            resuming = "resume" in saved
            return with_setup(saved, self.setup, None if resuming and not chosen else teleop, resuming=resuming)
        leader = last_of(arguments, "leader")
        options = self.setup.leader_options() if leader and _is_true(leader) else self.setup.env
        if "port" not in options:
            raise ConfigError(f"{self.setup.path} has no leader. Give `lerobot-rl setup` its leader.port=.")
        return {each.name: options[each.name] for each in dataclasses.fields(self.kind) if each.name in options}


def _is_true(flag: Argument) -> bool:
    """As the option itself will be read."""
    return spelled(flag.word) in ("true", "yes", "y", "on") or (flag.word.isdigit() and int(flag.word) > 0)
