"""When a robot may start: on a person's key or, unattended, after a countdown that comes just before the motion."""

import math
import time

from lerobot_rl.envs.real.reset_phase import Operator, ResetPhase
from lerobot_rl.errors import check_number

AUTO = "auto"

_COUNTDOWN = 3.0  # seconds, where nobody is there and nobody has said otherwise
_FRESH = 1.0  # seconds for which a go-ahead holds, and after which a move that carries on from the last is a new start


class StartGate:
    """The wait is the last thing before an episode, so whatever the program does between two comes before it.

    Args:
        pause: Seconds to count down, None to wait for a key, or `AUTO`: a key if a person attends, else a countdown.
    """

    def __init__(self, pause: float | str | None) -> None:
        self._is_auto = pause == AUTO
        self._seconds = None if pause is None or self._is_auto else check_number("reset_pause", pause, least=0)
        self._is_at_start = False
        self._moved_at = self._cleared_at = -math.inf

    def note_motion(self) -> None:
        self._is_at_start = False
        self._moved_at = time.monotonic()
        self._cleared_at = -math.inf

    def review(self, reset_phase: ResetPhase, operator: Operator, grace: float) -> None:
        """After an episode, while it can still be judged. `grace` is the least time that there is for that.

        Nothing is learned between demonstrations, so their wait is had here, and they can be redone until it ends.
        """
        reset_phase.announce_reset()
        reset_phase.go_to_start()
        self._is_at_start = True
        seconds = self._seconds
        if seconds is None and not operator.drive:
            reset_phase.wait_for_outcome_key()
            reset_phase.linger(grace)
            return
        if seconds is not None and operator.is_undecided():
            seconds = max(seconds, grace)
        if reset_phase.wait_for_start(seconds):
            self._cleared_at = time.monotonic()

    def wait(self, reset_phase: ResetPhase, operator: Operator | None, *, powered: bool, emulated: bool) -> bool:
        """Until an episode may start. False if the run is to stop instead."""
        seconds = self._seconds
        if self._is_auto and operator is None:
            seconds = 0.0 if emulated and powered else _COUNTDOWN  # the emulator puts its own scene back
        if not powered:
            return reset_phase.wait_for_start(seconds)
        if _is_fresh(self._cleared_at):
            return not reset_phase.is_over()
        if not self._is_at_start:
            if not (_is_fresh(self._moved_at) or reset_phase.wait_for_start(seconds)):
                return False
            if seconds != 0:
                reset_phase.announce_reset()
            reset_phase.go_to_start()
            self._is_at_start = True
        return reset_phase.wait_for_start(seconds)


def _is_fresh(moment: float) -> bool:
    return time.monotonic() - moment < _FRESH
