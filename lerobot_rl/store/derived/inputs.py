"""What a compute function is given: an episode of which each key is read when it is first asked for."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tensordict import TensorDict

from lerobot_rl.errors import StorageError
from lerobot_rl.media.encoded import Codec, EncodedFrames
from lerobot_rl.spec.episode import Field, Key, is_next_observation, is_observation
from lerobot_rl.store.column import Column, EncodedColumn
from lerobot_rl.store.derived.build import RECORDED
from lerobot_rl.store.derived.rows import KeptSteps
from lerobot_rl.store.folder import BufferFolder, Snapshot
from lerobot_rl.upstream import lazy_tensordict

_PIECE_BYTES = 1 << 23
_MOST_ROWS_TOGETHER = 4096
_INDEX: Key = ("index",)


class InputColumn(NamedTuple):
    """A column that can be read, and the name of the build that it comes from."""

    column: Column
    build: str = RECORDED


Sources = dict[Key, InputColumn]


def build_of(sources: Sources, key: Key) -> str:
    return sources[key].build if key in sources else RECORDED


def rows_together(sources: Sources, key: Key, field: Field) -> int:
    """Up to how many rows of short episodes are read, and their results written, at once."""
    columns = _columns_for(sources, key).values()
    if any(isinstance(column, EncodedColumn) for column in columns):  # which are loaded by episode
        return 0
    row_bytes = field.nbytes + sum(column.field.nbytes for column in columns)
    return min(_PIECE_BYTES // row_bytes, _MOST_ROWS_TOGETHER)


def _columns_for(sources: Sources, key: Key) -> dict[Key, Column]:
    return {name: source.column for name, source in sources.items() if is_observation(name) or not is_observation(key)}


class EpisodeInputs:
    """The `kept` and stored steps of one episode or several short ones; for an observation, only their observations.

    `asked` collects the keys that were looked up, present or not. `overwritten` is set if the writer evicted a step
    before it was read; that read raises, so no function sees another step's bytes.
    """

    def __init__(
        self, folder: BufferFolder, snapshot: Snapshot, sources: Sources, numbers: np.ndarray, key: Key
    ) -> None:
        self.kept = KeptSteps(snapshot, numbers, folder.head.start, observations=is_observation(key))
        self.asked: set[Key] = set()
        self.overwritten = False
        self._folder = folder
        self._ring_wrap = snapshot.ring_wrap
        self._any_layout = False
        self._decoders: dict[Key, tuple[int, Iterator[np.ndarray]]] = {}  # each with its next row
        self._of_all: dict[Key, np.ndarray] = {}  # what has been read for several episodes
        self._columns = _columns_for(sources, key)
        self._keys = list(self._columns)
        if not is_observation(key):
            self._keys += [("next", *name) for name in self._columns if is_observation(name)]
            self._keys.append(_INDEX)

    def pieces(self, *, per_step: bool, any_layout: bool) -> Iterator[TensorDict]:
        """Each episode's rows or, with `per_step`, as many at a time as fit in a few megabytes.

        With `any_layout`, frames stay in memory as their decoder left them, which may be with the channels last.
        """
        self._any_layout = any_layout
        if per_step:
            row_bytes = sum(column.field.nbytes for column in self._columns.values())
            edges = [*range(0, len(self.kept), max(_PIECE_BYTES // row_bytes, 1)), len(self.kept)]
        else:
            edges = [0, *self.kept.stops.tolist()]
        for start, stop in itertools.pairwise(edges):
            readers = {key: functools.partial(self._serve, key, slice(start, stop)) for key in self._keys}
            yield lazy_tensordict(readers, (stop - start,), self._note)

    def _note(self, key: Key) -> None:
        self.asked.add(key[1:] if is_next_observation(key) else key)

    def _serve(self, key: Key, chosen: slice) -> np.ndarray:
        if len(self.kept.numbers) == 1:
            return self._read(key, chosen)
        if key not in self._of_all:
            self._of_all[key] = self._read(key, slice(None))
        return self._of_all[key][chosen].copy()  # the function may keep its piece, or change it

    def _read(self, key: Key, chosen: slice) -> np.ndarray:
        if key == _INDEX:
            return self.kept.rows(chosen).steps
        shift = int(is_next_observation(key))
        column = self._columns[key[shift:]]
        try:
            if isinstance(column, EncodedColumn):
                values = self._decode(column, key, chosen, shift)
            else:
                values = self.kept.rows(chosen, shift).read(column, self._ring_wrap)
        finally:
            self._check_not_evicted()
        return values if self._any_layout else np.ascontiguousarray(values)

    def _decode(self, column: EncodedColumn, key: Key, chosen: slice, shift: int) -> np.ndarray:
        count = chosen.stop - chosen.start
        position, frames = self._decoders.get(key, (None, iter(())))
        if position != chosen.start:
            encoded = self._load(column, chosen, shift)
            if count == len(self.kept) or all(chunk.codec != Codec.CLIP for chunk in encoded.chunks):
                return encoded.decode(_channels_last(encoded.shape) if self._any_layout else None)
            # One decoder runs on from piece to piece, since to start within a clip is to go back to a key frame.
            frames = iter(self._load(column, slice(chosen.start, None), shift))
        self._decoders[key] = chosen.stop, frames
        return np.stack(list(itertools.islice(frames, count)))

    def _load(self, column: EncodedColumn, chosen: slice, shift: int) -> EncodedFrames:
        references = self.kept.rows(chosen, shift).read(column, self._ring_wrap)
        self._check_not_evicted()
        return column.files.load(references, column.field)

    def _check_not_evicted(self) -> None:
        if self._folder.head.start > self.kept.rows(slice(1)).steps[0]:
            self.overwritten = True
            raise StorageError(f"Episode {self.kept.numbers[0]} was evicted while it was being read.")


def _channels_last(shape: tuple[int, ...]) -> np.ndarray:
    count, channels, height, width = shape
    return np.empty((count, height, width, channels), np.uint8).transpose(0, 3, 1, 2)
