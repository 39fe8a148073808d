"""What every teleoperator for a person shares: engaging, the verdicts, and the pause between an arm's episodes."""

import sys
import time
from typing import Annotated, Protocol

import numpy as np

from lerobot_rl.envs.real.env import RobotEnv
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
        stopping: Whether the run is to stop after the episode of the last verdict.
    """

    def __init__(self, device: Device, usage: str, drive: bool, grace: float) -> None:
        self._device, self._usage = device, usage
        self.drive, self._grace = check_flag("drive", drive), check_number("grace", grace, least=0)
        self.leading = self.stopping = False
        self._robot: RobotEnv | None = None
        self._intent = Intent()
        self._episodes = 0
        self._judging = False

    def begin(self) -> None:
        self._device.update(self._intent)
        self._intent = Intent(stop=self._intent.stop)  # nothing else that was pressed is meant for this episode
        self.leading = False
        self._episodes += 1
        if self._episodes == 1:
            _say(self._usage)
        _say(f"Take {self._episodes}: go.")

    def verdict(self, ended: bool) -> Verdict | None:
        intent, self.leading = self._intent, False
        self._device.update(intent)
        if (ended or intent.verdict) and not intent.stop:
            self._wait_for_last_word(0.0 if intent.verdict else self._grace)
        verdict, intent.verdict, self.stopping = intent.verdict, None, intent.stop
        intent.stop &= verdict is Verdict.RERECORD  # a discarded episode cannot tell everyone of it
        return verdict or (Verdict.STOP if self.stopping else None)

    def invite(self, seconds: float | None) -> None:
        key = self._device.ready_key
        until = f"then press {key}" if seconds is None else f"within {seconds:g} s ({key} goes on sooner)"
        judging = " You can still judge or re-record the last take." if self._judging else ""
        _say(f"Put the scene back, {until}.{judging}")

    def starting_pose(self) -> np.ndarray | None:
        return None

    def steer(self) -> np.ndarray | None:
        return None

    def is_ready(self) -> bool:
        return self._intent.ready

    def is_leaving(self) -> bool:
        self._device.update(self._intent)
        return self._intent.stop

    def close(self) -> None:
        self._device.close()

    def _in_control(self) -> bool:
        self._device.update(self._intent)
        return self.drive or self._intent.engaged

    def _wait_for_last_word(self, grace: float) -> None:
        intent = self._intent
        if self._robot:
            intent.ready, self._judging = False, True
            self._robot.pause_early(grace)
            self._judging = False
            return
        deadline = time.monotonic() + grace
        while not (intent.verdict or intent.stop) and time.monotonic() < deadline:
            time.sleep(0.02)
            self._device.update(intent)


def _say(text: str) -> None:
    print(f"\r{text}", file=sys.stderr)
