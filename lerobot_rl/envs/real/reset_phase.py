"""Between two episodes: bringing the arm to its start, and waiting while somebody puts the scene back."""

import sys
from collections.abc import Callable
from typing import Protocol

import numpy as np
from tqdm import tqdm

from lerobot_rl import signals
from lerobot_rl.envs.real.controller import Controller
from lerobot_rl.robots import motions
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.metronome import Metronome
from lerobot_rl.robots.prompts import until_enter

IN_STEP = 0.3  # radians within which a follower is with its leader, and keeps up at full speed
_FRESH, _LONGEST_REFRESH = 0.3, 2.0  # seconds
_STILL, _MOVING = 0.03, 0.1  # radians a second


class Operator(Protocol):
    """A person at the arm."""

    leading: bool
    """Whether the action that is about to be executed is a leader arm's."""
    drive: bool
    """Whether they are in control from start to end."""

    def starting_pose(self) -> np.ndarray | None:
        """`[N]` angles at which the next episode must start, if not at home."""

    def steer(self) -> np.ndarray | None:
        """An action with which to move the arm between episodes, if any."""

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
        advance: Executes an action, or holds the arm at None, until a metronome's next beat.
        speeds: In radians a second, of a glide and of following a leader.
    """

    def __init__(
        self,
        arm: Arm,
        controller: Controller,
        operator: Operator | None,
        advance: Callable[[np.ndarray | None, Metronome], None],
        fps: float,
        speeds: tuple[float, float],
    ) -> None:
        self._arm, self._controller, self._operator = arm, controller, operator
        self._advance, self._fps = advance, fps
        self._glide_speed, self._leader_speed = speeds
        self._start = controller.home

    def go_to_start(self) -> None:
        """Home, or to a leader that drives the joints, so that no episode begins by catching up with it."""
        arm, leader = self._arm, self._operator.starting_pose() if self._operator else None
        if leader is None:
            motions.glide(arm, lambda: self._controller.home, self._glide_speed, "its home pose")
            motions.settle(arm)
        else:
            if not self._leader_is_inside():
                announce("Move the leader into the workspace.")
                self._wait(self._leader_is_inside, live=False)
            near = np.abs(self._start - arm.goal)[:-1].max() < IN_STEP
            if not self.is_over():
                motions.glide(arm, self._leader_pose, self._leader_speed if near else self._glide_speed, "the leader")
        self._controller.start(arm)

    def wait_for_start(self, seconds: float | None) -> bool:
        """Until the operator's key, or a countdown of `seconds` if there is one. False if they left instead."""
        operator, powering = self._operator, not self._arm.powered
        if powering:
            self._arm.check_health()
        coming = "the torque comes on, and the arm moves" if powering else "the arm moves"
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

    def linger(self, seconds: float | None) -> None:
        """For `seconds` or until the operator is ready; with None, only the latter."""
        ends = self._arm.clock.monotonic() + (np.inf if seconds is None else seconds)
        self._wait(lambda: self._arm.clock.monotonic() >= ends or bool(self._operator and self._operator.is_ready()))

    def hold(self) -> None:
        """Keep still while the operator holds. What the speed limit had held back is given up."""
        self._wait(lambda: True)
        self._controller.start(self._arm)

    def refresh(self) -> None:
        """Let the cameras show the scene as it now is, and the arm come to rest unless its leader keeps moving."""
        arm, began, goal = self._arm, self._arm.clock.monotonic(), self._arm.goal

        def is_fresh() -> bool:
            nonlocal goal
            is_led, goal = np.abs(arm.goal - goal).max() * self._fps > _MOVING, arm.goal
            is_still = np.abs(arm.speed).max() < _STILL
            return arm.clock.monotonic() - began >= (_FRESH if is_led or is_still else _LONGEST_REFRESH)

        self._wait(is_fresh, live=not self._controller.by_tool)

    def is_over(self) -> bool:
        return signals.stop_requested() or bool(self._operator and self._operator.is_leaving())

    def _wait(self, is_done: Callable[[], bool], *, live: bool = True) -> None:
        beat = Metronome(self._fps, self._arm.clock)
        while not (self.is_over() or (is_done() and not (self._operator and self._operator.holds()))):
            if self._arm.powered:
                self._advance(self._operator.steer() if self._operator and live else None, beat)
            else:
                beat.wait()

    def _leader_is_inside(self) -> bool:
        assert self._operator
        pose = self._operator.starting_pose()
        if pose is None or not self._controller.admits(pose):
            return False
        self._start = pose
        return True

    def _leader_pose(self) -> np.ndarray:
        """The last one that was inside the workspace."""
        self._leader_is_inside()
        return self._start


def announce(text: str) -> None:
    tqdm.write(text, file=sys.stderr)
