"""Our own buffers, for exports, inspection, and imports with options."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import Recording
from lerobot_rl.errors import DatasetError, StorageError
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import DONE, TRUNCATED, Key, is_observation, key_name
from lerobot_rl.spec.metadata import split_metadata
from lerobot_rl.store.copying.source import SourceFolder
from lerobot_rl.store.verify import Extent, is_intact


class BufferRecordings:
    """The episodes that were stored when this was made, verified before they are read. Short ones come together.

    One that is damaged, unwanted or dropped by an edit is a single blank step, which holds its place among the
    episodes' positions.
    """

    def __init__(self, path: Path, options: ImportOptions) -> None:
        self._source = SourceFolder.indexed(path)
        self._options = options
        self._is_intact: dict[int, bool] = {}

    def __iter__(self) -> Iterator[Recording]:
        if not (source := self._source):
            return
        data_spec = DataSpec.from_json(source.metadata or {}, source.root / "metadata.json")
        for numbers in source.runs(self._options.wants):
            joined = _joined(source, numbers) if len(numbers) > 1 else None
            for recording in [joined] if joined else filter(None, (self._alone(source, each) for each in numbers)):
                recording.keep_all, recording.fps, recording.data_spec = True, data_spec.fps, data_spec
                yield recording

    def _alone(self, source: SourceFolder, number: int) -> Recording | None:
        if not (extent := source.edited_extent(number)):
            dropped = _recording(f"{source.root}, episode {number}", _blank_step(source), number)
            return dataclasses.replace(dropped, is_dropped=True)
        wanted = self._options.wants(number)
        if wanted and number not in self._is_intact:
            self._is_intact[number] = is_intact(source.files, extent)
        try:
            columns = _columns(source, extent) if wanted and self._is_intact[number] else _blank_step(source)
        except StorageError:
            if not source.has_evicted(extent):
                raise
        if source.has_evicted(extent):
            return None
        columns, episode_metadata = split_metadata(columns)
        recording = _recording(f"{source.root}, episode {number}", columns, number)
        recording.metadata = episode_metadata
        recording.damaged_in = source.root if wanted and not self._is_intact[number] else None
        return recording


def _joined(source: SourceFolder, numbers: range) -> Recording | None:
    if not (run := source.read_run(numbers)):
        return None
    recording = _recording(f"{source.root}, episodes {numbers[0]} to {numbers[-1]}", run[0], numbers[0])
    recording.stops = run[1]
    recording.tasks = source.labels.tasks_of(numbers) if source.labels.task_count else None
    return recording


def _recording(name: str, columns: dict[Key, Any], number: int) -> Recording:
    named = {key_name(key): column for key, column in columns.items()}
    return Recording(name, "lerobot_rl buffer", named, True, number)


def _columns(source: SourceFolder, extent: Extent) -> dict[Key, Any]:
    layout = source.layout
    unread = [key for key in layout.large if key not in layout.encoded]
    columns: dict[Key, Any] = dict(source.read(extent, 0, extent.length, [k for k in layout.schema if k not in unread]))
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
    """An episode's raw frames, or those of their twin, which are read a slice at a time."""

    def __init__(self, source: SourceFolder, extent: Extent, key: Key, side: Key) -> None:
        self._source, self._extent, self._key, self._side = source, extent, key, side
        field = source.layout.schema[key]
        self.shape: tuple[int, ...] = (extent.length, *field.shape)
        self.dtype = field.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, step = rows.indices(self._extent.length)
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        values = self._source.read(self._extent, start, stop - start, [self._key])[self._side]
        if self._source.has_evicted(self._extent):
            raise DatasetError("its writer evicted it while it was being read. Convert a copy, or stop the writer.")
        return values[::step]
