"""Drive an arm or a simulator by hand until q or Ctrl-C. Nothing is recorded.

lerobot-rl teleoperate robot=desk
lerobot-rl teleoperate env.port=/dev/ttyACM0 teleop.port=/dev/ttyACM1
lerobot-rl teleoperate env.port=/dev/ttyACM0 teleop=keyboard

With a leader, an arm's defaults are env.control=joints and env.fps=30.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.console.options import ConsoleOptions
from lerobot_rl.robots.options import Robot
from lerobot_rl.runs.choices import EnvChoice, TeleopChoice


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(ConsoleOptions):
    robot: Robot = None
    env: EnvChoice = EnvChoice("robot")
    teleop: TeleopChoice = TeleopChoice("leader")
    seconds: Annotated[float | None, "stop by itself after this long"] = None


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)

    from lerobot_rl.runs.teleoperate import teleoperate

    teleoperate(options.env, options.teleop, options.seconds, options)
