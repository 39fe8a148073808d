"""What a person does at a leader arm, and a script does not: wait, pause, react late, vary the grasp, and fail.

The wait is that of people's recordings, and the reaction time is the usual one for sight. The other sizes are
estimates. None was fitted to a policy's score.
"""

import collections
import math
from typing import NamedTuple

import numpy as np

from lerobot_rl.envs.sim.so101.expert import expert_action

REACTION = 0.25  # seconds by which what is seen of the jaws and the cube is late
DECISION = 0.5  # seconds in which to take over, to let go, or to press a key
IDLE_START = (2.0, 3.0)  # seconds
PAUSE = (0.3, 1.5)  # seconds
PAUSE_EVERY = 4.0  # seconds of motion, on average
PACE = (0.6, 1.0)  # of the scripted expert's speed, for an episode
AIM_ERROR = 0.003  # metres along each axis of the table: the standard deviation of an episode's
GRASPS = (0.0, math.pi / 2)  # turns of the hand about the vertical, which grip the cube by its other faces
BOTCHED = 0.15  # the share of demonstrations that aim beside the cube throughout
BOTCHED_BY = (0.025, 0.035)  # metres
GIVES_UP_AFTER = 6.0  # seconds of motion in such a one

_TURN_SPEED = 1.2  # radians a second
_NEARLY_TURNED = 0.3  # radians


class Motion(NamedTuple):
    move: np.ndarray  # `[4]`, an action of `so101_lift`
    turn: float  # of the hand, from its usual orientation
    is_resting: bool


class Habits:
    """One episode of lifting the cube. Only a demonstration has waits and failures, and an intervention has the rest.

    Args:
        period: Seconds from one step to the next.
    """

    def __init__(self, random: np.random.Generator, period: float, *, is_demonstration: bool) -> None:
        self._random = random
        self._period = period
        self._is_demonstration = is_demonstration
        self._sights: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque(
            maxlen=round(REACTION / period) + 1
        )
        self._pace = random.uniform(*PACE)
        self._grasp = float(random.choice(GRASPS))
        self._aim_error = np.append(random.normal(0, AIM_ERROR, 2), 0)
        self._is_botched = is_demonstration and random.random() < BOTCHED
        if self._is_botched:
            self._aim_error = _about_vertical(random.uniform(0, 2 * math.pi)) @ [random.uniform(*BOTCHED_BY), 0, 0]
        self._rest = random.uniform(*IDLE_START) if is_demonstration else 0.0  # seconds that are left of it
        self._moved = 0.0  # seconds
        self._turn = 0.0
        self._grip = -1.0

    @property
    def gives_up(self) -> bool:
        return self._is_botched and self._moved >= GIVES_UP_AFTER

    def watch(self, state: np.ndarray, cube: np.ndarray) -> None:
        """At every step, whoever drives."""
        self._sights.append((state, cube))

    def take_hold(self, turn: float) -> None:
        """An intervention goes on with the grasp that the hand is nearest to."""
        self._turn = turn
        if not self._is_demonstration:
            self._grasp = min(GRASPS, key=lambda grasp: abs(grasp - turn))

    def motion(self) -> Motion:
        if self._is_demonstration and self._rest <= 0 and self._random.random() < self._period / PAUSE_EVERY:
            self._rest = self._random.uniform(*PAUSE)
        if self._rest > 0:
            self._rest -= self._period
            return Motion(np.array([0, 0, 0, self._grip]), self._turn, is_resting=True)

        self._moved += self._period
        most = _TURN_SPEED * self._period
        self._turn += float(np.clip(self._grasp - self._turn, -most, most))
        move = self._move()
        if abs(self._grasp - self._turn) > _NEARLY_TURNED:  # the jaws would land on the cube
            move[2] = max(move[2], 0)
        self._grip = move[3]
        return Motion(move, self._turn, is_resting=False)

    def _move(self) -> np.ndarray:
        """The expert's, in the turned hand's frame. One feels one's own hand at once, and sees the rest late."""
        seen, cube = self._sights[0]
        tool = self._sights[-1][0][-3:]
        is_carrying = self._grip > 0
        to_cube = cube + self._aim_error - (seen[-3:] if is_carrying else tool)
        turn = _about_vertical(self._grasp)
        move = expert_action(np.append(seen[:-3], tool), tool + turn.T @ to_cube)
        return np.append(self._pace * turn @ move[:3], move[3])


def _about_vertical(angle: float) -> np.ndarray:
    cos, sin = math.cos(angle), math.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
