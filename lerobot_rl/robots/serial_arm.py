"""An SO-100, SO-101 or Koch arm as a robot: its servos, what its actions mean, and its limits."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from lerobot_rl.errors import ConfigError, SchemaError, check_number
from lerobot_rl.robots import motions
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.controller import Controller
from lerobot_rl.robots.data_spec import ACTION, STATE, arm_data_spec
from lerobot_rl.robots.limits import ranges_of
from lerobot_rl.robots.protocol import LimitedRobot, by_name, in_order
from lerobot_rl.robots.servos.bus import BAUD_RATE, TIMEOUT
from lerobot_rl.robots.so101 import GRIPPER_CLOSED, GRIPPER_OPEN, STEP_SIZE
from lerobot_rl.robots.units import JointUnits, calibrated_ends, check_units
from lerobot_rl.robots.workspace import read_workspace
from lerobot_rl.spec.data_spec import DataSpec

POLICY_SPEED, LEADER_SPEED = 1.5, 4.0  # radians a second; the latter is about all that an STS3215 makes at 5 V
RESET_SPEED = 0.8

_GRIPPER_PACE = 6  # times the others' speed limit; a grasp must not take seconds


class SerialArm(LimitedRobot):
    """Its options are the robot env's. Speeds are in radians a second.

    It observes the joints in radians and then, given a model, the tool point in metres. For its actions, see
    `Controller`. With `units`, both are the joints as LeRobot has them.

    Attributes:
        arm: The servos, from the first `connect` on.
        ranges: `[N, 2]`, each joint's calibrated range.
    """

    arm: Arm

    def __init__(
        self,
        fps: float,
        *,
        port: str,
        arm: str = "so101",
        calibration: str | None = None,
        control: str = "tool",
        units: str | None = None,
        model: str | None = None,
        tool: str = "tool",
        workspace: Any = None,
        limits: Any = None,
        home: Any = None,
        rest: Any = None,
        max_speed: float | None = None,
        policy_speed: float | None = None,
        reset_speed: float | None = None,
        p_gain: int | None = None,
        max_temperature: float = 65,
        baud_rate: int = BAUD_RATE,
        timeout: float = TIMEOUT,
    ) -> None:
        self._reach = str(port), arm, calibration
        self._servos: dict[str, Any] = {"baud_rate": baud_rate, "timeout": timeout, "p_gain": p_gain}
        self.ports, self.devices = {"": str(port)}, [os.path.realpath(str(port))]
        self._fps, self.max_temperature = fps, max_temperature
        self.units = None if units is None else JointUnits(check_units(units), calibrated_ends(arm, calibration))
        if self.units and control != "joints":
            raise ConfigError("`units` are those of the joints, so they need control=joints.")
        self.controller = Controller(control, arm, model, tool, workspace, self._in_radians("home", home))
        self.by_tool = self.controller.by_tool
        self._rest = None if rest is None else self.controller.checked_pose("rest", self._in_radians("rest", rest))
        self._speed, self.leader_speed = _speeds(max_speed, policy_speed)
        if reset_speed is None:
            reset_speed = min(RESET_SPEED, self.leader_speed)
        self._reset_speed = check_number("reset_speed", reset_speed, above=0)
        self._has_policy_speed = policy_speed is not None
        workspace = read_workspace(workspace) if isinstance(workspace, str) else workspace
        self._given = {"arm": arm, "workspace": workspace, "home": home}

        has_model = bool(self.controller.kinematics)
        self._data_spec = arm_data_spec(
            arm, fps, by_tool=self.by_tool, has_model=has_model, units=self.units.units if self.units else None
        )
        self.observation_features = dict.fromkeys(self._data_spec.names[STATE], float)
        self.action_features = dict.fromkeys(self._data_spec.names[ACTION], float)
        joints = len(self.controller.kind.joints)
        self.scale, self.is_gripper = np.ones(joints), np.arange(joints) == joints - 1
        self.bounds = self._bounds_within(limits)
        self.is_velocity = np.array(["delta" in name for name in self.action_features])
        self._has_limits = bool(limits)
        self.home = self.controller.home

    @property
    def powered(self) -> bool:
        return hasattr(self, "arm") and self.arm.powered

    @property
    def goal(self) -> np.ndarray:
        return self.arm.goal

    @property
    def position(self) -> np.ndarray:
        return self.arm.position

    @property
    def speed(self) -> np.ndarray:
        return self.arm.speed

    @property
    def warning(self) -> str | None:
        return self.arm.warning

    @property
    def temperatures(self) -> dict[str, int]:
        return dict(zip(self.arm.kind.joints, self.arm.temperatures, strict=False)) if hasattr(self, "arm") else {}

    def connect(self) -> None:
        assert self.max_temperature is not None
        self.arm = Arm(*self._reach, **self._servos, max_temperature=self.max_temperature, clock=self.clock)
        self.ranges, self._ends = self.arm.limits, calibrated_ends(*self._reach[1:])
        self.home = self._within_limits(self.controller.home)
        if not self.admits(self.home):
            self.arm.close()
            raise ConfigError("Within `limits`, the home pose is outside the workspace. Set `home` within both.")

    def get_observation(self) -> dict[str, Any]:
        joints = self.arm.read()
        parts = [self.units.from_radians(joints)] if self.units else [joints, self.controller.tool(joints)]
        return by_name(np.concatenate(parts), self.observation_features)

    def send_action(self, action: Mapping[str, float]) -> dict[str, float]:
        asked = in_order(action, self.action_features)
        if not np.isfinite(asked).all():
            raise SchemaError(f"An action must be {len(asked)} finite numbers, not {asked.tolist()}.")
        asked = asked.clip(*self.bounds)
        max_step = self._max_step(self.leader_speed if self.leading else self._speed, self._fps)
        goal = self.controller.goal(self.units.to_action(asked) if self.units else asked, self.arm, max_step)
        self.arm.move(self._within_limits(goal), max_step)
        return by_name(self._as_sent(asked), self.action_features)

    def disconnect(self, *, hold: bool = False) -> None:
        self.arm.close(hold=hold)

    def describe(self, *, led: bool) -> DataSpec:
        options = self._given | {"max_speed": self.leader_speed if led or self._has_policy_speed else self._speed}
        if self._has_policy_speed:
            options["policy_speed"] = self._speed
        env = {name: np.asarray(value).tolist() for name, value in options.items() if value is not None}
        return dataclasses.replace(
            self._data_spec,
            env=env | self._data_spec.env | ({"units": self.units.units} if self.units else {}),
            joint_limits=self._ends.tolist(),
            joint_zeros=self.arm.encoder_zeros.tolist(),
        )

    def power_on(self) -> None:
        self.arm.power_on()
        self._found = self.arm.goal

    def check_health(self) -> None:
        self.arm.check_health()

    def hold(self) -> None:
        self.arm.move(self.arm.goal, self._max_step(self._speed, self._fps))

    def holding_action(self) -> np.ndarray:
        if not self.by_tool:
            return super().holding_action()
        return np.append(np.zeros(3), np.interp(-self.goal[-1], (-GRIPPER_OPEN, -GRIPPER_CLOSED), (-1, 1)))

    def halt(self) -> None:
        self.arm.halt()

    def let_down(self, seconds: float) -> None:
        motions.fade([self.arm], seconds)

    def release(self) -> None:
        self.arm.release()

    def approach(self, pose: np.ndarray, *, fast: bool) -> bool:
        """In a straight line of the joints."""
        arm, step = self.arm, self._max_step(self.leader_speed if fast else self._reset_speed, self.glide_fps)
        pose = pose.clip(*self.ranges.T)
        way = pose - arm.goal
        way[:-1] /= max(1.0, np.abs(way / step)[:-1].max())
        arm.move(arm.allowed(arm.goal + way, step), step)
        return bool(np.allclose(arm.goal, pose))

    def check_follows(self, pose: np.ndarray, name: str) -> None:
        arm = self.arm
        if arm.stalled.max() > motions.PATIENCE:
            joint = int(arm.stalled.argmax())
            short = f"{np.degrees(abs(pose.clip(*self.ranges.T) - arm.position)[joint]):.0f}° short of {name}"
            where = f"{arm.bus.port.path}: {arm.kind.joints[joint]}"
            raise motions.Blocked(f"{where} stopped {short}. Clear what is in its way.")

    def start(self) -> None:
        self.controller.start(self.arm)

    def way_to_rest(self) -> list[np.ndarray]:
        kind, goal = self.arm.kind, self.arm.goal
        rest = self._found if self._rest is None else self._rest
        if self._rest is None and kind.rest:
            rest = np.array([kind.rest.get(joint, now) for joint, now in zip(kind.joints, goal, strict=True)])
        by_way_of = [self.home] if self.by_tool else []  # so as not to drag the hand over things
        return [self._within_limits(np.append(pose[:-1], goal[-1])) for pose in [*by_way_of, rest]]

    def admits(self, pose: np.ndarray) -> bool:
        return self.controller.admits(pose)

    def action_for(self, pose: np.ndarray) -> np.ndarray:
        low, high = self.ranges.T
        action = 2 * (pose - low) / (high - low) - 1
        return self.units.from_action(action) if self.units else action

    def pose_for(self, action: np.ndarray) -> np.ndarray:
        action = action.clip(*self.bounds)
        low, high = self.ranges.T
        return low + (high - low) * ((self.units.to_action(action) if self.units else action) + 1) / 2

    def _max_step(self, speed: float, fps: float) -> np.ndarray:
        """`[N]`, how far each goal may move in one step."""
        return np.where(self.is_gripper, _GRIPPER_PACE, 1) * speed / fps

    def _within_limits(self, pose: np.ndarray) -> np.ndarray:
        return self.pose_for(self.action_for(pose)) if self._has_limits else pose

    def _as_sent(self, asked: np.ndarray) -> np.ndarray:
        if self.by_tool:
            return asked - np.append(self.controller.held_back / STEP_SIZE, 0)
        sent = self.action_for(self.arm.goal)
        return np.where(np.isclose(sent, asked, atol=1e-6), asked, sent)

    def _bounds_within(self, limits: Any) -> np.ndarray:
        if limits and not self.units:
            raise ConfigError("An arm's `limits` are in LeRobot's units, so they need control=joints and `units`.")
        names = list(self.action_features)
        bounds = self.units.bounds if self.units else np.array([[-1.0], [1.0]]).repeat(len(names), axis=1)
        low, high = ranges_of(limits, names)
        for joint in np.flatnonzero((low > bounds[1]) | (high < bounds[0])):
            span = f"{bounds[0, joint]:.4g} to {bounds[1, joint]:.4g}"
            raise ConfigError(f"limits.{names[joint]} lies outside that joint's range, which is {span}.")
        return np.array([np.maximum(low, bounds[0]), np.minimum(high, bounds[1])])

    def _in_radians(self, name: str, pose: Any) -> Any:
        if not self.units or pose is None:
            return pose
        try:
            return self.units.to_radians(np.array(pose, float).clip(*self.units.bounds)).clip(-np.pi, np.pi).tolist()
        except (TypeError, ValueError):
            raise ConfigError(f"{name} must be a value in {self.units.units} for each joint, not {pose!r}.") from None


def _speeds(max_speed: float | None, policy_speed: float | None) -> tuple[float, float]:
    """The limits of a policy and of a leader."""
    most = None if max_speed is None else check_number("max_speed", max_speed, above=0)
    if policy_speed is None:
        return most or POLICY_SPEED, most or LEADER_SPEED
    return min(check_number("policy_speed", policy_speed, above=0), most or math.inf), most or LEADER_SPEED
