"""Frames that are still encoded, as a value that can stand in `Columns` for uint8 `[N, 3, H, W]`."""

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from lerobot_rl.errors import VideoError
from lerobot_rl.media import jpeg
from lerobot_rl.media.clips import Clip

_BATCH_BYTES = 1 << 23


class Codec(enum.IntEnum):
    """The numbers are stored and sent."""

    RAW = 0  # the bytes of uint8 [3, H, W], for exact frames in a column that also has encoded ones
    JPEG = 1
    CLIP = 2


class Chunk(NamedTuple):
    """Bytes that decode on their own: one frame, or a clip of many."""

    codec: int
    data: bytes | memoryview


class EncodedFrames:
    """Row `i` is the frame at `positions[i]` in `chunks[numbers[i]]`. The value never changes.

    A slice, a mask or an array of rows gives frames that are still encoded. An int gives that frame's pixels, and
    `np.asarray` those of all. Bytes that do not decode raise `VideoError`.
    """

    dtype = np.dtype(np.uint8)
    ndim = 4

    def __init__(
        self, size: tuple[int, ...], chunks: Sequence[Chunk], numbers: np.ndarray, positions: np.ndarray
    ) -> None:
        self.shape = (len(numbers), 3, *size)
        self.chunks = chunks
        self.numbers = numbers
        self.positions = positions

    @classmethod
    def of_pixels(cls, pixels: np.ndarray, codec: Codec = Codec.JPEG) -> Self:
        """Encode uint8 `[N, 3, H, W]`, one frame to a chunk."""
        encode = {Codec.JPEG: jpeg.encode, Codec.RAW: np.ndarray.tobytes}[codec]
        chunks = [Chunk(codec, encode(frame)) for frame in pixels]  # type: ignore[operator]
        return cls(pixels.shape[2:], chunks, np.arange(len(chunks)), np.zeros(len(chunks), np.int64))

    @classmethod
    def of_clip(cls, clip: Clip) -> Self:
        """Every row of a clip. Slices keep all its bytes; `Clip.select` makes a shorter one."""
        return cls(clip.size, [Chunk(Codec.CLIP, clip.data)], np.zeros(len(clip), np.int64), np.arange(len(clip)))

    @classmethod
    def concatenate(cls, parts: Sequence["EncodedFrames"]) -> Self:
        """The rows of parts of one size, with the chunks that they use. A chunk that they share is listed once."""
        by_row = [part.chunks[number] for part in parts for number in part.numbers.tolist()]
        identities = list(map(id, by_row))
        chunks = dict(zip(identities, by_row, strict=True))
        number_of = dict(zip(chunks, itertools.count()))
        numbers = np.fromiter(map(number_of.__getitem__, identities), np.int64, len(by_row))
        positions = np.concatenate([part.positions for part in parts])
        return cls(parts[0].shape[2:], list(chunks.values()), numbers, positions)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return self[[rows]].decode()[0]
        return EncodedFrames(self.shape[2:], self.chunks, self.numbers[rows], self.positions[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.decode().astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"<{len(self):,} encoded frames of {self.shape[2]}×{self.shape[3]}>"

    def decode(self, out: np.ndarray | None = None) -> np.ndarray:
        """The pixels. A frame that several rows show is decoded once, and a clip is passed through once."""
        out = np.empty(self.shape, self.dtype) if out is None else out
        for number, rows in group_rows(self.numbers):
            decode_chunk(self.chunks[number], self.positions[rows], out, rows)
        return out

    def __iter__(self) -> Iterator[np.ndarray]:
        """Each row's `[3, H, W]` pixels. Unlike decoding slice after slice, this never restarts at a key frame."""
        edges = np.flatnonzero(np.diff(self.numbers, prepend=-1, append=-1)).tolist()
        for start, stop in itertools.pairwise(edges):
            chunk = self.chunks[self.numbers[start]]
            if chunk.codec == Codec.CLIP:
                yield from _clip(chunk, self.positions[start:stop], self.shape[2:]).frames(self.positions[start:stop])
            else:
                yield from (self[row] for row in range(start, stop))

    def batches(self) -> Iterator[np.ndarray]:
        """The pixels in order, a few megabytes at a time."""
        frames, count = iter(self), max(_BATCH_BYTES // (3 * self.shape[2] * self.shape[3]), 1)
        while batch := list(itertools.islice(frames, count)):
            yield np.stack(batch)

    def differ_from(self, other: "EncodedFrames") -> np.ndarray:
        """For each row, whether the two show different frames. Only rows that are encoded differently are decoded."""
        pairs = list(zip(self.numbers.tolist(), other.numbers.tolist(), strict=True))
        same = {pair: self.chunks[pair[0]] == other.chunks[pair[1]] for pair in set(pairs)}
        differs = ~np.array([same[pair] for pair in pairs], bool) | (self.positions != other.positions)
        for row in np.flatnonzero(differs):
            differs[row] = not np.array_equal(self[row], other[row])
        return differs

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Plain integer arrays, such as safetensors takes, with each chunk that is used once."""
        used = self.concatenate([self])
        return {
            "size": np.array(self.shape[2:], np.int64),
            "chunks": np.array([(codec, len(data)) for codec, data in used.chunks], np.int64).reshape(-1, 2),
            "rows": np.stack([used.numbers, used.positions], axis=1),
            "data": np.frombuffer(b"".join(data for _, data in used.chunks), np.uint8),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `to_arrays`, without a copy. Checks every index and header, but decodes nothing."""
        forms = {name: (array.dtype.name, array.ndim, array.shape[1:]) for name, array in arrays.items()}
        if forms != _ARRAY_FORMS or len(arrays["size"]) != 2 or arrays["size"].min() < 1:
            raise VideoError(f"These arrays are not encoded frames: {forms}.")
        data, (codecs, lengths) = np.ascontiguousarray(arrays["data"]).data, arrays["chunks"].T.tolist()
        numbers, positions = arrays["rows"].T
        if min(lengths, default=1) < 1 or sum(lengths) != len(data) or ((numbers < 0) | (numbers >= len(codecs))).any():
            raise VideoError("These encoded frames point outside their bytes.")
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        chunks = [Chunk(codec, data[start:stop]) for codec, (start, stop) in zip(codecs, bounds, strict=True)]
        size = tuple(arrays["size"].tolist())
        for number, rows in group_rows(numbers):
            _check(chunks[number], positions[rows], size)
        return cls(size, chunks, numbers, positions)


_ARRAY_FORMS = {
    "size": ("int64", 1, ()),
    "chunks": ("int64", 2, (2,)),
    "rows": ("int64", 2, (2,)),
    "data": ("uint8", 1, ()),
}


def group_rows(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct one of some integers, in ascending order, with the rows that hold it."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts)[1:], strict=True)


def decode_chunk(chunk: Chunk, positions: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
    """Put a chunk's frames at `positions` into the ascending `rows` of `out`."""
    size = out.shape[2:]
    if chunk.codec == Codec.JPEG:
        jpeg.decode(chunk.data, out[rows[0]])
        out[rows[1:]] = out[rows[0]]
    elif chunk.codec != Codec.CLIP:
        _check(chunk, positions, size)
        out[rows] = np.frombuffer(chunk.data, np.uint8).reshape(3, *size)
    elif rows[-1] - rows[0] == len(rows) - 1:  # such as a whole episode, which a temporary copy would double
        _clip(chunk, positions, size).decode(positions, out[rows[0] : rows[-1] + 1])
    else:
        out[rows] = _clip(chunk, positions, size).decode(positions)


def _check(chunk: Chunk, positions: np.ndarray, size: tuple[int, ...]) -> None:
    if chunk.codec == Codec.CLIP:
        _clip(chunk, positions, size)
    elif positions.any():
        raise VideoError("A row names a later frame of a chunk that holds only one.")
    elif chunk.codec == Codec.JPEG:
        jpeg.check(chunk.data, size)
    elif chunk.codec != Codec.RAW or len(chunk.data) != 3 * size[0] * size[1]:
        raise VideoError(f"{len(chunk.data):,} bytes of codec {chunk.codec} are no frame of {size[0]}×{size[1]}.")


def _clip(chunk: Chunk, positions: np.ndarray, size: tuple[int, ...]) -> Clip:
    clip = Clip(chunk.data)
    if clip.size != size or positions.min() < 0 or positions.max() >= len(clip):
        raise VideoError(f"A clip of {len(clip):,} frames of {clip.size[0]}×{clip.size[1]} lacks one that is named.")
    return clip
