"""The arms that we know: their joints, their servos, and how those are set up. Nothing else knows a joint count."""

from collections.abc import Mapping
from typing import NamedTuple

from lerobot_rl.config.registry import Registry
from lerobot_rl.robots.servos.dynamixel import DYNAMIXEL
from lerobot_rl.robots.servos.feetech import FEETECH
from lerobot_rl.robots.servos.packets import Protocol


class MotorSpec(NamedTuple):
    id: int
    model: int
    settings: Mapping[str, int]
    """The registers that driving it depends on, with their values."""


class ArmKind(NamedTuple):
    protocol: Protocol
    motors: Mapping[str, MotorSpec]
    """By joint, from the base outward. The last is the gripper."""
    families: tuple[str, ...]
    """How LeRobot's calibration folders for it begin. We write to the first."""
    full_turn: tuple[str, ...] = ()
    """Joints without end stops."""
    inverted_in_leader: tuple[str, ...] = ()
    fits_so101: bool = False
    """Whether our model of the SO-101 describes it."""
    rest: Mapping[str, float] | None = None
    """The angles at which it lies folded without torque. Joints that are left out may be anywhere."""

    @property
    def joints(self) -> tuple[str, ...]:
        return tuple(self.motors)

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(motor.id for motor in self.motors.values())

    @property
    def names(self) -> dict[int, str]:
        """Each joint by its id."""
        return dict(zip(self.ids, self.joints, strict=True))


# The values are LeRobot's, so that its recordings fit the arm, and neither tool rewrites what the other stored.
_STS = {
    "mode": 0,
    "p_gain": 16,
    "i_gain": 0,
    "d_gain": 32,
    "return_delay": 0,
    "acceleration": 254,
    "max_acceleration": 254,
}
_STS_GRIPPER = _STS | {"max_torque": 500, "protection_current": 250, "overload_torque": 25}
# Mode 4 is multi-turn, because plain position mode ignores a large homing offset. Mode 5 limits the current.
_XL = {"mode": 4, "return_delay": 0}

_SO101 = ArmKind(
    FEETECH,
    {
        "shoulder_pan": MotorSpec(1, 777, _STS),
        "shoulder_lift": MotorSpec(2, 777, _STS),
        "elbow_flex": MotorSpec(3, 777, _STS),
        "wrist_flex": MotorSpec(4, 777, _STS),
        "wrist_roll": MotorSpec(5, 777, _STS),
        "gripper": MotorSpec(6, 777, _STS_GRIPPER),
    },
    families=("so", "so101"),
    fits_so101=True,
    rest={"shoulder_pan": 0.0, "shoulder_lift": -1.7, "elbow_flex": 1.6, "wrist_flex": 1.15},
)
_KOCH = ArmKind(
    DYNAMIXEL,
    {
        "shoulder_pan": MotorSpec(1, 1060, _XL),
        "shoulder_lift": MotorSpec(2, 1060, _XL),
        "elbow_flex": MotorSpec(3, 1200, _XL | {"p_gain": 1500, "i_gain": 0, "d_gain": 600}),
        "wrist_flex": MotorSpec(4, 1200, _XL),
        "wrist_roll": MotorSpec(5, 1200, _XL),
        "gripper": MotorSpec(6, 1200, _XL | {"mode": 5}),
    },
    families=("koch",),
    full_turn=("shoulder_pan", "wrist_roll"),
    inverted_in_leader=("elbow_flex",),
)
_SO100 = _SO101._replace(families=("so", "so100"), full_turn=("wrist_roll",))
ARMS = Registry("arm", {"so101": _SO101, "so100": _SO100, "koch": _KOCH})


def arm_kind(name: str) -> ArmKind:
    return ARMS.find(str(name))
