"""Cameras that are read, cropped and resized in the background, so that a control loop only picks up the result."""

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageDraw

from lerobot_rl.errors import (
    ConfigError,
    LeRobotRLError,
    RobotError,
    check_count,
    check_known,
    check_number,
    spelled,
    suggestion,
)
from lerobot_rl.media.resize import check_size, resize_frames
from lerobot_rl.robots.capture import Capture, Mode
from lerobot_rl.robots.emulator_client import EmulatedCapture
from lerobot_rl.robots.from_lerobot import LeRobotCapture, camera_sources
from lerobot_rl.robots.metronome import give_way

_STARTUP = 30.0  # seconds to wait for a first frame
_PATIENCE = 2.0  # seconds for which a picture may stay the same to the bit, or black as its exposure is found
_BLACK = 16  # the level that nearly all of a black picture is below
_PREVIEW = 360  # pixels
_FROZEN = "is frozen: it sends the same picture again and again."
_DEVICE_ADVICE = "Plug it in again."
_DRIVER_ADVICE = "Is the connection to the robot lost? If it is simulated, pass noiseless=true."
_FORMATS = {"mjpg": "mjpeg", "yuyv": "yuyv422", "yuy2": "yuyv422"}  # ffmpeg's names for what V4L2 and OpenCV say


class CameraError(RobotError):
    """A camera has failed or is blind. Nothing is wrong with the arm."""


class FrameSource(Protocol):
    on_demand: bool
    """Whether it has no pace of its own, and is to be asked only when a frame is needed."""

    def grab(self) -> tuple[Image.Image, float]:
        """Wait for the next frame. It comes with the `time.monotonic` at which it was taken."""

    def close(self) -> None:
        """Called from another thread, it makes `grab` raise."""


class RobotsFrames:
    """A camera that is part of a robot, as a `FrameSource`. It is black until the robot has been observed.

    A frame comes with the time at which it was shown, since a driver does not say when it was taken.
    """

    on_demand = True

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self._name, self._shape = name, tuple(shape)
        self._frame = Image.fromarray(np.zeros(shape, np.uint8))
        self._shown_at = -math.inf

    def show(self, frame: Any) -> None:
        frame = np.asarray(frame)
        if (frame.shape, frame.dtype) != (self._shape, np.uint8):
            found = f"{frame.dtype} {list(frame.shape)}"
            raise CameraError(f"The camera '{self._name}' gave {found}, not the uint8 {list(self._shape)} declared.")
        self._frame = Image.fromarray(frame)
        self._shown_at = time.monotonic()

    def grab(self) -> tuple[Image.Image, float]:
        return self._frame, self._shown_at

    def close(self) -> None:
        pass


class Camera:
    """Keeps the newest frame of a source, which it then owns.

    Args:
        size: The height and width of the images that `read` gives, or their one side. None keeps that of the crop.
        crop: Top, left, height and width in the source's pixels.
        max_age: Seconds after which a frame is too old to act on.
        has_noise: Whether two frames always differ, so that equal ones mean the camera has frozen.
    """

    def __init__(
        self,
        name: str,
        source: FrameSource,
        size: int | Sequence[int] | None,
        crop: Sequence[int] | None = None,
        max_age: float = 0.5,
        *,
        has_noise: bool = False,
    ) -> None:
        self._name, self._source, self._crop, self._max_age = name, source, crop, max_age
        self._size = None if size is None else check_size(size, "image_size")
        resize_frames(np.zeros((3, 1, 1), np.uint8), self._size)  # its first call is slow, and must not age a frame
        self._newest: tuple[float, Image.Image, np.ndarray] | None = None
        self._has_noise = has_noise
        # A robot's frames have no age but the time for which they have been the same.
        self._longest_still = max_age if source.on_demand else _PATIENCE
        self._frozen = f"{_FROZEN} {_DRIVER_ADVICE if source.on_demand else _DEVICE_ADVICE}"
        self._pixels = np.empty(0)  # of the newest whole frame
        self._changes, self._changed_at = 0, time.monotonic()
        self._error: Exception | None = None
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"lerobot_rl-camera-{name}", daemon=True)
        if not source.on_demand:
            self._thread.start()

    def read(self) -> np.ndarray:
        """uint8 `[H, W, 3]`, at once after the first frame. Raises `RobotError` if the camera has failed or stalled."""
        return self._fresh()[1]

    def read_whole(self) -> Image.Image:
        """The frame as the source gave it."""
        return self._fresh()[0]

    def check_sees(self, refresh: Callable[[], None] = lambda: None) -> None:
        """Before an episode. It waits for a new camera to show that it is neither black nor frozen.

        `refresh` has a robot's own camera shown its next frame.
        """
        refresh()
        self.read()  # its first frame may take longer than all that
        deadline = time.monotonic() + _PATIENCE
        while (fault := self._blindness()) and time.monotonic() < deadline:
            time.sleep(0.02)
            refresh()
        if fault:
            tool = "teleoperate console=true" if isinstance(self._source, RobotsFrames) else "preview"
            raise CameraError(f"The camera '{self._name}' {fault} Check it with `lerobot-rl {tool}`.")

    def peek(self) -> Image.Image | None:
        """The newest whole frame, however old, if there has been one. Any thread may ask, and none waits."""
        return self._newest[1] if self._newest else None

    def box(self, frame: Image.Image) -> tuple[int, int, int, int]:
        """The crop's left, top, right and bottom."""
        top, left, height, width = self._crop or (0, 0, frame.height, frame.width)
        return left, top, left + width, top + height

    def close(self) -> None:
        self._source.close()
        if not self._source.on_demand:
            self._thread.join()

    def _blindness(self) -> str | None:
        if np.quantile(self.read(), 0.99) < _BLACK:
            return "is black. Is its lens covered, or the light off?"
        return self._frozen if self._has_noise and self._changes < 2 else None

    def _fresh(self) -> tuple[Image.Image, np.ndarray]:
        if self._source.on_demand:
            taken, whole, image = self._newest = self._take()
        else:
            taken, whole, image = self._from_thread()
        if self._changes > 1 and taken - self._changed_at > self._longest_still:
            raise CameraError(f"The camera '{self._name}' {self._frozen}")
        return whole, image

    def _from_thread(self) -> tuple[float, Image.Image, np.ndarray]:
        self._started.wait(_STARTUP)
        if isinstance(self._error, LeRobotRLError):
            raise CameraError(f"The camera '{self._name}' failed: {self._error}") from self._error
        if self._error:
            raise self._error
        if self._newest is None:
            raise CameraError(f"The camera '{self._name}' gave no frame in {_STARTUP:g} s. Check its cable.")
        newest = self._newest
        if (age := time.monotonic() - newest[0]) > self._max_age:
            raise CameraError(
                f"The camera '{self._name}' is stale: its newest frame is {age:.1f} s old. Check its cable, give "
                "each camera a USB controller of its own, or ask less of it with `capture`."
            )
        return newest

    def _take(self) -> tuple[float, Image.Image, np.ndarray]:
        whole, taken = self._source.grab()
        if self._newest and whole is self._newest[1] and self._source.on_demand:
            return self._newest
        pixels = np.asarray(whole)
        # A picture of one flat colour has no noise to go by, as when it is overexposed.
        is_judged = self._has_noise and math.isfinite(taken)
        if is_judged and (not np.array_equal(pixels, self._pixels) or (pixels == pixels[0, 0]).all()):
            self._changes += 1
            self._changed_at = taken
        self._pixels = pixels
        image = resize_frames(pixels.transpose(2, 0, 1), self._size, self._crop)
        image = np.ascontiguousarray(image.transpose(1, 2, 0))
        image.flags.writeable = False  # every reader gets this same array
        return taken, whole, image

    def _run(self) -> None:
        give_way()
        try:
            while True:
                self._newest = self._take()
                self._started.set()
        except Exception as error:
            self._error = error
            self._started.set()


class CameraGroup:
    """A robot's cameras, by name.

    Args:
        sources: Each a device, a video file, "emulator", the options of one of LeRobot's, or None for no such camera.
        own: The shapes of those that come with the robot's observations.
        noiseless: Whether those may repeat to the bit, as a simulator's do.
    """

    def __init__(
        self,
        sources: Mapping[str, Any] | None,
        image_size: int | Sequence[int] | None,
        crop: Mapping[str, Any] | None,
        max_age: float,
        capture: Mapping[str, Any] | None = None,
        own: Mapping[str, Sequence[int]] | None = None,
        *,
        noiseless: bool = False,
    ) -> None:
        if not all(isinstance(each or {}, Mapping) for each in (sources, crop, capture)):
            raise ConfigError("On an arm, cameras, crop and capture go by name, as in cameras.front=/dev/video0.")
        sources = camera_sources(sources or {})
        self._own = {name: RobotsFrames(name, shape) for name, shape in (own or {}).items() if name not in sources}
        self._noiseless = noiseless
        self.sources: dict[str, Any] = dict(self._own)
        self.sources |= {name: source for name, source in sources.items() if source is not None}
        self.crops = {name: box for name, box in (crop or {}).items() if box is not None}
        self.size = None if image_size is None else check_size(image_size, "image_size")
        self._max_age = check_number("max_frame_age", max_age, above=0)
        self._modes = _modes(capture or {}, [name for name in self.sources if name not in self._own])
        self.running: dict[str, Camera] = {}
        for name, box in self.crops.items():
            if name not in self.sources:
                raise ConfigError(f"There is a crop for '{name}', but no such camera. {suggestion(name, self.sources)}")
            if not isinstance(box, list | tuple) or len(box) != 4:
                raise ConfigError(f"crop.{name} must be [top, left, height, width], not {box!r}.")
            for part, value, least in zip(("top", "left", "height", "width"), box, (0, 0, 1, 1), strict=True):
                check_count(f"The {part} of crop.{name}", value, least)

    def start(self, ports: Mapping[str, str]) -> None:
        """`ports` are the robot's, for an emulator's cameras, by the prefix of their names."""
        for name, source in self.sources.items():
            noisy = source != "emulator" and not (self._noiseless and name in self._own)  # whose noise can be off
            frames = self._open(name, ports)
            self.running[name] = Camera(name, frames, self.size, self.crops.get(name), self._max_age, has_noise=noisy)

    def show(self, observation: Mapping[str, Any]) -> None:
        """Take the robot's own frames from one of its observations."""
        for name, frames in self._own.items():
            frames.show(observation[name])
            self.running[name].read()

    def read(self) -> dict[str, np.ndarray]:
        return {name: camera.read() for name, camera in self.running.items()}

    def check_see(self) -> None:
        for name, camera in self.running.items():
            if name not in self._own:
                camera.check_sees()

    def check_own_see(self, observe: Callable[[], None]) -> None:
        """Once the robot is connected. `observe` calls `show`."""
        for name in self._own:
            self.running[name].check_sees(observe)

    def describe(self) -> dict[str, dict[str, Any]]:
        """As a data spec has them."""
        return {
            name: {
                "size": list(camera.read().shape[:2]),
                "captured": list(camera.read_whole().size[::-1]),
                "crop": list(map(int, self.crops.get(name, ()))) or None,
            }
            for name, camera in self.running.items()
        }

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

    def _open(self, name: str, ports: Mapping[str, str]) -> FrameSource:
        source = self.sources[name]
        if name in self._own:
            return self._own[name]
        if isinstance(source, Mapping):
            return LeRobotCapture(source)
        if source != "emulator":
            return Capture(source, self._modes[name])
        if not ports:
            raise ConfigError("The emulator's cameras need its port, as env.port=PORT.")
        prefix = next((prefix for prefix in ports if name.startswith(prefix)), next(iter(ports)))
        return EmulatedCapture(ports[prefix], name.removeprefix(prefix), self._modes[name].fps)


def capture_settings(capture: Mapping[str, Any], names: Collection[str] = ()) -> dict[str, dict[str, Any]]:
    """As {camera: {setting: value}}, also from {"camera.setting": value} as a command line gives it."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in capture.items():
        name, given = key, value or {}
        if key not in names and "." in str(key):
            name, _, setting = key.rpartition(".")
            given = {setting: value}
        if not isinstance(given, Mapping):
            raise ConfigError(f"capture.{name} takes size, fps and format, as in capture.{name}.size=[720,1280].")
        settings[name] = settings.get(name, {}) | {spelled(str(setting)): value for setting, value in given.items()}
    return settings


def _modes(capture: Mapping[str, Any], names: list[str]) -> dict[str, Mode]:
    settings = capture_settings(capture, names)
    check_known(settings, names, "There is a capture for a camera, but no camera")
    given = {name: {key: value for key, value in settings.get(name, {}).items() if value is not None} for name in names}
    return {name: _mode(f"capture.{name}", each) for name, each in given.items()}


def _mode(where: str, given: dict[str, Any]) -> Mode:
    check_known(given, ("size", "fps", "format"), f"{where} has no setting")
    size = check_size(given["size"], f"{where}.size") if "size" in given else None
    chosen = str(given.get("format", "")).strip().lower()
    fps = check_number(f"{where}.fps", given.get("fps", Mode.fps), above=0)
    return Mode(size, fps, _FORMATS.get(chosen, chosen) or None)


def _preview_size(image: Image.Image) -> tuple[int, int]:
    return max(_PREVIEW * image.width // image.height, 1), _PREVIEW
