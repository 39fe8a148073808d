"""Between two episodes: bringing the robot to its start, and waiting while somebody puts the scene back."""

import sys
from collections.abc import Callable
from typing import Protocol

import numpy as np
from tqdm import tqdm

from lerobot_rl import signals
from lerobot_rl.robots import motions
from lerobot_rl.robots.metronome import Metronome
from lerobot_rl.robots.prompts import until_enter
from lerobot_rl.robots.protocol import LimitedRobot

_IN_STEP = 0.3  # radians within which a follower is with its leader, and keeps up at full speed
_FRESH, _LONGEST_REFRESH = 0.3, 2.0  # seconds
_STILL, _MOVING = 0.03, 0.1  # radians a second


class Operator(Protocol):
    """A person at the robot."""

    leading: bool
    """Whether the action that is about to be executed is a leader arm's."""
    drive: bool
    """Whether they are in control from start to end."""

    def starting_pose(self) -> np.ndarray | None:
        """The pose at which the next episode must start, if not at home."""

    def steer(self) -> np.ndarray | None:
        """An action with which to move the robot between episodes, if any."""

    def invite(self, seconds: float | None, powering: bool) -> None:
        """Tell them of a wait that begins, at whose end the torque comes on if `powering`. Earlier keys are void."""

    def is_undecided(self) -> bool:
        """Whether they have said nothing yet of the episode that has just ended."""

    def owes_outcome_key(self) -> bool:
        """Whether they have been asked how the last episode went, and have neither answered nor declined."""

    def is_ready(self) -> bool:
        """Whether they have said to go on."""

    def holds(self) -> bool:
        """Whether nothing is to move for now. No wait ends by itself while they do."""

    def is_leaving(self) -> bool:
        """Whether they have asked to stop. It is asked first at each beat."""


class ResetPhase:
    """Each of its parts ends early at a stop signal, or when the operator leaves.

    Args:
        advance: Executes an action, or holds the robot at None, until a metronome's next beat.
    """

    def __init__(
        self,
        robot: LimitedRobot,
        operator: Operator | None,
        advance: Callable[[np.ndarray | None, Metronome], None],
        fps: float,
    ) -> None:
        self._robot, self._operator = robot, operator
        self._advance, self._fps = advance, fps

    def go_to_start(self) -> None:
        """Home, or to a leader that drives the joints, so that no episode begins by catching up with it."""
        robot, leader = self._robot, self._operator.starting_pose() if self._operator else None
        self._start = robot.home
        if leader is None:
            motions.glide(robot, robot.home.copy, "its home pose")
            motions.settle(robot)
        else:
            if not self._leader_is_inside():
                announce("Move the leader into the workspace.")
                self.wait_until(self._leader_is_inside)
            near = is_in_step(robot, self._start)
            if not self.is_over():
                motions.glide(robot, self._leader_pose, "the leader", fast=near)
        robot.start()

    def wait_for_start(self, seconds: float | None) -> bool:
        """Until the operator's key, or a countdown of `seconds` if there is one. False if they left instead."""
        operator, powering = self._operator, not self._robot.powered
        if powering:
            self._robot.check_health()
        moves = f"the {self._robot.noun} moves"
        coming = f"the torque comes on, and {moves}" if powering else moves
        if self.is_over():
            return False
        if operator and (seconds != 0 or operator.holds()):
            operator.invite(seconds, powering)
        elif seconds is None:
            asking = until_enter(f"Put the scene back, and stand clear: {coming} next.", fresh=True)
            self._wait(lambda: next(asking, True) is not None)
            return not self.is_over()
        elif seconds:
            announce(f"Stand clear: in {seconds:g} s {coming}.")
        self.linger(seconds)
        return not self.is_over()

    def wait_for_outcome_key(self) -> None:
        self._wait(lambda: not (self._operator and self._operator.owes_outcome_key()))

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """With the robot still."""
        self._wait(is_done, live=False)

    def linger(self, seconds: float | None) -> None:
        """For `seconds` or until the operator is ready; with None, only the latter."""
        ends = self._robot.clock.monotonic() + (np.inf if seconds is None else seconds)
        self._wait(lambda: self._robot.clock.monotonic() >= ends or bool(self._operator and self._operator.is_ready()))

    def hold(self) -> None:
        """Keep still while the operator holds. What the speed limit had held back is given up."""
        self._wait(lambda: True)
        self._robot.start()

    def refresh(self) -> None:
        """Let the cameras show the scene as it now is, and the robot come to rest unless its leader keeps moving."""
        robot, began, goal = self._robot, self._robot.clock.monotonic(), self._robot.goal

        def is_fresh() -> bool:
            nonlocal goal
            is_led, goal = (np.abs(robot.goal - goal) * self._fps > _MOVING * robot.scale).any(), robot.goal
            is_still = (np.abs(robot.speed) < _STILL * robot.scale).all()
            return robot.clock.monotonic() - began >= (_FRESH if is_led or is_still else _LONGEST_REFRESH)

        self._wait(is_fresh, live=not self._robot.by_tool)

    def announce_reset(self) -> None:
        announce(f"Reset: the {self._robot.noun} moves to its start.")

    def is_over(self) -> bool:
        return signals.stop_requested() or bool(self._operator and self._operator.is_leaving())

    def _wait(self, is_done: Callable[[], bool], *, live: bool = True) -> None:
        beat = Metronome(self._fps, self._robot.clock)
        while not (self.is_over() or (is_done() and not (self._operator and self._operator.holds()))):
            if self._robot.powered:
                self._advance(self._operator.steer() if self._operator and live else None, beat)
            else:
                beat.wait()
        self._robot.stop_velocities()  # with which a leader may have steered

    def _leader_is_inside(self) -> bool:
        assert self._operator
        pose = self._operator.starting_pose()
        if pose is None or not self._robot.admits(pose):
            return False
        self._start = pose
        return True

    def _leader_pose(self) -> np.ndarray:
        """The last one that was inside the workspace."""
        self._leader_is_inside()
        return self._start


def is_in_step(robot: LimitedRobot, leader: np.ndarray) -> bool:
    return bool((np.abs(leader - robot.goal) < _IN_STEP * robot.scale)[~robot.is_gripper].all())


def announce(text: str) -> None:
    tqdm.write(text, file=sys.stderr)
