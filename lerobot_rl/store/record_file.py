"""A file of fixed-size records, written with system calls and read through a memory map."""

import contextlib
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.store import paging


class RecordFile:
    """`array` is a read-only map of the records. It may reach past the file's end, so callers index what is committed.

    Writes use `pwrite`, which reports a full disk as an error where a store into the map would raise SIGBUS.
    """

    _access = mmap.ACCESS_READ
    is_held = False  # whether its map holds a shared lock on it

    def __init__(self, path: Path, dtype: np.dtype, limit: int) -> None:
        self.path = path
        self.dtype = dtype
        self.limit = limit
        self.array = np.empty(0, dtype)
        self._descriptor: int | None = None
        self._needs_syncs = durable.needs_syncs(path)
        self._first_opened: os.stat_result | None = None

    def cover(self, count: int) -> np.ndarray:
        """A map of at least the first `count` records. Use the result, since other threads replace `array`."""
        if count <= len(array := self.array):
            return array
        needed = count * self.dtype.itemsize
        with durable.disk_errors(f"read {self.path}"), self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            self._first_opened = self._first_opened or status
            if status.st_size < needed:
                raise StorageError(f"{self.path} is cut short: it has {status.st_size:,} of {needed:,} bytes.")
            if self.is_held:  # the map keeps the lock for as long as it lives
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return self._map(file.fileno(), count)

    def read(self, slots: np.ndarray) -> np.ndarray:
        """A copy of records, byte for byte: indexing `array` would not keep the padding between fields."""
        raw = self.cover(int(slots.max()) + 1).reshape(-1).view(np.uint8).reshape(-1, self.dtype.itemsize)
        return np.frombuffer(paging.take(raw, paging.pages_of(raw), slots), self.dtype)

    def write(self, position: int, records: np.ndarray) -> None:
        """Write records from `position` on, wrapping around at `limit`."""
        first = position % self.limit
        room = self.limit - first
        self._write_at(first, records[:room])
        if len(records) > room:
            self._write_at(0, records[room:])

    def lengthen(self, count: int) -> None:
        """Make the file at least `count` records long."""
        descriptor = self._writable()
        os.ftruncate(descriptor, max(os.fstat(descriptor).st_size, count * self.dtype.itemsize))

    def sync(self) -> None:
        descriptor = self._writable()
        if self._needs_syncs:
            durable.sync(descriptor)

    def is_in_place(self) -> bool:
        """Whether `path` still leads to the file that was mapped, if one was. The map keeps its inode from reuse."""
        try:
            return self._first_opened is None or os.path.samestat(self._first_opened, self.path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _write_at(self, slot: int, records: np.ndarray) -> None:
        descriptor = self._writable()
        write_at(descriptor, np.ascontiguousarray(records).reshape(-1).view(np.uint8).data, slot * self.dtype.itemsize)
        if slot + len(records) > len(self.array):
            self._map_ahead(descriptor, min(2 * (slot + len(records)), self.limit))

    def _map_ahead(self, descriptor: int, count: int) -> None:
        # A new map faults every page in again, so a growing file is mapped well past its end.
        # `mmap` only allows that if the file is that long for a moment.
        size = os.fstat(descriptor).st_size
        self.lengthen(count)
        try:
            self._map(descriptor, count)
        finally:
            os.ftruncate(descriptor, size)

    def _map(self, descriptor: int, count: int) -> np.ndarray:
        memory = paging.Pages(descriptor, count * self.dtype.itemsize, access=self._access)
        self.array = array = np.frombuffer(memory, self.dtype)
        return array

    def _writable(self) -> int:
        if self._descriptor is None:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            close_with(self, descriptor)
            self._sync_name()
            self._descriptor = descriptor
        return self._descriptor

    def _sync_name(self) -> None:
        durable.sync_path(self.path.parent)


class ScratchFile(RecordFile):
    """One whose writer stores into the map, since it scatters its records. Its owner syncs its name."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        super().__init__(path, dtype, 2**62)

    def reserve(self, start: int, stop: int) -> None:
        """Write zeros where records will go, so that a full disk is an error now, and not a SIGBUS then."""
        self._access = mmap.ACCESS_WRITE
        descriptor = self._writable()
        end = stop * self.dtype.itemsize
        for offset in range(start * self.dtype.itemsize, end, len(_ZEROS)):
            write_at(descriptor, _ZEROS[: end - offset], offset)
        if stop > len(self.array):
            self._map_ahead(descriptor, 8 * stop)

    def length(self) -> int:
        """How many records the file has, if it is there."""
        return self.path.stat().st_size // self.dtype.itemsize if self.path.exists() else 0

    def _sync_name(self) -> None:
        """No step waits for a sync."""


_ZEROS = memoryview(bytes(1 << 21))


def write_at(descriptor: int, content: bytes | memoryview, offset: int) -> None:
    data = memoryview(content)
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def close_with(owner: object, descriptor: int) -> Callable[[], object]:
    """Close a descriptor when its owner is collected, or sooner by calling the result."""
    close = weakref.finalize(owner, os.close, descriptor)
    close.atexit = False  # staged steps are still being committed then
    return close
