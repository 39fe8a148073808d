"""What a person can lead a robot with: our arms, one or two, or a teleoperator with LeRobot's interface."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_rl.errors import ConfigError, RobotError
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.checked_driver import flag_of, name_of, without_calibrating
from lerobot_rl.robots.data_spec import ACTION, units_of
from lerobot_rl.robots.inputs import InputError, Intent, Keyboard, OutcomeKey
from lerobot_rl.robots.pair import arms_of
from lerobot_rl.robots.protocol import LimitedRobot
from lerobot_rl.robots.serial_arm import SerialArm

_EVENTS = {
    "terminate_episode": OutcomeKey.FAILURE,  # which comes with either of the next two
    "success": OutcomeKey.SUCCESS,
    "failure": OutcomeKey.FAILURE,
    "rerecord_episode": OutcomeKey.RERECORD,
}


class LeaderArms:
    """One for each arm of the follower. They are never powered."""

    def __init__(self, options: Sequence[Mapping[str, Any]]) -> None:
        with contextlib.ExitStack() as on_failure:
            self.arms = [on_failure.enter_context(Arm(**each, leader=True)) for each in options]
            for arm in self.arms:
                arm.release()
            on_failure.pop_all()

    def lead(self, robot: LimitedRobot) -> None:
        followers = arms_of(robot)
        if not followers:
            raise ConfigError("A driver has its own units, so its leader must be LeRobot's: leader.lerobot.type=NAME.")
        if len(followers) != len(self.arms):
            raise ConfigError("Each arm needs a leader: one arm's is its port, and a pair's are left and right.")
        for leader, follower in zip(self.arms, followers, strict=True):
            if (ours := leader.kind.joints) != (theirs := follower.controller.kind.joints):
                raise ConfigError(f"The leader has the joints {', '.join(ours)}, but the arm has {', '.join(theirs)}.")
        self._robot, self._followers = robot, followers

    def read(self, number: int = 0) -> np.ndarray:
        try:
            return self.arms[number].read()
        except RobotError as error:
            raise InputError(*error.args) from error

    def action(self) -> np.ndarray:
        """As in LeRobot, a gripper goes by its share of its range."""
        poses = []
        for number, follower in enumerate(self._followers):
            pose = self.read(number).copy()
            pose[-1] = np.interp(pose[-1], self.arms[number].limits[-1], follower.ranges[-1])
            poses.append(pose)
        return self._robot.action_for(np.concatenate(poses))

    def close(self) -> None:
        for arm in self.arms:
            arm.close()


class LeRobotLeader:
    """Any object with `connect`, `get_action` and `disconnect`.

    Its actions are the robot's, by name, with or without LeKiwi's `arm_`. A velocity that it lacks is zero.
    """

    def __init__(self, device: Any) -> None:
        if missing := [name for name in ("connect", "get_action", "disconnect") if not hasattr(device, name)]:
            raise ConfigError(f"A leader needs LeRobot's Teleoperator interface, but this lacks {', '.join(missing)}.")
        self.device = device
        self._name = name_of(device)
        self._is_connected = False

    def lead(self, robot: LimitedRobot) -> None:
        if robot.by_tool or (isinstance(robot, SerialArm) and not robot.units):
            raise ConfigError("LeRobot's teleoperators need the arm in their units: control=joints and units=degrees.")
        ours, theirs = units_of(self.device), robot.describe(led=True).units.get(ACTION)
        if ours and theirs and ours not in theirs:
            raise ConfigError(f"{self._name} counts in {ours}, but the {robot.noun} in {theirs[0]}. Set use_degrees.")
        if not flag_of(self.device, "is_connected", default=False):
            self._call("connect", **without_calibrating(self.device))
        self._is_connected = True
        if not flag_of(self.device, "is_calibrated", default=True):
            raise ConfigError(f"{self._name} is not calibrated. Run `lerobot-calibrate` for it, with the same id.")

        given = self._call("get_action")
        self._names = [name if name in given else name.removeprefix("arm_") for name in robot.action_features]  # LeKiwi
        self._optional = {name: 0.0 for name, moves in zip(self._names, robot.is_velocity, strict=True) if moves}
        missing = [name for name in self._names if name not in given and name not in self._optional]
        if missing or given.keys().isdisjoint(self._names):
            lacks = ", ".join(missing or self._names)
            raise ConfigError(f"{self._name} gives {', '.join(given) or 'nothing'}, but the robot needs {lacks}.")

    def action(self) -> np.ndarray:
        given = self._optional | dict(self._call("get_action"))
        action = np.array([given.get(name, np.nan) for name in self._names], dtype=np.float64)
        if not np.isfinite(action).all():
            raise InputError(f"{self._name} gave {given}, where a finite number is needed for each action.")
        return action

    def events(self) -> dict[str, Any]:
        """LeRobot's `TeleopEvents`, by their values."""
        if not (self._is_connected and hasattr(self.device, "get_teleop_events")):
            return {}
        return {getattr(event, "value", event): is_on for event, is_on in self._call("get_teleop_events").items()}

    def close(self) -> None:
        if self._is_connected:
            self._is_connected = False
            self._call("disconnect")

    def _call(self, method: str, **keywords: Any) -> Any:
        try:
            return getattr(self.device, method)(**keywords)
        except Exception as error:
            raise InputError(f"{self._name}.{method}() failed: {type(error).__name__}: {error}") from error


class LeadersKeys(Keyboard):
    """The terminal's keys, and a leader's own buttons as they change."""

    def __init__(self) -> None:
        super().__init__(moves=False)
        self.leader: LeRobotLeader | None = None
        self._held: set[str] = set()

    def update(self, intent: Intent) -> None:
        super().update(intent)
        held = {name for name, is_on in self.leader.events().items() if is_on} if self.leader else set()
        if "is_intervention" in held | self._held:
            intent.engaged = "is_intervention" in held
        for name, outcome_key in _EVENTS.items():
            if name in held - self._held:
                intent.judge(outcome_key)
        self._held = held
