"""A terminal's keyboard and a gamepad, as the few things that an operator can ask for."""

import contextlib
import dataclasses
import enum
import os
import re
import select
import sys
import termios
import tty
from typing import Any

import numpy as np

from lerobot_rl.errors import RobotError


class InputError(RobotError):
    """An operator's device has failed. Nothing is wrong with the arm that it steers."""


class OutcomeKey(enum.StrEnum):
    """How an operator ends an episode."""

    SUCCESS = "success"
    FAILURE = "failure"
    RERECORD = "rerecord"
    STOP = "stop"


@dataclasses.dataclass
class Intent:
    """What an operator is asking for. A device updates it, and whoever acts on a field clears that."""

    engaged: bool = False
    move: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(3))
    """Along x (ahead), y (left) and z (up), each within ±1."""
    grip: bool | None = None
    outcome_key: OutcomeKey | None = None
    stop: bool = False
    ready: bool = False
    """Go on: the scene has been put back."""

    def judge(self, outcome_key: OutcomeKey) -> None:
        """The last word counts, and a stop comes on top of it."""
        if outcome_key is OutcomeKey.STOP:
            self.stop = True
        else:
            self.outcome_key = outcome_key


_ARROWS = {"A": "w", "B": "s", "D": "a", "C": "d"}
_MOVES = {"w": (0, 1), "s": (0, -1), "a": (1, 1), "d": (1, -1), "e": (2, 1), "c": (2, -1)}
_GRIPS = {"g": True, "o": False}
_OUTCOME_KEYS = {"y": OutcomeKey.SUCCESS, "n": OutcomeKey.FAILURE, "r": OutcomeKey.RERECORD, "q": OutcomeKey.STOP}
_KEY = re.compile(r"\x1b[\[O][0-9;]*(.)|(.)", re.DOTALL)


class Keyboard:
    """The keys typed in this process's terminal, so it needs no display and works over SSH.

    A terminal reports no releases: each press or auto-repeat moves for one step, and taking over is a toggle.
    """

    ENDING_KEYS = "y success, n failure, r re-record, q stop"
    help = f"Keys: w/s ahead/back, a/d left/right, e/c up/down, g grip, o open, space take over/back; {ENDING_KEYS}."
    judging_help = f"Keys: {ENDING_KEYS}."
    ready_key = "Enter"

    def __init__(self, *, moves: bool = True) -> None:
        if not (sys.stdin and sys.stdin.isatty()):
            raise RobotError("The keys are read from a terminal, and the input is not one. Over SSH, use `ssh -t`.")
        self._moves = moves
        self._terminal = sys.stdin.fileno()
        self._settings: list[Any] | None = None

    def update(self, intent: Intent) -> None:
        if self._settings is None:
            self._settings = termios.tcgetattr(self._terminal)
            tty.setcbreak(self._terminal)  # Ctrl-C still works
        if not select.select([self._terminal], [], [], 0)[0]:
            return
        typed = b"q"  # if the terminal has gone, so has the operator
        with contextlib.suppress(OSError):
            typed = os.read(self._terminal, 4096) or typed
        for arrow, letter in _KEY.findall(typed.decode(errors="ignore")):
            key = _ARROWS.get(arrow) or letter.lower()
            if key == " ":
                intent.engaged = not intent.engaged
            elif key in ("\n", "\r"):
                intent.ready = True
            elif key in _OUTCOME_KEYS:
                intent.judge(_OUTCOME_KEYS[key])
            elif self._moves and key in _GRIPS:
                intent.engaged, intent.grip = True, _GRIPS[key]
            elif self._moves and key in _MOVES:
                axis, direction = _MOVES[key]
                intent.engaged, intent.move[axis] = True, direction

    def close(self) -> None:
        if self._settings is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self._terminal, termios.TCSAFLUSH, self._settings)
            self._settings = None


_DEAD_ZONE, _PULLED = 0.15, 0.6
_STICKS = ("lefty", "leftx", "righty")  # for x, y and z; each reads negative toward ahead, left and up
_TRIGGERS = {"righttrigger": True, "lefttrigger": False}
_BUTTONS = {"y": OutcomeKey.SUCCESS, "a": OutcomeKey.FAILURE, "x": OutcomeKey.RERECORD, "start": OutcomeKey.STOP}


class Gamepad:
    """Any pad that SDL has a mapping for. One that starts deflected is refused."""

    help = (
        "Gamepad: hold RB to take over; left stick moves, right stick up/down, RT grip, LT open; "
        "Y success, A failure, X re-record, Start stop."
    )
    judging_help = "Gamepad: Y success, A failure, X re-record, Start stop."
    ready_key = "B"

    def __init__(self, device: str) -> None:
        from lerobot_rl.robots.gamepad import Pad  # which loads SDL

        self._pad, self._pulled = Pad(device), set[str]()
        self._pad.poll()
        for name, most in (dict.fromkeys(_STICKS, _DEAD_ZONE) | dict.fromkeys(_TRIGGERS, _PULLED)).items():
            if (deflection := abs(self._pad.axis(name))) > most:
                self.close()
                raise RobotError(
                    f"The gamepad {device} starts with '{name}' at {deflection:.0%}, which would move the arm. Let go "
                    "of it. If nobody is touching it, it drifts, or needs a mapping in SDL_GAMECONTROLLERCONFIG."
                )

    def update(self, intent: Intent) -> None:
        try:
            pressed = self._pad.poll()
        except RobotError as error:
            raise InputError(*error.args) from error
        for button in pressed:
            if button in _BUTTONS:
                intent.judge(_BUTTONS[button])
            elif button == "b":
                intent.ready = True
        pulled = {trigger for trigger in _TRIGGERS if self._pad.axis(trigger) > _PULLED}
        for trigger in pulled - self._pulled:
            intent.grip = _TRIGGERS[trigger]
        self._pulled = pulled
        sticks = -np.array([self._pad.axis(stick) for stick in _STICKS])
        intent.move = np.sign(sticks) * ((np.abs(sticks) - _DEAD_ZONE) / (1 - _DEAD_ZONE)).clip(0, 1)
        intent.engaged = self._pad.is_held("rightshoulder")

    def close(self) -> None:
        self._pad.close()
