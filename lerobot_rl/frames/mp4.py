"""Clips cut out of an MP4 file by copying packets."""

from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.errors import VideoError, import_extra
from lerobot_rl.frames.clips import PACKET, Clip, Stream, needed_packets

_LISTED = np.dtype([("position", "i8"), ("size", "i8"), ("time", "i8"), ("key", "?"), ("hidden", "?")])


class Mp4:
    """The index of a file's first video track. No frame is decoded, to open it or to cut it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._stream, listed, tick = _list_packets(path)
        except VideoError as error:
            raise VideoError(f"Cannot read {path}: {error}") from error
        self._positions = listed["position"]
        by_time = np.argsort(listed["time"], kind="stable")
        self._packets = np.zeros(len(listed), PACKET)
        self._packets["size"] = listed["size"]
        self._packets["rank"][by_time] = np.arange(len(listed))
        key_frames = _key_frames(listed)
        self._packets["lead"] = np.arange(len(listed)) - key_frames
        viewable = ~listed["hidden"] & (key_frames >= 0)
        self._frames = by_time[viewable[by_time]]
        if not len(self._frames):
            raise VideoError(f"Cannot read {path}: it has no frame that can be decoded.")
        self.times: np.ndarray = (listed["time"][self._frames] - listed["time"][~listed["hidden"]].min()) * tick
        """The second at which each frame is shown, ascending from the start of the video."""

    def cut(self, frames: np.ndarray) -> Clip:
        """A clip with a row for each of these positions in `times`. Its packets go back to the key frame before."""
        shown = self._frames[frames]
        first, stop = needed_packets(self._packets, shown)
        payload = bytearray()
        with self.path.open("rb") as file:
            for position, size in zip(self._positions[first:stop], self._packets["size"][first:stop], strict=True):
                file.seek(position)
                payload += file.read(size)
        return Clip.of(self._stream, self._packets[first:stop], shown - first, memoryview(payload))


def _list_packets(path: Path) -> tuple[Stream, np.ndarray, float]:
    """The stream, its packets in decoding order, and the seconds in one unit of their times."""
    av = import_extra("av", "lerobot")
    # Naming the container stops a playlist posing as a video. With no protocol allowed, nothing else can be opened;
    # and FFmpeg may try a decoder only for MPEG-4 Part 2, whose frame size it does not take from the container.
    nothing_else = {"protocol_whitelist": "none", "codec_whitelist": "mpeg4"}
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", "mp4", container_options=nothing_else, metadata_errors="ignore") as container,
        ):
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise VideoError("it has no video track of a known codec.")
            track = container.streams.video[0]
            stream = _stream_of(track.codec_context)
            listed = np.fromiter((_listing(packet) for packet in container.demux(track) if packet.size), _LISTED)
            return stream, listed, float(track.time_base)
    except (av.FFmpegError, OSError) as error:
        raise VideoError(f"it is cut off, damaged or not an MP4 file ({error.strerror}).") from error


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
