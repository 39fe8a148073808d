"""Calibrate an arm by moving it by hand, and save the result in its servos and in LeRobot's form. Torque stays off.

lerobot-rl calibrate port=/dev/ttyACM0
lerobot-rl calibrate port=/dev/ttyACM1 leader=true
lerobot-rl calibrate robot=desk overwrite=true
lerobot-rl calibrate port=/dev/ttyACM0 calibration=my_arm restore=true
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli import guided
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.calibration import calibration_path, read_calibration
from lerobot_rl.robots.homing import store
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.options import ArmOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(ArmOptions):
    calibration: Annotated[str | None, 'an id in LeRobot\'s folders, or a JSON file; by default "default"'] = None
    leader: bool = False
    overwrite: bool = False
    restore: Annotated[bool, "write an existing calibration to the servos, in place of measuring one"] = False


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    kind = arm_kind(options.arm)
    path = calibration_path(options.calibration, kind, leader=options.leader)
    if options.restore:
        saved = read_calibration(path, kind)
        with guided.open_bus(options) as bus:
            store(bus, kind, saved)
        print(f"The servos on {options.port} now have the calibration in {path}.")
    elif path.exists() and not options.overwrite:
        raise ConfigError(f"{path} exists. Pass calibration=NAME for another arm, or overwrite=true.")
    else:
        guided.calibrate(options, path, leader=options.leader)
