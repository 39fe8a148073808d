"""What every teleoperator for a person shares: engaging, the verdicts, and the pause between an arm's episodes."""

import time
from typing import Annotated, Protocol

import numpy as np

from lerobot_rl import signals
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.teleop.panel import Driver, Panel
from lerobot_rl.errors import check_flag, check_number
from lerobot_rl.robot.inputs import Intent, Verdict

Grace = Annotated[float, "seconds to wait for a verdict after the env has ended an episode"]


class Device(Protocol):
    help: str
    ready_key: str

    def update(self, intent: Intent) -> None: ...

    def close(self) -> None: ...


class Person:
    """On an arm it is the `Attendant` too, and an episode can be judged until the pause after it is over.

    Args:
        drive: Be in control from start to end, as for demonstrations.
        grace: Seconds to wait for a verdict after the env has ended an episode by itself.

    Attributes:
        panel: What keeps them informed. The console puts its own here, before the env is made.
        stopping: Whether the run is to stop after the episode of the last verdict.
    """

    def __init__(self, device: Device, usage: str, drive: bool, grace: float) -> None:
        self._device, self._usage = device, usage
        self.drive, self._grace = check_flag("drive", drive), check_number("grace", grace, least=0)
        self.leading = self.stopping = False
        self._robot: RobotEnv | None = None
        self._intent = Intent()
        self._has_begun = self._is_judging = False
        self.panel = Panel()

    def begin(self) -> None:
        self._listen()
        if not self._robot:  # an arm has waited within its reset
            self.wait_while_held()
        self._intent = Intent(stop=self._intent.stop)  # nothing else that was pressed is meant for this episode
        self.leading, self.stopping = False, self._intent.stop and self.panel.has_controls
        if self.stopping:
            self.panel.settle(stopping=True)
            return
        if self._usage and not self._has_begun:
            self.panel.say(self._usage)
        self._has_begun = True
        self.panel.begin(self._first_driver())

    def verdict(self, ended: bool) -> Verdict | None:
        intent, self.leading = self._intent, False
        self._is_judging = True
        self._listen()
        self.wait_while_held()
        if (ended or intent.verdict) and not intent.stop:
            self.panel.end()
            self._wait_for_last_word(0.0 if intent.verdict else self._grace)
        verdict, intent.verdict, self.stopping = intent.verdict, None, intent.stop
        self._is_judging = False
        if ended or verdict or self.stopping:
            self.panel.settle(stopping=self.stopping)
        intent.stop &= verdict is Verdict.RERECORD  # a discarded episode cannot tell everyone of it
        return verdict or (Verdict.STOP if self.stopping else None)

    def invite(self, seconds: float | None) -> None:
        self.panel.invite(seconds, self._device.ready_key, judging=self._is_judging)

    def holds(self) -> bool:
        return self.panel.holds()

    def wait_while_held(self) -> None:
        """Nothing moves, and no step is taken."""
        if not self.holds():
            return
        if self._robot:
            self._robot.wait_while_held()
            return
        while not (self.is_leaving() or signals.stop_requested()) and self.holds():
            time.sleep(0.02)
        self.panel.resume()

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
        self.panel.update(self._intent)
        if self._is_judging and self._intent.verdict:
            self.panel.judge(self._intent.verdict)

    def _in_control(self) -> bool:
        self._listen()
        in_control = self.drive or self._intent.engaged
        self.panel.hand_to(Driver.YOU if in_control else Driver.POLICY)
        return in_control

    def _wait_for_last_word(self, grace: float) -> None:
        intent = self._intent
        if self._robot:
            intent.ready = False
            self._robot.pause_early(grace)
            return
        deadline = time.monotonic() + grace
        while not (intent.verdict or intent.stop) and time.monotonic() < deadline:
            time.sleep(0.02)
            self._listen()
