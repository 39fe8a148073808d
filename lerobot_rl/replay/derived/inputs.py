"""What a compute function is given: an episode of which each key is read when it is first asked for."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from tensordict import TensorDict

from lerobot_rl.episode import Key, is_observation, is_twin
from lerobot_rl.errors import StorageError
from lerobot_rl.replay.derived.build import RECORDED
from lerobot_rl.replay.disk.column import Column
from lerobot_rl.replay.disk.folder import BufferFolder, Snapshot
from lerobot_rl.upstream import lazy_tensordict

_PIECE_BYTES = 1 << 23


class Source(NamedTuple):
    """A column that can be read, and the name of the build that it comes from."""

    column: Column
    build: str = RECORDED


Sources = dict[Key, Source]


def build_of(sources: Sources, key: Key) -> str:
    return sources[key].build if key in sources else RECORDED


class EpisodeInputs:
    """The stored `steps` of an episode or, with `observations`, only their observations and the final one.

    `asked` collects the keys that were looked up, present or not. `overwritten` is set if the writer evicted a step
    before it was read; that read raises, so no function sees another step's bytes.
    """

    def __init__(
        self, folder: BufferFolder, snapshot: Snapshot, sources: Sources, number: int, *, observations: bool
    ) -> None:
        self.steps = folder.latest().steps_of(number)
        self.rows = len(self.steps) + 1 if observations else len(self.steps)
        self.asked: set[Key] = set()
        self.overwritten = False
        self._folder = folder
        self._lap = snapshot.lap
        self._number = number
        self._final_slot = int(snapshot.table["final_slot"][number])
        self._observations = observations
        self._columns = {
            key: source.column for key, source in sources.items() if is_observation(key) or not observations
        }

    def pieces(self, *, per_step: bool) -> Iterator[TensorDict]:
        """All rows at once or, with `per_step`, as many at a time as fit in a few megabytes."""
        row_bytes = sum(column.field.nbytes for column in self._columns.values())
        length = max(_PIECE_BYTES // row_bytes, 1) if per_step else self.rows
        for start in range(0, self.rows, length):
            yield self._piece(start, min(start + length, self.rows))

    def _piece(self, start: int, stop: int) -> TensorDict:
        readers: dict[Key, Callable[[], np.ndarray]] = {
            key: functools.partial(self._read, key, start, stop) for key in self._columns
        }
        if not self._observations:
            for key in filter(is_observation, self._columns):
                readers[("next", *key)] = functools.partial(self._read, key, start + 1, stop + 1)
            readers[("index",)] = self.steps[start:stop].copy
        return lazy_tensordict(readers, (stop - start,), self._note)

    def _note(self, key: Key) -> None:
        self.asked.add(key[1:] if is_twin(key) else key)

    def _read(self, key: Key, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, where the row after the last step is the final observation."""
        values = rows_of(self._columns[key], self.steps - self._lap, self._final_slot, start, stop)
        if self._folder.head.start > self.steps[0]:
            self.overwritten = True
            raise StorageError(f"Episode {self._number} was evicted while it was being read.")
        return values


def rows_of(column: Column, slots: np.ndarray, final_slot: int, start: int, stop: int) -> np.ndarray:
    """A copy of rows `start` to `stop` of an episode in `slots`, whose final observation follows its steps."""
    positions = np.minimum(np.arange(start, stop), len(slots) - 1)
    values = column.take(slots[positions])
    if stop > len(slots):
        assert column.finals is not None
        values[-1] = column.finals[final_slot]
    return values
