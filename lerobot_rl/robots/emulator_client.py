"""The host's side of what an emulator offers beside its servos: cameras, and the scripted work of a bystander.

It is reached through a Unix socket that is named after the port, in a folder that only this user can enter.
"""

import functools
import json
import os
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from lerobot_rl.errors import RobotError

_PATIENCE = 60.0  # seconds; the first frame has to start OpenGL


def socket_path(port: str) -> Path:
    # Not TMPDIR, which may differ between two terminals, or be too long for a socket's name.
    return Path(f"/tmp/lerobot_rl-{os.getuid()}", os.path.realpath(Path(port).expanduser()).replace("/", "-")[-60:])


def is_private(folder: Path) -> bool:
    return folder.is_dir() and folder.lstat().st_uid == os.getuid() and not folder.lstat().st_mode & 0o077


class EmulatorClient:
    """A request is a line of JSON. So is its answer, which `size` bytes of pixels may follow.

    The scripted hand holds the arm from a first pose until this client closes. With an emulator in lockstep, the client
    is the `Clock` by which the emulator's time passes.
    """

    def __init__(self, port: str, connection: socket.socket) -> None:
        self._port, self._connection = port, connection
        self._stream = connection.makefile("rb")
        self._asked, self._slept = 0, 0.0

    @classmethod
    def at(cls, port: str) -> Self | None:
        """None unless an emulator serves this port."""
        if not is_private((path := socket_path(port)).parent):
            return None
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_PATIENCE)
        if connection.connect_ex(str(path)):
            connection.close()
            return None
        return cls(port, connection)

    def ask(self, request: str, **arguments: Any) -> dict[str, Any]:
        self._asked += 1
        try:
            self._connection.sendall(json.dumps({"request": request, **arguments}).encode() + b"\n")
            while self._asked:  # more than one, after a signal cut the last wait short
                answer = json.loads(self._stream.readline())
                answer["pixels"] = self._stream.read(answer.get("size", 0))
                self._asked -= 1
        except (OSError, ValueError) as error:
            raise RobotError(f"The emulator at {self._port} has stopped.") from error
        if "error" in answer:
            raise RobotError(answer["error"])
        return answer

    @functools.cached_property
    def lockstep(self) -> bool:
        return self.ask("clock")["lockstep"]

    def monotonic(self) -> float:
        return self._slept

    def sleep(self, seconds: float, /) -> None:
        self._slept += seconds
        self.ask("clock", seconds=seconds)

    def guide(self, poses: Iterable[np.ndarray]) -> Iterator[None]:
        """Put the limp arm in each pose, as a person would by hand, and yield while it is there."""
        for pose in poses:
            self.ask("pose", angles=pose.tolist())
            yield

    def sweep(self) -> Iterator[None]:
        """Take every joint from one end stop to the other, and back to zero."""
        low, high = np.array(self.ask("limits")["limits"]).T
        path = [np.zeros(len(low)), low, high, np.zeros(len(low))]
        return self.guide(pose for leg in range(3) for pose in np.linspace(path[leg], path[leg + 1], 8))

    def lay_down(self) -> None:
        """Fold the arm, if it is one that would fall."""
        if rest := self.ask("limits")["rest"]:
            self.ask("pose", angles=rest)

    def close(self) -> None:
        self._stream.close()
        self._connection.close()


class SharedClock:
    """The time of emulators in lockstep, which passes in all of them alike."""

    def __init__(self, emulators: Sequence[EmulatorClient]) -> None:
        self._emulators = emulators

    def monotonic(self) -> float:
        return self._emulators[0].monotonic()

    def sleep(self, seconds: float, /) -> None:
        for emulator in self._emulators:
            emulator.sleep(seconds)


class EmulatedCapture:
    """One of an emulator's cameras, as a `FrameSource`. In lockstep it gives a frame whenever it is asked for one."""

    def __init__(self, port: str, camera: str, fps: float = 30) -> None:
        if (emulator := EmulatorClient.at(port)) is None:
            raise RobotError(f"The camera '{camera}' is set to 'emulator', but no emulator serves {port}.")
        self.on_demand = emulator.lockstep
        self._emulator, self._camera, self._period = emulator, camera, 0 if self.on_demand else 1 / fps
        self._due = 0.0
        self._closed = threading.Event()

    def grab(self) -> tuple[Image.Image, float]:
        try:
            if self._closed.wait(max(0, self._due - time.monotonic())):
                raise RobotError("It is closed.")
            self._due = time.monotonic() + self._period
            answer = self._emulator.ask("frame", camera=self._camera)
        except RobotError:
            self._emulator.close()
            raise
        return Image.frombytes("RGB", (answer["width"], answer["height"]), answer["pixels"]), time.monotonic()

    def close(self) -> None:
        self._closed.set()
        if self.on_demand:  # no thread is left to notice
            self._emulator.close()
