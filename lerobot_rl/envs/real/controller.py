"""What an action means on a real arm: from numbers within ±1 to joint goals within the limits."""

from typing import Any

import numpy as np

from lerobot_rl.durable import PathLike
from lerobot_rl.errors import ConfigError, suggestion
from lerobot_rl.robot.arm import Arm
from lerobot_rl.robot.kinds import JOINTS, arm_kind
from lerobot_rl.robot.kinematics import SO101_MODEL, Kinematics
from lerobot_rl.robot.servos.feetech import FEETECH
from lerobot_rl.robot.so101 import ELBOW_UP, GRIPPER_CLOSED, GRIPPER_OPEN, HAND_DOWN, STEP_SIZE, WORKSPACE
from lerobot_rl.robot.workspace import check_workspace, read_workspace

_CONTROLS = ("tool", "joints")
_SAG = 0.02  # radians by which a servo under load stays short of its goal
_MARGIN = 0.001  # metres outside the workspace that still count as inside


def arm_kinematics(arm: str, model: PathLike | None, tool: str) -> Kinematics | None:
    """The user's model, else ours for an SO arm, else None. Its joints are the arm's first ones, in order."""
    if model is None and arm_kind(arm).protocol is not FEETECH:
        return None
    kinematics = Kinematics(str(model or SO101_MODEL), tool)
    if len(kinematics.joint_names) >= len(JOINTS):
        raise ConfigError(f"In {model}, '{tool}' must hang from at most five joints, and not from the gripper's.")
    return kinematics


class Controller:
    """With "tool" control an action is that of `so101_lift`. With "joints" it places each joint within its range.

    Attributes:
        size: Of an action.
        home: `[6]`, the pose in which episodes start.
    """

    def __init__(self, control: str, arm: str, model: PathLike | None, tool: str, workspace: Any, home: Any) -> None:
        if control not in _CONTROLS:
            raise ConfigError(f"There is no control '{control}'. {suggestion(str(control), _CONTROLS)}")
        self.by_tool = control == "tool"
        self.size = 4 if self.by_tool else len(JOINTS)
        self.kinematics = kinematics = arm_kinematics(arm, model, tool)
        if kinematics is None and (self.by_tool or workspace is not None):
            raise ConfigError(f"We have no model of the {arm} arm. Set `model` to its MJCF or URDF, or control=joints.")
        if workspace is None and self.by_tool:
            if model is not None:
                raise ConfigError("Your own model needs its own `workspace`. Record one with `lerobot-rl workspace`.")
            workspace = WORKSPACE
        if isinstance(workspace, str):
            workspace = read_workspace(workspace)
        self._workspace = None if workspace is None else check_workspace(workspace)
        self._chain = slice(len(kinematics.joint_names) if kinematics else 0)

        self._orientation = HAND_DOWN if model is None else None
        self.home = self._default_home() if home is None else _pose(home)
        if self._outside(self.home) > _MARGIN:
            raise ConfigError(
                f"At its home pose the tool is at {self.tool(self.home).round(3).tolist()}, outside the workspace. "
                "Set `home` to six angles that put it inside, or record a workspace that the arm can reach."
            )
        if kinematics and model is not None:
            self._orientation = kinematics.orientation(self.home[self._chain])

    def tool(self, joints: np.ndarray) -> np.ndarray:
        """The tool point for `[6]` angles. It is empty without a model."""
        return self.kinematics.forward(joints[self._chain]) if self.kinematics else np.zeros(0)

    def goal(self, action: np.ndarray, arm: Arm, max_step: np.ndarray) -> np.ndarray:
        """`[6]` angles within `max_step` of the arm, and never further outside the workspace than its last goal."""
        # Starting from the measured pose alone, the arm would sink by its sag at every step.
        start = arm.goal.clip(arm.position - _SAG, arm.position + _SAG)
        low, high = arm.limits.T
        if self.by_tool:
            assert self.kinematics and self._workspace is not None
            point = (self.tool(start) + STEP_SIZE * action[:3]).clip(*self._workspace)
            wanted = self.home.copy()
            wanted[self._chain] = self.kinematics.inverse(point, start[self._chain], self._orientation)
            wanted[-1] = np.interp(action[3], (-1, 1), (GRIPPER_OPEN, GRIPPER_CLOSED))
        else:
            wanted = low + (high - low) * (action + 1) / 2

        turn = wanted[:-1] - start[:-1]
        turn /= max(1.0, np.abs(turn / max_step[:-1]).max())  # slowing all joints alike keeps the direction
        allowed = max(_MARGIN, self._outside(arm.goal))
        for share in (1, 0.5, 0.25, 0.1):
            goal = np.append(start[:-1] + share * turn, wanted[-1])
            goal = goal.clip(arm.position - max_step, arm.position + max_step).clip(low, high)
            if self._outside(goal) <= allowed:
                return goal
        return np.append(arm.goal[:-1], wanted[-1])

    def _outside(self, joints: np.ndarray) -> float:
        if self._workspace is None:
            return 0.0
        point = self.tool(joints)
        return float(np.linalg.norm(point - point.clip(*self._workspace)))

    def _default_home(self) -> np.ndarray:
        """High in the middle of the workspace, with the gripper open; without a workspace, the zero pose."""
        home = np.append(np.zeros(len(JOINTS) - 1), GRIPPER_OPEN)
        if self.kinematics and self._workspace is not None:
            point = self._workspace[0] + (self._workspace[1] - self._workspace[0]) * (0.5, 0.5, 0.8)
            start = home[self._chain] if self._orientation is None else ELBOW_UP
            home[self._chain] = self.kinematics.inverse(point, start, self._orientation)
        return home


def _pose(angles: Any) -> np.ndarray:
    numeric = isinstance(angles, list | tuple | np.ndarray) and all(isinstance(a, int | float) for a in angles)
    if not numeric or len(angles) != len(JOINTS) or not (np.abs(angles) <= np.pi).all():
        raise ConfigError(f"home must be {len(JOINTS)} angles in radians, not {angles!r}.")
    return np.array(angles, dtype=np.float64)
