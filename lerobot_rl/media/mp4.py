"""Clips cut out of an MP4 file by copying packets, with no frame decoded."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.errors import VideoError, import_extra
from lerobot_rl.media.clips import PACKET, Clip, Stream, needed_packets

_LISTED = np.dtype([("position", "i8"), ("size", "i8"), ("time", "i8"), ("key", "?"), ("hidden", "?")])


class _Index(NamedTuple):
    packets: np.ndarray  # `PACKET` records, in decoding order
    positions: np.ndarray  # of their bytes in the file
    frames: np.ndarray  # the packets that can be shown, in the order of display
    times: np.ndarray  # of those


class Mp4:
    """A file's first video track. Opening reads its header; the rest is read when `times` or a clip is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _video_track(path) as track:
            self._stream = _stream_of(track.codec_context)

    @property
    def size(self) -> tuple[int, int]:
        """The frames' height and width."""
        return self._stream.height, self._stream.width

    @property
    def times(self) -> np.ndarray:
        """The second at which each frame is shown, ascending from the start of the video."""
        return self._index.times

    def cut(self, frames: np.ndarray) -> Clip:
        """A clip with a row for each of these positions in `times`. Its packets go back to the key frame before."""
        index = self._index
        shown = index.frames[frames]
        first, stop = needed_packets(index.packets, shown)
        packets, payload = index.packets[first:stop], bytearray()
        with self.path.open("rb") as file:
            for position, size in zip(index.positions[first:stop], packets["size"], strict=True):
                file.seek(position)
                payload += file.read(size)
        return Clip.of(self._stream, packets, shown - first, memoryview(payload))

    @functools.cached_property
    def _index(self) -> _Index:
        with _video_track(self.path) as track:
            listed = np.fromiter((_listing(packet) for packet in track.container.demux(track) if packet.size), _LISTED)
            by_time, key_frames = np.argsort(listed["time"], kind="stable"), _key_frames(listed)
            viewable = ~listed["hidden"] & (key_frames >= 0)
            if listed["size"].sum() > self.path.stat().st_size:
                raise VideoError("its index lists more bytes than it has.")
            if not viewable.any():
                raise VideoError("it has no frame that can be decoded.")
            times = (listed["time"] - listed["time"][~listed["hidden"]].min()) * float(track.time_base)
        packets = np.zeros(len(listed), PACKET)
        packets["size"] = listed["size"]
        packets["rank"][by_time] = np.arange(len(listed))
        packets["lead"] = np.arange(len(listed)) - key_frames
        frames = by_time[viewable[by_time]]
        return _Index(packets, listed["position"], frames, times[frames])


@contextlib.contextmanager
def _video_track(path: Path) -> Iterator[Any]:
    av = import_extra("av", "lerobot")
    # Naming the container stops a playlist posing as a video. With no protocol allowed, nothing else can be opened;
    # and FFmpeg may try a decoder only for MPEG-4 Part 2, whose frame size it does not take from the container.
    limits = {"protocol_whitelist": "none", "codec_whitelist": "mpeg4", "probesize": "32"}
    # Before version 19, which has no such argument, PyAV refuses a file whose tags are not UTF-8.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", "mp4", container_options=limits, **lenient) as container,
        ):
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise VideoError("it has no video track of a known codec.")
            yield container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise VideoError(f"Cannot read {path}: it is cut off, damaged or not MP4 ({error.strerror}).") from error
    except VideoError as error:
        raise VideoError(f"Cannot read {path}: {error}") from None


def _stream_of(context: Any) -> Stream:
    colours = int(context.colorspace), int(context.color_range)
    stream = Stream(context.codec.canonical_name, context.height, context.width, *colours, context.extradata or b"")
    stream.check()
    return stream


def _listing(packet: Any) -> tuple[int, int, int, bool, bool]:
    if packet.is_corrupt or packet.pts is None or packet.pos is None:
        raise VideoError("it is cut off or damaged.")
    return packet.pos, packet.size, packet.pts, packet.is_keyframe, packet.is_discard


def _key_frames(listed: np.ndarray) -> np.ndarray:
    """For each packet, the one at which its decoding must begin, or -1 if there is none."""
    keys = np.flatnonzero(listed["key"])
    keys_or_none = np.append(-1, keys)
    stored_before = np.searchsorted(keys, np.arange(len(listed)), side="right")
    # In an open group of pictures, a frame stored after a key frame but shown before it needs the previous group too.
    shown_before = np.searchsorted(listed["time"][keys], listed["time"], side="right")
    return keys_or_none[np.minimum(stored_before, shown_before)]
