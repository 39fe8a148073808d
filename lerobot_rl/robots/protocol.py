"""What a robot is: LeRobot's interface, and what the env needs beyond it to move one safely."""

import abc
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from lerobot_rl.robots.metronome import Clock
from lerobot_rl.spec.data_spec import DataSpec

Features = Mapping[str, Any]
"""By name, `float` for a number, or the shape of an array such as a camera's frame."""


@runtime_checkable
class Robot(Protocol):
    """The shape of LeRobot's `Robot`. Any object with these members will do, and none needs `lerobot`.

    These are used if it has them: `name`; `is_connected`; `is_calibrated`, which must then be true; a `calibrate`
    argument of `connect`, which is given False; and, with `supports_command_hold`, `hold()` at a stop signal.
    """

    @property
    def observation_features(self) -> Features: ...

    @property
    def action_features(self) -> Features: ...

    def connect(self) -> None: ...

    def get_observation(self) -> Mapping[str, Any]: ...

    def send_action(self, action: dict[str, float]) -> Mapping[str, Any]:
        """Returns what was really sent."""

    def disconnect(self) -> None: ...


class LimitedRobot(abc.ABC):
    """A `Robot` that holds each action to its limits on range and speed. The env knows no other kind.

    `connect` moves nothing. It moves between `power_on` and `let_down` or `release`, and `disconnect` releases it.
    A pose is `[N]` positions: an arm's joints in radians, or a driver's position actions in their own units.

    Attributes:
        bounds: `[2, actions]`, the lowest and the highest action.
        ports: The serial ports behind which an emulator may be, by the prefix of their features' names.
        devices: What it occupies, which no other robot may use meanwhile.
        clock: By which it waits. It is set before `connect`.
        leading: Whether a leader gives the actions, and so has a leader's speed limit.
        home: The pose in which episodes start, once it is powered.
        scale: `[N]`, how much of each position is as far as a radian is for an arm. Tolerances go by it.
        is_gripper: `[N]`.
        is_velocity: `[actions]`, those that `hold` sets to zero.
        glide_fps: How often it is sent a goal in a glide.
    """

    noun = "arm"  # for messages
    by_tool = False  # whether the actions move the end effector, and not the joints
    leading = False
    clock: Clock = time
    glide_fps = 30.0
    max_temperature: float | None = None

    observation_features: Features
    action_features: Features
    bounds: np.ndarray
    ports: Mapping[str, str]
    devices: Sequence[Hashable]
    home: np.ndarray
    scale: np.ndarray
    is_gripper: np.ndarray
    is_velocity: np.ndarray

    @abc.abstractmethod
    def connect(self) -> None: ...

    @abc.abstractmethod
    def get_observation(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def send_action(self, action: Mapping[str, float]) -> dict[str, float]:
        """One step's action. Returns it as it was sent, after every limit."""

    @abc.abstractmethod
    def disconnect(self, *, hold: bool = False) -> None:
        """With `hold`, it stays powered at its last goal."""

    @abc.abstractmethod
    def describe(self, *, led: bool) -> DataSpec:
        """Once it has been connected. Its `env` has the options that a like run takes over, as if a leader `led`."""

    # Its state, as last sent or read.

    @property
    @abc.abstractmethod
    def powered(self) -> bool: ...

    @property
    @abc.abstractmethod
    def goal(self) -> np.ndarray: ...

    @property
    @abc.abstractmethod
    def position(self) -> np.ndarray: ...

    @property
    @abc.abstractmethod
    def speed(self) -> np.ndarray: ...

    @property
    @abc.abstractmethod
    def warning(self) -> str | None:
        """What a person must know if it could not be released."""

    @property
    def temperatures(self) -> dict[str, int]:
        """By joint, in degrees Celsius, where they are known."""
        return {}

    # Starting and stopping.

    @abc.abstractmethod
    def power_on(self) -> None:
        """Hold it where it is."""

    def check_health(self) -> None:  # noqa: B027
        """Raise at a fault that a read would not show. It is called each second."""

    @abc.abstractmethod
    def hold(self) -> None:
        """In place of an action: keep the last goal, with every velocity at zero."""

    def holding_action(self) -> np.ndarray:
        """The action that does what `hold` does."""
        return self.action_for(self.goal)

    def stop_velocities(self) -> None:  # noqa: B027
        """No action is coming for now. Positions keep their goals."""

    @abc.abstractmethod
    def halt(self) -> None:
        """Stop as soon as it can, and stay powered."""

    @abc.abstractmethod
    def let_down(self, seconds: float) -> None:
        """Halt, and take the power away, over about so long if it can be done by degrees."""

    @abc.abstractmethod
    def release(self) -> None:
        """After a fault, take the power away at once. It never raises."""

    # Going to a pose, outside an episode.

    @abc.abstractmethod
    def approach(self, pose: np.ndarray, *, fast: bool) -> bool:
        """One step of a glide, at the reset's speed or else a leader's. True once the goal is as near as it may be."""

    def check_follows(self, pose: np.ndarray, name: str) -> None:  # noqa: B027
        """Raise `Blocked` if it has long been kept from the pose of that name."""

    def start(self) -> None:  # noqa: B027
        """Actions follow, after something else has moved or held it."""

    @abc.abstractmethod
    def way_to_rest(self) -> list[np.ndarray]:
        """The poses through which it goes after a run. A gripper stays as it is, and keeps what it holds."""

    # Following a leader.

    def admits(self, pose: np.ndarray) -> bool:
        """Whether an episode may start there."""
        return True

    @abc.abstractmethod
    def action_for(self, pose: np.ndarray) -> np.ndarray:
        """The action that asks for a pose, with any velocity at zero."""

    @abc.abstractmethod
    def pose_for(self, action: np.ndarray) -> np.ndarray:
        """The pose that an action asks for."""


def in_order(values: Mapping[str, Any], names: Sequence[str] | Features) -> np.ndarray:
    return np.array([values[name] for name in names], dtype=np.float64)


def by_name(values: np.ndarray, names: Sequence[str] | Features) -> dict[str, float]:
    return dict(zip(names, values.tolist(), strict=True))
