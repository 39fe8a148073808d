"""Clips joined into an MP4 file by copying packets, with no frame decoded."""

import io
import struct
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.errors import VideoError, import_extra
from lerobot_rl.media.clips import Clip, Stream
from lerobot_rl.media.encoded import Codec, EncodedFrames

_TAGS = {"av1": b"AV01", "h264": b"H264", "mjpeg": b"MJPG", "mpeg4": b"FMP4", "vp9": b"VP90"}
"""The codecs that are copied. HEVC is not, since its groups of pictures usually lean on each other."""
_IVF_HEADER = struct.Struct("<4sHH4sHHIIII")


class Excerpt(NamedTuple):
    """A clip whose packets show frame after frame, with none missing. The rows begin at the `first` of those."""

    clip: Clip
    order: np.ndarray  # each packet's place among them in the order of display
    first: int

    @property
    def delay(self) -> int:
        """The frames by which decoding must run ahead of the display."""
        return int((np.arange(len(self.order)) - self.order).max())


def excerpt_of(frames: EncodedFrames) -> Excerpt | None:
    """None unless the rows are consecutive frames of one video, which a player could show from their packets alone."""
    chunk = frames.chunks[frames.numbers[0]]
    if chunk.codec != Codec.CLIP or (frames.numbers != frames.numbers[0]).any():
        return None
    if (whole := Clip(chunk.data)).stream.codec not in _TAGS:
        return None
    for clip in (whole.select(frames.positions), whole):  # a cut may leave out frames between those that it needs
        ranks = clip.packets["rank"].astype(np.int64)
        order = ranks - ranks[0]
        rows = order[clip.shown[frames.positions] if clip is whole else clip.shown]
        if np.array_equal(np.sort(order), np.arange(len(order))) and (np.diff(rows) == 1).all():
            return Excerpt(clip, order, int(rows[0]))
    return None


class Mp4Writer:
    """Takes excerpts of one `stream`, with at most this `delay`, and shows their frames evenly at `fps`.

    LeRobot appends one file to another only if it has no greater delay, so that is best kept small.
    """

    def __init__(self, path: Path, stream: Stream, fps: float, delay: int) -> None:
        self.delay = delay
        self._av = av = import_extra("av", "lerobot")
        self._path, self._tick = path, 1 / Fraction(fps).limit_denominator(1001)
        self._frames = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = av.open(f"file:{path}", "w", "mp4")
        with _empty_video(av, stream) as template:
            self._track = self._file.add_stream_from_template(template.streams.video[0], opaque=True)
        self._track.time_base, context = self._tick, self._track.codec_context
        context.extradata, context.pix_fmt = stream.setup or None, "yuv420p"
        context.height, context.width = stream.height, stream.width
        context.colorspace, context.color_range = stream.colour_space, stream.colour_range

    def write(self, excerpt: Excerpt) -> None:
        for index, place in enumerate(excerpt.order.tolist()):
            packet = self._av.Packet(bytes(excerpt.clip.content(index)))
            packet.stream, packet.time_base, packet.duration = self._track, self._tick, 1
            packet.pts, packet.dts = self._frames + place, self._frames + index - self.delay
            packet.is_keyframe = bool(excerpt.clip.packets["lead"][index] == 0)
            try:
                self._file.mux(packet)
            except self._av.FFmpegError as error:
                raise VideoError(f"Cannot write {self._path}: {error.strerror}.") from error
        self._frames += len(excerpt.order)

    def close(self) -> None:
        self._file.close()


def _empty_video(av: Any, stream: Stream) -> Any:
    """PyAV makes a track without an encoder only from another track. An empty IVF file has one."""
    header = _IVF_HEADER.pack(
        b"DKIF", 0, _IVF_HEADER.size, _TAGS[stream.codec], stream.width, stream.height, 1, 1, 0, 0
    )
    return av.open(io.BytesIO(header), "r", "ivf")
