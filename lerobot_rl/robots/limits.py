"""Limits as a user gives them, by the names of a robot's actions; and which of those actions are velocities."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_rl.errors import ConfigError, check_known, check_number, spelled

Speeds = float | Mapping[str, float] | None

_MEASURE = re.compile(r"pos|position|q|angle")  # which says that it is a position
_PART = re.compile(r"joint\d*|j\d+|gripper|ee")  # which does unless more is said, as in joint_1.pwm
_WHICH = re.compile(r"\d+|[wr]?[xyz]|roll|pitch|yaw|left|right")
_VELOCITY = re.compile(r"vel|velocity|speed|twist|delta|dq|torque|tau|effort|force|throttle|[vd][xyz]")


class NoLimits(ConfigError):
    """A robot lacks a limit on range or speed, and so is not to be moved."""


def is_velocity(name: str) -> bool | None:
    """Whether an action of this name moves a robot for as long as it is not zero. None if the name does not say."""
    if spelled(name).endswith(".pos"):
        return False
    words = re.split(r"[._/]", spelled(name))
    has_measure = any(map(_MEASURE.fullmatch, words))
    if any(map(_VELOCITY.fullmatch, words)):
        return None if has_measure else True
    telling = [word for word in words if not _WHICH.fullmatch(word)]
    is_position = telling and (_MEASURE.fullmatch(telling[-1]) or _PART.fullmatch(telling[-1]))
    return False if is_position else None


def velocities_among(names: Sequence[str], velocities: Any) -> np.ndarray:
    """`[actions]`. With `velocities`, an unlisted name that does not say what it is counts as a position."""
    if velocities is None:
        if unclear := [name for name in names if is_velocity(name) is None]:
            raise ConfigError(
                f"The names of the actions {', '.join(unclear)} do not say whether they are positions, which stay at "
                "a stop, or velocities, which go to zero. List the velocities in `velocities`, or give velocities=[]."
            )
        velocities = []
    if not isinstance(velocities, list | tuple):
        raise ConfigError(f"velocities must be a list of the names of actions, not {velocities!r:.200}.")
    listed = for_each_action("velocities", dict.fromkeys(velocities, True), names)
    return np.array([bool(said or is_velocity(name)) for name, said in zip(names, listed, strict=True)])


def for_each_action(option: str, given: Any, names: Sequence[str]) -> list[Any]:
    """The entries of a mapping, whose names may be in any letter case. None where it has none."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"{option} goes by the action's name, as in {option}.{names[0]}=…; not {given!r:.200}.")
    entries = {spelled(str(name)): value for name, value in given.items()}
    entries = {name: value for name, value in entries.items() if value is not None}
    check_known(entries, list(map(spelled, names)), f"{option} names an action, but the robot has no")
    return [entries.get(spelled(name)) for name in names]


def ranges_of(limits: Any, names: Sequence[str]) -> np.ndarray:
    """`[2, actions]`, infinite for an action that has no limit."""
    ranges = np.tile([-math.inf, math.inf], (len(names), 1))
    for place, given in enumerate(for_each_action("limits", {} if limits is None else limits, names)):
        if given is None:
            continue
        if not isinstance(given, list | tuple | np.ndarray) or len(given) != 2:
            raise ConfigError(f"limits.{names[place]} must be [lowest, highest], not {given!r:.200}.")
        low = check_number(f"The lowest of limits.{names[place]}", given[0])
        ranges[place] = low, check_number(f"The highest of limits.{names[place]}", given[1], least=low)
    return ranges.T


def speeds_of(option: str, given: Speeds, names: Sequence[str]) -> np.ndarray:
    """`[actions]`, from one number for all or from a mapping. Infinite for an action that has none."""
    each = for_each_action(option, given, names) if isinstance(given, Mapping) else [given] * len(names)
    return np.array([math.inf if speed is None else check_number(option, speed, above=0) for speed in each])


def tighter_ranges(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, list[float]]:
    """Two values of `limits` as one."""
    names = list(dict.fromkeys(map(spelled, [*first, *second])))
    lows, highs = np.stack([ranges_of(first, names), ranges_of(second, names)], axis=1)
    shared = zip(names, lows.max(0).tolist(), highs.min(0).tolist(), strict=True)
    return {name: [low, high] for name, low, high in shared if math.isfinite(low)}


def tighter_speed(first: Any, second: Any) -> Speeds:
    """Two values of a speed limit as one. If one is by name, the other holds for the same names."""
    names = list(dict.fromkeys(spelled(name) for each in (first, second) if isinstance(each, Mapping) for name in each))
    if not names:
        return min(check_number("A speed limit", each, above=0) for each in (first, second))
    lowest = np.minimum(speeds_of("A speed limit", first, names), speeds_of("A speed limit", second, names))
    return {name: speed for name, speed in zip(names, lowest.tolist(), strict=True) if math.isfinite(speed)}
