"""One field's stored values, and the fastest way to copy some of them."""

import numpy as np

from lerobot_rl.episode import Field
from lerobot_rl.replay import pool


class Column:
    """`steps` holds a value per ring slot. For an observation, `finals` holds those that follow an episode's end."""

    def __init__(self, steps: np.ndarray, finals: np.ndarray | None = None) -> None:
        self.field = Field.of(steps)
        self.is_observation = finals is not None
        self._steps = steps
        # NumPy indexes a 1-D array of opaque items several times faster than the rows of a strided 2-D one.
        self._items = None if steps.flags.c_contiguous else _as_items(steps, self.field)
        self._finals = None if finals is None else _as_items(finals, self.field)

    def take(self, slots: np.ndarray) -> np.ndarray:
        shape, dtype = self.field
        if self._items is not None:  # a field of the packed rows, all of which `take` would copy first
            return np.ndarray(slots.shape + shape, dtype, self._items[slots])
        # For frames `take` is many times faster than indexing, but only outside its default mode, which buffers `out`.
        return self._steps.take(slots, axis=0, out=pool.empty(slots.shape + shape, dtype), mode="clip")

    def take_finals(self, slots: np.ndarray) -> np.ndarray:
        assert self._finals is not None
        return np.ndarray(slots.shape + self.field.shape, self.field.dtype, self._finals[slots])


def _as_items(values: np.ndarray, field: Field) -> np.ndarray:
    size = field.nbytes
    item = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    return values.reshape(len(values), size // field.dtype.itemsize).view(item)[:, 0]
