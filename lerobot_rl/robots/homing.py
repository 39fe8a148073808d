"""Measuring an arm that somebody moves by hand, and storing the result in its servos."""

from collections.abc import Iterable

import numpy as np

from lerobot_rl.errors import RobotError
from lerobot_rl.robots import settings
from lerobot_rl.robots.calibration import LEAST_TRAVEL, Calibration, JointCalibration
from lerobot_rl.robots.kinds import ArmKind
from lerobot_rl.robots.servos.bus import Bus
from lerobot_rl.robots.servos.packets import TICKS

_MIDDLE = TICKS // 2 - 1  # also the largest offset that a Feetech holds
_ASKEW = 30  # degrees between a joint's zero pose and the middle of its travel, beyond which one of them is wrong


def measure(
    bus: Bus, kind: ArmKind, centring: Iterable[object], sweeping: Iterable[object], *, leader: bool = False
) -> Calibration:
    """Turn the torque off, and watch the arm.

    Each homing offset puts the middle of its joint's travel at half a turn, so that the encoder never wraps within it.

    Args:
        centring: Ends once the arm is in its zero pose, which is all that is known of joints without end stops.
        sweeping: Yields whenever a reading is due, until the other joints have been from end to end.
    """
    ids, inverted = kind.ids, [int(leader and joint in kind.inverted_in_leader) for joint in kind.joints]
    for motor, reverse in zip(ids, inverted, strict=True):
        bus.write(motor, "torque", 0)
        settings.update(bus, motor, {"drive_mode": reverse})
    for _ in centring:
        pass
    offsets = bus.protocol.offset_sign * np.array(bus.sync_read(ids, "homing_offset"))
    readings = [bus.sync_read(ids, "position")]
    readings += [bus.sync_read(ids, "position") for _ in sweeping]
    encoders = np.unwrap(np.array(readings) - offsets, period=TICKS, axis=0)

    calibration = {}
    for joint, motor, reverse, path in zip(kind.joints, ids, inverted, encoders.T, strict=True):
        low, high = int(path.min()), int(path.max())
        free = joint in kind.full_turn or high - low >= TICKS - 4  # it went all the way round
        if not free and high - low < LEAST_TRAVEL:
            raise RobotError(
                f"{bus.describe(motor)} moved through {(high - low) * 360 / TICKS:.0f}°, which cannot be its whole "
                "range. Nothing was saved. Calibrate again, and move each joint from one end stop to the other."
            )
        middle = int(path[0]) if free else (low + high) // 2
        if (askew := abs(middle - path[0]) * 360 / TICKS) > _ASKEW and joint != kind.joints[-1]:
            raise RobotError(
                f"{bus.describe(motor)} was held {askew:.0f}° from the middle of its sweep, so its zero cannot be "
                "trusted. Nothing was saved. Calibrate again: start with it half way, and move it to both end stops."
            )
        shift = max(_MIDDLE - middle % TICKS, -_MIDDLE)
        centre = middle % TICKS + shift
        ends = (0, TICKS - 1) if free else (centre + low - middle, centre + high - middle)
        calibration[joint] = JointCalibration(motor, reverse, bus.protocol.offset_sign * shift, *ends)
    return calibration


def store(bus: Bus, kind: ArmKind, calibration: Calibration) -> None:
    """Write a calibration to the servos' permanent memory. It turns their torque off."""
    for joint, motor in zip(calibration.values(), kind.motors.values(), strict=True):
        bus.write(joint.id, "torque", 0)
        modes = {"mode": motor.settings["mode"], "drive_mode": joint.drive_mode}
        settings.update(bus, joint.id, modes | stored_settings(joint))


def holds(bus: Bus, calibration: Calibration) -> bool:
    """Whether the servos have this calibration."""
    stored = ((joint.id, *setting) for joint in calibration.values() for setting in stored_settings(joint).items())
    return all(bus.read(motor, register) == value for motor, register, value in stored)


def stored_settings(joint: JointCalibration) -> dict[str, int]:
    """The registers by which a servo is known to have this calibration."""
    return {"homing_offset": joint.homing_offset, "min_position": joint.range_min, "max_position": joint.range_max}
