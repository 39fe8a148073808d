"""What every teleoperator for a person shares: engaging, the outcomes, and the pause between an arm's episodes."""

import time
from collections.abc import Callable
from typing import Annotated, Protocol

import numpy as np

from lerobot_rl import signals
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.teleop.operator_ui import Driver, OperatorUI
from lerobot_rl.errors import check_flag, check_number
from lerobot_rl.robots.inputs import Intent, OutcomeKey

Grace = Annotated[float, "seconds after an episode in which it can still be judged or discarded"]
GRACE = 2.0


class Device(Protocol):
    help: str
    judging_help: str
    ready_key: str

    def update(self, intent: Intent) -> None: ...

    def close(self) -> None: ...


class Person:
    """On an arm it is the `Operator` too, and nothing starts before their key.

    Args:
        drive: Be in control from start to end, as for demonstrations.
        grace: Seconds after an episode in which it can still be judged or discarded.

    Attributes:
        panel: What keeps them informed. The console puts its own here, before the env is made.
        stopping: Whether the run is to stop after the episode of the last outcome.
    """

    def __init__(self, device: Device, usage: str, drive: bool, grace: float) -> None:
        self._device, self._usage = device, usage
        self.drive, self._grace = check_flag("drive", drive), check_number("grace", grace, least=0)
        self.leading = self.stopping = False
        self._robot: RobotEnv | None = None
        self._intent = Intent()
        self._has_begun = self._is_judging = self._is_asked = False
        self.ui = OperatorUI()

    def begin(self) -> None:
        self._listen()
        self.wait_while_held()  # on a robot too, since a pause may have come after the last wait of its reset
        self.leading = False
        self.stopping = self._intent.stop or signals.stop_requested()
        self._intent = Intent()  # nothing that was pressed is meant for this episode
        if self.stopping:
            self.ui.settle(stopping=True)
            return
        if self._usage and not self._has_begun:
            self.ui.say(self._usage if self.ui.may_drive else self._device.judging_help)
        self._has_begun = True
        self.ui.begin(self._first_driver())

    def allow_driving(self, allowed: bool) -> None:
        self.ui.may_drive = allowed

    def wait_for_start(self) -> bool:
        """Before the reset of hardware that is not our arm, which waits within its own. False if they left instead."""
        if self._robot:
            return True
        self.invite(None, powering=False)
        self._wait(lambda: self.is_ready() and not self.holds())
        has_left, self._intent.stop = self._intent.stop or signals.stop_requested(), False
        if has_left:
            self.ui.settle(stopping=True)
        return not has_left

    def expect_outcome_key(self) -> None:
        """The episode has ended, and nothing but this person can say how it went."""
        self._is_asked = True

    def outcome_key(self, ended: bool) -> OutcomeKey | None:
        intent, self.leading = self._intent, False
        self._is_judging = True
        self._listen()
        self.wait_while_held()
        if (ended or intent.outcome_key) and not intent.stop:
            self.ui.end()
            self._wait_for_last_word()
        outcome_key, intent.outcome_key, self.stopping = intent.outcome_key, None, intent.stop
        self._is_judging = self._is_asked = False
        if ended or outcome_key or self.stopping:
            self.ui.settle(stopping=self.stopping)
        intent.stop = False
        return outcome_key or (OutcomeKey.STOP if self.stopping else None)

    def invite(self, seconds: float | None, powering: bool) -> None:
        self._listen()
        self._intent.ready = False  # a key that was pressed before they were asked starts nothing
        self.ui.invite(seconds, self._device.ready_key, judging=self._is_judging, powering=powering)

    def is_undecided(self) -> bool:
        return self._intent.outcome_key is None

    def owes_outcome_key(self) -> bool:
        return self._is_asked and self.is_undecided() and not self._intent.ready

    def holds(self) -> bool:
        return self.ui.holds()

    def wait_while_held(self) -> None:
        """Nothing moves, and no step is taken."""
        if not self.holds():
            return
        if self._robot:
            self._robot.wait_while_held()
            return
        self._wait(lambda: not self.holds())
        self.ui.resume()

    def starting_pose(self) -> np.ndarray | None:
        return None

    def steer(self) -> np.ndarray | None:
        return None

    def is_ready(self) -> bool:
        return self._intent.ready

    def is_leaving(self) -> bool:
        self._listen()
        return self._intent.stop

    def close(self) -> None:
        self._device.close()

    def _first_driver(self) -> Driver:
        return Driver.YOU if self.drive else Driver.POLICY

    def _listen(self) -> None:
        self._device.update(self._intent)
        self.ui.update(self._intent)
        if self._is_judging and self._intent.outcome_key:
            self.ui.judge(self._intent.outcome_key)

    def _in_control(self) -> bool:
        self._listen()
        in_control = self.drive or self._intent.engaged
        self.ui.hand_to(Driver.YOU if in_control else Driver.POLICY)
        return in_control

    def _wait_for_last_word(self) -> None:
        """Keys that come in this gap are meant for the episode that has ended, and never for the next."""
        self._intent.ready = False
        if self.owes_outcome_key():
            self.ui.ask(self._device.judging_help, self._device.ready_key)
        if self._robot:
            self._robot.review(self._grace)
            return
        self._wait(lambda: not self.owes_outcome_key())
        if self.is_undecided():
            self._linger(lambda: not self.is_undecided())
        if not self.is_undecided():
            self._linger(lambda: False)

    def _linger(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._grace
        self._wait(lambda: is_done() or self.is_ready() or time.monotonic() >= deadline)

    def _wait(self, is_done: Callable[[], bool]) -> None:
        while not (self.is_leaving() or signals.stop_requested() or is_done()):
            time.sleep(0.02)
