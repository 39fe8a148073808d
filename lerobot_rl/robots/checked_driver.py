"""Somebody else's driver, whose failures and nonsense become errors that name it."""

import inspect
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_rl.errors import ConfigError, RobotError
from lerobot_rl.robots.protocol import Robot, by_name

_MEMBERS = ("observation_features", "action_features", "connect", "get_observation", "send_action", "disconnect")


class CheckedDriver:
    """It raises only `RobotError`, and gives only finite floats as numbers.

    Attributes:
        numbers: The names of the observation features that are not arrays.
        lock: Is held during each call, since a driver need not be safe for threads.
    """

    def __init__(self, driver: Robot) -> None:
        self.action_features, self.observation_features = features_of(driver)
        self.numbers = [name for name, kind in self.observation_features.items() if isinstance(kind, type)]
        self.name = name_of(driver)
        self.lock = threading.RLock()
        self._driver = driver
        self._has_connected = False

    def connect(self) -> bool:
        """False if it was connected already."""
        was_connected = self._says("is_connected", default=self._has_connected)
        self._has_connected = True  # even a connection that fails halfway is to be undone
        if not was_connected:
            self._call("connect", **without_calibrating(self._driver))
        if not self._says("is_calibrated", default=True):
            raise RobotError(f"{self.name} is not calibrated. Run `lerobot-calibrate` for it, with the same id.")
        return not was_connected

    def get_observation(self) -> dict[str, Any]:
        observation = self._call("get_observation")
        if not isinstance(observation, Mapping):
            raise RobotError(f"{self.name}.get_observation() gave {observation!r:.100}, not its features by name.")
        if missing := [name for name in self.observation_features if name not in observation]:
            raise RobotError(f"{self.name}.get_observation() lacks {', '.join(missing)}.")
        numbers = self._finite(observation, self.numbers, "get_observation")
        return {**observation, **by_name(numbers, self.numbers)}

    def send_action(self, action: np.ndarray) -> np.ndarray:
        """What the driver says that it sent. Where it says nothing, that is what it was given."""
        asked = by_name(action, self.action_features)
        answer = self._call("send_action", dict(asked))
        if not isinstance(answer, Mapping):
            return action
        return self._finite({**asked, **answer}, list(asked), "send_action")

    def hold(self) -> None:
        if self._says("supports_command_hold", default=False):
            self._call("hold")

    def disconnect(self) -> None:
        if self._has_connected or self._says("is_connected", default=False):
            self._has_connected = False
            self._call("disconnect")

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            with self.lock:
                return getattr(self._driver, method)(*arguments, **keywords)
        except Exception as error:
            raise RobotError(f"{self.name}.{method}() failed: {type(error).__name__}: {error}") from error

    def _says(self, flag: str, *, default: bool) -> bool:
        try:
            with self.lock:
                return flag_of(self._driver, flag, default=default)
        except Exception as error:
            raise RobotError(f"{self.name}.{flag} failed: {type(error).__name__}: {error}") from error

    def _finite(self, values: Mapping[str, Any], names: Sequence[str], method: str) -> np.ndarray:
        numbers = np.array([_number(values[name]) for name in names], dtype=np.float64)
        for name, number in zip(names, numbers, strict=True):
            if not math.isfinite(number):
                raise RobotError(f"{self.name}.{method}() gave {values[name]!r:.100} for {name}, not a finite number.")
        return numbers


def features_of(driver: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A driver's action features and observation features."""
    if missing := [member for member in _MEMBERS if not hasattr(driver, member)]:
        raise ConfigError(f"A driver needs LeRobot's Robot interface, but {driver!r:.100} lacks {', '.join(missing)}.")
    actions, observations = driver.action_features, driver.observation_features
    if not (isinstance(actions, Mapping) and actions and all(isinstance(kind, type) for kind in actions.values())):
        raise ConfigError(f"action_features must name each number, as in {{'elbow.pos': float}}; not {actions!r:.200}.")
    if not isinstance(observations, Mapping):
        raise ConfigError(f"observation_features must be a dict, as action_features is; not {observations!r:.200}.")
    for name, kind in observations.items():
        if not isinstance(kind, type | tuple | list):
            raise ConfigError(f"observation_features must give float or a shape for '{name}', not {kind!r:.100}.")
    return dict(actions), dict(observations)


def name_of(device: Any) -> str:
    return str(getattr(device, "name", None) or type(device).__name__)


def flag_of(device: Any, flag: str, *, default: bool) -> bool:
    """A property in LeRobot, and a method in many another driver."""
    value = getattr(device, flag, default)
    return bool(value() if callable(value) else value)


def without_calibrating(device: Any) -> dict[str, bool]:
    """The keywords with which `connect` does not start to ask a person for poses."""
    return {"calibrate": False} if "calibrate" in inspect.signature(device.connect).parameters else {}


def _number(value: Any) -> float:
    """Also from an array or a tensor of one element. NaN for anything else."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan
