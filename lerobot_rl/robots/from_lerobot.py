"""LeRobot's robots, teleoperators and cameras, plug-ins included, from their options. Only this imports `lerobot`."""

import contextlib
import functools
import importlib
import json
import pkgutil
import time
import weakref
from collections.abc import Mapping
from typing import Any

from PIL import Image

from lerobot_rl.errors import ConfigError, RobotError, check_known
from lerobot_rl.robots.data_spec import SIDES

_FRAME_WAIT = 1000  # milliseconds

_robots: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""By their options. Two envs that take turns at one robot must share its connection."""


def lerobot_robot(options: Any) -> Any:
    """It is not yet connected."""
    key = json.dumps(nested(options, "lerobot"), sort_keys=True, default=str)
    robot = _robots.get(key)
    if robot is None:
        robot = _robots[key] = _make("robots", "RobotConfig", "make_robot_from_config", options)
    return robot


def lerobot_teleoperator(options: Any) -> Any:
    return _make("teleoperators", "TeleoperatorConfig", "make_teleoperator_from_config", options)


def ports_in(options: Any) -> dict[str, str]:
    """The serial ports that a robot's options name, by the prefix of their features."""
    options = nested(options, "lerobot")
    arms = {"": options} | {f"{side}_": options.get(f"{side}_arm_config") or {} for side in SIDES}
    return {prefix: arm["port"] for prefix, arm in arms.items() if isinstance(arm.get("port"), str)}


def nested(options: Any, name: str) -> dict[str, Any]:
    """With each dotted key, as a command line gives it, laid over the mappings that it leads into. None removes one."""
    if not isinstance(options, Mapping):
        raise ConfigError(f"{name} takes LeRobot's own options, as in {name}.type=NAME; not {options!r:.200}.")
    tree: dict[str, Any] = {}
    for key, value in options.items():
        first, dot, rest = str(key).partition(".")
        if dot:
            inner = tree.get(first)
            value = {**(inner if isinstance(inner, Mapping) else {}), rest: value}
        tree[first] = nested(value, name) if isinstance(value, Mapping) else value
    return {key: value for key, value in tree.items() if value is not None}


def camera_sources(given: Mapping[str, Any]) -> dict[str, Any]:
    """With the options of LeRobot's cameras gathered, also from {"camera.type": …} as a command line has them."""
    configured = {name.removesuffix(".type") for name in given if str(name).endswith(".type")}
    configured |= {name for name, source in given.items() if isinstance(source, Mapping)}
    options = {name: value for name, value in given.items() if str(name).partition(".")[0] in configured}
    return {name: source for name, source in given.items() if name not in options} | nested(options, "cameras")


def lerobot_cameras(given: Any) -> dict[str, Any]:
    """The options of those among some cameras that LeRobot would open."""
    sources = camera_sources(given) if isinstance(given, Mapping) else {}
    return {name: source for name, source in sources.items() if isinstance(source, Mapping)}


class LeRobotCapture:
    """One of LeRobot's cameras, as a `FrameSource`."""

    on_demand = False

    def __init__(self, options: Mapping[str, Any]) -> None:
        config = _config("cameras", "CameraConfig", options)
        self._is_closed = False
        try:
            self._camera = _package("cameras").make_cameras_from_configs({"camera": config})["camera"]
            self._camera.connect()
        except Exception as error:
            raise RobotError(f"LeRobot cannot open its {config.type} camera: {error}") from error

    def grab(self) -> tuple[Image.Image, float]:
        try:
            if self._is_closed:
                raise RobotError("It is closed.")
            return Image.fromarray(self._camera.async_read(_FRAME_WAIT)), time.monotonic()
        except Exception as error:
            with contextlib.suppress(Exception):  # here, since no other thread may do so during a read
                self._camera.disconnect()
            raise RobotError(str(error)) from error

    def close(self) -> None:
        self._is_closed = True


def _make(package: str, base: str, factory: str, options: Any) -> Any:
    config = _config(package, base, options)
    try:
        return getattr(_package(package), factory)(config)
    except Exception as error:
        raise ConfigError(f"LeRobot cannot make its {options['type']}: {error}") from error


def _config(package: str, base: str, options: Any) -> Any:
    options = nested(options, "lerobot")
    kind = getattr(_package(package), base)
    noun = package.removesuffix("s")
    if "type" not in options:
        raise ConfigError(
            f"One of LeRobot's {package} needs its `type`: {', '.join(sorted(kind.get_known_choices()))}."
        )
    check_known([str(options["type"])], kind.get_known_choices(), f"LeRobot and its plug-ins have no {noun}")
    try:
        return importlib.import_module("draccus").decode(kind, options)
    except Exception as error:
        cause = f" {error.__cause__}" if error.__cause__ else ""
        raise ConfigError(f"LeRobot refuses these options of its {options['type']}: {error}{cause}") from error


@functools.cache
def _package(name: str) -> Any:
    """With each of its kinds registered, and those of the installed plug-ins."""
    try:
        package = importlib.import_module(f"lerobot.{name}")
    except ImportError as error:
        raise ConfigError(
            f"LeRobot's {name} need `lerobot`, which cannot be imported: {error}. Install it beside this package."
        ) from error
    if name == "cameras":
        importlib.import_module("lerobot.utils.import_utils").register_third_party_plugins()
    else:
        _package("cameras")
    for module in pkgutil.iter_modules(package.__path__):
        with contextlib.suppress(ImportError):  # that kind needs a library that is not installed
            importlib.import_module(f"{package.__name__}.{module.name}")
    return package
