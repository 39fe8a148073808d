"""Where a batch's values are on disk, and where its episodes begin and end."""

import numpy as np

from lerobot_rl.spec.episode import DONE, EPISODE, Columns, Key
from lerobot_rl.store.column import Entries
from lerobot_rl.store.folder import Snapshot
from lerobot_rl.store.labels.columns import LabelledColumn
from lerobot_rl.store.under_way import StageSnapshot

Readable = Snapshot | StageSnapshot

Finals = tuple[tuple[np.ndarray, ...], np.ndarray]
"""Positions in a batch whose observation follows an episode's last step, and the final slots that hold those."""

_FEW_ROWS = 256


def by_sample(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """One value for each sample, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


class SampleBounds:
    """For each sample, the steps of its episode that may be read with it."""

    def __init__(self, snapshot: Readable, episodes: np.ndarray, limits: np.ndarray | None) -> None:
        self._records = snapshot.episodes_numbered(episodes)
        self._oldest = snapshot.head.start
        self._limits = limits
        self.starts: np.ndarray = self._records["start"]

    @property
    def firsts(self) -> np.ndarray:
        """The episode's first step that is still stored."""
        return np.maximum(self.starts, self._oldest)

    @property
    def stops(self) -> np.ndarray:
        return self._records["stop"]

    @property
    def limits(self) -> np.ndarray:
        """Where reading must stop: at the episode's end, or sooner at the end of what a view selects."""
        return self.stops if self._limits is None else np.minimum(self._limits, self.stops)

    def clip(self, steps: np.ndarray) -> np.ndarray:
        """Steps `[B, ...]`, with the nearest that may be read in place of each that may not."""
        return np.minimum(np.maximum(steps, by_sample(self.firsts, steps)), by_sample(self.limits - 1, steps))


class Slots:
    """The ring's slots for steps in the shape of a batch. They may overshoot the ring by a lap."""

    def __init__(self, snapshot: Readable, steps: np.ndarray, finals: Finals | None = None) -> None:
        self._snapshot = snapshot
        self._steps = steps
        self._slots = snapshot.slots(steps)
        self._finals = finals
        self._rows: np.ndarray | None = None

    @classmethod
    def at_times(cls, snapshot: Readable, times: np.ndarray, stops: np.ndarray) -> "Slots":
        """Where the observations before these steps are, in episodes whose steps end before `stops`.

        Only for a time at the end is the step before it looked at, since any other's may have been overwritten.
        """
        is_after_the_end = times >= stops
        return cls(snapshot, times - is_after_the_end).successors(is_after_the_end)

    def read_into(self, batch: Columns, entries: Entries) -> None:
        for key, column in entries:
            if column.name is None:
                if isinstance(column, LabelledColumn) and self._rows is not None:
                    values = column.of_rows(self._rows)
                else:
                    values = column.take(self._slots)
            else:
                rows = self._take_rows() if self._rows is None else self._rows
                # Short rows of numbers copy slowly, but `unpack` pays off only with many of them.
                values = column.unpack(rows) if rows.size > _FEW_ROWS else rows[column.name].copy()
            if self._finals:
                values[self._finals[0]] = column.finals[self._finals[1]]  # type: ignore[index]
            batch[key] = values

    def index_column(self, key: Key) -> np.ndarray:
        """Each step's `episode` or `frame_id`, as a view of its row."""
        rows = self._take_rows() if self._rows is None else self._rows
        return rows[self._snapshot.columns[key].name]

    def last_of_windows(self) -> "Slots":
        last = Slots(self._snapshot, self._steps[:, -1])
        last._rows = None if self._rows is None else self._rows[:, -1]
        return last

    def successors(self, where: np.ndarray | None = None) -> "Slots":
        """Where the observations after these steps are. Outside `where`, the steps' own."""
        snapshot, steps = self._snapshot, self._steps + (1 if where is None else where)
        rows = self._take_rows() if self._rows is None else self._rows
        is_last = rows[snapshot.columns[DONE].name][..., 0]
        ends = (is_last if where is None else is_last & where).nonzero()
        if not len(ends[0]):
            return Slots(snapshot, steps)
        steps[ends] = self._steps[ends]  # the slot after an episode may lie past the end of the files
        episodes = snapshot.episodes_numbered(self.index_column(EPISODE)[ends])
        return Slots(snapshot, steps, (ends, episodes["final_slot"]))

    def _take_rows(self) -> np.ndarray:
        """Once for all small fields, since cache misses are most of their cost."""
        self._rows = self._snapshot.columns[DONE].records.take(self._slots, mode="wrap")
        return self._rows
