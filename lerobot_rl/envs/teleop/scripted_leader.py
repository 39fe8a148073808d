"""A scripted hand on a leader arm, which turns the scripted expert's moves into joint goals at a person's pace."""

import math

import mujoco
import numpy as np

from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.sim.so101.lift import FPS as EXPERT_FPS
from lerobot_rl.robots.controller import Controller
from lerobot_rl.robots.serial_arm import POLICY_SPEED, SerialArm
from lerobot_rl.robots.so101 import HAND_DOWN

_SMOOTHING = 0.1  # seconds in which a hand changes its speed
_WANDER = 0.5  # seconds for which its error lasts
_GRIPPER_SPEED = 2.0  # radians a second


class ScriptedLeader:
    """Steers one of an emulated robot's arms under `control=joints`, at any rate and in any units.

    Like a leader in an intervention, it moves on from the arm's last goal, so the arm never jumps.

    Args:
        noise: The standard deviation of a slowly changing error in its speed, as a share of 10 cm/s.
    """

    def __init__(self, robot: RobotEnv, arm: SerialArm, noise: float) -> None:
        self._arm = arm
        self._robot, self._noise, self._period = robot, noise, robot.metronome.period
        self._tool_control = Controller("tool", "so101", None, "tool", None, None)
        self._velocity, self._error = np.zeros(3), np.zeros(3)

    def state(self) -> np.ndarray:
        """`[9]`, as `so101_lift` has it: the joints in radians, and the end effector."""
        joints = self._arm.position
        return np.concatenate([joints, self._tool_control.tool(joints)])

    def turn(self) -> float:
        """The angle about the vertical from the hand's usual orientation to that of the arm's last goal."""
        assert self._tool_control.kinematics
        orientation = self._tool_control.kinematics.orientation(self._arm.goal[:-1])
        w, _, _, z = _product(orientation, HAND_DOWN * (1, -1, -1, -1))
        return math.remainder(2 * math.atan2(z, w), 2 * math.pi)

    def take_hold(self) -> None:
        self._tool_control.start(self._arm.arm)
        self._velocity = np.zeros(3)
        self._error = self._robot.np_random.normal(0, self._noise, 3)

    def action(self, move: np.ndarray, turn: float = 0.0, is_resting: bool = False) -> np.ndarray:
        """The arm's action for `[4]`, an action of `so101_lift`. A hand that rests does not wander."""
        self._tool_control.orientation = _product(np.array([math.cos(turn / 2), 0, 0, math.sin(turn / 2)]), HAND_DOWN)
        robot, period = self._robot, self._period
        kept = math.exp(-period / _WANDER)
        self._error = kept * self._error + math.sqrt(1 - kept**2) * robot.np_random.normal(0, self._noise, 3)
        wanted = move[:3] if is_resting else move[:3] + self._error
        self._velocity += -math.expm1(-period / _SMOOTHING) * (wanted - self._velocity)
        max_step = period * np.append(np.full(len(self._arm.goal) - 1, POLICY_SPEED), _GRIPPER_SPEED)
        goal = self._tool_control.goal(
            np.append(self._velocity * EXPERT_FPS * period, move[3]), self._arm.arm, max_step
        )
        return self._arm.action_for(goal)


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of two quaternions."""
    product = np.empty(4)
    mujoco.mju_mulQuat(product, first, second)
    return product
