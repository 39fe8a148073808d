"""A buffer's episodes for an export, an inspection or an import with options. Each is verified before it is read."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.errors import DatasetError, StorageError
from lerobot_rl.spec.episode import DONE, TRUNCATED, Key, is_observation
from lerobot_rl.store.copying.source import SourceFolder
from lerobot_rl.store.labels.state import NO_LABELS
from lerobot_rl.store.verify import Extent, is_intact


class StoredEpisodes(NamedTuple):
    """One episode, or several short ones in a row.

    One that is damaged, unwanted or dropped by an edit is a single blank step, which holds its place.
    """

    numbers: range
    columns: dict[Key, Any]  # raw frames are read when they are sliced
    stops: np.ndarray | None = None  # of several, the row at which each stops
    tasks: np.ndarray | None = None  # of several, each one's
    is_dropped: bool = False
    is_damaged: bool = False


class VerifiedEpisodes:
    """Those that were stored when this was made, less any that are evicted before their turn.

    Unless `edited`, they are as they were recorded.
    """

    def __init__(self, root: Path, is_wanted: Callable[[int], bool], *, edited: bool = True) -> None:
        self._edited = edited
        self._source = SourceFolder.indexed(root)
        self._is_wanted = is_wanted
        self._is_intact: dict[int, bool] = {}  # so that a second pass does not verify again

    def __iter__(self) -> Iterator[StoredEpisodes]:
        source = self._source
        if source is None:
            return
        edited = source.labels.edits.by_episode if self._edited else {}
        for numbers in source.runs(lambda number: number not in edited and self._is_wanted(number)):
            run = source.reader.read_run(numbers) if len(numbers) > 1 else None
            if run:
                tasks = source.labels.tasks_of(numbers, edited=False) if source.labels.task_count else None
                yield StoredEpisodes(numbers, *run, tasks)
            else:
                yield from filter(None, (self._alone(source, number) for number in numbers))

    def _alone(self, source: SourceFolder, number: int) -> StoredEpisodes | None:
        numbers = range(number, number + 1)
        reader = source.reader if self._edited else source.reader._replace(labels=NO_LABELS)
        extent = reader.edited_extent(number)
        if extent is None:
            return StoredEpisodes(numbers, _blank_step(source), is_dropped=True)
        is_wanted = self._is_wanted(number)
        if is_wanted and number not in self._is_intact:
            self._is_intact[number] = is_intact(source.files, extent)
        is_damaged = is_wanted and not self._is_intact[number]
        if is_damaged and source.labels.edits[number].dropped:
            return StoredEpisodes(numbers, _blank_step(source), is_dropped=True)
        try:
            columns = _columns(source, extent) if is_wanted and not is_damaged else _blank_step(source)
        except StorageError:
            if not source.has_evicted(extent):
                raise
        return None if source.has_evicted(extent) else StoredEpisodes(numbers, columns, is_damaged=is_damaged)


def _columns(source: SourceFolder, extent: Extent) -> dict[Key, Any]:
    layout = source.layout
    unread = [key for key in layout.large if key not in layout.encoded]
    columns: dict[Key, Any] = dict(
        source.reader.read(extent, 0, extent.length, [k for k in layout.schema if k not in unread])
    )
    for key in unread:
        for side in _sides(key):
            columns[side] = _LargeColumn(source, extent, key, side)
    return columns


def _blank_step(source: SourceFolder) -> dict[Key, Any]:
    fields = source.layout.schema.items()
    columns = {side: np.zeros((1, *field.shape), field.dtype) for key, field in fields for side in _sides(key)}
    return columns | dict.fromkeys((DONE, TRUNCATED), np.ones((1, 1), bool))


def _sides(key: Key) -> list[Key]:
    return [key, ("next", *key)] if is_observation(key) else [key]


class _LargeColumn:
    """An episode's raw frames, or the next ones, which are read a slice at a time."""

    def __init__(self, source: SourceFolder, extent: Extent, key: Key, side: Key) -> None:
        self._source, self._extent, self._key, self._side = source, extent, key, side
        field = source.layout.schema[key]
        self.shape: tuple[int, ...] = (extent.length, *field.shape)
        self.dtype = field.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, step = rows.indices(self._extent.length)
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        values = self._source.reader.read(self._extent, start, stop - start, [self._key])[self._side]
        if self._source.has_evicted(self._extent):
            raise DatasetError("its writer evicted it while it was being read. Convert a copy, or stop the writer.")
        return values[::step]
