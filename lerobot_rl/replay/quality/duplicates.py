"""Episodes that repeat an earlier one, exactly or but for a little noise or a few steps."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from lerobot_rl.replay.quality.steps import Spans

_MOMENTS, _SKETCH_SIZE = 16, 32
_EXACT = 1e-6  # as a share of the entries' ranges
_NEAR = 0.04
_CLOSER = 0.2  # of the distance at which episodes usually have their second neighbour
_LENGTHS = 0.25  # the share by which the lengths may differ
_LEVELS = 4  # of 255, by which the cameras' mean pictures may differ
_HASHES, _BAND, _SHARED = 16, 2, 12  # of which so many in a row find a candidate, and so many prove it
_ALL_PAIRS = 4096  # episodes; of more, each is compared with its neighbours along two axes
_NEIGHBOURS = 128

Pairs = tuple[np.ndarray, np.ndarray]


def sketches(scaled: np.ndarray, spans: Spans) -> np.ndarray:
    """A few numbers whose distance is about that of two episodes' paths, as a share of the entries' ranges."""
    moments = spans.firsts[:, None] + (2 * np.arange(_MOMENTS) + 1) * spans.lengths[:, None] // (2 * _MOMENTS)
    paths = scaled.T[moments].reshape(len(moments), -1)
    return paths @ _projection(paths.shape[1])


def least_hashes(values: np.ndarray, spans: Spans) -> np.ndarray:
    """MinHash of the steps: two episodes agree in about the share of them that they have of their steps in common."""
    factors = np.random.default_rng(0).integers(1 << 31, size=(len(values) + _HASHES, 1), dtype=np.uint32) * 2 + 1
    words = values.view(np.uint32)
    hashes = ((words ^ (words >> 16)) * factors[_HASHES:]).sum(0, dtype=np.uint32)
    hashes += spans.differences(hashes) * factors[0]  # with the next step's, so that their order counts
    return spans.lowest((hashes ^ (hashes >> 15)) * factors[:_HASHES]).T


def originals(measures: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each episode the place of the first one that it repeats, or else its own."""
    steps = measures["steps"]
    thumbnails = measures["thumbnails"]
    first = np.arange(len(steps))
    if len(steps) < 2 or not measures["sketch"].any():
        return first
    ours, theirs = map(np.concatenate, zip(*_alike(measures), strict=True))
    is_copy = np.abs(steps[ours] - steps[theirs]) <= _LENGTHS * np.maximum(steps[ours], steps[theirs])
    is_copy &= (np.abs(thumbnails[ours] - thumbnails[theirs]) <= _LEVELS).all(1)
    ours = ours[is_copy]
    theirs = theirs[is_copy]
    while (first[ours] != first[theirs]).any():
        earliest = np.minimum(first[ours], first[theirs])
        np.minimum.at(first, ours, earliest)
        np.minimum.at(first, theirs, earliest)
        first = first[first]
    return first


def _alike(measures: Mapping[str, np.ndarray]) -> Iterator[Pairs]:
    """Episodes whose paths are equal, or far closer than is usual, or that have most of their steps in common."""
    sketch = measures["sketch"]
    hashes = measures["hashes"]
    places = np.arange(len(sketch))
    copies = _first_equal(
        np.concatenate([sketch, measures["steps"][:, None], measures["thumbnails"]], 1, dtype=np.float32)
    )
    yield places[copies != places], copies[copies != places]

    distinct = places[copies == places]
    neighbours, distances, second = _nearest(sketch[distinct])
    usual = np.median(second) if len(distinct) > 2 else _NEAR
    is_near = distances <= np.clip(_CLOSER * usual, _EXACT, _NEAR)
    yield distinct[is_near], distinct[neighbours[is_near]]

    for band in range(0, _HASHES, _BAND):
        candidates = _first_equal(hashes[:, band : band + _BAND])
        ours = places[candidates != places]
        ours = ours[(hashes[ours] == hashes[candidates[ours]]).sum(1) >= _SHARED]
        yield ours, candidates[ours]


def _first_equal(rows: np.ndarray) -> np.ndarray:
    """For each row, the place of the first that is equal to it."""
    rows = np.ascontiguousarray(rows)
    size = rows.shape[1] * rows.itemsize
    _, firsts, kinds = np.unique(
        rows.view("u8" if size == 8 else f"V{size}")[:, 0], return_index=True, return_inverse=True
    )
    return firsts[kinds]


@functools.lru_cache(4)
def _projection(size: int) -> np.ndarray:
    directions = np.random.default_rng(0).standard_normal((size, _SKETCH_SIZE))
    return (directions / np.sqrt(max(size, 1) * _SKETCH_SIZE)).astype(np.float32)


def _nearest(sketch: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's nearest other, the distance to that, and the distance to the next nearest."""
    count = len(sketch)
    neighbours = np.arange(count)
    squares = np.full((2, count), np.inf)
    reach = count if count <= _ALL_PAIRS else _NEIGHBOURS
    for axis in range(1 if count <= _ALL_PAIRS else 2):
        order = np.argsort(sketch[:, axis])
        points = sketch[order].astype(np.float64)
        norms = np.square(points).sum(1)
        for start in range(0, count, _NEIGHBOURS):
            ours = slice(start, start + _NEIGHBOURS)
            theirs = slice(max(start - reach, 0), start + _NEIGHBOURS + reach)
            gaps = norms[theirs] - 2 * points[ours] @ points[theirs].T
            rows = np.arange(len(gaps))
            gaps[rows, rows + start - theirs.start] = np.inf
            best = gaps.argmin(1)
            nearest = gaps[rows, best] + norms[ours]
            gaps[rows, best] = np.inf
            is_nearer = nearest < squares[0, order[ours]]
            neighbours[order[ours][is_nearer]] = order[theirs][best[is_nearer]]
            squares[:, order[ours]] = np.minimum(squares[:, order[ours]], [nearest, gaps.min(1) + norms[ours]])
    distances, second = np.sqrt(squares.clip(min=0))
    return neighbours, distances, second
