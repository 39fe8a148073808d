"""Calibration files in LeRobot's form: finding, reading and writing them, and what they say about angles."""

import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.kinds import ArmKind
from lerobot_rl.robots.servos.packets import TICKS

RADIANS_PER_TICK = math.tau / (TICKS - 1)  # as LeRobot has it
SHUT = -0.175  # the gripper's angle when its jaws meet, as in the SO-101's model
LEAST_TRAVEL = 100  # ticks


class JointCalibration(NamedTuple):
    id: int
    drive_mode: int
    homing_offset: int
    range_min: int
    range_max: int


Calibration = dict[str, JointCalibration]
"""In the order of the arm's joints."""


class Scale:
    """Converts between `[N]` ticks and radians. Zero is the middle of a joint's range; a shut gripper is at `SHUT`.

    Attributes:
        limits: `[N, 2]`, the calibrated range in radians.
        encoder_zeros: `[N]`, the radians of each bare encoder at zero. Calibrations that agree in these are alike.
    """

    def __init__(self, calibration: Calibration, kind: ArmKind) -> None:
        self.ranges = np.array([(joint.range_min, joint.range_max) for joint in calibration.values()])
        # A servo with a drive mode of its own reverses itself.
        reverses = [joint.drive_mode and "drive_mode" not in kind.protocol.registers for joint in calibration.values()]
        self._radians = np.where(reverses, -RADIANS_PER_TICK, RADIANS_PER_TICK)
        self._zero = self.ranges.mean(axis=1)
        self._zero[-1] = self.ranges[-1, int(reverses[-1])] - SHUT / self._radians[-1]
        self.limits = np.sort([self.to_radians(ends) for ends in self.ranges.T], axis=0).T
        offsets = kind.protocol.offset_sign * np.array([joint.homing_offset for joint in calibration.values()])
        self.encoder_zeros = (self._zero - offsets) % TICKS * math.tau / TICKS

    def to_radians(self, ticks: np.ndarray) -> np.ndarray:
        return (ticks - self._zero) * self._radians

    def to_ticks(self, radians: np.ndarray) -> np.ndarray:
        """Always within the calibrated range."""
        return np.rint(radians / self._radians + self._zero).clip(*self.ranges.T).astype(int)


def calibration_path(name: durable.PathLike | None, kind: ArmKind, *, leader: bool = False) -> Path:
    """Where a calibration is or would be, given a JSON file's path, an id in LeRobot's folders, or None.

    None means the only one there is for this kind of arm, or else the id "default". As in LeRobot, those folders
    are under `HF_LEROBOT_CALIBRATION`, `HF_LEROBOT_HOME` or `HF_HOME`.
    """
    if name is not None and (os.sep in str(name) or str(name).lower().endswith(".json")):
        return Path(name).expanduser()
    known, folder = known_calibrations(kind, leader=leader), _folders(kind, leader)[0]
    if name is None and len(known) > 1:
        root = folder.parents[1]
        raise ConfigError(f"{root} has several calibrations. Set `calibration` to one of: {', '.join(sorted(known))}.")
    chosen = next(iter(known), "default") if name is None else str(name)
    return known.get(chosen, folder / f"{chosen}.json")


def known_calibrations(kind: ArmKind, *, leader: bool = False) -> dict[str, Path]:
    """Those in LeRobot's folders for this kind of arm, by id."""
    return {path.stem: path for folder in reversed(_folders(kind, leader)) for path in sorted(folder.glob("*.json"))}


def _folders(kind: ArmKind, leader: bool) -> list[Path]:
    hub = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    home = os.environ.get("HF_LEROBOT_HOME") or Path(hub, "lerobot")
    root = Path(os.environ.get("HF_LEROBOT_CALIBRATION") or Path(home, "calibration")).expanduser()
    group, role = ("teleoperators", "leader") if leader else ("robots", "follower")
    return [root / group / f"{family}_{role}" for family in kind.families]


def read_calibration(path: Path, kind: ArmKind) -> Calibration:
    if not path.is_file():
        raise ConfigError(f"There is no calibration at {path}. Make one with `lerobot-rl calibrate port=PORT`.")
    entries = lower_keys(durable.read_json(path))
    if "motor_names" in entries or "calib_mode" in entries:
        raise ConfigError(
            f"{path} is in LeRobot's legacy form, which does not record the joints' ranges and so cannot be converted. "
            "Calibrate again with `lerobot-rl calibrate port=PORT`, under a new name."
        )
    joints = kind.joints
    if set(entries) != set(joints):
        raise ConfigError(f"{path} must calibrate {', '.join(joints)}, but has {', '.join(entries) or 'no joints'}.")
    calibration = {joint: _joint(lower_keys(entries[joint]), f"{path}: '{joint}'") for joint in joints}
    if len({joint.id for joint in calibration.values()}) < len(joints):
        raise ConfigError(f"{path} gives two joints the same id.")
    return calibration


def write_calibration(path: Path, calibration: Calibration) -> None:
    """Without a version stamp, which LeRobot would take for a motor."""
    durable.write_json(path, {name: joint._asdict() for name, joint in calibration.items()})


def lower_keys(entries: Any) -> dict[str, Any]:
    """A JSON object with its keys in one spelling. Anything else is empty."""
    return {key.strip().lower(): value for key, value in entries.items()} if isinstance(entries, dict) else {}


def _joint(entry: dict[str, Any], where: str) -> JointCalibration:
    numbers = []
    for field in JointCalibration._fields:
        if not (whole := re.fullmatch(r"\s*([+-]?\d{1,9})(\.0*)?\s*", str(entry.get(field)))):
            raise ConfigError(f"{where} needs a whole number for '{field}', not {entry.get(field)!r}.")
        numbers.append(int(whole[1]))
    joint = JointCalibration(*numbers)
    if not 0 <= joint.id <= 252 or joint.drive_mode not in (0, 1):
        raise ConfigError(f"{where} needs an id from 0 to 252, and a drive_mode of 0 or 1.")
    if not 0 <= joint.range_min <= joint.range_max - LEAST_TRAVEL < TICKS - LEAST_TRAVEL:
        raise ConfigError(
            f"{where} has the range {joint.range_min} to {joint.range_max}, but needs at least {LEAST_TRAVEL} ticks "
            f"between 0 and {TICKS - 1}. Calibrate again, and move it from end to end."
        )
    return joint
