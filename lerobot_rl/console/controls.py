"""What the open pages ask for. The server's thread tells, and the control loop takes; neither waits for the other."""

import collections
import math
import time
from typing import Any

import numpy as np

from lerobot_rl.errors import ConsoleError

SILENT = 0.1  # seconds without word from the page that drives, after which nothing moves until there is
GONE = 2.0  # and after which it takes a Start as well

BUTTONS = ("start", "pause", "stop", "success", "failure", "rerecord", "take", "give", "grip", "open")
_NOTICEABLE = 0.2  # seconds
_ANSWERED = ("start", "pause", "stop", "success", "failure", "rerecord")
_CLAIMS = ("take", "grip", "open")
_STILL = (0.0, 0.0, 0.0)


class Controls:
    """Any page may press a button. One page drives: the last whose keys or gamepad were used.

    Attributes:
        is_engaged: Whether that page is holding down something that takes over.
    """

    def __init__(self) -> None:
        self.presses: collections.deque[str] = collections.deque(maxlen=64)
        self.is_engaged = False
        self._driver: object = None
        self._heard_at = self._pressed_at = -math.inf
        self._held = self._tapped = _STILL

    def press(self, page: object, button: Any) -> None:
        if button not in BUTTONS:
            raise ConsoleError(f"There is no button {button!r:.40}.")
        if button in _CLAIMS or (button == "start" and self.silence() > SILENT):
            self._driver, self._heard_at = page, time.monotonic()
        if not self.presses:
            self._pressed_at = time.monotonic()
        self.presses.append(button)

    def unanswered(self) -> str | None:
        """The last button that the control loop has been too busy to take, as during a glide."""
        buttons = [button for button in self.presses.copy() if button in _ANSWERED]
        return buttons[-1] if buttons and time.monotonic() - self._pressed_at > _NOTICEABLE else None

    def steer(self, page: object, move: Any, is_engaged: bool) -> None:
        """A page that has the focus sends this all the time, with zeros while nothing is held."""
        is_move = isinstance(move, list) and len(move) == 3
        if not (is_move and all(isinstance(part, int | float) and -1 <= part <= 1 for part in move)):
            raise ConsoleError("A move is three numbers within ±1.")
        held = float(move[0]), float(move[1]), float(move[2])
        if page is self._driver or held != _STILL or self._driver is None:
            if held not in (self._held, _STILL):
                self._tapped = held
            self._driver, self._heard_at, self._held = page, time.monotonic(), held
            self.is_engaged = is_engaged

    def leave(self, page: object) -> None:
        """It has lost the focus or its gamepad, or has been closed."""
        if page is self._driver:
            self._driver, self._heard_at = None, -math.inf
            self._held = self._tapped = _STILL
            self.is_engaged = False
            self.presses.append("leave")

    def silence(self) -> float:
        """Seconds since the page that drives was heard."""
        return time.monotonic() - self._heard_at

    def take_move(self) -> np.ndarray | None:
        """What is held, or else a tap that was shorter than a step. None if nothing is."""
        tapped, self._tapped = self._tapped, _STILL
        move = tapped if self._held == _STILL else self._held
        return None if move == _STILL else np.array(move)
