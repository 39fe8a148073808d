"""LeRobot's units for an arm's joints: converting to and from ours, and telling from measured values which they are."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from lerobot_rl.durable import PathLike
from lerobot_rl.errors import ConfigError, spelled
from lerobot_rl.robots.calibration import Scale, calibration_path, read_calibration
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.servos.packets import TICKS
from lerobot_rl.spec.data_spec import DEGREES, DEGREES_OR_PERCENT, PERCENT, are_grippers

_SPELLINGS = {"degrees": DEGREES, "degree": DEGREES, "deg": DEGREES, "percent": PERCENT, "range_m100_100": PERCENT}

_SPANS = np.arange(100, TICKS)  # that a calibrated range can have, in ticks
_OFF_TICK = 0.005  # the most by which float32 moves a value off its tick, with room to spare
_EVIDENCE = 6  # distinct values; so many fall on a joint's ticks by chance less than once in a million
_ENOUGH = 100
_UNDER_A_TICK = 0.04  # in either unit


def check_units(units: object) -> str:
    if spelled(str(units)) not in _SPELLINGS:
        raise ConfigError(f"units must be 'degrees' or 'percent' (LeRobot's -100 to 100), not {units!r}.")
    return _SPELLINGS[spelled(str(units))]


def calibrated_ends(arm: str, calibration: PathLike | None) -> np.ndarray:
    """`[joints, 2]` radians, at the lowest and the highest tick of each joint's range."""
    kind = arm_kind(arm)
    scale = Scale(read_calibration(calibration_path(calibration, kind), kind), kind)
    return scale.to_radians(scale.ranges.T).T


@dataclasses.dataclass(frozen=True)
class JointUnits:
    """Converts `[..., joints]` values between radians and LeRobot's `units`, for an arm with these `calibrated_ends`.

    Zero is the middle of a joint's range in both. A gripper runs from 0, shut, to 100. It comes last, unless the
    joints' `names` say otherwise.
    """

    units: str
    ends: np.ndarray
    names: Sequence[str] = ()

    @property
    def bounds(self) -> np.ndarray:
        """`[2, joints]`, the lowest and the highest values."""
        return np.sort(self.from_radians(self.ends.T), axis=0)

    def from_radians(self, radians: np.ndarray) -> np.ndarray:
        zero, scale = self._line()
        return (radians - zero) * scale

    def to_radians(self, values: np.ndarray) -> np.ndarray:
        zero, scale = self._line()
        return values / scale + zero

    def from_action(self, action: np.ndarray) -> np.ndarray:
        """From ±1 over each joint's range."""
        low, high = np.sort(self.ends).T
        return self.from_radians(low + (high - low) * (action + 1) / 2)

    def to_action(self, values: np.ndarray) -> np.ndarray:
        low, high = np.sort(self.ends).T
        return 2 * (self.to_radians(values) - low) / (high - low) - 1

    def _line(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.sort(self.ends).T
        zero, scale = (low + high) / 2, 200 / (high - low)
        if self.units == DEGREES:  # which rise with the ticks, even where a calibration reverses the joint
            scale = np.degrees(np.sign(self.ends[:, 1] - self.ends[:, 0]))
        grippers = are_grippers(self.names, len(low))
        return np.where(grippers, low, zero), np.where(grippers, 100 / (high - low), scale)


def units_shown(states: np.ndarray) -> str:
    """`DEGREES` or `PERCENT` if `[N, joints]` measured values, without grippers, show which; else `DEGREES_OR_PERCENT`.

    An encoder counts whole ticks. A tick is 360/4095 degrees, and in percent it is 200 over the joint's range in ticks.
    """
    moving = [values for values in map(_distinct, states.T) if len(values) >= _EVIDENCE]
    if moving and all(_are_whole((values - values[0]) * (TICKS - 1) / 360) for values in moving):
        return DEGREES
    farthest = np.abs(states[np.isfinite(states)]).max(initial=0)
    if farthest > 101:  # which percent never is
        return DEGREES if farthest <= 181 else DEGREES_OR_PERCENT
    return PERCENT if moving and all(map(_is_in_percent, moving)) else DEGREES_OR_PERCENT


def _distinct(joint: np.ndarray) -> np.ndarray:
    """Some of a joint's values, from all over its travel, that are too far apart to be one tick."""
    values = joint[np.isfinite(joint)].astype(np.float64)
    _, firsts = np.unique(np.rint(values / _UNDER_A_TICK), return_index=True)
    return values[firsts[:: max(len(firsts) // _ENOUGH, 1)]]


def _is_in_percent(values: np.ndarray) -> bool:
    if _are_whole(values * 100):  # rounded to a decimal place or two, which mimics a range of 2,000 ticks
        return False
    return bool(_are_whole(_SPANS[:, None] * (values + 100) / 200).any())


def _are_whole(ticks: np.ndarray) -> np.ndarray:
    return (np.abs(ticks - np.rint(ticks)) < _OFF_TICK).all(axis=-1)
