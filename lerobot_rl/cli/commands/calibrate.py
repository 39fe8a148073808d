"""Calibrate an arm by moving it by hand, and save the result in its servos and in LeRobot's form. Torque stays off.

lerobot-rl calibrate port=/dev/ttyACM0
lerobot-rl calibrate port=/dev/ttyACM1 leader=true
lerobot-rl calibrate port=/dev/ttyACM0 calibration=my_arm restore=true
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError
from lerobot_rl.robot.calibration import calibration_path, read_calibration, write_calibration
from lerobot_rl.robot.emulator_client import EmulatorClient
from lerobot_rl.robot.homing import measure, store
from lerobot_rl.robot.kinds import ArmKind, arm_kind
from lerobot_rl.robot.options import ArmOptions
from lerobot_rl.robot.prompts import until_enter
from lerobot_rl.robot.servos.bus import Bus
from lerobot_rl.robot.servos.packets import TICKS

_ZERO_POSE = """\
Hold the arm in an L, pointing straight ahead of its base:
  the upper arm upright, and the forearm level;
  the hand level too, in line with the forearm;
  the wrist rolled so that the moving jaw (on a leader, the trigger) is on top.
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(ArmOptions):
    calibration: Annotated[str | None, 'an id in LeRobot\'s folders, or a JSON file; by default "default"'] = None
    leader: bool = False
    overwrite: bool = False
    restore: Annotated[bool, "write an existing calibration to the servos, in place of measuring one"] = False


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    port, kind = options.port, arm_kind(options.arm)
    path = calibration_path(options.calibration, kind, leader=options.leader)
    saved = read_calibration(path, kind) if options.restore else None
    if not saved and path.exists() and not options.overwrite:
        raise ConfigError(f"{path} exists. Pass calibration=NAME for another arm, or overwrite=true.")
    with contextlib.ExitStack() as stack:
        bus = Bus(port, kind.protocol, baud_rate=options.baud_rate, names=kind.names, timeout=options.timeout)
        stack.enter_context(bus)
        if saved:
            store(bus, kind, saved)
            print(f"The servos on {port} now have the calibration in {path}.")
            return
        bus.sync_read(kind.ids, "position")  # so that one error names every missing motor
        if hand := EmulatorClient.at(port):
            stack.callback(hand.close)
        centring = until_enter(_ZERO_POSE, hand.guide([np.zeros(len(kind.joints))]) if hand else None)
        sweeping = until_enter(_sweep_request(kind), hand.sweep() if hand else None)
        calibration = measure(bus, kind, centring, sweeping, leader=options.leader)
        write_calibration(path, calibration)
        store(bus, kind, calibration)
        if hand:
            hand.lay_down()
    for name, joint in calibration.items():
        print(f"  {name:<14}{(joint.range_max - joint.range_min) * 360 / TICKS:4.0f}°")
    print(f"Saved {path}")


def _sweep_request(kind: ArmKind) -> str:
    swept = ", ".join(joint for joint in kind.joints if joint not in kind.full_turn)
    request = f"Move each of these gently from one end stop to the other: {swept}.\n"
    if "wrist_roll" in kind.joints and "wrist_roll" not in kind.full_turn:
        request += "The wrist's roll has stops too, almost a whole turn apart. Mind its cable.\n"
    return request
