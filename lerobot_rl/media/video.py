"""MP4 files, through the ffmpeg that imageio-ffmpeg ships."""

import contextlib
import queue
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

import imageio_ffmpeg
import numpy as np

from lerobot_rl.durable import atomic_path
from lerobot_rl.errors import LeRobotRLError, VideoError

_QUEUED_FRAMES = 16


class VideoWriter:
    """Encodes uint8 `[H, W, 3]` frames in the background, holding only a few at a time.

    The file appears, whole, when `close` returns. A failed encode raises and leaves none.
    """

    def __init__(self, path: Path, fps: float, *, crf: int = 20, keyframes: int = 250) -> None:
        self.path = path
        self._settings = ["-crf", str(crf), "-g", str(keyframes)]
        self._fps = fps
        self._frames: queue.Queue[np.ndarray | None] = queue.Queue(_QUEUED_FRAMES)
        self._error: Exception | None = None
        self._ended = self._cancelled = False
        self._thread = threading.Thread(target=self._run, name="lerobot_rl-video", daemon=True)
        self._thread.start()

    def write(self, frame: np.ndarray) -> None:
        self._raise_if_failed()
        self._frames.put(np.array(frame, order="C"))

    def close(self) -> None:
        self._stop()
        self._raise_if_failed()

    def cancel(self) -> None:
        """Stop, and leave no file."""
        self._cancelled = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        self.cancel() if kind else self.close()

    def _stop(self) -> None:
        if self._thread.is_alive():
            self._frames.put(None)
            self._thread.join()

    def _raise_if_failed(self) -> None:
        if self._error:
            raise VideoError(f"Cannot encode {self.path}: {self._error}") from self._error

    def _queued(self) -> Iterator[np.ndarray]:
        while not self._ended:
            if (frame := self._frames.get()) is None:
                self._ended = True
            else:
                yield frame

    def _run(self) -> None:
        try:
            with atomic_path(self.path) as draft:
                self._encode(draft)
        except Exception as error:
            self._error = error
            for _ in self._queued():  # so that `write` never waits on a full queue
                pass

    def _encode(self, path: Path) -> None:
        frames = self._queued()
        first = next(frames, None)
        if first is None or first.dtype != np.uint8 or first.ndim != 3 or first.shape[2] != 3:
            raise VideoError("it needs at least one uint8 [H, W, 3] frame.")
        height, width, _ = first.shape
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(self._fps), "-i", "-"]
        pixels = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 plays everywhere, but needs even sides
        codec = ["-c:v", "libx264", "-preset", "veryfast", *self._settings, "-pix_fmt", pixels, "-f", "mp4"]
        with _ffmpeg([*source, *codec, "-movflags", "+faststart", f"file:{path}"], stdin=subprocess.PIPE) as process:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError), process.stdin:  # ffmpeg's own message says more
                process.stdin.write(first.data)
                for frame in frames:
                    if frame.shape != first.shape or frame.dtype != first.dtype:
                        raise VideoError(f"its frames changed from {list(first.shape)} to {list(frame.shape)}.")
                    process.stdin.write(frame.data)
        if self._cancelled or not self._ended:
            raise VideoError("encoding stopped early.")


def video_size(path: Path) -> tuple[int, int]:
    """The height and width of an MP4."""
    try:
        with _ffmpeg([*_source(path), "-frames:v", "1", "-f", "image2pipe", "-c:v", "ppm", "-"]) as process:
            header = process.communicate()[0][:32].split()
        return int(header[2]), int(header[1])
    except (LeRobotRLError, IndexError) as error:
        raise VideoError(f"Cannot decode {path}: {error}") from error


def read_frames(path: Path, size: tuple[int, int], count: int) -> Iterator[np.ndarray]:
    """Up to `count` uint8 `[H, W, 3]` frames, from the first."""
    raw = ["-frames:v", str(count), "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    frame_bytes = size[0] * size[1] * 3
    try:
        with _ffmpeg([*_source(path), *raw]) as process:
            assert process.stdout
            while len(frame := process.stdout.read(frame_bytes)) == frame_bytes:
                yield np.frombuffer(frame, np.uint8).reshape(*size, 3)
    except VideoError as error:
        raise VideoError(f"Cannot decode {path}: {error}") from error


def _source(path: Path) -> list[str]:
    # Naming the container stops a playlist posing as a video from opening other files or addresses.
    return ["-xerror", "-f", "mp4", "-i", f"file:{path}"]


@contextlib.contextmanager
def _ffmpeg(arguments: list[str], stdin: int = subprocess.DEVNULL) -> Iterator["subprocess.Popen[bytes]"]:
    """Run ffmpeg and check its exit status, which imageio's own reader and writer do not."""
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-loglevel", "error", *arguments]
    with tempfile.TemporaryFile() as messages:
        # In its own session, so that Ctrl-C reaches us and not the encoder.
        with subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=messages, start_new_session=True
        ) as process:
            try:
                yield process
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise VideoError(_last_line(messages) or f"ffmpeg ended with status {process.returncode}.")


def _last_line(messages: IO[bytes]) -> str:
    messages.seek(0)
    return messages.read().decode(errors="replace").strip().rpartition("\n")[2]
