"""What a buffer or a view with `unfinished=True` selects of the episodes that its own process has under way."""

from collections.abc import Sequence

import numpy as np

from lerobot_rl.media.resize import Box, CropResize, Size, resize_frames
from lerobot_rl.replay.filters import AnyFilter, ByFlag, ByTask
from lerobot_rl.replay.runs import RunFilter
from lerobot_rl.replay.sampling.ranges import Bounds
from lerobot_rl.spec.episode import Field, Key
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store.column import Column, EncodedColumn
from lerobot_rl.store.derived.served import ServedColumns
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.staging import Stage
from lerobot_rl.store.under_way import StageSnapshot
from lerobot_rl.store.writer import EpisodeWriter

_NO_STEPS = np.zeros(0, np.int64)


class UnfinishedSteps:
    """None, where a filter or a derived column needs a whole episode. Callers hold the folder's lock."""

    def __init__(
        self, writer: EpisodeWriter, folder: BufferFolder, filters: Sequence[AnyFilter], derived: ServedColumns
    ) -> None:
        self.writer = writer
        self.snapshot: StageSnapshot | None = None
        self.bounds: Bounds = _NO_STEPS, _NO_STEPS  # of the runs that are selected
        self.by_task = [each for each in filters if isinstance(each, ByTask)]
        self._folder = folder
        self._filters = filters
        self._derived = derived
        self._flags = [each.key for each in filters if isinstance(each, ByFlag)]
        self._flagged = _NO_STEPS
        self._judged: tuple[Stage | None, bool] = None, False

    def refresh(self) -> StageSnapshot | None:
        """Catch up with the writer. None if it has no step that could be served."""
        earlier = self.snapshot
        with self._folder.writing:  # so that each step is either in the folder's snapshot or in this one
            self._folder.refresh()
            stage = self.writer.stage
            if not (stage and self._can_serve(stage)):
                self.snapshot = None
                self.bounds = _NO_STEPS, _NO_STEPS
            elif earlier is None or earlier.stage is not stage or earlier.revision != stage.revision:
                snapshot = StageSnapshot(stage, earlier)
                self.bounds = self._select(snapshot, earlier)
                self.snapshot = snapshot
        return self.snapshot

    def window_starts(self, length: int) -> Bounds:
        """The selected steps from which `length` of them follow in a row, as of the last `refresh`."""
        starts, stops = self.bounds
        if length == 1:
            return starts, stops
        fits = stops - starts >= length
        return starts[fits], stops[fits] - (length - 1)

    def count(self, length: int = 1) -> int:
        self.refresh()
        starts, stops = self.window_starts(length)
        return int((stops - starts).sum())

    def count_unfiltered(self) -> int:
        """The caller holds the folder's `writing` in place of its lock."""
        stage = self.writer.stage
        return len(stage) if stage and self._can_serve(stage) else 0

    def tasks(self) -> list[Task]:
        """Those of the stored episodes, and then those that only episodes under way have, as of the last `refresh`."""
        under_way = self.snapshot.distinct_tasks() if self.snapshot else []
        return list(dict.fromkeys([*self._folder.snapshot.labels.tasks, *under_way]))

    def served_columns(self, snapshot: StageSnapshot) -> dict[Key, Column]:
        columns = snapshot.columns
        for crop_resize in self._derived.crop_resizes():
            columns = columns | _resized(columns, crop_resize)
        return columns

    def _can_serve(self, stage: Stage) -> bool:
        if self._judged[0] is not stage:
            self._judged = stage, all(self._needs_no_end(each, stage) for each in self._filters)
        has_derived = self._derived and any(layer.columns for layer in self._derived.layers())
        return self._judged[1] and not has_derived

    def _needs_no_end(self, by: AnyFilter, stage: Stage) -> bool:
        if isinstance(by, RunFilter):
            return by.keeps_unfinished(self._folder, stage.journal.layout.schema)
        return isinstance(by, ByTask) or (isinstance(by, ByFlag) and not by.whole)

    def _select(self, snapshot: StageSnapshot, earlier: StageSnapshot | None) -> Bounds:
        starts = snapshot.starts
        stops = snapshot.stops
        if self._flags:
            starts, stops = self._flagged_runs(snapshot, earlier)
        for by in self.by_task:
            numbers = snapshot.episodes[snapshot.stops.searchsorted(starts, "right")]
            has_task = np.array([task in by.tasks for task in snapshot.tasks(numbers)], bool)
            starts = starts[has_task]
            stops = stops[has_task]
        return starts, stops

    def _flagged_runs(self, snapshot: StageSnapshot, earlier: StageSnapshot | None) -> Bounds:
        """Each step's flags are read once."""
        new = snapshot.steps_since(earlier)
        for key in self._flags:
            new = new[snapshot.columns[key].take(snapshot.slots(new))[:, 0]]
        self._flagged = steps = np.union1d(self._flagged[snapshot.holds(self._flagged)], new)
        return steps[np.diff(steps, prepend=0) != 1], steps[np.diff(steps, append=0) != 1] + 1


class _ResizedColumn(Column):
    """Frames that are resized as they are read, to the same bits as the view's small copy will have."""

    def __init__(self, source: Column, size: Size, box: Box | None) -> None:
        finals = None if source.finals is None else np.zeros((1, 3, *size), np.uint8)
        super().__init__(source.records, None, finals)
        self.field = Field((3, *size), np.dtype(np.uint8))
        self._source = source
        self._size = size
        self._box = box

    def take(self, slots: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(slots, return_inverse=True)
        frames = self._source.take(distinct)
        if isinstance(self._source, EncodedColumn):
            frames = self._source.decode(frames, distinct)
        return resize_frames(frames, self._size, self._box)[places.reshape(slots.shape)]


def _resized(columns: dict[Key, Column], crop_resize: CropResize) -> dict[Key, Column]:
    cameras = {key: column.field for key, column in columns.items() if column.field.is_image}
    resized: dict[Key, Column] = {}
    for key, box in crop_resize.boxes(cameras).items():
        height, width = box[2:] if box else cameras[key].shape[1:]
        resized[key] = _ResizedColumn(columns[key], crop_resize.resize or (height, width), box)
    return resized
