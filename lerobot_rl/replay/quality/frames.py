"""What one pass over a camera's frames shows. It depends on no other episode and on no edit, so it is made once."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lerobot_rl.errors import StorageError, VideoError

BLACK = 32
"""A frame with no brighter patch, of 255, shows nothing."""

MARK = np.dtype([("brightest", "u1"), ("is_repeat", "?"), ("is_alike", "?"), ("is_damaged", "?")])
"""Of one frame: its brightest patch; whether it equals the one before; and whether it does but for a codec's noise."""

UNSEEN = np.array((255, False, False, False), MARK)
THUMBNAIL_SIDE = 4

_SAMPLED_SIDE = 128  # pixels at least, of a larger frame's shorter side
_PATCHES = 32  # along each side
_NOISE = 3  # levels, by which a patch of one picture differs between a video's frames
_FRAMES_AT_ONCE = 16


class Footage(NamedTuple):
    """Of one camera in one episode."""

    marks: np.ndarray  # a `MARK` for each frame
    thumbnail: np.ndarray  # the mean frame, as `THUMBNAIL_SIDE ** 2` levels


def look_at(frames: Iterable[np.ndarray], count: int) -> Footage:
    """`count` frames of uint8 `[3, H, W]`, of which few are held at a time. From one that fails, all are damaged."""
    marks = np.full(count, UNSEEN)
    total = np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    sampled = map(_sampled, frames)
    previous = anchor = None
    seen = 0
    try:
        while batch := list(itertools.islice(sampled, _FRAMES_AT_ONCE)):
            patches = _means(np.stack(batch).sum(1, dtype=np.uint16), _PATCHES) / 3
            marks["brightest"][seen : seen + len(batch)] = patches.max((1, 2))
            total += _means(patches.sum(0, keepdims=True), THUMBNAIL_SIDE)[0]
            for pixels, picture in zip(batch, patches, strict=True):
                # Against the first frame of the stretch, so that a slow move adds up and ends it.
                if anchor is not None and np.abs(picture - anchor).max() <= _NOISE:
                    marks["is_alike"][seen] = True
                    marks["is_repeat"][seen] = np.array_equal(pixels, previous)  # type: ignore[arg-type]
                else:
                    anchor = picture
                previous = pixels
                seen += 1
    except (VideoError, StorageError):
        marks["is_damaged"][seen:] = True
    return Footage(marks, (total.ravel() / max(seen, 1)).astype(np.float32))


def joined_footage(cameras: Sequence[Footage], count: int = 0) -> Footage:
    """Of all of an episode's cameras, with `[T, cameras]` marks. Without a camera, `count` says what T is."""
    if not cameras:
        return Footage(np.empty((count, 0), MARK), np.empty(0, np.float32))
    return Footage(np.stack([each.marks for each in cameras], 1), np.concatenate([each.thumbnail for each in cameras]))


def _sampled(frame: np.ndarray) -> np.ndarray:
    stride = max(min(frame.shape[1:]) // _SAMPLED_SIDE, 1)
    return np.ascontiguousarray(frame[:, ::stride, ::stride])


def _means(pictures: np.ndarray, side: int) -> np.ndarray:
    """From `[N, H, W]` to `[N, side, side]`."""
    rows, columns = (_averaging(size, side) for size in pictures.shape[1:])
    return rows @ pictures.astype(np.float32) @ columns.T


@functools.lru_cache(16)
def _averaging(size: int, side: int) -> np.ndarray:
    edges = np.arange(side + 1) * size / side
    pixels = np.arange(size)
    covers = (pixels >= np.floor(edges[:-1, None])) & (pixels < np.ceil(edges[1:, None]))
    return (covers / covers.sum(1, keepdims=True)).astype(np.float32)
