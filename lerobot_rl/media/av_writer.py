"""MP4 files in a codec and a pixel format that are chosen for us, such as 12-bit depth, through PyAV."""

import os
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lerobot_rl.errors import VideoError, import_extra

KEYFRAMES = 2
"""Every other frame is one, as LeRobot encodes them, which keeps random access quick."""

DEPTH_FORMAT = "gray12le"

_ENCODERS = {
    "av1": ("libsvtav1", {"crf": "20", "preset": "12"}),
    "h264": ("libx264", {"crf": "18", "preset": "veryfast"}),
    "hevc": ("libx265", {"crf": "18", "x265-params": "log-level=error"}),
}
_LOSSLESS = {"x265-params": "lossless=1:log-level=error"}


class Encoding(NamedTuple):
    codec: str
    pixel_format: str

    @property
    def is_written(self) -> bool:
        return self == DEPTH or (self.codec in _ENCODERS and self.pixel_format == "yuv420p")


DEPTH = Encoding("hevc", DEPTH_FORMAT)


class AvWriter:
    """Takes uint8 `[H, W, 3]` frames or, for `DEPTH`, uint16 `[H, W]` codes, which it keeps exactly."""

    def __init__(self, path: Path, fps: float, encoding: Encoding, size: tuple[int, ...]) -> None:
        self._av = import_extra("av", "lerobot")
        self._path = path
        self._given_format = DEPTH_FORMAT if encoding == DEPTH else "rgb24"
        encoder, options = _ENCODERS[encoding.codec]
        if encoding == DEPTH:
            options = _LOSSLESS
        os.environ.setdefault("SVT_LOG", "1")  # errors only
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._av.open(f"file:{path}", "w", "mp4")
        rate = Fraction(fps).limit_denominator(1001)
        self._track = self._file.add_stream(encoder, rate, options | {"g": str(KEYFRAMES)})
        context = self._track.codec_context
        context.height, context.width = size
        context.pix_fmt = encoding.pixel_format

    def write(self, frame: np.ndarray) -> None:
        picture = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format=self._given_format)
        if self._given_format == DEPTH_FORMAT:  # at 12 bits, x265's "lossless" predicted frames get some pixels wrong
            picture.pict_type = self._av.video.frame.PictureType.I
        self._encode(picture)

    def close(self) -> None:
        self._encode(None)
        self._file.close()

    def cancel(self) -> None:
        self._file.close()

    def _encode(self, frame: object) -> None:
        try:
            self._file.mux(self._track.encode(frame))
        except self._av.FFmpegError as error:
            raise VideoError(f"Cannot encode {self._path.name}: {error.strerror}. video=false keeps images.") from error
