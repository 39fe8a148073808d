"""One field's stored values, and the fastest way to copy some of them."""

import numpy as np

from lerobot_rl.episode import Field
from lerobot_rl.replay import pool


class Column:
    """`records` has an entry per ring slot: the value itself, or a packed row in which the value is called `name`.

    For an observation, `finals` holds the values that follow an episode's end, by final slot.
    """

    def __init__(self, records: np.ndarray, name: str | None = None, finals: np.ndarray | None = None) -> None:
        self.records = records
        self.name = name
        self.finals = finals
        self.field = Field.of(records[name] if name else records)
        self.is_image = self.field.is_image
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
