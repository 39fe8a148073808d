"""Set-up steps in which somebody moves the limp arm by hand. On the emulator, a scripted hand does."""

import os
import select
import sys
import termios
from collections.abc import Iterable, Iterator

from lerobot_rl.errors import RobotError

_POLL = 0.02  # seconds


def until_enter(request: str, scripted: Iterable[None] | None = None, *, fresh: bool = False) -> Iterator[None]:
    """Ask, and then yield at a steady rate until Enter is pressed. With `fresh`, what was typed before is void."""
    if fresh and sys.stdin.isatty():
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(request, "Then press Enter.", sep="" if request.endswith("\n") else " ", flush=True)
    if scripted is not None:
        yield from scripted
        print("  (The emulator's scripted hand has done so.)", flush=True)
    while True:
        yield
        if select.select([sys.stdin], [], [], _POLL)[0]:
            key = os.read(sys.stdin.fileno(), 1)  # unbuffered, so that `select` sees the rest
            if key == b"\n":
                return
            if not key:
                raise RobotError("The input ended before Enter was pressed, so nothing was saved.")
