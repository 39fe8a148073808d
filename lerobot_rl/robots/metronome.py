"""A fixed control rate, with an honest record of how well it was kept."""

import functools
import gc
import os
import sys
import time
from typing import Any, Protocol

from lerobot_rl.errors import check_number

_TOLERANCE = 0.1  # of a period


class Clock(Protocol):
    """The `time` module, or the time of an emulator in lockstep."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class Metronome:
    """Beats `fps` times a second without drifting. After a late beat it starts afresh, and never hurries to catch up.

    Attributes:
        steps, late_steps: Counted over its whole life. A late one ends over a tenth of a period after it was due.
    """

    def __init__(self, fps: float, clock: Clock = time) -> None:
        self.period = 1 / check_number("fps", fps, above=0)
        self.steps = self.late_steps = 0
        self.clock = clock
        _shorten_collections()
        self.start()

    def start(self) -> None:
        self._start = self._due = self._beat = self.clock.monotonic()
        self._late = False

    def resume(self) -> None:
        """After a pause that was meant, which timestamps show but which makes no step late."""
        self._due = self.clock.monotonic()

    def wait(self) -> None:
        self._due += self.period
        self.clock.sleep(max(0.0, self._due - self.clock.monotonic()))
        self._beat = self.clock.monotonic()
        self._late = self._beat - self._due > _TOLERANCE * self.period
        self.steps += 1
        if self._late:
            self.late_steps += 1
            self._due = self._beat

    def report(self) -> dict[str, Any]:
        """For an env's `info`: the measured seconds from the start to the last beat, and whether that was late."""
        return {"pace": {"timestamp": self._beat - self._start, "late": self._late}}


def give_way() -> None:
    """Have this thread wait for the control loop when the cores are busy. Only Linux has a priority for each thread."""
    if sys.platform == "linux":
        os.nice(5)


@functools.cache
def _shorten_collections() -> None:
    """A full garbage collection walks all that torch has imported, which takes several periods. Exempt it, once."""
    gc.collect()
    gc.freeze()
