"""Keeping an operator informed: who is in control, which outcome was taken, and what comes next."""

import enum
import sys
from collections.abc import Mapping

import numpy as np
from tqdm import tqdm

from lerobot_rl.robots.inputs import Intent, OutcomeKey


class Driver(enum.StrEnum):
    POLICY = "policy"
    YOU = "you"
    SCRIPTED = "scripted"


_IN_CONTROL = {
    Driver.POLICY: "The policy is in control.",
    Driver.YOU: "You are in control.",
    Driver.SCRIPTED: "The scripted operator is in control.",
}
_TAKEN = {
    OutcomeKey.SUCCESS: "is a success",
    OutcomeKey.FAILURE: "is a failure",
    OutcomeKey.RERECORD: "is discarded, and will be recorded again",
}


class OperatorUI:
    """Writes to the terminal. The console's UI also shows everything on its page, and has controls.

    Attributes:
        driver: Who is in control, or None between episodes.
        outcome: The operator's latest word on the take that is under way.
        may_drive: False while they only judge, as in an evaluation.
    """

    has_controls = False

    def __init__(self) -> None:
        self.driver: Driver | None = None
        self.outcome_key: OutcomeKey | None = None
        self.may_drive = True
        self._take = 0

    def update(self, intent: Intent) -> None:
        """Add what has been asked through the UI's own controls. It never waits."""

    def holds(self) -> bool:
        """Whether nothing is to move for now, as in a pause or a countdown."""
        return False

    def resume(self) -> None:
        """An env that is not our arm has been held, and goes on."""

    def begin(self, driver: Driver) -> None:
        self._take += 1
        self.driver, self.outcome_key = driver, None
        self.say(f"Take {self._take}: go. {_IN_CONTROL[driver]}")

    def hand_to(self, driver: Driver) -> None:
        if self.driver not in (None, driver):
            self.driver = driver
            self.say(_IN_CONTROL[driver])

    def judge(self, outcome_key: OutcomeKey) -> None:
        if outcome_key is not self.outcome_key:
            self.outcome_key = outcome_key
            self.say(f"That take {_TAKEN[outcome_key]}.")

    def end(self) -> None:
        """The take has had its last step, though it can still be judged."""
        self.driver = None

    def ask(self, keys: str, skip: str) -> None:
        self.say(f"Was that take a success? {keys} {skip} leaves it unjudged.".replace("  ", " "))

    def invite(self, seconds: float | None, key: str, *, judging: bool, powering: bool) -> None:
        until = f"then press {key}" if seconds is None else f"within {seconds:g} s ({key} goes on sooner)"
        offer = " You can still judge or re-record the last take." if judging else ""
        if powering:
            self.say(f"Set the scene and stand clear, {until}. The arm is then powered, and moves.")
        else:
            self.say(f"Put the scene back, {until}.{offer}")

    def show_scene(self, note: str | None, overlays: Mapping[str, np.ndarray], *, pause: bool = True) -> None:
        """Each camera's uint8 `[H, W, 3]` frame, laid over what it should show. A `note` of None ends that.

        With `pause`, nothing is to move until the operator has answered. A terminal shows no pictures.
        """

    def settle(self, *, stopping: bool) -> None:
        """The take, if there is one, is handed over with its outcome."""
        self.driver = None
        if stopping:
            self.say("Stopping.")

    def say(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr)
