"""Two arms as one robot, under LeRobot's `left_` and `right_` names."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from lerobot_rl.errors import ConfigError, RobotError
from lerobot_rl.robots import motions
from lerobot_rl.robots.data_spec import SIDES, pair_name
from lerobot_rl.robots.protocol import LimitedRobot
from lerobot_rl.robots.serial_arm import SerialArm
from lerobot_rl.spec.data_spec import DataSpec

Result = TypeVar("Result")


class ArmPair(LimitedRobot):
    """Both go by their joints, in the same units. The left arm comes first in every pose and action.

    They share one clock, and glide and sink together. A fault in one releases it at once, and the other is let down.
    """

    noun = "pair of arms"

    def __init__(self, left: SerialArm, right: SerialArm) -> None:
        if left.devices == right.devices:
            raise ConfigError(f"The left and the right arm are both on {left.ports['']}.")
        self.arms = left, right
        self.observation_features = _prefixed([arm.observation_features for arm in self.arms])
        self.action_features = _prefixed([arm.action_features for arm in self.arms])
        self.ports = _prefixed([arm.ports for arm in self.arms])
        self.devices = [*left.devices, *right.devices]
        self.bounds = np.hstack([left.bounds, right.bounds])
        self.scale = np.append(left.scale, right.scale)
        self.is_gripper = np.append(left.is_gripper, right.is_gripper)
        self.is_velocity = np.append(left.is_velocity, right.is_velocity)
        self.max_temperature = min(arm.max_temperature or np.inf for arm in self.arms)
        self._faulty: SerialArm | None = None

    @property
    def powered(self) -> bool:
        return any(arm.powered for arm in self.arms)

    @property
    def goal(self) -> np.ndarray:
        return np.concatenate([arm.goal for arm in self.arms])

    @property
    def position(self) -> np.ndarray:
        return np.concatenate([arm.position for arm in self.arms])

    @property
    def speed(self) -> np.ndarray:
        return np.concatenate([arm.speed for arm in self.arms])

    @property
    def warning(self) -> str | None:
        return " ".join(arm.warning for arm in self.arms if arm.warning) or None

    @property
    def temperatures(self) -> dict[str, int]:
        return _prefixed([arm.temperatures for arm in self.arms])

    def connect(self) -> None:
        self._faulty = None
        with contextlib.ExitStack() as on_failure:
            for arm in self.arms:
                arm.clock = self.clock
                arm.connect()
                on_failure.callback(arm.disconnect)
            on_failure.pop_all()
        self.home = np.concatenate([arm.home for arm in self.arms])

    def get_observation(self) -> dict[str, Any]:
        return _prefixed(self._each(SerialArm.get_observation))

    def send_action(self, action: Mapping[str, float]) -> dict[str, float]:
        sent = []
        for side, arm in zip(SIDES, self.arms, strict=True):
            arm.leading = self.leading
            with self._blaming(arm):
                sent.append(arm.send_action({name: action[f"{side}_{name}"] for name in arm.action_features}))
        return _prefixed(sent)

    def disconnect(self, *, hold: bool = False) -> None:
        with contextlib.ExitStack() as stack:  # each is closed whatever the other does
            for arm in self.arms:
                stack.callback(arm.disconnect, hold=hold)

    def describe(self, *, led: bool) -> DataSpec:
        left, right = (arm.describe(led=led) for arm in self.arms)
        env = {name: value for name, value in left.env.items() if name not in ("workspace", "home")}
        for name in env.keys() & right.env.keys() & {"max_speed", "policy_speed"}:
            env[name] = max(left.env[name], right.env[name])  # an arm's own, lower limit is in its set-up
        if "home" in left.env and "home" in right.env:
            env["home"] = left.env["home"] + right.env["home"]
        return dataclasses.replace(
            left,
            robot=pair_name(env["arm"]),
            names={key: list(self.action_features) for key in left.names},
            units={key: left.units[key] + right.units[key] for key in left.units},
            env=env,
            joint_limits=[*(left.joint_limits or ()), *(right.joint_limits or ())],
            joint_zeros=[*(left.joint_zeros or ()), *(right.joint_zeros or ())],
        )

    def power_on(self) -> None:
        self.check_health()  # so that neither is powered if the other cannot be
        self._each(SerialArm.power_on)

    def check_health(self) -> None:
        self._each(SerialArm.check_health)

    def hold(self) -> None:
        self._each(SerialArm.hold)

    def halt(self) -> None:
        self._each(SerialArm.halt)

    def let_down(self, seconds: float) -> None:
        motions.fade([arm.arm for arm in self.arms if arm.powered], seconds)

    def release(self) -> None:
        """The sound arm halts first, since the faulty one may take seconds to give up on."""
        sound = [arm for arm in self.arms if self._faulty not in (None, arm) and arm.powered]
        for arm in sound:
            with contextlib.suppress(RobotError):  # letting it down meets the same error, and releases it
                arm.halt()
        for arm in self.arms:
            if arm not in sound:
                arm.release()

    def approach(self, pose: np.ndarray, *, fast: bool) -> bool:
        return all(self._each(lambda arm, half: arm.approach(half, fast=fast), pose))

    def check_follows(self, pose: np.ndarray, name: str) -> None:
        self._each(lambda arm, half: arm.check_follows(half, name), pose)

    def start(self) -> None:
        self._each(SerialArm.start)

    def way_to_rest(self) -> list[np.ndarray]:
        return [np.concatenate(halves) for halves in zip(*self._each(SerialArm.way_to_rest), strict=True)]

    def admits(self, pose: np.ndarray) -> bool:
        return all(self._each(SerialArm.admits, pose))

    def action_for(self, pose: np.ndarray) -> np.ndarray:
        return np.concatenate(self._each(SerialArm.action_for, pose))

    def pose_for(self, action: np.ndarray) -> np.ndarray:
        return np.concatenate(self._each(SerialArm.pose_for, action))

    def _each(self, method: Callable[..., Result], *vectors: np.ndarray) -> list[Result]:
        """Called on each arm, with its half of the vectors."""
        results = []
        for arm, *halves in zip(self.arms, *(np.split(vector, 2) for vector in vectors), strict=True):
            with self._blaming(arm):
                results.append(method(arm, *halves))
        return results

    @contextlib.contextmanager
    def _blaming(self, arm: SerialArm) -> Iterator[None]:
        try:
            yield
        except RobotError as error:
            self._faulty = arm
            error.args = (f"The {SIDES[self.arms.index(arm)]} arm: {error}",)
            raise


def arms_of(robot: LimitedRobot) -> list[SerialArm]:
    """Those of our own arms that a robot consists of, in the order of its `ports`."""
    if isinstance(robot, ArmPair):
        return list(robot.arms)
    return [robot] if isinstance(robot, SerialArm) else []


def _prefixed(halves: list[Any]) -> dict[str, Any]:
    return {f"{side}_{name}": value for side, half in zip(SIDES, halves, strict=True) for name, value in half.items()}
