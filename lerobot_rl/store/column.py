"""One field's stored values, and the fastest way to copy some of them."""

import mmap
from collections.abc import Callable

import numpy as np

from lerobot_rl.spec.episode import Field, Key
from lerobot_rl.store import paging, pool
from lerobot_rl.store.frame_files import FrameFiles


class Column:
    """`records` has an entry per ring slot: the value itself, or a packed row in which the value is called `name`.

    For an observation, `finals` holds the values that follow an episode's end, by final slot.
    """

    def __init__(self, records: np.ndarray, name: str | None = None, finals: np.ndarray | None = None) -> None:
        self.records = records
        self.name = name
        self.finals = finals
        self.field = Field.of(records[name] if name else records)
        self.pages = paging.pages_of(records)
        if finals is not None and (final_pages := paging.pages_of(finals)) is not None:
            final_pages.expect(mmap.MADV_RANDOM)
        # NumPy copies one opaque item per row several times faster than it copies a short row of numbers.
        self._item = np.dtype(f"V{self.field.nbytes}") if self.field.nbytes > self.field.dtype.itemsize else None

    def take(self, slots: np.ndarray) -> np.ndarray:
        """Slots may overshoot the ring by a lap."""
        if self.name:
            return self.unpack(paging.take(self.records, self.pages, slots))
        values = pool.empty(slots.shape + self.records.shape[1:], self.records.dtype)
        return paging.take(self.records, self.pages, slots, values)

    def unpack(self, rows: np.ndarray) -> np.ndarray:
        """This field of rows that have already been taken, as a contiguous array."""
        values = rows[self.name]
        if self._item is None or len(self.field.shape) > 1:
            return values.copy()
        return values.view(self._item).copy().view(self.field.dtype)


class EncodedColumn(Column):
    """Images of which `records` and `finals` hold references. `take` gives those too, and `decode` their pixels.

    `first_step` reads from the head which step is the oldest at this moment.
    """

    def __init__(self, references: Column, field: Field, files: FrameFiles, first_step: Callable[[], int]) -> None:
        super().__init__(references.records, None, references.finals)
        self.references = references
        self.field = field
        self.files = files
        self._first_step = first_step

    def decode(self, references: np.ndarray, needs: np.ndarray) -> np.ndarray:
        """Pixels in the references' shape. Each `needs` a step, and gives nonsense once that has been evicted."""
        pixels = pool.empty((references.size, *self.field.shape), self.field.dtype)

        def stored() -> np.ndarray:
            return np.broadcast_to(needs, references.shape).reshape(-1) >= self._first_step()

        self.files.decode(references.reshape(-1), pixels, stored)
        return pixels.reshape(references.shape + self.field.shape)


Entries = list[tuple[Key, Column]]


class BatchColumns:
    """The columns of a batch, sorted in advance by which step each is read at.

    Without `next_keys`, observations come without their counterparts under "next".
    """

    def __init__(self, columns: dict[Key, Column], *, next_keys: bool = True) -> None:
        self.columns = columns
        plain = [(key, column) for key, column in columns.items() if column.finals is None]
        seen = [(key, column) for key, column in columns.items() if column.finals is not None]
        self.inputs: Entries = [(key, column) for key, column in plain if key[0] != "next"]
        self.outcomes: Entries = [(key, column) for key, column in plain if key[0] == "next"]
        self.vectors: Entries = [(key, column) for key, column in seen if not column.field.is_image]
        self.frames: Entries = [(key, column) for key, column in seen if column.field.is_image]
        self.next_vectors: Entries = [(("next", *key), column) for key, column in self.vectors if next_keys]
        self.next_frames: Entries = [(("next", *key), column) for key, column in self.frames if next_keys]
        self.encoded = {key: column for key, column in columns.items() if isinstance(column, EncodedColumn)}
