"""Where a batch's values are on disk."""

import numpy as np

from lerobot_rl.episode import DONE, EPISODE, Columns
from lerobot_rl.replay.disk.column import Entries
from lerobot_rl.replay.disk.folder import Snapshot

Finals = tuple[tuple[np.ndarray, ...], np.ndarray]
"""Positions in a batch whose observation follows an episode's last step, and the final slots that hold those."""


class Slots:
    """Ring `slots` in the shape of a batch. They may overshoot the ring by a lap."""

    def __init__(self, snapshot: Snapshot, slots: np.ndarray, finals: Finals | None = None) -> None:
        self._snapshot = snapshot
        self._slots = slots
        self._finals = finals
        self._rows: np.ndarray | None = None

    def read_into(self, batch: Columns, entries: Entries) -> None:
        for key, column in entries:
            if column.name is None:
                values = column.take(self._slots)
            else:
                rows = self._take_rows() if self._rows is None else self._rows
                # Short rows of numbers copy slowly, but `unpack` pays off only with the many steps of windows.
                values = column.unpack(rows) if rows.ndim > 1 else rows[column.name].copy()
            if self._finals:
                values[self._finals[0]] = column.finals[self._finals[1]]  # type: ignore[index]
            batch[key] = values

    def successors(self) -> "Slots":
        """Where the observations after these steps are."""
        snapshot, slots = self._snapshot, self._slots + 1
        rows = self._take_rows() if self._rows is None else self._rows
        ends = rows[snapshot.columns[DONE].name][..., 0].nonzero()
        if not len(ends[0]):
            return Slots(snapshot, slots)
        slots[ends] = self._slots[ends]  # the slot after an episode may lie past the end of the files
        episodes = snapshot.episodes_numbered(rows[snapshot.columns[EPISODE].name][ends])
        return Slots(snapshot, slots, (ends, episodes["final_slot"]))

    def stacked(self, depth: int, oldest: np.ndarray) -> "Slots":
        """With each observation preceded by the `depth - 1` before it, repeating that of the slot `oldest`."""
        newest = self._slots.copy()
        if self._finals:
            newest[self._finals[0]] += 1
        slots = np.maximum(newest[..., None] + np.arange(1 - depth, 1), oldest[..., None])
        slots[..., -1] = self._slots
        if not self._finals:
            return Slots(self._snapshot, slots)
        ends, final_slots = self._finals
        return Slots(self._snapshot, slots, ((*ends, np.full_like(ends[0], depth - 1)), final_slots))

    def after_first_of(self, earlier: "Slots") -> "Slots":
        """These windows, each preceded by the first position of the same window in `earlier`."""
        slots = np.concatenate([earlier._slots[:, :1], self._slots], axis=1)
        if not self._finals:
            return Slots(self._snapshot, slots)
        (samples, times, *stack), final_slots = self._finals
        return Slots(self._snapshot, slots, ((samples, times + 1, *stack), final_slots))

    def _take_rows(self) -> np.ndarray:
        """Once for all small fields, since cache misses are most of their cost."""
        self._rows = self._snapshot.columns[DONE].records.take(self._slots, mode="wrap")
        return self._rows
