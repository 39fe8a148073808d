"""Sets of stored steps, kept as ranges of consecutive step numbers so that upkeep is flat in the buffer's size."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.layout import Head

Bounds = tuple[np.ndarray, np.ndarray]
"""The starts and (exclusive) stops of ascending ranges."""


class StepRanges:
    """Follows a buffer's folder: `find(step)` is asked once for the ranges among the steps committed from `step` on.

    Members are ranked in order. Ranks from `first` up to `end` are stored, and a member's rank never changes
    short of a `restart`.
    """

    def __init__(self, folder: BufferFolder, find: Callable[[int], Bounds]) -> None:
        self.folder = folder
        self._find = find
        self.followers: weakref.WeakSet[Any] = weakref.WeakSet()  # whatever must `restart` along with these
        self.restart()

    def restart(self) -> None:
        """Forget the ranges, because `find` would now answer differently."""
        for follower in self.followers:
            follower.restart()
        self._head: Head | None = None
        self._edits = self.folder.snapshot.labels.edits  # under which the ranges are found
        self._table = np.empty((3, 0), np.int64)  # starts, stops and the rank after each run; with room to grow
        self._low = self._high = 0
        self._starts, self._stops, self._end_ranks = self._table
        self._offset: int | None = 0  # step minus rank, while there is no gap
        self._size = self._alike = 0  # of the last run, and how many runs in a row up to it have that size
        self.first = self.end = 0
        self._is_torn = False  # an interrupt came in the middle of an update

    @classmethod
    def of_episodes(cls, folder: BufferFolder) -> "StepRanges":
        """Every step that is kept, one run per episode. While all are kept, a step's rank is its number."""
        return cls(folder, lambda step: folder.snapshot.kept_from(step)[1:])

    def window_starts(self, length: int) -> "StepRanges":
        """The members from which `length` steps stay within one run."""

        def find(step: int) -> Bounds:
            starts, stops = self.update().bounds(step)
            return starts, stops - (length - 1)

        if length == 1:
            return self
        starts = StepRanges(self.folder, find)
        self.followers.add(starts)
        return starts

    def __len__(self) -> int:
        return self.end - self.first

    def update(self) -> "StepRanges":
        """Catch up with the folder's snapshot. The caller holds the folder's lock."""
        snapshot = self.folder.snapshot
        head = snapshot.head
        if snapshot.labels.edits is not self._edits:
            self.restart()
        if head is not self._head:
            if self._is_torn:
                self.restart()
            seen = self._head.stop if self._head else 0
            starts, stops = self._find(max(seen, head.start))
            self._is_torn = True
            self.end += max(head.start - seen, 0)
            self._append(starts[stops > starts], stops[stops > starts])
            self._evict(head.start)
            self._head, self._is_torn = head, False
        return self

    def steps(self, ranks: np.ndarray) -> np.ndarray:
        if self._offset is not None:
            return ranks + self._offset
        if self._alike >= len(self._stops) - 1:  # as under a time limit; the first run may have lost its start
            run = np.maximum((ranks - self._end_ranks[0]) // self._size + 1, 0)
        else:
            run = self._end_ranks.searchsorted(ranks, "right")
        return ranks + (self._stops[run] - self._end_ranks[run])

    def ranks(self, steps: np.ndarray) -> np.ndarray:
        """The inverse of `steps`, for stored members."""
        run = self._stops.searchsorted(steps, "right")
        return steps - (self._stops[run] - self._end_ranks[run])

    def draw(self, fractions: np.ndarray) -> np.ndarray:
        """The members at these fractions of the way through. This is several times quicker than drawing integers."""
        positions = (fractions * float(self.end - self.first)).astype(np.int64)
        return self.steps(positions + self.first) if self._offset is None else positions + (self.first + self._offset)

    def holds(self, steps: np.ndarray) -> np.ndarray:
        """Which of these steps are stored members."""
        starts, stops = self.bounds()
        return starts.searchsorted(steps, "right") > stops.searchsorted(steps, "right")

    def stops(self, steps: np.ndarray) -> np.ndarray:
        """Where the run of each of these members stops."""
        return self._stops[self._stops.searchsorted(steps, "right")]

    def bounds(self, step: int = 0) -> Bounds:
        """The stored ranges from `step` on."""
        step = max(step, self.folder.snapshot.head.start)
        run = self._stops.searchsorted(step, "right")
        return np.maximum(self._starts[run:], step), self._stops[run:]

    def members(self, step: int = 0) -> np.ndarray:
        """The stored members from `step` on."""
        starts, stops = self.bounds(step)
        return self.steps(np.arange(self.end - int((stops - starts).sum()), self.end))

    def _append(self, starts: np.ndarray, stops: np.ndarray) -> None:
        if self._high + len(starts) > self._table.shape[1]:
            live = self._table[:, self._low : self._high]
            self._table = np.empty((3, 2 * (live.shape[1] + len(starts))), np.int64)
            self._low, self._high = 0, live.shape[1]
            self._table[:, : self._high] = live
        self._table[:, self._high : self._high + len(starts)] = starts, stops, self.end + np.cumsum(stops - starts)
        self._high += len(starts)
        if len(sizes := stops - starts):
            others = np.flatnonzero(sizes != sizes[-1])
            continued = self._alike if sizes[-1] == self._size else 0
            self._alike = len(sizes) - 1 - int(others[-1]) if len(others) else continued + len(sizes)
            self._size = int(sizes[-1])
        self.end += int((stops - starts).sum())

    def _evict(self, start: int) -> None:
        self._low += int(self._table[1, self._low : self._high].searchsorted(start, "right"))
        self._starts, self._stops, self._end_ranks = self._table[:, self._low : self._high]
        if self._low == self._high:
            self.first, self._offset = self.end, 0
            return
        oldest = max(int(self._starts[0]), start)
        self.first = int(self._end_ranks[0] - (self._stops[0] - oldest))
        self._offset = oldest - self.first if self._stops[-1] - oldest == len(self) else None
