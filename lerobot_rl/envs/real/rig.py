"""A robot with its cameras, which envs take turns at: opening them, and the three ways of letting go."""

import contextlib
import logging
import time
import weakref
from collections.abc import Hashable, Iterator

from lerobot_rl import signals
from lerobot_rl.errors import ConfigError, RobotError
from lerobot_rl.robots import motions
from lerobot_rl.robots.cameras import CameraError, CameraGroup
from lerobot_rl.robots.emulator_client import EmulatorClient, SharedClock
from lerobot_rl.robots.inputs import InputError
from lerobot_rl.robots.metronome import Clock
from lerobot_rl.robots.protocol import LimitedRobot

log = logging.getLogger(__name__)

_FADE, _FADE_AT_REST = 3.0, 0.5  # seconds
_NOT_THE_ROBOTS = CameraError, InputError, motions.Blocked

_holders: "weakref.WeakValueDictionary[Hashable, Rig]" = weakref.WeakValueDictionary()
"""The rig that has each device. A run may make two envs for one robot, to collect and to evaluate."""


class Rig:
    """While it `is_connected`, `emulators` has one for each of the robot's ports that is not a real one."""

    def __init__(self, robot: LimitedRobot, cameras: CameraGroup) -> None:
        self.robot, self.cameras = robot, cameras
        self.is_connected = False
        self.emulators: list[EmulatorClient] = []

    def connect(self, *, hold: bool) -> None:
        """With `hold`, a robot that is taken from another rig does not drop in between."""
        robot = self.robot
        for device in robot.devices:
            if other := _holders.get(device):  # an arm that only the other has must not be left holding
                other.disconnect(hold=hold and set(other.robot.devices) <= set(robot.devices), fade=_FADE)
        self.emulators = [client for port in robot.ports.values() if (client := EmulatorClient.at(port))]
        robot.clock = self._clock()
        robot.connect()
        self.is_connected = True
        _holders.update(dict.fromkeys(robot.devices, self))
        self.cameras.start(robot.ports)

    def finish(self) -> None:
        """The normal end. If the way to rest is blocked or interrupted, the robot is let down where it is."""
        try:
            with self.guarded():
                for pose in self.robot.way_to_rest():
                    motions.glide(self.robot, pose.copy, "its rest pose")
                motions.settle(self.robot)
        except RobotError as error:
            log.warning("The %s did not reach its rest pose. %s", self.robot.noun, error)
        self.disconnect(fade=_FADE if signals.received() else _FADE_AT_REST)

    def abandon(self) -> None:
        """Stop, and let the robot down where it is."""
        self.disconnect(fade=_FADE)

    def disconnect(self, *, hold: bool = False, fade: float = 0.0) -> None:
        """Unless `hold`, the torque goes over `fade` seconds or, after a second signal, at once."""
        robot, was_connected, emulators = self.robot, self.is_connected, self.emulators
        self.is_connected, self.emulators = False, []
        with contextlib.ExitStack() as stack:  # each is closed whatever the others do, and the robot first
            stack.callback(self.cameras.stop)
            for emulator in emulators:
                stack.callback(emulator.close)
            if was_connected:
                stack.callback(robot.disconnect, hold=hold)
            if robot.powered and fade and not hold and signals.received() < 2:
                try:
                    robot.let_down(fade)
                except RobotError as error:  # which must not hide whatever ended the run
                    log.warning("The torque of the %s was cut. %s", robot.noun, error)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever is raised within leaves the robot without torque: by degrees if it is sound, and else at once."""
        try:
            yield
        except BaseException as error:
            robot, was_connected = self.robot, self.is_connected
            is_faulty = isinstance(error, RobotError) and not isinstance(error, _NOT_THE_ROBOTS)
            if was_connected and (is_faulty or not robot.powered):  # another rig may have left it holding
                robot.release()
            self.abandon()
            if was_connected and robot.warning:
                error.add_note(robot.warning)
            raise

    def _clock(self) -> Clock:
        in_lockstep = [emulator for emulator in self.emulators if emulator.lockstep]
        if not in_lockstep:
            return time
        if len(in_lockstep) < len(self.robot.ports):
            raise ConfigError("Two arms share one clock, so both or neither must be an emulator in lockstep.")
        return SharedClock(in_lockstep)
