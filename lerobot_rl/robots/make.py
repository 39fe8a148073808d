"""From the robot env's options to the robot that they name."""

import inspect
from collections.abc import Mapping
from typing import Any

from lerobot_rl.errors import ConfigError, check_known, check_number
from lerobot_rl.robots.data_spec import SIDES, usual_units
from lerobot_rl.robots.driver import LimitedDriver
from lerobot_rl.robots.from_lerobot import lerobot_robot, ports_in
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.limits import for_each_action, tighter_ranges
from lerobot_rl.robots.pair import ArmPair
from lerobot_rl.robots.protocol import LimitedRobot
from lerobot_rl.robots.serial_arm import SerialArm
from lerobot_rl.robots.setups import OF_ONE_ARM

NAMING = ("port", "left", "right", "lerobot", "driver")
"""The options that say which robot is meant."""

_TIGHTER = ("max_speed", "reset_speed", "max_temperature")
_ONLY_FOR_ARMS = ("calibration", "units", "model", "workspace", "p_gain")


def make_robot(fps: float, options: Mapping[str, Any]) -> LimitedRobot:
    """Nothing is opened. An option that is None is left out."""
    options = {name: value for name, value in options.items() if value is not None}
    named = [name for name in NAMING if options.get(name, "") not in ("", {})]
    if not named:
        raise ConfigError("A robot needs its `port`, which `lerobot-rl scan` lists, its set-up's name, or a `driver`.")
    if named in (["driver"], ["lerobot"]):
        return _driver(fps, options)
    if "velocities" in options:
        raise ConfigError("`velocities` is for a driver. An arm has none.")
    if named == ["port"]:
        return SerialArm(fps, **_taken_by(SerialArm, options))
    if named == list(SIDES):
        return _pair(fps, options)
    raise ConfigError(
        f"A robot is an arm's `port`, both `left` and `right`, `lerobot` or a `driver`; not {' with '.join(named)}."
    )


def ports_of(options: Mapping[str, Any]) -> dict[str, str]:
    """As the robot would have them, without making it."""
    if options.get("lerobot"):
        return ports_in(options["lerobot"])
    arms = {"": options} | {f"{side}_": options.get(side) or {} for side in SIDES}
    return {prefix: str(arm["port"]) for prefix, arm in arms.items() if arm.get("port")}


def is_driver(options: Mapping[str, Any]) -> bool:
    return options.get("driver") is not None or bool(options.get("lerobot"))


def is_pair(options: Mapping[str, Any]) -> bool:
    return any(options.get(side) for side in SIDES)


def _taken_by(kind: type, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in inspect.signature(kind).parameters}


def _driver(fps: float, options: dict[str, Any]) -> LimitedDriver:
    for name in _ONLY_FOR_ARMS:
        if name in options:
            raise ConfigError(f"`{name}` is for our own arms. A driver has its own units, and is held by `limits`.")
    if options.get("control", "joints") != "joints":
        raise ConfigError(f"A driver has its own actions, so it cannot take control={options['control']}.")
    if "driver" not in options:
        options |= {"driver": lerobot_robot(options["lerobot"]), "ports": ports_in(options["lerobot"])}
    return LimitedDriver(fps=fps, **_taken_by(LimitedDriver, options))


def _pair(fps: float, options: dict[str, Any]) -> ArmPair:
    if options.get("control", "joints") != "joints":
        raise ConfigError("Two arms go by their joints, so they need control=joints.")
    for name in ("calibration", "model", "workspace"):
        if name in options:
            raise ConfigError(f"Each arm of a pair has its own `{name}`: give left.{name} and right.{name}.")
    left, right = (_of_side(side, options) for side in SIDES)
    if arm_kind(left["arm"]).protocol is not arm_kind(right["arm"]).protocol:
        raise ConfigError(f"The arms of a pair must be of one family, not {left['arm']} and {right['arm']}.")
    return ArmPair(SerialArm(fps, **left), SerialArm(fps, **right))


def _of_side(side: str, pair: Mapping[str, Any]) -> dict[str, Any]:
    """The arm's own options, over the pair's. Of two limits, the tighter holds."""
    if not isinstance(pair[side], Mapping) or not pair[side].get("port"):
        raise ConfigError(f"{side} needs an arm's options, as in {side}.port=PORT; not {pair[side]!r:.200}.")
    check_known(pair[side], OF_ONE_ARM, f"{side} has no option")
    own = {name: value for name, value in pair[side].items() if value is not None}
    options = _taken_by(SerialArm, pair) | own | {"control": "joints"}
    options.setdefault("units", usual_units(options["arm"]))
    for name in own.keys() & pair.keys() & set(_TIGHTER):
        options[name] = min(check_number(name, each[name], above=0) for each in (own, pair))

    joints = [f"{joint}.pos" for joint in arm_kind(options["arm"]).joints]
    names = [f"{each}_{joint}" for each in SIDES for joint in joints]
    half = slice(len(joints)) if side == SIDES[0] else slice(len(joints), None)
    for name in pair.keys() & {"home", "rest"}:
        if not isinstance(pair[name], list | tuple) or len(pair[name]) != len(names):
            raise ConfigError(f"{name} must have {len(names)} values, the left arm's first; not {pair[name]!r:.200}.")
        options[name] = pair[name][half]
    of_pair = for_each_action("limits", pair.get("limits", {}), names)[half]
    for_each_action(f"{side}.limits", own.get("limits", {}), joints)
    options["limits"] = tighter_ranges(dict(zip(joints, of_pair, strict=True)), own.get("limits", {}))
    return options
