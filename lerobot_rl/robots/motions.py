"""What a robot does outside an episode: gliding to a pose, and letting arms down. A stop signal ends a glide."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from lerobot_rl import signals
from lerobot_rl.errors import RobotError
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.metronome import Clock, Metronome
from lerobot_rl.robots.protocol import LimitedRobot

PATIENCE = 3.0  # seconds for which a glide may be held up, or a fading arm may go on sinking

_FPS = 30  # of a fade
_STILL = 0.004  # radians that a joint at rest may seem to move in `_GLANCE`
_GLANCE = 0.1  # seconds
_SINKING = 0.15  # radians a second, above which a fade waits for the arm
_FADE_STRETCH = 3  # the most times its length that such waiting can make a fade
_BEARING = 0.6  # the share of a servo's effort from which a fade starts, which is more than the leash allows at rest


class Blocked(RobotError):
    """Something keeps a joint from its goal."""


def glide(robot: LimitedRobot, destination: Callable[[], np.ndarray], name: str, *, fast: bool = False) -> None:
    """Bring the goals to a pose, which may move.

    Raises:
        Blocked: A joint does not follow. The error calls the pose `name`.
    """
    beat = Metronome(robot.glide_fps, robot.clock)
    robot.get_observation()
    while not signals.stop_requested():
        pose = destination()
        if robot.approach(pose, fast=fast):
            return
        if beat.steps > PATIENCE * robot.glide_fps:
            robot.check_follows(pose, name)
        beat.wait()
        robot.get_observation()


def settle(robot: LimitedRobot) -> None:
    """Wait until the joints have caught up with their goals."""

    def read() -> np.ndarray:
        robot.get_observation()
        return robot.position / robot.scale

    for _ in range(round(PATIENCE / _GLANCE)):
        if signals.stop_requested() or _is_still(read, robot.clock):
            return


def fade(arms: Sequence[Arm], seconds: float) -> None:
    """Halt, take the servos' effort away by degrees so that each arm sinks against their drag, and release them.

    A further signal, or a fault, releases them at once. They have one clock.
    """

    def read() -> np.ndarray:
        return np.concatenate([arm.read() for arm in arms])

    heard, clock = signals.received(), arms[0].clock
    with contextlib.ExitStack() as stack:
        for arm in arms:
            stack.callback(arm.release)
        for arm in arms:
            arm.halt()
        left, steps = np.ones(len(arms)), round(seconds * _FPS)
        for _ in range(_FADE_STRETCH * steps):
            if signals.received() > heard or not left.any():
                break
            for number, arm in enumerate(arms):
                if np.abs(arm.speed[:-1]).max() < _SINKING:
                    left[number] = max(left[number] - 1 / steps, 0)
                arm.effort.limit(_BEARING * left[number] ** 2)  # slowest at the end, where its weight takes over
            clock.sleep(1 / _FPS)
            read()
        for arm in arms:
            arm.effort.limit(0)
        for _ in range(round(PATIENCE / _GLANCE)):
            if signals.received() > heard or _is_still(read, clock):
                return


def _is_still(read: Callable[[], np.ndarray], clock: Clock) -> bool:
    before = read()
    clock.sleep(_GLANCE)
    return bool(np.abs(read() - before).max(initial=0) < _STILL)
