"""Serial ports: listing them, opening one with an error that says what to do, and waiting on it."""

import errno
import os
import select
import sys
import termios
from pathlib import Path

import serial
from serial.tools import list_ports

from lerobot_rl.errors import RobotError, check_count

_IN_USE = "another program is using it. Close that program."
_CAUSES = {
    errno.ENOENT: "there is no such port. Check the USB cable; `lerobot-rl scan` lists the ports.",
    errno.EACCES: "permission denied. On Linux, run `sudo usermod -aG dialout $USER` and log in again.",
    errno.EBUSY: _IN_USE,
    errno.EAGAIN: _IN_USE,
}


def usb_ports() -> dict[str, str]:
    """The description of each USB serial adapter, by its path."""
    return {port.device: port.description for port in sorted(list_ports.comports()) if port.vid is not None}


def _settable(device: str, baud_rate: int) -> int:
    """On macOS a pseudo-terminal, such as the emulator's, refuses the high rates. Its rate means nothing anyway."""
    return 38_400 if sys.platform == "darwin" and os.path.realpath(device).startswith("/dev/ttys") else baud_rate


class Port:
    """A serial line, under a lock that only programs which ask for it respect. Waiting on it costs no CPU."""

    def __init__(self, path: str, baud_rate: int) -> None:
        self.path, self.baud_rate = path, check_count("baud_rate", baud_rate)
        try:
            device = str(Path(path).expanduser())
            self._serial = serial.Serial(device, _settable(device, baud_rate), write_timeout=1, exclusive=True)
        except (OSError, OverflowError, ValueError, termios.error) as error:
            other = f"it is not a serial port that runs at {baud_rate} baud ({error})."
            raise RobotError(f"Cannot open {path}: {_CAUSES.get(getattr(error, 'errno', 0), other)}") from error

    def send(self, data: bytes) -> None:
        """Drop whatever has arrived unasked, and write."""
        try:
            self._serial.reset_input_buffer()
            self._serial.write(data)
        except (OSError, termios.error) as error:
            raise self._lost() from error

    def receive(self, timeout: float) -> bytes:
        """What has arrived, as soon as anything has; nothing after `timeout` seconds."""
        try:
            if not select.select([self._serial], [], [], max(timeout, 0))[0]:
                return b""
            data = os.read(self._serial.fileno(), 4096)
        except OSError as error:
            raise self._lost() from error
        if not data:
            raise self._lost()
        return data

    def close(self) -> None:
        self._serial.close()

    def _lost(self) -> RobotError:
        return RobotError(f"Lost the connection to {self.path}. Check the USB cable.")
