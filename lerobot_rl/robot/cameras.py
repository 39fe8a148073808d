"""Cameras that are read, cropped and resized in the background, so that a control loop only picks up the result."""

import contextlib
import fcntl
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageDraw

from lerobot_rl.errors import ConfigError, LeRobotRLError, RobotError, check_count, check_number, suggestion
from lerobot_rl.frames.resize import check_size, resize_frames
from lerobot_rl.robot.emulator_client import EmulatedCapture

_STARTUP = 30.0  # seconds to wait for a first frame
_PREVIEW = 360  # pixels
_CONTAINERS = "mov,matroska,avi"  # no playlists, which could name other files or addresses


class FrameSource(Protocol):
    def grab(self) -> Image.Image:
        """Wait for the next frame."""

    def close(self) -> None:
        """Called from another thread, it makes `grab` raise."""


class Capture:
    """A camera device, by its number or path, or a video file played in a loop at its own rate. ffmpeg decodes both."""

    def __init__(self, source: str | int) -> None:
        path = Path(f"/dev/video{source}" if str(source).isdigit() else str(source)).expanduser()
        if sys.platform == "darwin" and str(source).isdigit():
            reader = ["-f", "avfoundation", "-framerate", "30", "-video_size", "640x480", "-i", f"{source}:none"]
        elif path.is_char_device():
            reader = ["-f", "v4l2", "-framerate", "30", "-video_size", "640x480", "-i", str(path.absolute())]
        elif path.is_file():
            reader = ["-re", "-stream_loop", "-1", "-format_whitelist", _CONTAINERS, "-i", f"file:{path}"]
        else:
            raise RobotError(f"There is no camera or video file at {path}. On Linux, cameras are /dev/video*.")
        writer = ["-an", "-fps_mode", "passthrough", "-threads", "1", "-pix_fmt", "rgb24", "-c:v", "ppm"]
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", "-threads", "1", *reader, *writer]
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        # In its own session, so that Ctrl-C reaches us and not the camera.
        self._process = subprocess.Popen(
            [*command, "-f", "image2pipe", "-"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._messages,
            start_new_session=True,
        )
        with contextlib.suppress(AttributeError, OSError):  # on Linux, a frame then crosses in one piece, not fifteen
            fcntl.fcntl(self._process.stdout, fcntl.F_SETPIPE_SZ, 1 << 20)  # type: ignore[arg-type]

    def grab(self) -> Image.Image:
        stream = self._process.stdout
        assert stream
        header = b"".join(stream.readline() for _ in range(3)).split()
        if len(header) == 4:
            width, height = int(header[1]), int(header[2])
            if len(pixels := stream.read(3 * width * height)) == 3 * width * height:
                return Image.frombytes("RGB", (width, height), pixels)
        with stream, self._messages:
            self._process.wait()
            self._messages.seek(0)
            reason = self._messages.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise RobotError(f"{reason or 'The stream ended.'} Is it unplugged, in use, or not a video?")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


class Camera:
    """Keeps the newest frame of a source, which it then owns.

    Args:
        size: The height and width of the images that `read` gives, or their one side. None keeps that of the crop.
        crop: Top, left, height and width in the source's pixels.
        max_age: Seconds after which a frame is too old to act on.
    """

    def __init__(
        self,
        name: str,
        source: FrameSource,
        size: int | Sequence[int] | None,
        crop: Sequence[int] | None = None,
        max_age: float = 0.5,
    ) -> None:
        self._name, self._source, self._crop, self._max_age = name, source, crop, max_age
        self._size = None if size is None else check_size(size, "image_size")
        resize_frames(np.zeros((3, 1, 1), np.uint8), self._size)  # its first call is slow, and must not age a frame
        self._newest: tuple[float, Image.Image, np.ndarray] | None = None
        self._error: Exception | None = None
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"lerobot_rl-camera-{name}", daemon=True)
        self._thread.start()

    def read(self) -> np.ndarray:
        """uint8 `[H, W, 3]`, at once after the first frame. Raises `RobotError` if the camera has failed or stalled."""
        return self._fresh()[1]

    def read_whole(self) -> Image.Image:
        """The frame as the source gave it."""
        return self._fresh()[0]

    def box(self, frame: Image.Image) -> tuple[int, int, int, int]:
        """The crop's left, top, right and bottom."""
        top, left, height, width = self._crop or (0, 0, frame.height, frame.width)
        return left, top, left + width, top + height

    def close(self) -> None:
        self._source.close()
        self._thread.join()

    def _fresh(self) -> tuple[Image.Image, np.ndarray]:
        self._started.wait(_STARTUP)
        if isinstance(self._error, LeRobotRLError):
            raise RobotError(f"The camera '{self._name}' failed: {self._error}") from self._error
        if self._error:
            raise self._error
        if self._newest is None:
            raise RobotError(f"The camera '{self._name}' gave no frame in {_STARTUP:g} s. Check its cable.")
        taken, whole, image = self._newest
        if (age := time.monotonic() - taken) > self._max_age:
            raise RobotError(
                f"The camera '{self._name}' is stale: its newest frame is {age:.1f} s old. Check its cable, and give "
                "each camera a USB controller of its own."
            )
        return whole, image

    def _run(self) -> None:
        try:
            while True:
                whole = self._source.grab()
                taken = time.monotonic()
                image = resize_frames(np.asarray(whole).transpose(2, 0, 1), self._size, self._crop)
                image = np.ascontiguousarray(image.transpose(1, 2, 0))
                image.flags.writeable = False  # every reader gets this same array
                self._newest = taken, whole, image
                self._started.set()
        except Exception as error:
            self._error = error
            self._started.set()


class Cameras:
    """An arm's cameras, by name. Each source is a device, a video file, "emulator", or None for no such camera."""

    def __init__(
        self,
        sources: Mapping[str, Any] | None,
        image_size: int | Sequence[int] | None,
        crop: Mapping[str, Any] | None,
        max_age: float,
    ) -> None:
        if not isinstance(sources or {}, Mapping) or not isinstance(crop or {}, Mapping):
            raise ConfigError("On an arm, cameras and crop go by name: cameras.front=/dev/video0 crop.front=[…].")
        self.sources = {name: source for name, source in (sources or {}).items() if source is not None}
        self.crops = {name: box for name, box in (crop or {}).items() if box is not None}
        self.size = None if image_size is None else check_size(image_size, "image_size")
        self._max_age = check_number("max_frame_age", max_age, above=0)
        self.running: dict[str, Camera] = {}
        for name, box in self.crops.items():
            if name not in self.sources:
                raise ConfigError(f"There is a crop for '{name}', but no such camera. {suggestion(name, self.sources)}")
            if not isinstance(box, list | tuple) or len(box) != 4:
                raise ConfigError(f"crop.{name} must be [top, left, height, width], not {box!r}.")
            for part, value, least in zip(("top", "left", "height", "width"), box, (0, 0, 1, 1), strict=True):
                check_count(f"The {part} of crop.{name}", value, least)

    def start(self, port: str) -> None:
        for name, source in self.sources.items():
            frames = EmulatedCapture(port, name) if source == "emulator" else Capture(source)
            self.running[name] = Camera(name, frames, self.size, self.crops.get(name), self._max_age)

    def read(self) -> dict[str, np.ndarray]:
        return {name: camera.read() for name, camera in self.running.items()}

    def stop(self) -> None:
        while self.running:
            self.running.popitem()[1].close()

    def preview(self) -> Image.Image:
        """A row for each camera: its whole frame with the crop outlined, and what a policy sees, enlarged."""
        rows = []
        for name, camera in self.running.items():
            whole = camera.read_whole().copy()
            outline = np.subtract(camera.box(whole), (0, 0, 1, 1)).tolist()  # Pillow draws both ends
            ImageDraw.Draw(whole).rectangle(outline, outline="lime", width=1 + whole.height // 240)
            whole = whole.resize(_preview_size(whole))
            ImageDraw.Draw(whole).text((8, 8), name, "white", font_size=20, stroke_width=2, stroke_fill="black")
            seen = Image.fromarray(camera.read())
            rows.append((whole, seen.resize(_preview_size(seen), Image.Resampling.NEAREST)))
        left, pitch = max(whole.width for whole, _ in rows) + 8, _PREVIEW + 8
        picture = Image.new("RGB", (left + max(seen.width for _, seen in rows), pitch * len(rows) - 8), "white")
        for row, (whole, seen) in enumerate(rows):
            picture.paste(whole, (0, pitch * row))
            picture.paste(seen, (left, pitch * row))
        return picture


def _preview_size(image: Image.Image) -> tuple[int, int]:
    return max(_PREVIEW * image.width // image.height, 1), _PREVIEW
