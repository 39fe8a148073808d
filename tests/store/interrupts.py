"""Run code in the middle of the replay engine's, as a signal handler or another thread would."""

import contextlib
import sys


@contextlib.contextmanager
def interrupted(nth, handler):
    """Call `handler` at the nth place where Python could deliver a signal. Yields a list that says if it was called."""
    calls, countdown = [], nth

    def profile(frame, event, _):
        nonlocal countdown
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(
            ("lerobot_rl.replay", "lerobot_rl.store")
        ):
            countdown -= 1
            if countdown == -1:
                calls.append(nth)
                handler()

    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(None)
