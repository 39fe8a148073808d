"""A stretch of video as its codec's own packets, with a table of which frame each row shows.

A clip is one self-contained byte string. No container is parsed to read it, so a random frame costs only its decoding,
and nothing in it can name a file or an address.

The format (version 1) is little-endian. A 36-byte header has `clip`, the version (32 bits), the codec's name (8 bytes),
the height, the width and FFmpeg's codes for colour space and range (16 bits each), and the numbers of packets, rows and
setup bytes (32 bits each). Then comes a `PACKET` for each packet, in decoding order; the packet that each row shows (32
bits); the codec's setup bytes; and the packets. Those reach back to the key frame before the first row.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from lerobot_rl.errors import VideoError, import_extra

VERSION = 1
DECODERS = {"av1": "libdav1d", "h264": "h264", "hevc": "hevc", "mjpeg": "mjpeg", "mpeg4": "mpeg4", "vp9": "vp9"}
"""The only codecs that are read, each with its decoder in FFmpeg."""

PACKET = np.dtype([("size", "<u4"), ("rank", "<u4"), ("lead", "<u4")])
"""A frame's bytes; its place in the order of display; and how many packets earlier its decoding must begin."""

_MAGIC = b"clip"
_HEADER = struct.Struct("<4sI8s4H3I")
_ROW = np.dtype("<u4")
_LONGEST_SIDE = 8192


class Stream(NamedTuple):
    """What a decoder must know before the first packet. The colour codes are FFmpeg's."""

    codec: str
    height: int
    width: int
    colour_space: int
    colour_range: int
    setup: bytes

    def check(self) -> None:
        if self.codec not in DECODERS:
            raise VideoError(f"its codec is {self.codec!r}, and only {', '.join(DECODERS)} are read.")
        if not (0 < self.height <= _LONGEST_SIDE and 0 < self.width <= _LONGEST_SIDE):
            raise VideoError(f"its frames are {self.height}×{self.width}, but a side must be 1 to {_LONGEST_SIDE}.")


class Clip:
    """Rows of video over bytes that are not copied. Holds no decoder, so threads and forks may share it.

    Attributes:
        packets: `PACKET` records, in decoding order.
        shown: The packet that each row shows.
    """

    def __init__(self, data: bytes | memoryview | np.ndarray) -> None:
        self.data = memoryview(data)  # type: ignore[arg-type]
        try:
            self._parse()
        except (struct.error, ValueError, VideoError) as error:
            raise VideoError(f"Cannot read a stored clip: {error}") from error

    @classmethod
    def of(cls, stream: Stream, packets: np.ndarray, shown: np.ndarray, payload: bytes | memoryview) -> Self:
        """From `PACKET` records in decoding order, the packet that each row shows, and the packets' joined bytes."""
        packets = packets.copy()
        packets["lead"] = np.minimum(packets["lead"], np.arange(len(packets)))  # of frames that no row shows
        codec, *picture, setup = stream
        header = _HEADER.pack(_MAGIC, VERSION, codec.encode(), *picture, len(packets), len(shown), len(setup))
        return cls(b"".join([header, packets.tobytes(), shown.astype(_ROW).tobytes(), setup, payload]))

    def __len__(self) -> int:
        return len(self.shown)

    @property
    def size(self) -> tuple[int, int]:
        """The frames' height and width."""
        return self.stream.height, self.stream.width

    def select(self, rows: npt.ArrayLike | slice) -> Self:
        """A clip of these rows, from the first packet that they need to the last. Nothing is decoded."""
        shown = self._shown_at(rows)
        first, stop = needed_packets(self.packets, shown)
        payload = self._payload[self._offsets[first] : self._offsets[stop]]
        return self.of(self.stream, self.packets[first:stop], shown - first, payload)

    def decode(self, rows: npt.ArrayLike | slice, out: np.ndarray | None = None) -> np.ndarray:
        """uint8 `[N, 3, H, W]` for rows in any order, on the calling thread. No packet is decoded twice."""
        shown = self._shown_at(rows)
        out = np.empty((len(shown), 3, *self.size), np.uint8) if out is None else out
        order = np.argsort(self.packets["rank"][shown])
        for position, picture in zip(order, self._pictures(shown[order], threads=1), strict=True):
            out[position] = picture
        return out

    def frames(self, rows: npt.ArrayLike | slice | None = None) -> Iterator[np.ndarray]:
        """Each row's uint8 `[3, H, W]` frame in turn, decoded on all cores. Ascending rows take one pass."""
        return self._pictures(self._shown_at(slice(None) if rows is None else rows), threads=0)

    def content(self, packet: int) -> memoryview:
        return self._payload[self._offsets[packet] : self._offsets[packet + 1]]

    def _parse(self) -> None:
        magic, version, codec, height, width, space, span, packets, rows, setup_bytes = _HEADER.unpack_from(self.data)
        if magic != _MAGIC:
            raise VideoError("its header is damaged.")
        if version != VERSION:
            raise VideoError(f"it has version {version}, which needs a newer lerobot_rl.")
        rows_at = _HEADER.size + packets * PACKET.itemsize
        setup_at = rows_at + rows * _ROW.itemsize
        payload_at = setup_at + setup_bytes
        setup = bytes(self.data[setup_at:payload_at])
        self.stream = Stream(codec.rstrip(b"\0").decode(), height, width, space, span, setup)
        self.stream.check()
        self.packets = np.frombuffer(self.data, PACKET, packets, _HEADER.size)
        self.shown = np.frombuffer(self.data, _ROW, rows, rows_at)
        self._payload = self.data[payload_at:]
        self._offsets = np.zeros(packets + 1, np.int64)
        np.cumsum(self.packets["size"], out=self._offsets[1:])
        points_outside = (self.shown >= packets).any() or (self.packets["lead"] > np.arange(packets)).any()
        if points_outside or self._offsets[-1] != len(self._payload):
            raise VideoError("it is cut off or damaged.")

    def _shown_at(self, rows: npt.ArrayLike | slice) -> np.ndarray:
        return self.shown[rows if isinstance(rows, slice) else np.asarray(rows, np.int64)].astype(np.int64)

    def levels(self, rows: slice) -> Iterator[tuple[np.ndarray, int]]:
        """Each row's `[H, W]` brightness as it is stored, with its number of bits: for video that holds no colours."""
        return self._pictures(self._shown_at(rows), 1, _to_levels)

    def _pictures(self, shown: np.ndarray, threads: int, convert: Any = None) -> Iterator[Any]:
        """These packets' frames, by default as `[3, H, W]` views of channels-last memory."""
        av = import_extra("av", "lerobot")
        try:
            decoder, converter = _open_decoder(av, self.stream, threads), av.video.reformatter.VideoReformatter()
            for run in self._runs(shown):
                decoded = (frame for packet in self._feed(av, run) for frame in decoder.decode(packet))
                frame = None
                for rank in self.packets["rank"][run].tolist():
                    if frame is None or frame.pts != rank:
                        frame = next((frame for frame in decoded if frame.pts == rank), None)
                        if frame is None or frame.is_corrupt or (frame.height, frame.width) != self.size:
                            raise _undecodable("a frame is missing, corrupt or of another size")
                        picture = convert(frame) if convert else _to_rgb(converter, frame)
                    yield picture
                decoder.flush_buffers()
        except av.FFmpegError as error:
            raise _undecodable(error.strerror) from error

    def _runs(self, shown: np.ndarray) -> list[np.ndarray]:
        """Split wherever a decoder should start again at a key frame: to go back, or to skip unneeded packets."""
        if not len(shown):
            return []
        wanted = self.packets[shown]
        key_frames = shown - wanted["lead"]
        goes_back = wanted["rank"][1:] < wanted["rank"][:-1]
        furthest = np.maximum.accumulate(shown)  # with B-frames, packets are not in the order of display
        skips = key_frames[1:] > furthest[:-1] + 1
        return np.split(shown, np.flatnonzero(goes_back | skips) + 1)

    def _feed(self, av: Any, run: np.ndarray) -> Iterator[Any]:
        """The packets that a run needs, labelled by rank, and then the None that drains a decoder."""
        for index in range(*needed_packets(self.packets, run)):
            content = self.content(index)
            packet = av.Packet(len(content))  # its own allocation has the padding that decoders read into
            packet.update(content)
            packet.pts = int(self.packets["rank"][index])
            yield packet
        yield None


def needed_packets(packets: np.ndarray, shown: np.ndarray) -> tuple[int, int]:
    """The start and stop of the packets that it takes to decode those in `shown`."""
    if not len(shown):
        return 0, 0
    return int((shown - packets["lead"][shown]).min()), int(shown.max()) + 1


def _open_decoder(av: Any, stream: Stream, threads: int) -> Any:
    decoder = av.CodecContext.create(DECODERS[stream.codec], "r")
    decoder.height, decoder.width, decoder.extradata = stream.height, stream.width, stream.setup or None
    decoder.colorspace, decoder.color_range = stream.colour_space, stream.colour_range
    decoder.thread_count, decoder.thread_type = threads, "AUTO"
    decoder.options = {"max_pixels": str(_LONGEST_SIDE**2)}
    return decoder


def _to_rgb(converter: Any, frame: Any) -> np.ndarray:
    # As the ffmpeg program converts. Without a target range, PyAV 15 takes every video's colours for BT.601.
    colours = {"src_color_range": frame.color_range, "dst_color_range": "JPEG", "dst_colorspace": "ITU601"}
    return converter.reformat(frame, format="rgb24", interpolation="BICUBIC", **colours).to_ndarray().transpose(2, 0, 1)


def _to_levels(frame: Any) -> tuple[np.ndarray, int]:
    bits, plane = frame.format.components[0].bits, frame.planes[0]
    lines = np.frombuffer(plane, np.uint16 if bits > 8 else np.uint8).reshape(frame.height, -1)
    return lines[:, : frame.width].copy(), bits


def _undecodable(reason: str) -> VideoError:
    return VideoError(
        f"Cannot decode a frame ({reason}). The video that it came from is damaged: "
        "`lerobot-rl inspect` names the episode, and drop= leaves it out."
    )
