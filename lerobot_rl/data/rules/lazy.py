"""Frames that are read only when they are used, so that an episode of them need not fit in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from lerobot_rl.spec.episode import ACTION, Columns, Field, is_next_observation

BATCH_BYTES = 1 << 23

ReadRows = Callable[[np.ndarray], Iterable[np.ndarray]]
"""From row numbers to their frames, in uint8 `[N, 3, H, W]` batches."""


class LazyFrames:
    """Stands in `Columns` for uint8 `[N, 3, H, W]`, as `EncodedFrames` does, until the importer moves on.

    A slice or an array of rows reads nothing. An int, iteration and `np.asarray` give pixels.
    """

    dtype = np.dtype(np.uint8)
    ndim = 4

    def __init__(self, read: ReadRows, rows: np.ndarray, size: tuple[int, ...]) -> None:
        self._read, self._rows = read, rows
        self.shape = (len(rows), 3, *size)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return np.asarray(self[[rows]])[0]
        return LazyFrames(self._read, self._rows[rows], self.shape[2:])

    def __iter__(self) -> Iterator[np.ndarray]:
        return itertools.chain.from_iterable(self._read(self._rows))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pixels, start = np.empty(self.shape, dtype or self.dtype), 0
        for batch in self._read(self._rows):
            pixels[start : start + len(batch)] = batch
            start += len(batch)
        return pixels


def batches(frames: np.ndarray) -> Iterator[np.ndarray]:
    """A column's pixels in one pass, a few megabytes at a time, whether it is an array, encoded or lazy."""
    remaining, count = iter(frames), max(BATCH_BYTES // Field.of(frames).nbytes, 1)
    while batch := list(itertools.islice(remaining, count)):
        yield np.stack(batch)


def in_pieces(episode: Columns) -> Iterator[Columns]:
    """An imported episode for the writer: whole, or if it has large or lazy frames, as stretches of steps."""
    lazy = {
        key: column
        for key, column in episode.items()
        if isinstance(column, LazyFrames) and not is_next_observation(key)
    }
    arrays = {key: column for key, column in episode.items() if isinstance(column, np.ndarray)}
    maps = {key: column for key, column in arrays.items() if column.ndim > 2 and column.nbytes > 8 * BATCH_BYTES}
    # Pieces are staged, which writes them twice. The writer compares two views of one array without reading them.
    if not lazy and all(np.may_share_memory(maps[key], maps[key[1:]]) for key in maps if is_next_observation(key)):
        yield episode
        return
    large = [*lazy.values(), *maps.values()]  # such as depth
    count = max(BATCH_BYTES // sum(Field.of(column).nbytes for column in large), 1)
    # A next observation is the observation a step later, so each frame is read once for both.
    streams = {key: itertools.chain(column, episode["next", *key][-1:]) for key, column in lazy.items()}
    latest = {key: next(stream) for key, stream in streams.items()}
    for start in range(0, len(episode[ACTION]), count):
        piece = {key: column[start : start + count] for key, column in episode.items()}
        for key, stream in streams.items():
            frames = np.ascontiguousarray([latest[key], *itertools.islice(stream, count)])
            piece[key], piece["next", *key], latest[key] = frames[:-1], frames[1:], frames[-1]
        yield piece
