"""What an arm does outside an episode: gliding to a pose, and letting itself down. A stop signal ends a glide."""

from collections.abc import Callable

import numpy as np

from lerobot_rl import signals
from lerobot_rl.errors import RobotError
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.metronome import Metronome

_FPS = 30
_GRIPPER_PACE = 6  # times the others' speed limit; a grasp must not take seconds
_PATIENCE = 3.0  # seconds for which a glide may be held up, or a fading arm may go on sinking
_STILL = 0.004  # radians that a joint at rest may seem to move in `_GLANCE`
_GLANCE = 0.1  # seconds
_SINKING = 0.15  # radians a second, above which a fade waits for the arm
_FADE_STRETCH = 3  # the most times its length that such waiting can make a fade
_BEARING = 0.6  # the share of a servo's effort from which a fade starts, which is more than the leash allows at rest


class Blocked(RobotError):
    """Something keeps a joint from its goal."""


def max_step(arm: Arm, speed: float, fps: float) -> np.ndarray:
    """`[N]`, how far each goal may move in one step."""
    return np.append(np.ones(len(arm.goal) - 1), _GRIPPER_PACE) * speed / fps


def glide(arm: Arm, destination: Callable[[], np.ndarray], speed: float, name: str) -> None:
    """Bring the goals to a pose, which may move, in a straight line of the joints.

    Raises:
        Blocked: A joint does not follow. The error calls the pose `name`.
    """
    beat, step = Metronome(_FPS, arm.clock), max_step(arm, speed, _FPS)
    arm.read()
    while not signals.stop_requested():
        pose = destination().clip(*arm.limits.T)
        way = pose - arm.goal
        way[:-1] /= max(1.0, np.abs(way / step)[:-1].max())
        arm.move(arm.allowed(arm.goal + way, step), step)
        if np.allclose(arm.goal, pose):
            return
        if beat.steps > _PATIENCE * _FPS and arm.stalled.max() > _PATIENCE:
            joint = int(arm.stalled.argmax())
            short = f"{np.degrees(abs(pose - arm.position)[joint]):.0f}° short of {name}"
            raise Blocked(f"{arm.bus.port.path}: {arm.kind.joints[joint]} stopped {short}. Clear what is in its way.")
        beat.wait()
        arm.read()


def settle(arm: Arm) -> None:
    """Wait until the joints have caught up with their goals."""
    for _ in range(round(_PATIENCE / _GLANCE)):
        if signals.stop_requested() or _is_still(arm):
            return


def fade(arm: Arm, seconds: float) -> None:
    """Halt, take the servos' effort away by degrees so that the arm sinks against their drag, and release it.

    A further signal, or a fault, releases it at once.
    """
    heard = signals.received()
    try:
        arm.halt()
        left, steps = 1.0, round(seconds * _FPS)
        for _ in range(_FADE_STRETCH * steps):
            if signals.received() > heard or left == 0:
                break
            if np.abs(arm.speed[:-1]).max() < _SINKING:
                left = max(left - 1 / steps, 0)
            arm.effort.limit(_BEARING * left**2)  # slowest at the end, where the arm's weight takes over
            arm.clock.sleep(1 / _FPS)
            arm.read()
        arm.effort.limit(0)
        for _ in range(round(_PATIENCE / _GLANCE)):
            if signals.received() > heard or _is_still(arm):
                return
    finally:
        arm.release()


def _is_still(arm: Arm) -> bool:
    before = arm.read()
    arm.clock.sleep(_GLANCE)
    return bool(np.abs(arm.read() - before).max() < _STILL)
