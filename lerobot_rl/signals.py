"""Stopping at a safe point when a signal comes, and knowing afterwards that one did."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

_received: list[int] = []
_signalled: set["StopRequest"] = set()  # those whose `with` is still running


class StopRequest:
    """Within `with`, a first signal only makes this true, and a second raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        self._requested = self._at_once = False
        self._previous: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self._requested

    def set(self) -> None:
        self._requested = True

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # to which Python gives all signals
            return self
        # A hang-up stays ignored under nohup.
        handled = [n for n in _SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._handle) for number in handled}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        _signalled.discard(self)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For long work that has nothing to lose: even a first signal raises."""
        self._at_once = True
        try:
            yield
        finally:
            self._at_once = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        _received.append(number)
        _signalled.add(self)
        urgent, self._requested = self._requested or self._at_once, True
        if urgent:
            raise KeyboardInterrupt


def stop_requested() -> bool:
    """Whether a signal has come to a `StopRequest`, whose owner is now on its way out."""
    return bool(_signalled)


def received() -> int:
    """How many signals have come since the last `carry_on`, to a `StopRequest` or under `watch`."""
    return len(_received)


def carry_on() -> None:
    """Forget the signals that the program has outlived."""
    if not stop_requested():
        _received.clear()


def watch() -> None:
    """Count signals. Those that nobody handles then raise as Ctrl-C does, so that cleaning up happens."""
    if threading.current_thread() is not threading.main_thread():
        return
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        is_ours = getattr(handler, "__module__", None) == __name__
        if handler in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, _interrupt)
        elif callable(handler) and not is_ours:  # such as the one that TorchRL's memmap storage installs
            signal.signal(number, _counting(handler))


def _counting(handler: Callable[[int, FrameType | None], Any]) -> Callable[[int, FrameType | None], None]:
    def count(number: int, frame: FrameType | None) -> None:
        before = len(_received)
        try:
            handler(number, frame)
        finally:
            if len(_received) == before:  # else it has passed the signal on to one of ours
                _received.append(number)

    return count


def _interrupt(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    raise KeyboardInterrupt
