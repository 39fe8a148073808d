"""The arms that we know: their servos, and how those are set up."""

from typing import NamedTuple

from lerobot_rl.errors import ConfigError, suggestion
from lerobot_rl.robot.servos.dynamixel import DYNAMIXEL
from lerobot_rl.robot.servos.feetech import FEETECH
from lerobot_rl.robot.servos.packets import Protocol

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
IDS = (1, 2, 3, 4, 5, 6)


class ArmKind(NamedTuple):
    """Tuples have an entry for each of `JOINTS`, unless they name joints."""

    protocol: Protocol
    models: tuple[int, ...]
    modes: tuple[int, ...]
    """The servos' operating modes."""
    families: tuple[str, ...]
    """How LeRobot's calibration folders for it begin. We write to the first."""
    full_turn: tuple[str, ...]
    """Joints without end stops."""
    inverted_in_leader: tuple[str, ...] = ()


_SO = ArmKind(FEETECH, (777,) * 6, (0,) * 6, ("so", "so101"), ("wrist_roll",))
ARMS = {
    "so101": _SO,
    "so100": _SO._replace(families=("so", "so100")),
    # Mode 4 is multi-turn, because plain position mode ignores a large homing offset. Mode 5 limits the current.
    "koch": ArmKind(
        DYNAMIXEL,
        (1060, 1060, 1200, 1200, 1200, 1200),
        (4, 4, 4, 4, 4, 5),
        ("koch",),
        ("shoulder_pan", "wrist_roll"),
        ("elbow_flex",),
    ),
}


def arm_kind(name: str) -> ArmKind:
    if not isinstance(name, str) or name not in ARMS:
        raise ConfigError(f"There is no arm '{name}'. {suggestion(str(name), ARMS)}")
    return ARMS[name]
