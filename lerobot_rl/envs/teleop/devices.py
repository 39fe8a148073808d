"""Teleoperators for a person: a keyboard, a gamepad and a leader arm."""

import sys
import time
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.sim.so101.lift import SO101Lift
from lerobot_rl.errors import ConfigError, check_flag, check_number
from lerobot_rl.robot.arm import Arm
from lerobot_rl.robot.inputs import Gamepad, Intent, Keyboard, Verdict
from lerobot_rl.robot.kinematics import Kinematics
from lerobot_rl.robot.options import ArmOptions, Calibration, Kind, Timeout
from lerobot_rl.robot.servos.bus import TIMEOUT
from lerobot_rl.robot.so101 import GRIPPER_CLOSED, GRIPPER_OPEN, STEP_SIZE

Grace = Annotated[float, "seconds to wait for a verdict after the env has ended an episode"]

_CATCH_UP = 0.3  # radians a second, at which a follower closes the gap to its leader
_SQUEEZE = 0.1  # radians that a leader's gripper must move before it counts


class _Person:
    """What every device shares: engaging, and the verdicts.

    Args:
        drive: Be in control from start to end, as for demonstrations.
        grace: Seconds to wait for a verdict after the env has ended an episode by itself.
    """

    def __init__(self, device: Keyboard | Gamepad, usage: str, drive: bool, grace: float) -> None:
        self._device, self._usage = device, usage
        self.drive, self._grace = check_flag("drive", drive), check_number("grace", grace, least=0)
        self._intent = Intent()
        self._episodes = 0

    def begin(self) -> None:
        # What was pressed during the reset was meant for the last episode.
        self._device.update(self._intent)
        self._intent = Intent(verdict=Verdict.STOP if self._intent.verdict is Verdict.STOP else None)
        self._episodes += 1
        if self._episodes == 1:
            print(f"\r{self._usage}", file=sys.stderr)
        print(f"\rTake {self._episodes}: go.", file=sys.stderr)

    def verdict(self, ended: bool) -> Verdict | None:
        deadline = time.monotonic() + (self._grace if ended else 0)
        self._device.update(self._intent)
        while self._intent.verdict is None and time.monotonic() < deadline:
            time.sleep(0.02)
            self._device.update(self._intent)
        verdict, self._intent.verdict = self._intent.verdict, None
        return verdict

    def close(self) -> None:
        self._device.close()

    def _in_control(self) -> bool:
        self._device.update(self._intent)
        return self.drive or self._intent.engaged


class _Nudging(_Person):
    """Moves the tool along x, y and z; a fourth action, from open to closed, is the gripper."""

    def __init__(self, device: Keyboard | Gamepad, speed: float, drive: bool, grace: float) -> None:
        super().__init__(device, device.help, drive, grace)
        self._speed = check_number("speed", speed, above=0, most=1)

    def attach(self, env: gymnasium.Env) -> None:
        space = env.action_space
        if not isinstance(space, spaces.Box) or space.shape not in ((2,), (3,), (4,)):
            raise ConfigError(f"A keyboard or gamepad needs actions that are x, y, z and a gripper, not {space}.")
        self._space = space

    def act(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        intent, low, high = self._intent, self._space.low, self._space.high
        if not self._in_control():
            intent.grip = None
            return None
        # Until it is told otherwise the gripper goes on as it was, so that taking over drops nothing.
        action = np.array(info.get("teleop_action", low), np.float32)
        action[:3] = self._speed * intent.move[: len(action)] * high[:3]
        if intent.grip is not None:
            action[3:] = (high if intent.grip else low)[3:]
        intent.move = np.zeros(3)
        return action


class KeyboardTeleop(_Nudging):
    def __init__(
        self, *, speed: Annotated[float, "of the largest move"] = 0.7, drive: bool = False, grace: Grace = 1.0
    ) -> None:
        super().__init__(Keyboard(), speed, drive, grace)


class GamepadTeleop(_Nudging):
    def __init__(
        self,
        *,
        device: str = "/dev/input/js0",
        speed: Annotated[float, "of the largest move"] = 1.0,
        drive: bool = False,
        grace: Grace = 1.0,
    ) -> None:
        super().__init__(Gamepad(str(device)), speed, drive, grace)


class LeaderTeleop(_Person):
    """A second arm, which is never powered, with the keyboard for taking over and for verdicts.

    It works like a clutch: the follower copies the leader's motion since the takeover, not its pose, so it never
    jumps. Only when it drives by joints is the gap between the two closed, slowly.
    """

    def __init__(
        self,
        *,
        port: str,
        arm: Kind = ArmOptions.arm,
        calibration: Calibration = None,
        timeout: Timeout = TIMEOUT,
        drive: bool = False,
        grace: Grace = 1.0,
    ) -> None:
        super().__init__(Keyboard(moves=False), f"Keys: space take over/back; {Keyboard.ENDING_KEYS}.", drive, grace)
        self._leader = Arm(str(port), arm, calibration, leader=True, timeout=timeout)
        self._leader.release()
        self._gap: np.ndarray | None = None

    def attach(self, env: gymnasium.Env) -> None:
        follower = env.unwrapped
        if not isinstance(follower, RobotEnv | SO101Lift):
            raise ConfigError("A leader arm steers env=robot or env=so101_lift. For others, use a keyboard or gamepad.")
        self._period = 1 / follower.metadata["render_fps"]
        self._kinematics: Kinematics | None = None
        if isinstance(follower, SO101Lift):
            self._kinematics = Kinematics()
        elif follower.controller.by_tool:
            self._kinematics = follower.controller.kinematics
        else:
            self._limits = follower.limits

    def begin(self) -> None:
        super().begin()
        self._gap = None

    def act(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        if not self._in_control():
            self._gap = None
            return None
        joints, state = self._leader.read(), observation["state"]
        if self._kinematics:
            leader, follower = self._kinematics.forward(joints[: len(self._kinematics.joint_names)]), state[6:9]
        else:
            leader, follower = joints[:5], state[:5]
        if self._gap is None:
            self._gap, self._grip_at_takeover = follower - leader, float(joints[5])
        elif self.drive and not self._kinematics:
            self._gap -= self._gap.clip(-_CATCH_UP * self._period, _CATCH_UP * self._period)

        if self._kinematics:
            move = (leader + self._gap - follower) / STEP_SIZE
            move /= max(1.0, np.abs(move).max())
            travel = GRIPPER_OPEN, GRIPPER_CLOSED
        else:
            move, travel = _within(leader + self._gap, *self._limits[:5].T), self._limits[5]
        grip = info["teleop_action"][-1] if "teleop_action" in info else _within(state[5], *travel)
        if abs(joints[5] - self._grip_at_takeover) > _SQUEEZE:
            self._grip_at_takeover = np.inf  # from now on it follows
            grip += np.clip(_within(joints[5], *travel) - grip, -0.5, 0.5)
        return np.append(move, grip)

    def close(self) -> None:
        super().close()
        self._leader.close()


def _within(value: Any, start: Any, end: Any) -> Any:
    """From -1 at `start` to 1 at `end`."""
    return 2 * (value - start) / (end - start) - 1
