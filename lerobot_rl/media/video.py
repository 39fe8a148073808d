"""Writing MP4 files in the background, through imageio."""

import contextlib
import itertools
import os
import queue
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import imageio.v3 as imageio
import imageio_ffmpeg
import numpy as np

from lerobot_rl.durable import atomic_path
from lerobot_rl.errors import VideoError

_QUEUED_FRAMES = 16

# To keep Ctrl-C from ffmpeg, imageio forks this process, which can hang while another thread is inside BLAS. Here
# ffmpeg inherits the signal mask of the thread that starts it instead.
os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")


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
        self._ended = False
        self._cancelled = False
        self._thread = threading.Thread(target=self._run, name="lerobot_rl-video", daemon=True)
        self._thread.start()

    def write(self, frame: np.ndarray) -> None:
        self._raise_if_failed()
        self._frames.put(np.array(frame, order="C"))

    def end(self) -> None:
        """There are no more frames, so the file can be finished while the caller goes on."""
        if self._thread.is_alive():
            self._frames.put(None)

    def close(self) -> None:
        self._stop()
        self._raise_if_failed()

    def cancel(self) -> None:
        """Stop, and leave no file, unless it is whole already."""
        self._cancelled = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        if kind:
            self.cancel()
        else:
            self.close()

    def _stop(self) -> None:
        self.end()
        self._thread.join()

    def _raise_if_failed(self) -> None:
        if self._error:
            raise VideoError(f"Cannot encode {self.path}: {self._error}") from self._error

    def _queued(self) -> Iterator[np.ndarray]:
        while not self._ended:
            frame = self._frames.get()
            if frame is None:
                self._ended = True
            else:
                yield frame

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        try:
            with atomic_path(self.path) as draft:
                self._encode(draft.absolute())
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
        # A draft has another suffix.
        plugin = imageio.imopen(path, "w", plugin="FFMPEG", extension=".mp4", legacy_mode=True)
        writer = plugin.legacy_get_writer(
            fps=self._fps,
            codec="libx264",
            quality=None,
            pixelformat="yuv444p"
            if height % 2 or width % 2
            else "yuv420p",  # 4:2:0 plays everywhere, if sides are even
            macro_block_size=1,
            input_params=["-r", str(self._fps)],  # some releases round `fps` to two decimals
            output_params=["-preset", "veryfast", *self._settings, "-movflags", "+faststart", "-f", "mp4"],
            ffmpeg_log_level="error",
        )
        count = 0
        with contextlib.suppress(OSError), writer:  # a broken pipe, which is reported below
            for frame in itertools.chain([first], frames):
                if frame.shape != first.shape or frame.dtype != first.dtype:
                    raise VideoError(f"its frames changed from {list(first.shape)} to {list(frame.shape)}.")
                count += 1
                writer.append_data(frame)
        if self._cancelled:
            raise VideoError("it was cancelled.")
        if not (self._ended and _lasts(path, count, self._fps)):
            raise VideoError("ffmpeg stopped early, for the reason that it printed. Is the disk full?")


def _lasts(path: Path, frames: int, fps: float) -> bool:
    """imageio does not look at ffmpeg's exit status, so the file's own index must show that it is whole."""
    try:
        with contextlib.closing(imageio_ffmpeg.read_frames(path, output_params=["-frames:v", "1"])) as video:
            seconds = next(video)["duration"]
        if seconds > (frames - 0.5) / fps - 0.01:  # it is given in hundredths
            return True
        # The duration is parsed from a log, which an odd path can upset. Counting is sure, but decodes every frame.
        return imageio_ffmpeg.count_frames_and_secs(path)[0] == frames
    except (OSError, RuntimeError):
        return False
