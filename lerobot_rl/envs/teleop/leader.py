"""A leader as a teleoperator."""

from collections.abc import Mapping
from typing import Annotated, Any

import gymnasium
import numpy as np

from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.real.reset_phase import is_in_step
from lerobot_rl.envs.sim.so101.lift import SimulatedSO101
from lerobot_rl.envs.teleop.leaders import LeaderArms, LeadersKeys, LeRobotLeader
from lerobot_rl.envs.teleop.person import GRACE, Grace, Person
from lerobot_rl.errors import ConfigError, check_known
from lerobot_rl.robots.from_lerobot import lerobot_teleoperator
from lerobot_rl.robots.inputs import Keyboard
from lerobot_rl.robots.kinematics import Kinematics
from lerobot_rl.robots.options import ArmOptions, Calibration, Kind, Timeout
from lerobot_rl.robots.servos.bus import TIMEOUT
from lerobot_rl.robots.so101 import GRIPPER_CLOSED, GRIPPER_OPEN, STEP_SIZE

Side = Annotated[Mapping[str, Any] | None, "in place of port, each leader of a pair: teleop.left.port=PORT"]

_CATCH_UP = 0.3  # radians a second, at which a follower that could not be aligned closes the gap to its leader
_SQUEEZE = 0.1  # radians that a leader's gripper must move before it counts


class LeaderTeleop(Person):
    """An arm that is never powered, two of them, or one of LeRobot's teleoperators; and the keyboard for the rest.

    When it drives the joints, the two are aligned before each episode, and the follower copies its pose. Otherwise
    it works like a clutch: the follower copies its motion since the intervention, and so never jumps.
    """

    def __init__(
        self,
        *,
        port: str | None = None,
        left: Side = None,
        right: Side = None,
        lerobot: Annotated[Mapping[str, Any] | None, "or one of LeRobot's: teleop.lerobot.type=NAME"] = None,
        driver: Annotated[Any, "in Python, any object with LeRobot's Teleoperator interface"] = None,
        arm: Kind = ArmOptions.arm,
        calibration: Calibration = None,
        timeout: Timeout = TIMEOUT,
        drive: bool = False,
        grace: Grace = GRACE,
    ) -> None:
        named = [bool(port), bool(left or right), bool(lerobot), driver is not None]
        if sum(named) != 1:
            raise ConfigError("A leader needs the option 'port'; or else 'left' and 'right', 'lerobot' or 'driver'.")
        self._keys = LeadersKeys()
        super().__init__(self._keys, f"Keys: space take over/back; {Keyboard.ENDING_KEYS}.", drive, grace)
        self._lerobot, self._driver = lerobot, driver
        self._leader: LeaderArms | LeRobotLeader | None = None  # LeRobot's is made only for a robot
        if port or left or right:
            usual = {"arm": arm, "calibration": calibration, "timeout": timeout}
            sides = [{"port": port}] if port else [left, right]
            self._leader = LeaderArms([_arm_options(usual, side) for side in sides])
        self._kinematics: Kinematics | None = None
        self._gap: np.ndarray | None = None

    def attach(self, env: gymnasium.Env) -> None:
        follower = env.unwrapped
        if isinstance(follower, SimulatedSO101) and self._leader:
            self._kinematics = Kinematics()
            return
        if not isinstance(follower, RobotEnv):
            raise ConfigError(
                "A leader steers env=robot, and one of our own also so101_lift and so101_insert. Else use a keyboard "
                "or gamepad."
            )
        if self._leader is None:
            device = lerobot_teleoperator(self._lerobot) if self._lerobot else self._driver
            self._leader = self._keys.leader = LeRobotLeader(device)
        try:
            self._leader.lead(follower.robot)
        except BaseException:
            self._leader.close()
            raise
        self._robot = follower
        follower.attend(self, leads_throughout=self.drive)
        if follower.robot.by_tool:
            self._kinematics = follower.controller.kinematics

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
        if self._leader:
            self._leader.close()

    def _pose(self) -> np.ndarray:
        """The leader's, for the follower."""
        assert self._robot and self._leader
        return self._robot.robot.pose_for(self._leader.action())

    def _move_joints(self) -> np.ndarray:
        """Velocities are the leader's own."""
        assert self._robot and self._leader
        robot, action = self._robot.robot, self._leader.action()
        pose = robot.pose_for(action)
        if self._gap is None:
            self._gap, self._grip_at_intervention = robot.goal - pose, pose / robot.scale
            if self.drive and is_in_step(robot, pose):
                self._gap[:], self._grip_at_intervention[:] = 0, np.inf
        elif self.drive:
            most = _CATCH_UP * robot.scale * self._robot.metronome.period
            self._gap -= self._gap.clip(-most, most)
        grips = np.where(self._grips_have_moved(pose / robot.scale), pose, robot.goal)
        return np.where(
            robot.is_velocity, action, robot.action_for(np.where(robot.is_gripper, grips, pose + self._gap))
        )

    def _move_tool(self, observation: Any, info: dict[str, Any]) -> np.ndarray:
        """A real arm's moves add up from its target, and the simulator's start from where it is."""
        assert self._kinematics and isinstance(self._leader, LeaderArms)
        joints, travel = self._leader.read(), (GRIPPER_OPEN, GRIPPER_CLOSED)
        leader = self._kinematics.forward(joints[: len(self._kinematics.joint_names)])
        if self._robot:
            follower, grip = self._robot.controller.target, _within(self._robot.arm.goal[-1], *travel)
        else:
            follower, grip = observation["state"][6:9], _within(observation["state"][5], *travel)
        grip = info["teleop_action"][-1] if "teleop_action" in info else grip
        if self._gap is None:
            self._gap, self._grip_at_intervention = follower - leader, joints.copy()
        move = (leader + self._gap - follower) / STEP_SIZE
        move /= max(1.0, np.abs(move).max())
        if self._grips_have_moved(joints)[-1]:
            grip += np.clip(_within(joints[-1], *travel) - grip, -0.5, 0.5)
        return np.append(move, grip)

    def _grips_have_moved(self, pose: np.ndarray) -> np.ndarray:
        """For each entry. Until a gripper has, the follower's goes on as it was, so that taking over drops nothing."""
        self._grip_at_intervention[np.abs(pose - self._grip_at_intervention) > _SQUEEZE] = np.inf
        return self._grip_at_intervention == np.inf


def _arm_options(usual: dict[str, Any], side: Any) -> dict[str, Any]:
    if not isinstance(side, Mapping) or not side.get("port"):
        raise ConfigError("A pair needs two leaders, as left.port and right.port. Give each arm's set-up its leader.")
    check_known(side, ["port", *usual], "A leader has no option")
    return usual | dict(side) | {"port": str(side["port"])}


def _within(value: Any, start: Any, end: Any) -> Any:
    """From -1 at `start` to 1 at `end`."""
    return 2 * (value - start) / (end - start) - 1
