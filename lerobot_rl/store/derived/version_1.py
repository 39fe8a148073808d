"""Derived columns of format version 1, which have no seals. Their values are carried over into a build."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lerobot_rl.errors import StorageError
from lerobot_rl.spec.episode import Key, is_observation
from lerobot_rl.store.column import Column
from lerobot_rl.store.derived.build import PROGRESS, discard, read_progress
from lerobot_rl.store.derived.inputs import rows_of
from lerobot_rl.store.folder import BufferFolder, Snapshot
from lerobot_rl.store.layout import UNLIMITED, schema_from_json
from lerobot_rl.store.record_file import RecordFile

_COPIED_BYTES = 1 << 23
_TOLERANCE = 2e-3  # of the largest value: what half precision or another device may change


class UnsealedColumn:
    """The values of the first `episodes` episodes, in files that are long enough and not ahead of the record."""

    def __init__(self, folder: BufferFolder, path: Path, key: Key, record: dict) -> None:
        snapshot = folder.latest()
        self.field = schema_from_json(record["field"])[key]
        self.episodes = int(record["episodes"])
        done = snapshot.table[: self.episodes]
        if not 0 < self.episodes == len(done):
            raise StorageError(f"{path} has episodes that {folder.root} lacks.")
        dtype = np.dtype((self.field.dtype, self.field.shape))
        values = RecordFile(path / "steps.bin", dtype, folder.capacity)
        finals = RecordFile(path / "finals.bin", dtype, UNLIMITED)
        self._column = Column(
            values.cover(min(int(done["stop"][-1]), folder.capacity)),
            None,
            finals.cover(int(done["final_slot"].max()) + 1) if is_observation(key) else None,
        )
        self.inputs: set[Key] = set()  # the keys that it is taken to be computed from
        self._path = path
        self._capacity = folder.capacity

    @classmethod
    def find(cls, folder: BufferFolder, path: Path, key: Key) -> "UnsealedColumn | None":
        record = read_progress(path / PROGRESS)
        try:
            return cls(folder, path, key, record) if record else None
        except (KeyError, TypeError, ValueError, StorageError):
            return None

    def episodes_to_check(self, snapshot: Snapshot) -> list[int]:
        """The oldest that is stored whole, and the newest: a lost file spoils the one, and a half copy the other."""
        stored = range(snapshot.first_episode, min(self.episodes, snapshot.head.episodes))
        if len(stored) > 1 and snapshot.table["start"][stored[0]] < snapshot.head.start:
            stored = stored[1:]
        return sorted({*stored[:1], *stored[-1:]})

    def pieces(self, snapshot: Snapshot, number: int, steps: np.ndarray) -> Iterator[np.ndarray]:
        rows = len(steps) if self._column.finals is None else len(steps) + 1
        length = max(_COPIED_BYTES // self.field.nbytes, 1)
        for start in range(0, rows, length):
            yield self._rows(snapshot, number, steps, start, min(start + length, rows))

    def agrees(self, snapshot: Snapshot, number: int, steps: np.ndarray, computed: Iterator[np.ndarray]) -> bool:
        start = 0
        for piece in computed:
            stored = self._rows(snapshot, number, steps, start, start + len(piece))
            if (stored.shape, stored.dtype) != (piece.shape, piece.dtype):
                return False
            allowed = _TOLERANCE * np.abs(piece).max() if piece.dtype.kind == "f" else 0
            if not np.allclose(stored, piece, rtol=0, atol=allowed):
                return False
            start += len(piece)
        return True

    def remove(self) -> None:
        discard(self._path)

    def _rows(self, snapshot: Snapshot, number: int, steps: np.ndarray, start: int, stop: int) -> np.ndarray:
        return rows_of(self._column, steps % self._capacity, int(snapshot.table["final_slot"][number]), start, stop)
