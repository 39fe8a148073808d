"""A calibrated arm, in radians. Every goal that reaches a servo passes through `Arm.move`."""

import contextlib
import logging
import signal
import threading
from typing import Any, Self

import numpy as np

from lerobot_rl.durable import PathLike
from lerobot_rl.errors import RobotError, SchemaError, check_number
from lerobot_rl.robot.calibration import Scale, calibration_path, read_calibration
from lerobot_rl.robot.homing import stored_settings
from lerobot_rl.robot.kinds import JOINTS, arm_kind
from lerobot_rl.robot.servos.bus import BAUD_RATE, TIMEOUT, Bus, MotorAlarm
from lerobot_rl.robot.servos.dynamixel import MULTI_TURN_MODES
from lerobot_rl.robot.servos.packets import TICKS

log = logging.getLogger(__name__)

_OVERTRAVEL = 0.1  # radians by which a limp joint may rest beyond its calibrated range
_GRIP = 500  # thousandths of full torque, since a gripper stalls whenever it holds something
_FATAL_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Arm:
    """Opening it only reads. It moves between `power_on` and `release`, and closing it releases it.

    Attributes:
        limits: `[6, 2]`, each joint's calibrated range.
        position: `[6]`, as last read.
        goal: `[6]`, as last sent.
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
    ) -> None:
        self.powered = False
        self._kind = arm_kind(arm)
        self._max_temperature = check_number("max_temperature", max_temperature, above=0)
        self._path = calibration_path(calibration, self._kind, leader=leader)
        self._calibration = read_calibration(self._path)
        self._ids = [joint.id for joint in self._calibration.values()]
        self._scale = Scale(self._calibration, self._kind)
        self.limits = self._scale.limits
        names = dict(zip(self._ids, JOINTS, strict=True))
        self.bus = Bus(port, self._kind.protocol, baud_rate=baud_rate, names=names, timeout=timeout)
        try:
            self._check_calibration()
            self.goal = self.read()
        except BaseException:
            self.bus.close()
            raise

    def read(self) -> np.ndarray:
        ticks = np.array(self.bus.sync_read(self._ids, "position"))
        if not self.powered:  # a multi-turn servo wakes up a whole turn away if its encoder has wrapped
            turns = np.rint((ticks - self._scale.ranges.mean(axis=1)) / TICKS).astype(int)
            self._turns = TICKS * turns * np.isin(self._kind.modes, MULTI_TURN_MODES)
        self.position = self._scale.to_radians(ticks - self._turns)
        return self.position

    def check_temperature(self) -> None:
        """Raise before the servos' own protection would let the arm drop unannounced."""
        for motor, degrees in zip(self._ids, self.bus.sync_read(self._ids, "temperature"), strict=True):
            # Asking again, because a servo now and then reports one absurd temperature.
            if degrees > self._max_temperature and self.bus.read(motor, "temperature") > self._max_temperature:
                limit = f"the limit of {self._max_temperature:g} °C"
                raise MotorAlarm(f"{self.bus.describe(motor)} is at {degrees} °C, over {limit}. Let it cool.")

    def power_on(self) -> None:
        """Hold the arm where it is. Each goal is confirmed before its torque comes on, so no stale one is obeyed."""
        if self.powered:
            return
        self.check_temperature()
        for motor, mode, present in zip(self._ids, self._kind.modes, self._read_all("mode"), strict=True):
            if present != mode:
                self.bus.write(motor, "torque", 0)
                self.bus.write(motor, "mode", mode)
        position = self.read()
        self.goal = position.clip(*self.limits.T)
        for motor, beyond in zip(self._ids, np.abs(position - self.goal), strict=True):
            if beyond > _OVERTRAVEL:
                raise RobotError(
                    f"{self.bus.describe(motor)} is {np.degrees(beyond):.0f}° outside its calibrated range, and would "
                    "jump. Move it back by hand, or calibrate again."
                )
        if "torque_limit" in self.bus.protocol.registers:
            self.bus.write(self._ids[-1], "torque_limit", _GRIP)
        self.powered = True
        _unwind_on_signals()
        for motor, ticks in self._goal_ticks().items():
            self.bus.write(motor, "goal", ticks)
            self.bus.write(motor, "torque", 1)

    def move(self, goal: np.ndarray, max_step: np.ndarray) -> None:
        """Send `[6]` goals, kept within `max_step` of the last reading and within the limits."""
        if not self.powered:
            raise RobotError(f"The arm on {self.bus.port.path} is switched off. Reset the env first.")
        if goal.shape != self.position.shape or not np.isfinite(goal).all():
            raise SchemaError(f"A goal must be {len(JOINTS)} finite angles, not {goal.tolist()}.")
        self.goal = goal.clip(self.position - max_step, self.position + max_step).clip(*self.limits.T)
        self.bus.sync_write("goal", self._goal_ticks())

    def release(self) -> None:
        """Turn all torque off. Where that cannot be confirmed it warns, so as not to hide the error that led here."""
        try:
            # One packet for all comes first, in case a further signal cuts the rest short.
            self.bus.sync_write("torque", dict.fromkeys(self._ids, 0))
            for motor, on in zip(self._ids, self._read_all("torque"), strict=True):
                if on:
                    self.bus.write(motor, "torque", 0)
        except RobotError:
            with contextlib.suppress(RobotError):
                self.bus.sync_write("torque", dict.fromkeys(self._ids, 0))
            log.warning("The arm on %s may still be holding its last goal. Switch its power off.", self.bus.port.path)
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
            for motor, settings, value in zip(self._ids, expected, self._read_all(name), strict=True):
                if value != settings[name]:
                    raise RobotError(
                        f"{self.bus.describe(motor)} has {name} {value}, but {self._path} says {settings[name]}. If "
                        "that file is this arm's, write it to the servos: `lerobot-rl calibrate restore=true`, with "
                        "the same port and calibration. Otherwise check the port, or calibrate."
                    )


def _unwind_on_signals() -> None:
    """Make signals that would end the process on the spot raise as Ctrl-C does, so that the arm is released."""

    def interrupt(*_: Any) -> None:
        raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        for number in _FATAL_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, interrupt)
