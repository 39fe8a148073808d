"""A calibrated arm, in radians. Every goal that reaches a servo passes through `Arm.move`."""

import contextlib
import logging
import time
from typing import Self

import numpy as np

from lerobot_rl import signals
from lerobot_rl.durable import PathLike
from lerobot_rl.errors import ConfigError, RobotError, SchemaError, check_count, check_number
from lerobot_rl.robots import settings
from lerobot_rl.robots.calibration import Scale, calibration_path, read_calibration
from lerobot_rl.robots.effort import Effort
from lerobot_rl.robots.homing import stored_settings
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.metronome import Clock
from lerobot_rl.robots.servos.bus import BAUD_RATE, TIMEOUT, Bus, MotorAlarm
from lerobot_rl.robots.servos.feetech import FEETECH
from lerobot_rl.robots.servos.packets import OVERLOAD, TICKS

log = logging.getLogger(__name__)

_OVERTRAVEL = 0.1  # radians by which a limp joint may rest beyond its calibrated range
_STILL = 0.1  # radians a second
_TREMOR = 0.002  # radians, which is about a tick
_LEAST_INTERVAL = 0.005  # seconds between two readings from which a speed is taken

# A servo pushes in proportion to its goal's lead. These are an STS3215's at P = 16 and 5 V.
_LEAD = 0.2  # radians: about half its effort, which holds up an outstretched arm, and is short of an overload
_LAG = 0.1  # seconds by which it trails a moving goal
_GRIP_LEAD = 0.9  # the gripper is held back by `Effort`


class Arm:
    """Opening it only reads. It moves between `power_on` and `release`, and closing it releases it.

    Attributes:
        limits: `[N, 2]`, each joint's calibrated range.
        encoder_zeros: `[N]`, where the calibration has each joint's zero.
        warning: What a person must know if the torque could not be taken away.
        position, speed: `[N]`, as last read. The speed is the mean since the reading before.
        read_at: When that was, by `clock`.
        goal: `[N]`, as last sent.
        stalled: `[N]`, the seconds for which each joint has stood still at the end of its leash.
        temperatures: In degrees Celsius, at the last `check_health`.
        lag: About how many seconds a joint takes to follow its goal.
    """

    def __init__(
        self,
        port: str,
        arm: str = "so101",
        calibration: PathLike | None = None,
        *,
        leader: bool = False,
        baud_rate: int = BAUD_RATE,
        timeout: float = TIMEOUT,
        max_temperature: float = 65,
        p_gain: int | None = None,
        clock: Clock = time,
    ) -> None:
        self.powered = False
        self.warning: str | None = None
        self.temperatures: list[int] = []
        self.kind, self.clock = arm_kind(arm), clock
        self.max_temperature = check_number("max_temperature", max_temperature, above=0)
        self._settings = [dict(motor.settings) for motor in self.kind.motors.values()]
        if p_gain is not None:
            if self.kind.protocol is not FEETECH or check_count("p_gain", p_gain) > 254:
                raise ConfigError(f"p_gain is for Feetech servos, and from 1 to 254; not {p_gain} on the {arm} arm.")
            self._settings = [each | {"p_gain": p_gain} for each in self._settings]
        self._path = calibration_path(calibration, self.kind, leader=leader)
        self._calibration = read_calibration(self._path, self.kind)
        self._ids = [joint.id for joint in self._calibration.values()]
        self._scale = Scale(self._calibration, self.kind)
        self.limits, self.encoder_zeros = self._scale.limits, self._scale.encoder_zeros
        self.lag, self._lead = _LAG, np.append(np.full(len(self._ids) - 1, _LEAD), _GRIP_LEAD)
        self.speed = self.stalled = np.zeros(len(self._ids))
        self._goal_has_moved = np.zeros(len(self._ids), bool)
        self._earlier: tuple[float, np.ndarray] | None = None

        names = dict(zip(self._ids, self.kind.joints, strict=True))
        self.bus = Bus(port, self.kind.protocol, baud_rate=baud_rate, names=names, timeout=timeout)
        if self.kind.protocol is FEETECH:  # whose gripper, once overloaded, goes on holding with less force
            self.bus.warnings[self._ids[-1]] |= OVERLOAD
        self.effort = Effort(self.bus, self._ids)
        try:
            self._check_calibration()
            self.goal = self.read()
        except BaseException:
            self.bus.close()
            raise

    def read(self) -> np.ndarray:
        ticks = np.array(self.bus.sync_read(self._ids, "position"))
        if not self.powered:  # a multi-turn servo wakes up a whole turn away if its encoder has wrapped
            self._turns = TICKS * np.rint((ticks - self._scale.ranges.mean(axis=1)) / TICKS).astype(int)
        self.position, now = self._scale.to_radians(ticks - self._turns), self.clock.monotonic()
        self.read_at = now
        if self._earlier is None:
            self._earlier = now, self.position
        elif (interval := now - self._earlier[0]) >= _LEAST_INTERVAL:
            self.speed = (self.position - self._earlier[1]) / interval
            straining = (np.abs(self.goal - self.position) > 0.95 * self._lead) & (np.abs(self.speed) < _STILL)
            self.stalled = np.where(straining & self.powered, self.stalled + min(interval, _LAG), 0.0)
            self._earlier = now, self.position
        return self.position

    def check_health(self) -> None:
        """Raise if a servo has let go, and before its own protection against heat would make it."""
        self.temperatures = self.bus.sync_read(self._ids, "temperature")
        for motor, degrees in zip(self._ids, self.temperatures, strict=True):
            # Asking again, because a servo now and then reports one absurd temperature.
            if degrees > self.max_temperature and self.bus.read(motor, "temperature") > self.max_temperature:
                limit = f"the limit of {self.max_temperature:g} °C"
                raise MotorAlarm(f"{self.bus.describe(motor)} is at {degrees} °C, over {limit}. Let it cool.")
        if self.powered and not all(torques := self._read_all("torque")):
            limp = self.bus.describe(self._ids[torques.index(0)])
            raise MotorAlarm(f"{limp} has turned its torque off, as after a loss of power. Check the supply.")

    def power_on(self) -> None:
        """Hold the arm where it is. Each goal is confirmed before its torque comes on, so no stale one is obeyed."""
        if self.powered:
            return
        self.check_health()
        for motor, wanted in zip(self._ids, self._settings, strict=True):
            settings.update(self.bus, motor, wanted)
        if self.kind.protocol is FEETECH:
            gain, volts = self._settings[0]["p_gain"] / 16, max(self._read_all("voltage")) / 10
            self._lead[:-1], self.lag = _LEAD / gain, _LAG / gain / max(volts / 5, 1)
        position = self.read()
        for motor, beyond in zip(self._ids, np.abs(position - position.clip(*self.limits.T)), strict=True):
            if beyond > _OVERTRAVEL:
                raise RobotError(
                    f"{self.bus.describe(motor)} is {np.degrees(beyond):.0f}° outside its calibrated range, and would "
                    "jump. Move it back by hand, or calibrate again."
                )
        # A joint that was left holding keeps its goal, or it would sink by its droop each time that it is taken up.
        held = self._scale.to_radians(np.array(self._read_all("goal")) - self._turns)
        holding = np.array(self._read_all("torque"), bool) & (np.abs(held - position) <= self._lead)
        self.goal = np.where(holding, held, position).clip(*self.limits.T)
        self.powered = True
        signals.watch()
        for motor, ticks in self._goal_ticks().items():
            self.bus.write(motor, "goal", ticks)
        self.effort.restore()
        for motor in self._ids:
            self.bus.write(motor, "torque", 1)

    def leash(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest goals that the measured pose allows.

        A goal may lead by enough to carry the joint's load, and by more only as far as the joint is seen to follow. So
        a joint that is blocked is not driven ever harder, and has no leap to make when it is freed.
        """
        following = self.speed * 2 * _LAG
        return (
            self.position - self._lead + np.minimum(following, 0),
            self.position + self._lead + np.maximum(following, 0),
        )

    def allowed(self, goal: np.ndarray, max_step: np.ndarray) -> np.ndarray:
        """The nearest goal within the leash, as far as `max_step` from the last goal and the limits permit."""
        return goal.clip(*self.leash()).clip(self.goal - max_step, self.goal + max_step).clip(*self.limits.T)

    def move(self, goal: np.ndarray, max_step: np.ndarray) -> None:
        """Send `[N]` goals, kept within the limits and `max_step` of the last, and no further beyond the leash."""
        if not self.powered:
            raise RobotError(f"The arm on {self.bus.port.path} is switched off. Reset the env first.")
        if goal.shape != self.position.shape or not np.isfinite(goal).all():
            raise SchemaError(f"A goal must be {len(self._ids)} finite angles, not {goal.tolist()}.")
        allowed = self.allowed(goal, max_step)
        goal = goal.clip(np.minimum(allowed, self.goal), np.maximum(allowed, self.goal))
        self.goal, self._goal_has_moved = goal, np.abs(goal - self.goal) > _TREMOR
        self.bus.sync_write("goal", self._goal_ticks())
        self.effort.watch_grip(self.goal[-1] - self.position[-1], self.speed[-1], self.clock.monotonic())

    def halt(self) -> None:
        """Stop each joint that is under way where it is. One that only bears a load, or grips, keeps its goal."""
        position = self.read()
        under_way = self._goal_has_moved | (np.abs(self.speed) > _STILL) | (self.stalled > 0)
        under_way[-1] = not self.effort.is_gripping
        self.move(np.where(under_way, position, self.goal), np.full(len(position), np.inf))

    def release(self) -> None:
        """Turn all torque off. Where that cannot be confirmed it warns, so as not to hide the error that led here."""
        was_powered = self.powered
        try:
            # One packet for all comes first, in case a further signal cuts the rest short.
            self.bus.sync_write("torque", dict.fromkeys(self._ids, 0))
            for motor, on in zip(self._ids, self._read_all("torque"), strict=True):
                if on:
                    self.bus.write(motor, "torque", 0)
            if was_powered:
                self.effort.restore()
        except RobotError:
            with contextlib.suppress(RobotError):
                self.bus.sync_write("torque", dict.fromkeys(self._ids, 0))
            self.warning = f"The arm on {self.bus.port.path} may still be holding its last goal. Switch its power off."
            log.warning("%s", self.warning)
        self.powered = False

    def close(self, *, hold: bool = False) -> None:
        """With `hold`, the servos keep their last goal."""
        try:
            if self.powered and not hold:
                self.release()
        finally:
            self.powered = False
            self.bus.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read_all(self, name: str) -> list[int]:
        return self.bus.sync_read(self._ids, name, heed_alarms=False)

    def _goal_ticks(self) -> dict[int, int]:
        return dict(zip(self._ids, (self._scale.to_ticks(self.goal) + self._turns).tolist(), strict=True))

    def _check_calibration(self) -> None:
        expected = [stored_settings(joint) for joint in self._calibration.values()]
        for name in expected[0]:
            for motor, stored, value in zip(self._ids, expected, self._read_all(name), strict=True):
                if value != stored[name]:
                    raise RobotError(
                        f"{self.bus.describe(motor)} has {name} {value}, but {self._path} says {stored[name]}. If "
                        "that file is this arm's, write it to the servos: `lerobot-rl calibrate restore=true`, with "
                        "the same port and calibration. Otherwise check the port, or calibrate."
                    )
