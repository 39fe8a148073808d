"""A keyboard, a gamepad and the console's page as teleoperators."""

from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.teleop.person import GRACE, Device, Grace, Person
from lerobot_rl.errors import ConfigError, check_number
from lerobot_rl.robots.inputs import Gamepad, Intent, Keyboard


class _Nudging(Person):
    """Moves the tool along x, y and z; a fourth action, from open to closed, is the gripper.

    It cannot steer an arm by its joints. There it only judges the episodes of a policy.
    """

    def __init__(self, device: Device, speed: float, drive: bool, grace: float) -> None:
        super().__init__(device, device.help, drive, grace)
        self._speed = check_number("speed", speed, above=0, most=1)

    def attach(self, env: gymnasium.Env) -> None:
        space, robot = env.action_space, env.unwrapped if isinstance(env.unwrapped, RobotEnv) else None
        self._space: spaces.Box | None = None
        if robot and not robot.robot.by_tool and not self.drive:
            self._usage = (
                f"{self._usage} This {robot.robot.noun} goes by its joints, so only a leader can take over.".lstrip()
            )
        elif robot and not robot.robot.by_tool:
            raise ConfigError("A keyboard or gamepad needs actions that are x, y, z and a gripper. Use teleop=leader.")
        elif isinstance(space, spaces.Box) and space.shape in ((2,), (3,), (4,)):
            self._space = space
        else:
            raise ConfigError(f"A keyboard or gamepad needs actions that are x, y, z and a gripper, not {space}.")
        if robot:
            self._robot = robot
            robot.attend(self, leads_throughout=False)

    def act(self, observation: Any, info: dict[str, Any]) -> np.ndarray | None:
        if self._space is None:
            return None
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
        self, *, speed: Annotated[float, "of the largest move"] = 0.7, drive: bool = False, grace: Grace = GRACE
    ) -> None:
        super().__init__(Keyboard(), speed, drive, grace)


class GamepadTeleop(_Nudging):
    def __init__(
        self,
        *,
        device: Annotated[str, "its file, or SDL's number for it"] = "/dev/input/js0",
        speed: Annotated[float, "of the largest move"] = 1.0,
        drive: bool = False,
        grace: Grace = GRACE,
    ) -> None:
        super().__init__(Gamepad(str(device)), speed, drive, grace)


class NoDevice:
    """For a person whose only controls are their UI's."""

    help = judging_help = ""
    ready_key = "Start"

    def update(self, intent: Intent) -> None:
        pass

    def close(self) -> None:
        pass


class BrowserTeleop(_Nudging):
    def __init__(
        self, *, speed: Annotated[float, "of the largest move"] = 0.7, drive: bool = False, grace: Grace = GRACE
    ) -> None:
        super().__init__(NoDevice(), speed, drive, grace)

    def attach(self, env: gymnasium.Env) -> None:
        if not self.ui.has_controls:
            raise ConfigError(
                "teleop=browser needs the page that record, teleoperate, eval, train, actor and hil serve."
            )
        super().attach(env)
