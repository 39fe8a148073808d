"""A terminal's keyboard and a gamepad, as the few things that an operator can ask for."""

import contextlib
import dataclasses
import enum
import os
import re
import select
import struct
import sys
import termios
import tty
from typing import Any

import numpy as np

from lerobot_rl.errors import RobotError


class Verdict(enum.StrEnum):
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
    verdict: Verdict | None = None

    def judge(self, verdict: Verdict) -> None:
        """The last word counts, except that a stop is never lost."""
        if self.verdict is not Verdict.STOP:
            self.verdict = verdict


_ARROWS = {"A": "w", "B": "s", "D": "a", "C": "d"}
_MOVES = {"w": (0, 1), "s": (0, -1), "a": (1, 1), "d": (1, -1), "e": (2, 1), "c": (2, -1)}
_GRIPS = {"g": True, "o": False}
_VERDICTS = {"y": Verdict.SUCCESS, "n": Verdict.FAILURE, "r": Verdict.RERECORD, "q": Verdict.STOP}
_KEY = re.compile(r"\x1b[\[O][0-9;]*(.)|(.)", re.DOTALL)


class Keyboard:
    """The keys typed in this process's terminal, so it needs no display and works over SSH.

    A terminal reports no releases: each press or auto-repeat moves for one step, and taking over is a toggle.
    """

    ENDING_KEYS = "y success, n failure, r re-record, q stop"
    help = f"Keys: w/s ahead/back, a/d left/right, e/c up/down, g grip, o open, space take over/back; {ENDING_KEYS}."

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
            elif key in _VERDICTS:
                intent.judge(_VERDICTS[key])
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


_EVENT = struct.Struct("IhBB")  # Linux's js_event: time, value, type, number
_BUTTON, _AXIS, _INITIAL = 0x01, 0x02, 0x80
_DEAD_ZONE = 0.15
# As Linux numbers an Xbox pad.
_STICKS = (1, 0, 4)  # for x, y and z; each reads negative toward ahead, left and up
_TRIGGERS = {5: True, 2: False}
_TAKE_OVER = 5
_BUTTONS = {3: Verdict.SUCCESS, 0: Verdict.FAILURE, 2: Verdict.RERECORD, 7: Verdict.STOP}


class Gamepad:
    """A pad with the Xbox layout, through Linux's joystick device, which needs no display either."""

    help = (
        "Gamepad: hold RB to take over; left stick moves, right stick up/down, RT grip, LT open; "
        "Y success, A failure, X re-record, Start stop."
    )

    def __init__(self, device: str) -> None:
        self._device = device
        self._axes: dict[int, float] = {}
        self._held = False
        try:
            self._file = os.fdopen(os.open(device, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)
        except OSError as error:
            raise RobotError(
                f"Cannot open the gamepad {device}: {error.strerror}. Plug it in, or set teleop.device to its "
                "/dev/input/js* file; reading that may need the group 'input'."
            ) from error

    def update(self, intent: Intent) -> None:
        for _, value, kind, number in _EVENT.iter_unpack(self._read()):
            if kind & ~_INITIAL == _AXIS:
                self._axes[number] = value / 32767
                if kind == _AXIS and number in _TRIGGERS and value > 0:
                    intent.grip = _TRIGGERS[number]
            elif number == _TAKE_OVER:
                self._held = bool(value)
            elif kind == _BUTTON and value and number in _BUTTONS:
                intent.judge(_BUTTONS[number])
        sticks = -np.array([self._axes.get(axis, 0.0) for axis in _STICKS])
        intent.move = np.sign(sticks) * ((np.abs(sticks) - _DEAD_ZONE) / (1 - _DEAD_ZONE)).clip(0, 1)
        intent.engaged = self._held

    def close(self) -> None:
        self._file.close()

    def _read(self) -> bytes:
        events = b""
        with contextlib.suppress(OSError):
            events = self._file.read(1024 * _EVENT.size)
            if events is None:
                return b""
        if not events or len(events) % _EVENT.size:
            raise RobotError(f"Lost the gamepad {self._device}. Check its cable or battery.")
        return events
