"""An arm with its cameras, which envs take turns at: opening them, and the three ways of letting go."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterator

from lerobot_rl import signals
from lerobot_rl.errors import RobotError
from lerobot_rl.robots import motions
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.cameras import CameraError, CameraGroup
from lerobot_rl.robots.emulator_client import EmulatorClient
from lerobot_rl.robots.inputs import InputError

log = logging.getLogger(__name__)

_FADE, _FADE_AT_REST = 3.0, 0.5  # seconds
_NOT_THE_ARMS = CameraError, InputError, motions.Blocked

_holders: "weakref.WeakValueDictionary[str, Rig]" = weakref.WeakValueDictionary()
"""The rig that has each port. A run may make two envs for one arm, to collect and to evaluate."""


class Rig:
    """`arm` is None unless it is connected. So is `emulator`, and also if the port is a real one."""

    def __init__(self, port: str, open_arm: Callable[..., Arm], cameras: CameraGroup) -> None:
        self._port, self._open_arm, self.cameras = port, open_arm, cameras
        self.arm: Arm | None = None
        self.emulator: EmulatorClient | None = None

    def connect(self, *, hold: bool) -> Arm:
        """With `hold`, an arm that is taken from another rig does not drop in between."""
        device = os.path.realpath(self._port)
        if other := _holders.get(device):
            other.disconnect(hold=hold, fade=_FADE)
        self.emulator = EmulatorClient.at(self._port)
        self.arm = self._open_arm(clock=self.emulator if self.emulator and self.emulator.lockstep else time)
        _holders[device] = self
        self.cameras.start(self._port)
        return self.arm

    def finish(self, go_to_rest: Callable[[Arm], None]) -> None:
        """The normal end. If the way to rest is blocked or interrupted, the arm is let down where it is."""
        assert self.arm
        try:
            with self.guarded():
                go_to_rest(self.arm)
        except RobotError as error:
            log.warning("The arm did not reach its rest pose. %s", error)
        self.disconnect(fade=_FADE if signals.received() else _FADE_AT_REST)

    def abandon(self) -> None:
        """Stop, and let the arm down where it is."""
        self.disconnect(fade=_FADE)

    def disconnect(self, *, hold: bool = False, fade: float = 0.0) -> None:
        """Unless `hold`, the torque goes over `fade` seconds or, after a second signal, at once."""
        arm, emulator, self.arm, self.emulator = self.arm, self.emulator, None, None
        with contextlib.ExitStack() as stack:  # each is closed whatever the others do, and the arm first
            stack.callback(self.cameras.stop)
            if emulator:
                stack.callback(emulator.close)
            if arm:
                stack.callback(arm.close, hold=hold)
            if arm and arm.powered and fade and not hold and signals.received() < 2:
                try:
                    motions.fade(arm, fade)
                except RobotError as error:  # which must not hide whatever ended the run
                    log.warning("The arm's torque was cut. %s", error)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever is raised within leaves the arm without torque: by degrees if it is sound, and else at once."""
        try:
            yield
        except BaseException as error:
            arm = self.arm
            is_faulty = isinstance(error, RobotError) and not isinstance(error, _NOT_THE_ARMS)
            if arm and (is_faulty or not arm.powered):  # another rig may have left it holding
                arm.release()
            self.abandon()
            if arm and arm.warning:
                error.add_note(arm.warning)
            raise
