"""Any robot with LeRobot's interface, kept within limits."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_rl import signals
from lerobot_rl.errors import ConfigError, RobotError, SchemaError
from lerobot_rl.robots.checked_driver import CheckedDriver
from lerobot_rl.robots.data_spec import driver_data_spec
from lerobot_rl.robots.limits import NoLimits, Speeds, for_each_action, ranges_of, speeds_of, velocities_among
from lerobot_rl.robots.motions import PATIENCE, Blocked
from lerobot_rl.robots.protocol import LimitedRobot, Robot, by_name, in_order
from lerobot_rl.robots.serial_arm import POLICY_SPEED
from lerobot_rl.robots.silence import Silence
from lerobot_rl.robots.watchdog import Watchdog
from lerobot_rl.spec.data_spec import DataSpec

log = logging.getLogger(__name__)

_STALL, _STALL_PERIODS = 0.2, 2.5  # a velocity lasts for the longer of so many seconds and so many periods
_PROGRESS = 0.1  # seconds' worth of a glide, short of which a goal has not moved
_NOTICEABLE_SHARE, _NOTICEABLE_SECONDS = 0.1, 0.2  # of an action's range, and at its speed: the larger must show
_STOP_ATTEMPTS = 3  # since a packet may be lost


class LimitedDriver(LimitedRobot):
    """A driver's own `connect` may power its motors, so that is called only in `power_on`.

    A position's goal stays within its range, and within a step of the last one. One that is found outside its range
    only ever moves toward it. A velocity stays within its range and its speed, and is zero whenever no action is due.
    The driver's answer can hold a goal back, but never moves it anywhere that it was not asked to go.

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
        self.driver = driver
        self.glide_fps = fps
        self._checked = checked = CheckedDriver(driver)
        self.action_features = checked.action_features
        self.observation_features = checked.observation_features
        self.ports = ports or {}
        self.devices = [id(driver)]
        self._name = checked.name
        self._names = names = list(self.action_features)
        self.is_velocity = velocities_among(names, velocities)
        self._is_position = ~self.is_velocity
        self._positions = [name for name, is_position in zip(names, self._is_position, strict=True) if is_position]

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

        self._watchdog = Watchdog(self._stop_stalled, max(_STALL, _STALL_PERIODS / fps))
        self._powered = False
        self._warning: str | None = None
        self._failure: RobotError | None = None  # that the watchdog met
        self._goal = np.zeros(len(self._positions))
        self._sent = np.zeros(len(names))  # as the driver says
        self._is_under_way = False  # until the driver has taken an action whose velocities are zero
        self._found: np.ndarray | None = None
        self._position = self._speed_seen = np.zeros(len(self._positions))
        self._read_at = -math.inf
        self._progress = self._position, 0.0  # the goal when a glide last moved it, and the time

    @property
    def powered(self) -> bool:
        return self._powered

    @property
    def goal(self) -> np.ndarray:
        return self._goal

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
        is_new = self._checked.connect()
        self._goal = np.nan_to_num(self._home)  # where the positions that it does not observe are taken to be
        self._silence = Silence(self._noticeable())
        self._read()
        self._goal = self._position
        self._sent = self.action_for(self._goal)
        if is_new or self._found is None:  # and not left there by another env, with which this one takes turns
            self._found = self._within_range(self._position)
        self.home = np.where(np.isnan(self._home), self._found, self._home)
        self._powered = True
        self.start()
        if self.is_velocity.any():
            self._watchdog.start()

    def get_observation(self) -> dict[str, Any]:
        """Zeros until it is powered."""
        if not self._powered:
            features = self.observation_features.items()
            return {name: 0.0 if isinstance(kind, type) else np.zeros(kind, np.uint8) for name, kind in features}
        self._raise_any_failure()
        observation = self._read()
        readings = [observation[name] for name in self._checked.numbers]
        if self._silence.has_lasted(readings, self._sent, self.clock.monotonic()):
            raise RobotError(
                f"{self._name} gives the same readings again and again, whatever it is sent. Its connection is lost, "
                "its power is off, or something blocks it."
            )
        return observation

    def send_action(self, action: Mapping[str, float]) -> dict[str, float]:
        asked = in_order(action, self._names)
        if not np.isfinite(asked).all():
            raise SchemaError(f"An action must be {len(asked)} finite numbers, not {asked.tolist()}.")
        speed = self._leader_speed if self.leading else self._speed
        reach = np.where(self._is_position, speed / self.glide_fps, speed)
        with self._checked.lock:
            self._raise_any_failure()
            centre = self.action_for(self._goal)
            self._transmit(asked.clip(*self.bounds).clip(centre - reach, centre + reach))
            return by_name(self._sent, self._names)

    def hold(self) -> None:
        """The last goal is sent as it is, even where the robot was found outside its range."""
        with self._checked.lock:
            self._transmit(self.action_for(self._goal))

    def stop_velocities(self) -> None:
        with self._checked.lock:
            if self._powered and self._is_under_way:
                self.hold()

    def halt(self) -> None:
        self.stop_velocities()
        self._checked.hold()

    def let_down(self, seconds: float) -> None:
        """What becomes of its torque is the driver's matter."""
        self.release()

    def release(self) -> None:
        try:
            self._let_go()
        finally:
            self._try("disconnect", self._checked.disconnect)

    def disconnect(self, *, hold: bool = False) -> None:
        if hold:
            self._let_go()
        elif self._powered:
            self.release()

    def approach(self, pose: np.ndarray, *, fast: bool) -> bool:
        speed = self._leader_speed if fast else self._reset_speed
        pose = self._within_range(pose)
        way = pose - self.goal
        steps = np.abs(way / speed[self._is_position]).max(initial=0) * self.glide_fps
        with self._checked.lock:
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
        assert self._found is not None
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
        return driver_data_spec(self.driver, self.glide_fps, self._checked.numbers, self._names, options)

    def _transmit(self, action: np.ndarray) -> None:
        """Every action reaches the driver through here, under its lock."""
        if not self._powered:
            raise RobotError(f"{self._name} is switched off. Reset the env first.")
        before = self._goal
        goal = action[self._is_position]
        moves = bool(action[self.is_velocity].any())
        self._goal = goal  # it may get through, even if the call fails
        self._is_under_way |= moves
        self._sent = self._checked.send_action(action)
        self._watchdog.feed()
        self._is_under_way = moves or bool(self._sent[self.is_velocity].any())
        answer = self._sent[self._is_position]
        self._check_answer(answer, goal)
        self._goal = answer.clip(np.minimum(before, goal), np.maximum(before, goal))

    def _check_answer(self, answer: np.ndarray, goal: np.ndarray) -> None:
        """It is stored, and gives later runs their limits. A second's travel is allowed for a joint that is pushed."""
        sound = np.stack([*self.bounds[:, self._is_position], goal, self._position])
        excess = np.abs(answer - answer.clip(sound.min(0), sound.max(0)))
        for place in np.flatnonzero(excess > self._leader_speed[self._is_position]):
            raise RobotError(
                f"{self._name}.send_action() was given {goal[place]:g} for {self._positions[place]}, and says that it "
                f"sent {answer[place]:g}, far outside its limits. It must answer in the units that it takes."
            )

    def _read(self) -> dict[str, Any]:
        observation = self._checked.get_observation()
        seen = {name: observation[name] for name in self._checked.numbers}
        position = in_order(by_name(self.goal, self._positions) | seen, self._positions)
        now = self.clock.monotonic()
        if now > self._read_at:
            self._speed_seen = (position - self._position) / (now - self._read_at)
        self._position = position
        self._read_at = now
        return observation

    def _noticeable(self) -> np.ndarray:
        """For `Silence`. A gripper that holds something is still, whatever its goal."""
        noticeable = _NOTICEABLE_SHARE * np.ptp(self.bounds, axis=0)
        travel = np.where(self.is_gripper, np.inf, _NOTICEABLE_SECONDS * self._speed[self._is_position])
        noticeable = np.maximum(noticeable, self.action_for(travel))
        return np.where(np.isin(self._names, self._checked.numbers), noticeable, np.inf)

    def _stop_stalled(self) -> None:
        """In the watchdog's thread, which tries until it succeeds. The control loop then raises any failure."""
        try:
            with self._checked.lock:
                if self._watchdog.is_overdue():
                    self.stop_velocities()
        except RobotError as error:
            self._failure = error

    def _raise_any_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _let_go(self) -> None:
        """After a failure, the velocities are zeroed whatever is believed to have been sent."""
        try:
            if self._powered and self.is_velocity.any():
                self._try("stop", self.hold, _STOP_ATTEMPTS)
        except KeyboardInterrupt:  # a second signal tends to come just after the first
            self._try("stop", self.hold)
            raise
        finally:
            self._powered = False
            self._watchdog.stop()

    def _try(self, what: str, attempt: Callable[[], None], attempts: int = 1) -> None:
        """It warns, so as not to hide the error that led here."""
        for _ in range(attempts):
            try:
                return attempt()
            except RobotError as error:
                failure = error
        self._warning = f"{self._name} did not {what}, and may still be moving or holding. Switch its power off."
        log.warning("%s %s", failure, self._warning)
        return None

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
            if name not in self._checked.numbers and math.isnan(start):
                raise ConfigError(
                    f"{self._name} does not observe {name}, so nothing tells where that starts. Give it as home.{name}."
                )
