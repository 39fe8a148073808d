"""Small batches cost Python calls rather than bytes, so the next several are gathered by one set of calls."""

import collections
from collections.abc import Callable

from lerobot_rl.replay.sampling.samplers import StepSampler
from lerobot_rl.spec.episode import Columns

_MOST_BATCHES = 16
_MOST_BYTES = 1 << 21  # of all of them, which should stay in the processor's cache


class ReadAhead:
    """Serves exactly the batches that would have been drawn and read one by one.

    The sampler's draws are rehearsed and taken back. A batch is served only if the sampler then makes that very draw,
    and nothing has been written, edited or derived since. No more is read ahead than has been served since such a
    change, so at most half of the work is lost to the next.
    """

    def __init__(self) -> None:
        # Each with its draw's first random number, which tells that draw from any other.
        self._ready: collections.deque[tuple[float, Columns]] = collections.deque()
        self._reading: object = None
        self._draws: tuple[StepSampler, int] | None = None
        self._served = self._most = 0

    def take(
        self, reading: object, sampler: StepSampler, count: int, read: Callable[[StepSampler, int], Columns | None]
    ) -> Columns | None:
        """The next batch, or None if the caller is to draw and read it, and then show it to `measure`.

        `reading` is another object after each change. `read` draws once and gathers, or gives None after an eviction.
        """
        if reading is not self._reading or (sampler, count) != self._draws:
            self._ready.clear()
            self._reading, self._draws, self._served, self._most = reading, (sampler, count), 0, 0
        self._served += 1
        if not self._ready and (batches := min(self._served - 1, self._most)) > 1:
            self._fill(sampler, count, batches, read)
        if self._ready:
            mark, columns = self._ready.popleft()
            if sampler.skip(count).item(0) == mark:
                return columns
            sampler.rewind(count)  # it was seeded, restored or drawn from meanwhile
            self._ready.clear()
        return None

    def measure(self, batch: Columns) -> None:
        self._most = min(_MOST_BYTES // sum(column.nbytes for column in batch.values()), _MOST_BATCHES)

    def _fill(
        self, sampler: StepSampler, count: int, batches: int, read: Callable[[StepSampler, int], Columns | None]
    ) -> None:
        together = read(sampler, batches * count)
        sampler.rewind(batches * count)
        if together is None:
            return
        marks = sampler.skip(batches * count)[::count].tolist()
        sampler.rewind(batches * count)
        parts = [column.reshape(batches, count, *column.shape[1:]) for column in together.values()]
        for mark, *columns in zip(marks, *parts, strict=True):
            self._ready.append((mark, dict(zip(together, columns, strict=True))))
