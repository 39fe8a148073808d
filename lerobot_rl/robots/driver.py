"""Any robot with LeRobot's interface, kept within limits."""

import inspect
import logging
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_rl import signals
from lerobot_rl.errors import ConfigError, RobotError, SchemaError
from lerobot_rl.robots.data_spec import driver_data_spec
from lerobot_rl.robots.limits import NoLimits, Speeds, for_each_action, ranges_of, speeds_of, velocities_among
from lerobot_rl.robots.motions import PATIENCE, Blocked
from lerobot_rl.robots.protocol import LimitedRobot, Robot, by_name, in_order
from lerobot_rl.robots.serial_arm import POLICY_SPEED
from lerobot_rl.robots.watchdog import Watchdog
from lerobot_rl.spec.data_spec import DataSpec

log = logging.getLogger(__name__)

_STALL, _STALL_PERIODS = 0.2, 2.5  # a velocity lasts for the longer of so many seconds and so many periods
_PROGRESS = 0.1  # seconds' worth of a glide, short of which a goal has not moved
_MEMBERS = ("observation_features", "action_features", "connect", "get_observation", "send_action", "disconnect")


class LimitedDriver(LimitedRobot):
    """A driver's own `connect` may power its motors, so that is called only in `power_on`.

    A position's goal stays within its range, and within a step of the last one. One that is found outside its range
    only ever moves toward it. A velocity stays within its range and its speed, and is zero whenever no action is due.

    Args:
        limits: For every action, its lowest and its highest value.
        max_speed: In each action's units a second: one number, or by name. `policy_speed` and `reset_speed` lower it.
        velocities: The actions that are velocities, where their names do not say.
        home, rest: Positions, by name or in order. Those that are left out are where the robot was found.
    """

    noun = "robot"

    def __init__(
        self,
        driver: Robot,
        fps: float,
        *,
        limits: Mapping[str, Sequence[float]] | None = None,
        max_speed: Speeds = None,
        policy_speed: Speeds = None,
        reset_speed: Speeds = None,
        velocities: Sequence[str] | None = None,
        home: Any = None,
        rest: Any = None,
        ports: Mapping[str, str] | None = None,
    ) -> None:
        self.driver, self.glide_fps = driver, fps
        self.action_features, self.observation_features = features_of(driver)
        self.ports, self.devices = ports or {}, [id(driver)]
        self._name = str(getattr(driver, "name", None) or type(driver).__name__)
        self._names = names = list(self.action_features)
        self.is_velocity = velocities_among(names, velocities)
        self._is_position = ~self.is_velocity
        self._positions = [name for name, is_position in zip(names, self._is_position, strict=True) if is_position]
        self._numbers = [name for name, kind in self.observation_features.items() if isinstance(kind, type)]

        self.bounds = ranges_of(limits, names)
        most = speeds_of("max_speed", max_speed, names)
        self._speed = np.minimum(most, speeds_of("policy_speed", policy_speed, names))
        self._leader_speed = np.where(np.isfinite(most), most, self._speed)
        reset = speeds_of("reset_speed", reset_speed, names)
        self._reset_speed = np.where(np.isfinite(reset), np.minimum(reset, self._leader_speed), self._speed / 2)
        self._home, self._rest = self._pose_in("home", home), self._pose_in("rest", rest)
        self._check_limits()
        self.scale = self._speed[self._is_position] / POLICY_SPEED
        self.is_gripper = np.array(["gripper" in name.lower() for name in self._positions], bool)

        self._lock = threading.RLock()  # around the driver, which the watchdog's thread uses too
        self._watchdog = Watchdog(self._stop_stalled, max(_STALL, _STALL_PERIODS / fps))
        self._powered = self._has_connected = False
        self._warning: str | None = None
        self._failure: RobotError | None = None  # that the watchdog met
        self._sent = np.zeros(len(names))
        self._position = self._speed_seen = np.zeros(len(self._positions))
        self._read_at = -math.inf
        self._progress = self._position, 0.0  # the goal when a glide last moved it, and the time

    @property
    def powered(self) -> bool:
        return self._powered

    @property
    def goal(self) -> np.ndarray:
        return self._sent[self._is_position]

    @property
    def position(self) -> np.ndarray:
        return self._position

    @property
    def speed(self) -> np.ndarray:
        return self._speed_seen

    @property
    def warning(self) -> str | None:
        return self._warning

    def connect(self) -> None:
        self._warning = self._failure = None

    def power_on(self) -> None:
        signals.watch()
        if not self._is_connected():
            self._has_connected = True  # even a connection that fails halfway is to be undone
            self._call("connect", **without_calibrating(self.driver))
        if not getattr(self.driver, "is_calibrated", True):
            raise RobotError(f"{self._name} is not calibrated. Run `lerobot-calibrate` for it, with the same id.")
        self._sent = self.action_for(np.nan_to_num(self._home))
        self._read()
        self._found = self._position
        self.home = self._within_range(np.where(np.isnan(self._home), self._found, self._home))
        self._sent = self.action_for(self._found)
        self._powered = True
        self.start()
        if self.is_velocity.any():
            self._watchdog.start()

    def get_observation(self) -> dict[str, Any]:
        """Zeros until it is powered."""
        if self._powered:
            return self._read()
        features = self.observation_features.items()
        return {name: 0.0 if isinstance(kind, type) else np.zeros(kind, np.uint8) for name, kind in features}

    def send_action(self, action: Mapping[str, float]) -> dict[str, float]:
        self._send(in_order(action, self._names), self._leader_speed if self.leading else self._speed)
        return by_name(self._sent, self._names)

    def hold(self) -> None:
        """The last goal is sent as it is, even where the robot was found outside its range."""
        with self._lock:
            self._transmit(self.action_for(self.goal))

    def stop_velocities(self) -> None:
        with self._lock:
            if self._powered and self._is_under_way():
                self.hold()

    def halt(self) -> None:
        self.stop_velocities()
        if getattr(self.driver, "supports_command_hold", False):
            self._call("hold")

    def let_down(self, seconds: float) -> None:
        """What becomes of its torque is the driver's matter."""
        self.release()

    def release(self) -> None:
        try:
            self._let_go()
        finally:
            if self._has_connected or self._is_connected():
                self._has_connected = False
                self._try("disconnect", lambda: self._call("disconnect"))

    def disconnect(self, *, hold: bool = False) -> None:
        if hold:
            self._let_go()
        elif self._powered:
            self.release()

    def approach(self, pose: np.ndarray, *, fast: bool) -> bool:
        """A glide may leave the range only toward where the robot was found, so that it can be folded again."""
        speed = self._leader_speed if fast else self._reset_speed
        low, high = self.bounds[:, self._is_position]
        pose = pose.clip(np.minimum(low, self._found), np.maximum(high, self._found))
        way = pose - self.goal
        steps = np.abs(way / speed[self._is_position]).max(initial=0) * self.glide_fps
        with self._lock:
            self._transmit(self.action_for(pose if steps <= 1 else self.goal + way / steps))
        return steps <= 1 or bool(np.allclose(self.goal, pose))

    def check_follows(self, pose: np.ndarray, name: str) -> None:
        """A driver that caps a goal's lead, as `max_relative_target` does, sends the same one while it is blocked."""
        now, way = self.clock.monotonic(), np.abs(pose - self.goal) / self.scale
        goal, since = self._progress
        if (np.abs(self.goal - goal) > _PROGRESS * self._reset_speed[self._is_position]).any():
            self._progress = self.goal, now
        elif now - since > PATIENCE:
            raise Blocked(f"{self._positions[way.argmax()]} stopped short of {name}. Clear what is in its way.")

    def start(self) -> None:
        self._progress = np.full(len(self._positions), np.inf), 0.0

    def way_to_rest(self) -> list[np.ndarray]:
        self.start()
        rest = np.where(np.isnan(self._rest), self._found, self._rest)
        return [np.where(self.is_gripper, self.goal, rest)]

    def action_for(self, pose: np.ndarray) -> np.ndarray:
        action = np.zeros(len(self._names))
        action[self._is_position] = pose
        return action

    def pose_for(self, action: np.ndarray) -> np.ndarray:
        return self._within_range(action[self._is_position])

    def describe(self, *, led: bool) -> DataSpec:
        speeds = self._leader_speed if led else self._speed
        reach = np.where(self.is_velocity, speeds, np.inf)
        options = {
            "limits": by_name(self.bounds.clip(-reach, reach).T, self._names),
            "policy_speed": by_name(speeds[self._is_position], self._positions),
            "velocities": [name for name in self._names if name not in self._positions],
            "home": {name: at for name, at in by_name(self._home, self._positions).items() if not math.isnan(at)},
        }
        return driver_data_spec(self.driver, self.glide_fps, self._numbers, self._names, options)

    def _send(self, action: np.ndarray, speed: np.ndarray) -> None:
        if not np.isfinite(action).all():
            raise SchemaError(f"An action must be {len(action)} finite numbers, not {action.tolist()}.")
        with self._lock:
            centre = np.where(self._is_position, self._sent, 0)
            reach = np.where(self._is_position, speed / self.glide_fps, speed)
            self._transmit(action.clip(*self.bounds).clip(centre - reach, centre + reach))

    def _transmit(self, action: np.ndarray) -> None:
        """Every action reaches the driver through here, under the lock."""
        if self._failure:
            raise self._failure
        if not self._powered:
            raise RobotError(f"{self._name} is switched off. Reset the env first.")
        self._sent = action  # it may have got through, even if the call fails
        asked = by_name(action, self._names)
        answer = self._call("send_action", dict(asked))
        self._watchdog.feed()
        if isinstance(answer, Mapping):
            self._sent = self._finite({**asked, **answer}, self._names, "send_action")

    def _read(self) -> dict[str, Any]:
        observation = self._call("get_observation")
        if missing := [name for name in self.observation_features if name not in (observation or ())]:
            raise RobotError(f"{self._name}.get_observation() lacks {', '.join(missing)}.")
        seen = by_name(self._finite(observation, self._numbers, "get_observation"), self._numbers)
        position = in_order(by_name(self.goal, self._positions) | seen, self._positions)
        now = self.clock.monotonic()
        if now > self._read_at:
            self._speed_seen = (position - self._position) / (now - self._read_at)
        self._position, self._read_at = position, now
        return dict(observation)

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            with self._lock:
                return getattr(self.driver, method)(*arguments, **keywords)
        except Exception as error:
            raise RobotError(f"{self._name}.{method}() failed: {type(error).__name__}: {error}") from error

    def _finite(self, values: Mapping[str, Any], names: Sequence[str], method: str) -> np.ndarray:
        for name in names:
            try:
                is_finite = math.isfinite(values[name])
            except (TypeError, ValueError):
                is_finite = False
            if not is_finite:
                raise RobotError(f"{self._name}.{method}() gave {values[name]!r:.100} for {name}, not a finite number.")
        return np.array([float(values[name]) for name in names])

    def _is_connected(self) -> bool:
        return bool(getattr(self.driver, "is_connected", self._has_connected))

    def _is_under_way(self) -> bool:
        return bool(self._sent[self.is_velocity].any())

    def _stop_stalled(self) -> None:
        """In the watchdog's thread, whose failure the next action raises."""
        try:
            with self._lock:
                if self._watchdog.is_overdue():
                    self.stop_velocities()
        except RobotError as error:
            self._failure = error

    def _let_go(self) -> None:
        """After a failure, the velocities are zeroed whatever is believed to have been sent."""
        self._failure = None
        try:
            if self._powered and self.is_velocity.any():
                self._try("stop", self.hold)
        finally:
            self._powered = False
            self._watchdog.stop()

    def _try(self, what: str, attempt: Any) -> None:
        """It warns, so as not to hide the error that led here."""
        try:
            attempt()
        except RobotError as error:
            self._warning = f"{self._name} did not {what}, and may still be moving or holding. Switch its power off."
            log.warning("%s %s", error, self._warning)

    def _within_range(self, pose: np.ndarray) -> np.ndarray:
        return pose.clip(*self.bounds[:, self._is_position])

    def _pose_in(self, option: str, given: Any) -> np.ndarray:
        """NaN for a position that is left out."""
        if given is None or not self._positions:
            return np.full(len(self._positions), np.nan)
        each = for_each_action(option, given, self._positions) if isinstance(given, Mapping) else given
        try:
            pose = np.array(each, dtype=np.float64).reshape(len(self._positions))
        except (TypeError, ValueError):
            wanted = ", ".join(self._positions)
            raise ConfigError(f"{option} must have a number for each of {wanted}; not {given!r:.200}.") from None
        return self._within_range(pose)

    def _check_limits(self) -> None:
        names = np.array(self._names)
        advice = "in its set-up or to the env; or name demonstrations, with like=, to take them from"
        if (unlimited := names[~np.isfinite(self.bounds).all(0)]).size:
            raise NoLimits(
                f"{self._name} has no limits for {', '.join(unlimited)}, so it will not be moved. Give each one, as "
                f"limits.{unlimited[0]}=[LOWEST,HIGHEST], {advice}."
            )
        if (unlimited := names[self._is_position & np.isinf(self._speed)]).size:
            raise NoLimits(
                f"{self._name} has no speed limit for {', '.join(unlimited)}, so it will not be moved. Give max_speed, "
                f"in the actions' units a second, {advice}."
            )
        if (restless := names[self.is_velocity & ((self.bounds[0] > 0) | (self.bounds[1] < 0))]).size:
            raise ConfigError(f"{restless[0]} is a velocity, so its limits must include 0, at which it stops.")
        for name, start in zip(self._positions, self._home, strict=True):
            if name not in self._numbers and math.isnan(start):
                raise ConfigError(
                    f"{self._name} does not observe {name}, so nothing tells where that starts. Give it as home.{name}."
                )


def features_of(driver: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A driver's action features and observation features."""
    if missing := [member for member in _MEMBERS if not hasattr(driver, member)]:
        raise ConfigError(f"A driver needs LeRobot's Robot interface, but {driver!r:.100} lacks {', '.join(missing)}.")
    actions, observations = dict(driver.action_features), dict(driver.observation_features)
    if not actions or not all(isinstance(kind, type) for kind in actions.values()):
        raise ConfigError(f"action_features must name each number, as in {{'elbow.pos': float}}; not {actions!r:.200}.")
    for name, kind in observations.items():
        if not isinstance(kind, type | tuple | list):
            raise ConfigError(f"observation_features must give float or a shape for '{name}', not {kind!r:.100}.")
    return actions, observations


def without_calibrating(device: Any) -> dict[str, bool]:
    """The keywords with which `connect` does not start to ask a person for poses."""
    return {"calibrate": False} if "calibrate" in inspect.signature(device.connect).parameters else {}
