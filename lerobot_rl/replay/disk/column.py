"""One field's stored values, and the fastest way to copy some of them."""

import numpy as np

from lerobot_rl.episode import Field, Key
from lerobot_rl.replay.sampling import pool


class Column:
    """`records` has an entry per ring slot: the value itself, or a packed row in which the value is called `name`.

    For an observation, `finals` holds the values that follow an episode's end, by final slot.
    """

    def __init__(self, records: np.ndarray, name: str | None = None, finals: np.ndarray | None = None) -> None:
        self.records = records
        self.name = name
        self.finals = finals
        self.field = Field.of(records[name] if name else records)
        # NumPy copies one opaque item per row several times faster than it copies a short row of numbers.
        self._item = np.dtype(f"V{self.field.nbytes}") if self.field.nbytes > self.field.dtype.itemsize else None

    def take(self, slots: np.ndarray) -> np.ndarray:
        """Slots may overshoot the ring by a lap."""
        if self.name:
            return self.unpack(self.records.take(slots, mode="wrap"))
        # For frames `take` is many times faster than indexing, but only outside its default mode, which buffers `out`.
        values = pool.empty(slots.shape + self.field.shape, self.field.dtype)
        return self.records.take(slots, axis=0, out=values, mode="wrap")

    def unpack(self, rows: np.ndarray) -> np.ndarray:
        """This field of rows that have already been taken, as a contiguous array."""
        values = rows[self.name]
        if self._item is None or len(self.field.shape) > 1:
            return values.copy()
        return values.view(self._item).copy().view(self.field.dtype)


Entries = list[tuple[Key, Column]]


class BatchColumns:
    """The columns of a batch, sorted in advance by which step each is read at."""

    def __init__(self, columns: dict[Key, Column]) -> None:
        self.columns = columns
        plain = [(key, column) for key, column in columns.items() if column.finals is None]
        seen = [(key, column) for key, column in columns.items() if column.finals is not None]
        self.inputs: Entries = [(key, column) for key, column in plain if key[0] != "next"]
        self.outcomes: Entries = [(key, column) for key, column in plain if key[0] == "next"]
        self.vectors: Entries = [(key, column) for key, column in seen if not column.field.is_image]
        self.frames: Entries = [(key, column) for key, column in seen if column.field.is_image]
        self.next_vectors: Entries = [(("next", *key), column) for key, column in self.vectors]
        self.next_frames: Entries = [(("next", *key), column) for key, column in self.frames]
