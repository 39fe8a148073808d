"""Measuring an arm that somebody moves by hand, and storing the result in its servos."""

from collections.abc import Iterable

import numpy as np

from lerobot_rl.errors import RobotError
from lerobot_rl.robot.calibration import LEAST_TRAVEL, Calibration, JointCalibration
from lerobot_rl.robot.kinds import IDS, JOINTS, ArmKind
from lerobot_rl.robot.servos.bus import Bus
from lerobot_rl.robot.servos.packets import TICKS

_MIDDLE = TICKS // 2 - 1  # also the largest offset that a Feetech holds


def measure(
    bus: Bus, kind: ArmKind, centring: Iterable[object], sweeping: Iterable[object], *, leader: bool = False
) -> Calibration:
    """Turn the torque off, and watch the arm.

    Each homing offset puts the middle of its joint's travel at half a turn, so that the encoder never wraps within it.

    Args:
        centring: Ends once the arm is in its zero pose, which is all that is known of joints without end stops.
        sweeping: Yields whenever a reading is due, until the other joints have been from end to end.
    """
    inverted = [int(leader and joint in kind.inverted_in_leader) for joint in JOINTS]
    for motor, reverse in zip(IDS, inverted, strict=True):
        bus.write(motor, "torque", 0)
        if "drive_mode" in bus.protocol.registers:
            bus.write(motor, "drive_mode", reverse)
    for _ in centring:
        pass
    offsets = bus.protocol.offset_sign * np.array(bus.sync_read(IDS, "homing_offset"))
    readings = [bus.sync_read(IDS, "position")]
    readings += [bus.sync_read(IDS, "position") for _ in sweeping]
    encoders = np.unwrap(np.array(readings) - offsets, period=TICKS, axis=0)

    calibration = {}
    for joint, motor, reverse, path in zip(JOINTS, IDS, inverted, encoders.T, strict=True):
        free, low, high = joint in kind.full_turn, int(path.min()), int(path.max())
        if not free and not LEAST_TRAVEL <= high - low < TICKS - 4:
            raise RobotError(
                f"{bus.describe(motor)} moved through {(high - low) * 360 / TICKS:.0f}°, which cannot be its whole "
                "range. Nothing was saved. Calibrate again, and move each joint from one end stop to the other."
            )
        middle = int(path[0]) if free else (low + high) // 2
        shift = max(_MIDDLE - middle % TICKS, -_MIDDLE)
        centre = middle % TICKS + shift
        ends = (0, TICKS - 1) if free else (centre + low - middle, centre + high - middle)
        calibration[joint] = JointCalibration(motor, reverse, bus.protocol.offset_sign * shift, *ends)
    return calibration


def store(bus: Bus, kind: ArmKind, calibration: Calibration) -> None:
    """Write a calibration to the servos' permanent memory. It turns their torque off."""
    for joint, mode in zip(calibration.values(), kind.modes, strict=True):
        settings = {"torque": 0, "lock": 0, "mode": mode, "drive_mode": joint.drive_mode, **stored_settings(joint)}
        for name, value in [*settings.items(), ("lock", 1)]:
            if name in bus.protocol.registers:
                bus.write(joint.id, name, value)


def stored_settings(joint: JointCalibration) -> dict[str, int]:
    """The registers by which a servo is known to have this calibration."""
    return {"homing_offset": joint.homing_offset, "min_position": joint.range_min, "max_position": joint.range_max}
