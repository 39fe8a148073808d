"""What an action means on a real arm: from numbers within ±1 to joint goals within the limits."""

from typing import Any

import numpy as np

from lerobot_rl.durable import PathLike
from lerobot_rl.errors import ConfigError, suggestion
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.kinematics import SO101_MODEL, Kinematics
from lerobot_rl.robots.so101 import ELBOW_UP, GRIPPER_CLOSED, GRIPPER_OPEN, HAND_DOWN, STEP_SIZE, WORKSPACE
from lerobot_rl.robots.workspace import check_workspace, read_workspace

_CONTROLS = ("tool", "joints")
_MARGIN = 0.001  # metres outside the workspace that still count as inside
_BACKLOG = 0.035  # metres of commanded motion that may wait for the speed limit
_BLOCKED = 0.2  # seconds for which a joint must have stalled before that motion is given up
_MOST_DROOP = 0.04  # metres
_DROOP_MEMORY = 0.1  # seconds


def arm_kinematics(arm: str, model: PathLike | None, tool: str) -> Kinematics | None:
    """The user's model, else ours for an SO arm, else None. Its joints are the arm's first ones, in order."""
    kind = arm_kind(arm)
    if model is None and not kind.fits_so101:
        return None
    kinematics = Kinematics(str(model or SO101_MODEL), tool)
    if len(kinematics.joint_names) > (most := len(kind.joints) - 1):
        raise ConfigError(f"In {model}, '{tool}' must hang from at most {most} joints, and not from the gripper's.")
    return kinematics


class Controller:
    """With "tool" control an action is that of `so101_lift`. With "joints" it places each joint within its range.

    A loaded servo rests below its goal. So a move starts from the last goal and never from the measured pose, from
    which the arm would sink by its droop at every step.

    Attributes:
        size: Of an action.
        home: `[N]`, the pose in which episodes start.
        orientation: Under tool control, the quaternion at which the tool is held.
        target: Under tool control, the point to which the actions so far lead.
        held_back: Under tool control, the metres of the last move that the target did not follow.
        droop: The metres by which the tool is seen to rest below its goal.
    """

    def __init__(self, control: str, arm: str, model: PathLike | None, tool: str, workspace: Any, home: Any) -> None:
        if control not in _CONTROLS:
            raise ConfigError(f"There is no control '{control}'. {suggestion(str(control), _CONTROLS)}")
        self.kind, self.by_tool = arm_kind(arm), control == "tool"
        self.size = 4 if self.by_tool else len(self.kind.joints)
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

        self.orientation = HAND_DOWN if model is None else None
        self.home = self._default_home() if home is None else self.checked_pose("home", home)
        self.target, self.droop, self._time = self.tool(self.home), 0.0, 0.0
        self.held_back = np.zeros(3)
        if not self.admits(self.home):
            raise ConfigError(
                f"At its home pose the tool is at {self.tool(self.home).round(3).tolist()}, outside the workspace. "
                "Set `home` to angles that put it inside, or record a workspace that the arm can reach."
            )
        if kinematics and model is not None:
            self.orientation = kinematics.orientation(self.home[self._chain])

    def checked_pose(self, name: str, angles: Any) -> np.ndarray:
        numeric = isinstance(angles, list | tuple | np.ndarray) and all(isinstance(a, int | float) for a in angles)
        if not numeric or len(angles) != len(self.kind.joints) or not (np.abs(angles) <= np.pi).all():
            raise ConfigError(f"{name} must be {len(self.kind.joints)} angles in radians, not {angles!r}.")
        return np.array(angles, dtype=np.float64)

    def tool(self, joints: np.ndarray) -> np.ndarray:
        """The tool point for `[N]` angles. It is empty without a model."""
        return self.kinematics.forward(joints[self._chain]) if self.kinematics else np.zeros(0)

    def admits(self, joints: np.ndarray) -> bool:
        return bool((self._outside(joints) <= _MARGIN).all())

    def start(self, arm: Arm) -> None:
        """Take over an arm that something else has moved."""
        self.target, self._time = self.tool(arm.goal), -np.inf

    def goal(self, action: np.ndarray, arm: Arm, max_step: np.ndarray) -> np.ndarray:
        """`[N]` angles within `max_step` of the last goal, and never further outside the workspace than that was."""
        self._measure_droop(arm)
        if self.by_tool:
            assert self.kinematics
            self._aim(STEP_SIZE * action[:3], arm)
            wanted = self.home.copy()
            wanted[self._chain] = self.kinematics.inverse(self.target, arm.goal[self._chain], self.orientation)
            wanted[-1] = np.interp(action[3], (-1, 1), (GRIPPER_OPEN, GRIPPER_CLOSED))
        else:
            low, high = arm.limits.T
            wanted = low + (high - low) * (action + 1) / 2

        turn = wanted[:-1] - arm.goal[:-1]
        turn /= max(1.0, np.abs(turn / max_step[:-1]).max())  # slowing all joints alike keeps the direction
        tolerated = np.maximum(_MARGIN, self._outside(arm.goal))
        for share in (1, 0.5, 0.25, 0.1):
            goal = arm.allowed(np.append(arm.goal[:-1] + share * turn, wanted[-1]), max_step)
            if (self._outside(goal) <= tolerated).all():
                return goal
        return np.append(arm.goal[:-1], goal[-1])

    def _aim(self, move: np.ndarray, arm: Arm) -> None:
        """What the speed limit has held back is still owed, unless the arm is blocked or is now sent the other way."""
        reached = self.tool(arm.goal)
        owed = self.target - reached
        if arm.stalled[:-1].max() >= _BLOCKED:
            owed[:] = 0
        owed[(owed * move < 0) & (np.abs(owed) > _MARGIN)] = 0
        owed += move
        owed /= max(1.0, np.abs(owed).max() / _BACKLOG)
        before, self.target = self.target, (reached + owed).clip(*self._box())
        self.held_back = (before + move - self.target).clip(np.minimum(move, 0), np.maximum(move, 0))

    def _measure_droop(self, arm: Arm) -> None:
        if self._workspace is None:
            return
        resting = arm.position + arm.lag * arm.speed  # where the joints are heading
        droop = min(max(self.tool(arm.goal)[2] - self.tool(resting)[2], 0.0), _MOST_DROOP)
        weight = -np.expm1((self._time - arm.read_at) / _DROOP_MEMORY)
        self.droop, self._time = self.droop + weight * (droop - self.droop), arm.read_at

    def _box(self) -> tuple[np.ndarray, np.ndarray]:
        """The workspace for goals, whose floor is so much higher that the tool comes to rest on the true one."""
        assert self._workspace is not None
        low, high = self._workspace
        return np.minimum(np.add(low, (0, 0, self.droop)), high), high

    def _outside(self, joints: np.ndarray) -> np.ndarray:
        """Metres outside the workspace, and below its raised floor. They are kept apart since the droop changes."""
        if self._workspace is None:
            return np.zeros(2)
        point = self.tool(joints)
        return np.array([np.linalg.norm(point - point.clip(*self._workspace)), self._box()[0][2] - point[2]])

    def _default_home(self) -> np.ndarray:
        """High in the middle of the workspace, with the gripper open; without a workspace, the zero pose."""
        home = np.append(np.zeros(len(self.kind.joints) - 1), GRIPPER_OPEN)
        if self.kinematics and self._workspace is not None:
            point = self._workspace[0] + (self._workspace[1] - self._workspace[0]) * (0.5, 0.5, 0.8)
            start = home[self._chain] if self.orientation is None else ELBOW_UP
            home[self._chain] = self.kinematics.inverse(point, start, self.orientation)
        return home
