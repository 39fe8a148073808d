"""Frames from a camera device or a video file, decoded by ffmpeg, each with the time at which it was taken."""

import contextlib
import dataclasses
import fcntl
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import imageio_ffmpeg
from PIL import Image

from lerobot_rl.errors import RobotError

_CONTAINERS = "mov,matroska,avi"  # no playlists, which could name other files or addresses
_USUAL_SIZE = 480, 640
_TIMESTAMP = "{pts}*{tb}"  # exact, whereas {t} has six digits, which after 28 hours are whole seconds
_DRIFT = 1e-3  # the most by which a camera's clock runs slower than ours; a crystal is off by a tenth of that


@dataclasses.dataclass(frozen=True)
class Mode:
    """What to ask of a camera device. A video file plays as it is."""

    size: tuple[int, int] | None = None
    """Height and width. By default 480×640, or the nearest that the camera has."""
    fps: float = 30
    format: str | None = None
    """As ffmpeg names it. By default MJPEG if the camera has it, since two raw streams can fill a USB 2 bus."""


class Capture:
    """A `FrameSource` for a camera device, or a video file played in a loop at its own rate.

    A device is its path or number; on macOS, its name.
    """

    on_demand = False

    def __init__(self, source: str | int, mode: Mode) -> None:
        reader, self._size = _reader(str(source), mode)
        self._is_file = "-stream_loop" in reader
        self._soonest = math.inf  # the least by which a frame's arrival has followed its timestamp
        self._arrived = time.monotonic()  # the last frame
        times, their_end = os.pipe()
        self._times = os.fdopen(times)
        writer = ["-an", "-fps_mode", "passthrough", "-threads", "1", "-pix_fmt", "rgb24", "-c:v", "ppm"]
        writer += ["-stats_enc_pre", f"pipe:{their_end}", "-stats_enc_pre_fmt", _TIMESTAMP, "-f", "image2pipe", "-"]
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        # In its own session, so that Ctrl-C reaches us and not the camera.
        self._process = subprocess.Popen(
            [imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", "-threads", "1", *reader, *writer],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._messages,
            pass_fds=[their_end],
            start_new_session=True,
        )
        os.close(their_end)
        with contextlib.suppress(AttributeError, OSError):  # on Linux, a frame then crosses in one piece, not fifteen
            fcntl.fcntl(self._process.stdout, fcntl.F_SETPIPE_SZ, 1 << 20)  # type: ignore[arg-type]

    def grab(self) -> tuple[Image.Image, float]:
        stream = self._process.stdout
        assert stream
        header = b"".join(stream.readline() for _ in range(3)).split()
        if len(header) == 4:
            width, height = int(header[1]), int(header[2])
            if self._size not in (None, (height, width)):
                raise RobotError(f"It gives frames of {[height, width]}, having none of the size that was asked for.")
            if len(pixels := stream.read(3 * width * height)) == 3 * width * height:
                return Image.frombytes("RGB", (width, height), pixels), self._taken()
        with stream, self._messages, self._times:
            self._process.wait()
            self._messages.seek(0)
            reason = self._messages.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise RobotError(f"{reason or 'The stream ended.'} Is it unplugged, in use, or not a video?")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _taken(self) -> float:
        """The frame that came soonest after its timestamp counts as fresh. One that took longer has been in a queue."""
        timestamp = float(math.prod(map(Fraction, self._times.readline().split("*"))))
        now = time.monotonic()
        delay = now - timestamp
        if self._is_file and self._soonest < math.inf:  # a file's last frames come early, as its decoder is emptied
            delay = max(delay, self._soonest)
        self._soonest = min(self._soonest + _DRIFT * (now - self._arrived), delay)
        self._arrived = now
        return min(timestamp + self._soonest, now)


def _reader(source: str, mode: Mode) -> tuple[list[str], tuple[int, int] | None]:
    """ffmpeg's options for the input, and the size that its frames must then have, if any."""
    path = Path(f"/dev/video{source}" if source.isdigit() else source).expanduser()
    height, width = mode.size or _USUAL_SIZE
    asked = ["-framerate", f"{mode.fps:g}", "-video_size", f"{width}x{height}"]
    if sys.platform == "darwin" and not path.is_file():
        _check_names_one(source)
        asked += ["-pixel_format", mode.format] if mode.format else []
        return ["-f", "avfoundation", *asked, "-i", f"{source}:none"], mode.size
    if path.is_char_device():
        device = str(path.absolute())
        if chosen := mode.format or ("mjpeg" if _offers_mjpeg(device, f"{width}x{height}") else None):
            asked += ["-input_format", chosen]
        return ["-f", "v4l2", *asked, "-i", device], mode.size
    if path.is_file():
        return ["-re", "-stream_loop", "-1", "-format_whitelist", _CONTAINERS, "-i", f"file:{path}"], None
    raise RobotError(f"There is no camera or video file at {path}. On Linux, cameras are /dev/video*.")


def _check_names_one(source: str) -> None:
    """OpenCV and FFmpeg number a Mac's cameras differently. FFmpeg opens the first whose name starts with `source`."""
    listing = _listing("-f", "avfoundation", "-list_devices", "true", "-i", "").partition("audio devices")[0]
    names = [name for name in re.findall(r"\] \[\d+\] (.+)", listing) if not name.startswith("Capture screen")]
    known = f"They are: {', '.join(map(repr, names))}." if names else "System Information lists them."
    if source[:1].isdigit() or ":" in source or source.startswith(("/", "Capture screen")):
        raise RobotError(f"On macOS, choose a camera by its name: a number may be another's, or a screen. {known}")
    matching = [name for name in names if name.startswith(source)]
    if names and (matching[:1] != [source] or matching.count(source) > 1):
        raise RobotError(f"'{source}' does not tell one camera from the others. {known}")


def _listing(*arguments: str) -> str:
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-hide_banner", *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace").stderr


def _offers_mjpeg(device: str, size: str) -> bool:
    listing = _listing("-f", "v4l2", "-list_formats", "all", "-i", device)
    return bool(re.search(rf"\bmjpeg\b.*(\b{size}\b|\{{)", listing))  # a brace starts a range of sizes
