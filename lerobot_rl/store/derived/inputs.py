"""What a compute function is given: an episode of which each key is read when it is first asked for."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from tensordict import TensorDict

from lerobot_rl.errors import StorageError
from lerobot_rl.media.encoded import Codec, EncodedFrames
from lerobot_rl.spec.episode import Key, is_next_observation, is_observation
from lerobot_rl.store.column import Column, EncodedColumn
from lerobot_rl.store.derived.build import RECORDED
from lerobot_rl.store.folder import BufferFolder, Snapshot
from lerobot_rl.upstream import lazy_tensordict

_PIECE_BYTES = 1 << 23


class InputColumn(NamedTuple):
    """A column that can be read, and the name of the build that it comes from."""

    column: Column
    build: str = RECORDED


Sources = dict[Key, InputColumn]


def build_of(sources: Sources, key: Key) -> str:
    return sources[key].build if key in sources else RECORDED


class EpisodeInputs:
    """The kept and stored `steps` of an episode or, with `observations`, only their observations and the final one.

    `asked` collects the keys that were looked up, present or not. `overwritten` is set if the writer evicted a step
    before it was read; that read raises, so no function sees another step's bytes.
    """

    def __init__(
        self, folder: BufferFolder, snapshot: Snapshot, sources: Sources, number: int, *, observations: bool
    ) -> None:
        kept = snapshot.steps_of(number)
        self.steps = kept[kept >= folder.head.start]
        self.rows = len(self.steps) + 1 if observations else len(self.steps)
        self.asked: set[Key] = set()
        self.overwritten = False
        self._folder = folder
        # The observation after a trimmed end is that of the next recorded step, and not the episode's final one.
        is_cut_short = len(self.steps) and self.steps[-1] + 1 < snapshot.table["stop"][number]
        with_following = np.append(self.steps, self.steps[-1] + 1) if is_cut_short else self.steps
        self.written = with_following if observations else self.steps  # whose slots the results go to
        self._slots = with_following - snapshot.ring_wrap
        self._number = number
        self._final_slot = int(snapshot.table["final_slot"][number])
        self._observations = observations
        self._any_layout = False
        self._decoders: dict[tuple[Key, int], tuple[int, Iterator[np.ndarray]]] = {}  # each with its next row
        self._columns = {
            key: source.column for key, source in sources.items() if is_observation(key) or not observations
        }

    def pieces(self, *, per_step: bool, any_layout: bool) -> Iterator[TensorDict]:
        """All rows at once or, with `per_step`, as many at a time as fit in a few megabytes.

        With `any_layout`, frames stay in memory as their decoder left them, which may be with the channels last.
        """
        self._any_layout = any_layout
        row_bytes = sum(column.field.nbytes for column in self._columns.values())
        length = max(_PIECE_BYTES // row_bytes, 1) if per_step else self.rows
        for start in range(0, self.rows, length):
            yield self._piece(start, min(start + length, self.rows))

    def _piece(self, start: int, stop: int) -> TensorDict:
        readers: dict[Key, Callable[[], np.ndarray]] = {
            key: functools.partial(self._read, key, 0, start, stop) for key in self._columns
        }
        if not self._observations:
            for key in filter(is_observation, self._columns):
                readers[("next", *key)] = functools.partial(self._read, key, 1, start, stop)
            readers[("index",)] = self.steps[start:stop].copy
        return lazy_tensordict(readers, (stop - start,), self._note)

    def _note(self, key: Key) -> None:
        self.asked.add(key[1:] if is_next_observation(key) else key)

    def _read(self, key: Key, shift: int, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` of a key, or with a `shift` of 1 of its next observation."""
        column = self._columns[key]
        try:
            if isinstance(column, EncodedColumn):
                values = self._decode(column, (key, shift), start + shift, stop + shift)
            else:
                values = rows_of(column, self._slots, self._final_slot, start + shift, stop + shift)
        finally:
            self._check_not_evicted()
        return values if self._any_layout else np.ascontiguousarray(values)

    def _decode(self, column: EncodedColumn, side: tuple[Key, int], start: int, stop: int) -> np.ndarray:
        position, frames = self._decoders.get(side, (None, iter(())))
        if position != start:
            encoded = self._load(column, start, stop)
            if stop - start == self.rows or all(chunk.codec != Codec.CLIP for chunk in encoded.chunks):
                return encoded.decode(_channels_last(encoded.shape) if self._any_layout else None)
            # One decoder runs on from piece to piece, since to start within a clip is to go back to a key frame.
            frames = iter(self._load(column, start, self.rows + side[1]))
        self._decoders[side] = stop, frames
        return np.stack(list(itertools.islice(frames, stop - start)))

    def _load(self, column: EncodedColumn, start: int, stop: int) -> EncodedFrames:
        references = rows_of(column, self._slots, self._final_slot, start, stop)
        self._check_not_evicted()
        return column.files.load(references, column.field)

    def _check_not_evicted(self) -> None:
        if self._folder.head.start > self.steps[0]:
            self.overwritten = True
            raise StorageError(f"Episode {self._number} was evicted while it was being read.")


def rows_of(column: Column, slots: np.ndarray, final_slot: int, start: int, stop: int) -> np.ndarray:
    """A copy of rows `start` to `stop` of an episode in `slots`, whose final observation follows its steps."""
    positions = np.minimum(np.arange(start, stop), len(slots) - 1)
    values = column.take(slots[positions])
    if stop > len(slots):
        assert column.finals is not None
        values[-1] = column.finals[final_slot]
    return values


def _channels_last(shape: tuple[int, ...]) -> np.ndarray:
    count, channels, height, width = shape
    return np.empty((count, height, width, channels), np.uint8).transpose(0, 3, 1, 2)
