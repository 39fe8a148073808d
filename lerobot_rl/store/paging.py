"""Tells the system what is about to be read from a map, so that a cold buffer costs about the bytes that it serves.

Left alone, the system reads ahead of every page that it misses, up to megabytes. That suits a pass through the file,
and wastes nearly all of a random batch's reading.
"""

import mmap
import resource
from collections.abc import Iterable

import numpy as np

from lerobot_rl.store import threaded_copy

_SHORTEST_PASS = 4
_WARM_READS_PER_LOOK = 15  # asking the system about each would slow small frames by a few percent
_LARGEST_REQUEST = 1 << 17  # Linux ignores what a request has beyond its read-ahead, which is this by default


class Pages(mmap.mmap):
    """A read-only map of a file."""

    _advice = mmap.MADV_NORMAL
    _cold = True  # whether the last random read had to go to the disk
    _unwatched = 0  # how many more reads are taken to be warm

    def expect(self, advice: int) -> None:
        if advice != self._advice:
            self._advice = advice
            self.madvise(advice)

    def expect_slots(self, slots: np.ndarray) -> int:
        """Read ahead only for a pass, whose slots ascend through a stretch that they fill. Returns the advice."""
        count = slots.size  # the ends alone rule out nearly every random batch
        is_pass = count >= _SHORTEST_PASS and 0 < slots.item(-1) - slots.item(0) <= count and np.ptp(slots) <= count
        advice = mmap.MADV_NORMAL if is_pass else mmap.MADV_RANDOM
        self.expect(advice)
        return advice

    def fetch(self, starts: Iterable[int], size: int) -> None:
        """Start to read `size` bytes from each start, all at once and not page by page."""
        for start in starts:
            for offset in range(start - start % mmap.PAGESIZE, min(start + size, len(self)), _LARGEST_REQUEST):
                self.madvise(mmap.MADV_WILLNEED, offset, min(start + size - offset, _LARGEST_REQUEST))

    def take_large(self, records: np.ndarray, slots: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        """Random records that span several pages each."""
        if self._unwatched:
            self._unwatched -= 1
            return threaded_copy.take(records, slots, out)
        before, size = _blocks_read(), records.strides[0]
        if self._cold:  # else the requests would slow the copy by a tenth
            self.fetch((np.unique(slots % len(records)) * size).tolist(), size)
        values = threaded_copy.take(records, slots, out)
        self._cold = _blocks_read() != before
        self._unwatched = 0 if self._cold else _WARM_READS_PER_LOOK
        return values


def pages_of(records: np.ndarray) -> Pages | None:
    """The map that an array views from its start, if it views one."""
    owner: object = records
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner.obj if isinstance(owner, memoryview) and isinstance(owner.obj, Pages) else None


def take(records: np.ndarray, pages: Pages | None, slots: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """A copy of the records at `slots`, which may overshoot them by a lap."""
    if pages is not None and pages.expect_slots(slots) == mmap.MADV_RANDOM and records.strides[0] > mmap.PAGESIZE:
        return pages.take_large(records, slots, out)
    # For frames `take` is many times faster than indexing, but only outside its default mode, which buffers `out`.
    return records.take(slots, 0, out, "wrap")


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
