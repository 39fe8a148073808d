"""Exact statistics of stored columns, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from lerobot_rl.errors import EmptyBufferError, SchemaError, StorageError
from lerobot_rl.media.encoded import group_rows
from lerobot_rl.replay.sampling.gather import Pick
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import ACTION, EPISODE, REWARD, Columns, Field, Key, Schema, is_observation, key_name
from lerobot_rl.store.column import EncodedColumn
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.upstream import BufferBase

_CHUNK_BYTES = 1 << 23


class Moments:
    """The mean, population standard deviation, minimum and maximum of rows seen so far; per channel for images."""

    def __init__(self) -> None:
        self.count: float = 0

    def add(self, rows: np.ndarray) -> None:
        if len(rows):
            self._include(*(_image_moments(rows) if Field.of(rows).is_image else _moments(rows)))

    def merge(self, other: "Moments") -> None:
        """As if the rows of `other`, which must have some, were added here too."""
        self._include(other.count, other.mean, other._squares, other.min, other.max)

    def include(self, weight: float, mean: np.ndarray, std: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        """As if `weight` rows with these statistics were added."""
        self._include(weight, mean, weight * std**2, low, high)

    def _include(self, count: float, mean: np.ndarray, squares: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        if self.count:  # Chan's update, which stays accurate however large the mean is
            delta, total = mean - self.mean, self.count + count
            squares = self._squares + squares + delta**2 * (self.count * count / total)
            mean = self.mean + delta * (count / total)
            low, high = np.minimum(self.min, low), np.maximum(self.max, high)
        self.count += count
        self.mean: np.ndarray = mean
        self.min: np.ndarray = low
        self.max: np.ndarray = high
        self._squares: np.ndarray = squares

    def result(self) -> dict[str, np.ndarray]:
        return {"mean": self.mean, "std": np.sqrt(self._squares / self.count), "min": self.min, "max": self.max}


def statistics(storage: EpisodeStorage, keys: Sequence[Key] | None) -> TensorDict:
    result = TensorDict()
    with storage.folder.lock:
        if not len(storage.refresh()):
            raise _no_steps(storage)
        stored = [key for key in storage.columns() if is_observation(key) or key in (ACTION, REWARD)]
        for key in stored if keys is None else keys:
            for name, value in _moments_of(storage, key).result().items():
                result[(*key, name)] = torch.as_tensor(value, dtype=torch.float32)
    return result


def _moments_of(storage: EpisodeStorage, key: Key) -> Moments:
    """Over the stored steps, less any that the writer evicts before they are read."""
    folder, moments = storage.folder, Moments()
    while not moments.count:
        if not len(storage.refresh()):
            raise _no_steps(storage)
        if (column := storage.columns().get(key)) is None:
            raise SchemaError(f"'{key_name(key)}' is not in {folder.root}.")
        taken = column.references if isinstance(column, EncodedColumn) else column
        for steps in _chunks(storage, max(_CHUNK_BYTES // taken.field.nbytes, 1)):
            values = taken.take(steps % folder.capacity)
            evicted = steps.searchsorted(folder.head.start)
            steps, values = steps[evicted:], values[evicted:]
            for rows in _pixels(folder, column, steps, values) if isinstance(column, EncodedColumn) else [values]:
                moments.add(rows)
    return moments


def _pixels(
    folder: BufferFolder, column: EncodedColumn, steps: np.ndarray, references: np.ndarray
) -> Iterator[np.ndarray]:
    """The frames of these steps, in one pass over each episode."""
    for _, rows in group_rows(references["episode"]):
        try:
            frames = column.files.load(references[rows], column.field)
        except StorageError:
            if folder.head.start <= steps[rows[-1]]:
                raise
        else:
            yield from frames.batches()


def _no_steps(storage: EpisodeStorage) -> EmptyBufferError:
    return EmptyBufferError(f"{storage.folder.root} has no steps to compute statistics of.")


def _chunks(storage: EpisodeStorage, size: int) -> Iterator[np.ndarray]:
    ranges = storage.ranges
    return (
        ranges.steps(np.arange(rank, min(rank + size, ranges.end))) for rank in range(ranges.first, ranges.end, size)
    )


_Sums = tuple[int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _moments(rows: np.ndarray) -> _Sums:
    rows = rows.astype(np.float64)
    mean = rows.mean(axis=0)
    return len(rows), mean, ((rows - mean) ** 2).sum(axis=0), rows.min(axis=0), rows.max(axis=0)


def _image_moments(images: np.ndarray) -> _Sums:
    # A histogram is exact and needs no float copy of the frames.
    channels: Iterable[torch.Tensor] = (torch.from_numpy(images[:, channel].flatten()) for channel in range(3))
    counts = np.stack([torch.bincount(channel, minlength=256).numpy() for channel in channels])
    levels, count = np.arange(256.0), images[:, 0].size
    mean = counts @ levels / count
    squares = (counts * (levels - mean[:, None]) ** 2).sum(axis=1)
    low, high = (counts > 0).argmax(axis=1), 255 - (counts[:, ::-1] > 0).argmax(axis=1)
    mean, squares, low, high = (value.astype(np.float64).reshape(3, 1, 1) for value in (mean, squares, low, high))
    return count, mean, squares, low, high


class NewestSteps(NamedTuple):
    schema: Schema  # of what is served
    columns: Columns
    glimpses: Columns  # every key, at a few steps of the newest episode
    has_parts_of_episodes: bool


def newest_steps(
    replay: BufferBase, most: int, keys: Sequence[Key], choose_glimpses: Callable[[int], np.ndarray]
) -> NewestSteps | None:
    """Of one commit, for a summary. `keys` must include the episode's number. None if there is no step."""
    storage: EpisodeStorage = replay.storage
    with storage.folder.lock:
        ranges = storage.refresh()
        if not len(ranges):
            return None
        schema = {key: column.field for key, column in storage.columns().items()}
        steps = ranges.steps(np.arange(max(ranges.first, ranges.end - most), ranges.end))
        columns = storage.read(Pick(steps), keys=[key for key in keys if key in schema])
        last_episode = steps[columns[EPISODE] == columns[EPISODE][-1]]
        glimpses = storage.read(Pick(last_episode[choose_glimpses(len(last_episode))]))
    return NewestSteps(schema, columns, glimpses, storage.splits_episodes)
