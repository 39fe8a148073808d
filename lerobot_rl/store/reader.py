"""The one reader of stored episodes, for copies, exports, actors and the review page. Sampling has its own gather.

It reads with system calls, so a cut file or a bad sector gives zeros and not a crash. Whether the folder is sound, as
a `BufferFolder`, or is being salvaged, as a `SourceFolder`, only changes where the list of episodes comes from.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np

from lerobot_rl.errors import StorageError
from lerobot_rl.spec.episode import DONE, FRAME_ID, SUCCESS, Columns, Key, is_observation
from lerobot_rl.store.folder import BufferFolder, Files, Snapshot
from lerobot_rl.store.labels.state import LabelState
from lerobot_rl.store.verify import Extent, intact_final, intact_finals, read_records


class EpisodeReader(NamedTuple):
    """Of one commit. After reading, the caller asks whether a writer has evicted those steps meanwhile."""

    files: Files
    labels: LabelState
    table: np.ndarray  # a record for each episode
    oldest: int  # the first stored step

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        assert snapshot.files
        return cls(snapshot.files, snapshot.labels, snapshot.table, snapshot.head.start)

    def edited_extent(self, number: int) -> Extent | None:
        """The steps that its edit keeps of a stored episode, if any. `read` gives them with their edited values."""
        record = self.table[number]
        edit = self.labels.edits[number]
        first = int(record["start"])
        extent = Extent.of(number, record, max(self.oldest, first + edit.start), self.files.rows.limit)
        if edit.stop is not None:
            extent = extent._replace(length=first + edit.stop - extent.start)
        return extent._replace(edit=edit) if extent.length > 0 and not edit.dropped else None

    def read(self, extent: Extent, offset: int, count: int, keys: Collection[Key] | None = None) -> Columns:
        """`count` steps from `offset` on, with their next observations and the episode's metadata. Nothing is decoded.

        Without a record there is no final observation, so the episode's last step repeats its own.
        """
        layout = self.files.layout
        reaches_end = extent.record is not None and extent.start + offset + count == extent.record["stop"]
        final = intact_final(self.files, extent) if reaches_end else {}
        if final is None:
            root = self.files.rows.path.parent
            raise StorageError(f"Episode {extent.number} of {root} is damaged, or changed while it was being read.")
        rows = read_records(self.files.rows, extent.slot + offset, count + 1)
        is_done = rows[layout.names[DONE]][count - 1, 0]

        columns = {}
        for key in layout.schema if keys is None else keys:
            length = count + 1 if is_observation(key) else count
            if key in layout.large:
                values: Any = read_records(self.files.large[key], extent.slot + offset, length)
            else:
                values = rows[layout.names[key]][:length].copy()
            if key in final:
                values[-1] = final[key][0]
            elif is_done and is_observation(key):
                values[-1] = values[-2]
            if key in layout.encoded:
                values = self.files.frames.load(values, layout.schema[key])
            columns[key] = values[:count]
            if is_observation(key):
                columns[("next", *key)] = values[1:]

        metadata = self.labels.metadata(extent.number, edited=bool(extent.edit))
        if extent.edit:
            columns = extent.edit.applied(columns, int(rows[layout.names[FRAME_ID]][0]))
            metadata = extent.edit.with_judgement(metadata, self._cuts_success(extent))
        return columns | metadata.columns(count)

    def _cuts_success(self, extent: Extent) -> bool:
        if extent.record is None or extent.edit.stop is None:
            return False
        name = self.files.layout.names[SUCCESS]
        kept_end = read_records(self.files.rows, extent.slot + extent.length - 1, 1)
        recorded_end = read_records(self.files.rows, extent.slot + int(extent.record["stop"]) - extent.start - 1, 1)
        return bool(recorded_end[name].any() and not kept_end[name].any())

    def read_run(self, numbers: range) -> tuple[Columns, np.ndarray] | None:
        """Several short episodes' steps, and the row at which each stops. None if any is damaged, or was evicted."""
        layout = self.files.layout
        extent = Extent.of_run(self.table, numbers, self.oldest, self.files.rows.limit)
        rows = read_records(self.files.rows, extent.slot, extent.length)
        finals = intact_finals(self.files, self.table, numbers)
        if finals is None or not np.array_equal(layout.step_checksums(rows, {}, extent.start), rows["checksum"]):
            return None
        stops = self.table["stop"][numbers.start : numbers.stop] - extent.start
        columns = {key: rows[name].copy() for key, name in layout.names.items()}
        for key in layout.observations:
            following = np.roll(columns[key], -1, axis=0)
            following[stops - 1] = finals[layout.names[key]]
            columns[("next", *key)] = following
        return columns, stops


def read_episode(
    folder: BufferFolder, number: int, keys: Collection[Key] | None, steps: slice, *, edited: bool
) -> Columns | None:
    """From a folder that may be being written. Where its writer evicts some steps meanwhile, the rest are read."""
    while True:
        snapshot = folder.latest()
        reader = EpisodeReader.of(snapshot if edited else snapshot.unlabelled())
        extent = reader.edited_extent(number)
        chosen = range(extent.length if extent else 0)[steps]
        if not (extent and chosen):
            return None
        try:
            columns = reader.read(extent, chosen.start, len(chosen), keys)
        except StorageError:
            if folder.head.start <= extent.start + chosen.start:
                raise
        if folder.head.start <= extent.start + chosen.start:
            return columns
