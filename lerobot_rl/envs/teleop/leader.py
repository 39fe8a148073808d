"""A leader arm as a teleoperator."""

from typing import Any

import gymnasium
import numpy as np

from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.real.reset_phase import IN_STEP
from lerobot_rl.envs.sim.so101.lift import SimulatedSO101
from lerobot_rl.envs.teleop.person import GRACE, Grace, Person
from lerobot_rl.errors import ConfigError, RobotError
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.inputs import InputError, Keyboard
from lerobot_rl.robots.kinematics import Kinematics
from lerobot_rl.robots.options import ArmOptions, Calibration, Kind, Timeout
from lerobot_rl.robots.servos.bus import TIMEOUT
from lerobot_rl.robots.so101 import GRIPPER_CLOSED, GRIPPER_OPEN, STEP_SIZE

_CATCH_UP = 0.3  # radians a second, at which a follower that could not be aligned closes the gap to its leader
_SQUEEZE = 0.1  # radians that a leader's gripper must move before it counts


class LeaderTeleop(Person):
    """A second arm, which is never powered, with the keyboard for taking over and for outcomes.

    When it drives an arm's joints, the two are aligned before each episode, and the follower copies its pose. Otherwise
    it works like a clutch: the follower copies its motion since the intervention, and so never jumps.
    """

    def __init__(
        self,
        *,
        port: str,
        arm: Kind = ArmOptions.arm,
        calibration: Calibration = None,
        timeout: Timeout = TIMEOUT,
        drive: bool = False,
        grace: Grace = GRACE,
    ) -> None:
        super().__init__(Keyboard(moves=False), f"Keys: space take over/back; {Keyboard.ENDING_KEYS}.", drive, grace)
        self._leader = Arm(str(port), arm, calibration, leader=True, timeout=timeout)
        self._leader.release()
        self._kinematics: Kinematics | None = None
        self._gap: np.ndarray | None = None

    def attach(self, env: gymnasium.Env) -> None:
        follower = env.unwrapped
        if not isinstance(follower, RobotEnv | SimulatedSO101):
            raise ConfigError(
                "A leader arm steers env=robot or env=so101_lift or so101_insert. Else use a keyboard or gamepad."
            )
        self._kinematics = follower.controller.kinematics if isinstance(follower, RobotEnv) else Kinematics()
        if isinstance(follower, RobotEnv):
            if (ours := self._leader.kind.joints) != (theirs := follower.controller.kind.joints):
                raise ConfigError(f"The leader has the joints {', '.join(ours)}, but the arm has {', '.join(theirs)}.")
            self._robot = follower
            follower.attend(self, leads_throughout=self.drive)
            if not follower.controller.by_tool:
                self._kinematics = None

    def begin(self) -> None:
        super().begin()
        self._gap = None

    def starting_pose(self) -> np.ndarray | None:
        self._gap = None
        return self._pose() if self.drive and not self._kinematics else None

    def steer(self) -> np.ndarray | None:
        if self.holds():  # the leader may be anywhere afterwards
            self._gap, self.leading = None, False
            return None
        return self.act(None, {})

    def act(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        self.leading = self._in_control()
        if not self.leading:
            self._gap = None
            return None
        return self._move_tool(observation, info) if self._kinematics else self._move_joints()

    def close(self) -> None:
        super().close()
        self._leader.close()

    def _read(self) -> np.ndarray:
        try:
            return self._leader.read()
        except RobotError as error:
            raise InputError(*error.args) from error

    def _pose(self) -> np.ndarray:
        """The leader's, for the follower. As in LeRobot, a gripper goes by its share of its range."""
        assert self._robot
        pose = self._read().copy()
        pose[-1] = np.interp(pose[-1], self._leader.limits[-1], self._robot.limits[-1])
        return pose.clip(*self._robot.limits.T)

    def _move_joints(self) -> np.ndarray:
        assert self._robot
        robot, pose = self._robot, self._pose()
        if self._gap is None:
            self._gap, self._grip_at_intervention = robot.arm.goal[:-1] - pose[:-1], pose[-1]
            if self.drive and np.abs(self._gap).max() < IN_STEP:
                self._gap[:], self._grip_at_intervention = 0, np.inf
        elif self.drive:
            self._gap -= self._gap.clip(-_CATCH_UP * robot.metronome.period, _CATCH_UP * robot.metronome.period)
        grip = pose[-1] if self._grip_has_moved(pose[-1]) else robot.arm.goal[-1]
        return robot.action_for(np.append(pose[:-1] + self._gap, grip))

    def _move_tool(self, observation: Any, info: dict[str, Any]) -> np.ndarray:
        """A real arm's moves add up from its target, and the simulator's start from where it is."""
        assert self._kinematics
        joints, travel = self._read(), (GRIPPER_OPEN, GRIPPER_CLOSED)
        leader = self._kinematics.forward(joints[: len(self._kinematics.joint_names)])
        if self._robot:
            follower, grip = self._robot.controller.target, _within(self._robot.arm.goal[-1], *travel)
        else:
            follower, grip = observation["state"][6:9], _within(observation["state"][5], *travel)
        grip = info["teleop_action"][-1] if "teleop_action" in info else grip
        if self._gap is None:
            self._gap, self._grip_at_intervention = follower - leader, joints[-1]
        move = (leader + self._gap - follower) / STEP_SIZE
        move /= max(1.0, np.abs(move).max())
        if self._grip_has_moved(joints[-1]):
            grip += np.clip(_within(joints[-1], *travel) - grip, -0.5, 0.5)
        return np.append(move, grip)

    def _grip_has_moved(self, grip: float) -> bool:
        """Until it has, the follower's goes on as it was, so that taking over drops nothing."""
        if abs(grip - self._grip_at_intervention) > _SQUEEZE:
            self._grip_at_intervention = np.inf
        return self._grip_at_intervention == np.inf


def _within(value: Any, start: Any, end: Any) -> Any:
    """From -1 at `start` to 1 at `end`."""
    return 2 * (value - start) / (end - start) - 1
