"""A thread that acts when the control loop has gone quiet."""

import atexit
import math
import threading
import time
from collections.abc import Callable

_GLANCES = 10  # in each wait


class Watchdog:
    """Between `start` and `stop`, calls `act` again and again while it has not been fed for `seconds`.

    It also does so when the program exits, since its thread does not outlive that.
    """

    def __init__(self, act: Callable[[], None], seconds: float) -> None:
        self._act, self._seconds = act, seconds
        self._stopped = threading.Event()
        self.feed()

    def start(self) -> None:
        self.feed()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, args=[self._stopped], name="lerobot_rl-watchdog", daemon=True).start()
        atexit.register(self._expire)

    def feed(self) -> None:
        self._fed_at = time.monotonic()

    def is_overdue(self) -> bool:
        return time.monotonic() - self._fed_at > self._seconds

    def stop(self) -> None:
        self._stopped.set()
        atexit.unregister(self._expire)

    def _expire(self) -> None:
        self._fed_at = -math.inf
        self._act()

    def _watch(self, stopped: threading.Event) -> None:
        while not stopped.wait(self._seconds / _GLANCES):
            if self.is_overdue():
                self._act()
