"""The arrays of a zarr store, which the `zarr` package reads once their metadata has passed our checks."""

import itertools
import math
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath, ZipStore

from lerobot_rl.data.limits import check_size, size_limit
from lerobot_rl.data.readers.zarr_codecs import UnlistedCodecError, with_listed_codecs
from lerobot_rl.errors import DatasetError


class Store:
    """`sizes` has each file's, by its name in the store. `size` is what they take on disk."""

    def __init__(self, root: StorePath, files: Path | zipfile.Path, sizes: dict[str, int], size: int) -> None:
        self._root = root
        self._files = files
        self.sizes = sizes
        self.size = size

    @classmethod
    def of_folder(cls, path: Path) -> Self:
        sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in path.rglob("*") if file.is_file()}
        return cls(StorePath(LocalStore(path, read_only=True)), path, sizes, sum(sizes.values()))

    @classmethod
    def of_zip(cls, path: Path, root: str) -> Self:
        archive = zipfile.ZipFile(path)
        members = [member for member in archive.infolist() if member.filename.startswith(root)]
        sizes = {member.filename.removeprefix(root): member.file_size for member in members}
        size = path.stat().st_size
        check_size("its contents", sum(sizes.values()), size_limit(size))
        store = zarr.core.sync.sync(ZipStore.open(path, mode="r"))  # in its own loop, since Jupyter's is running
        return cls(StorePath(store, root), zipfile.Path(archive, root), sizes, size)

    def read(self, name: str) -> bytes:
        return (self._files / name).read_bytes()

    def array(self, prefix: str, metadata: dict[str, Any]) -> "ZarrArray":
        return ZarrArray(self._root / prefix, prefix, metadata, self.sizes)


class ZarrArray:
    """It keeps the chunks that it read last, since an episode usually begins in the chunk where the last one ended.

    One that cannot be read is refused only when a row is asked for, so that `keys=` can leave it out.
    """

    def __init__(self, place: StorePath, prefix: str, metadata: dict[str, Any], files: dict[str, int]) -> None:
        self.name = prefix.rstrip("/").replace("/", ".")
        self.shape: tuple[int, ...] = tuple(metadata["shape"])
        self.dtype = _dtype(metadata.get("dtype", metadata.get("data_type")))
        self._prefix = prefix
        self._files = files
        self._chunk = tuple(metadata.get("chunks") or _chunk_shape(metadata))
        if len(self._chunk) != len(self.shape) or not all(type(n) is int and n >= 0 for n in self.shape + self._chunk):
            raise ValueError(f"'{self.name}' has an impossible shape")
        self._counts = [-(-side // max(step, 1)) for side, step in zip(self.shape, self._chunk, strict=True)]
        self._held_rows = range(0)
        self._held = np.empty(0)
        self._array: zarr.Array | None = None
        self._unread = "a dtype"
        try:
            if not self.dtype.hasobject:
                listed = with_listed_codecs(metadata, math.prod(self._chunk), self.dtype)
                self._array = zarr.Array.from_dict(place, listed)
        except UnlistedCodecError as error:
            self._unread = f"the codec {error.args[0]!r:.40}"

    @property
    def claimed_bytes(self) -> int:
        """With a cost for each chunk, so that countless empty ones are refused too."""
        padded = math.prod(max(count * step, 1) for count, step in zip(self._counts, self._chunk, strict=True))
        return padded * self.dtype.itemsize + 256 * math.prod(max(count, 1) for count in self._counts)

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, tuple):  # an episode's steps
            return self[rows[0] : rows[0] + 1][0][rows[1]]
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        if start not in self._held_rows:
            step = max(self._chunk[0], 1)
            chunks = range(start - start % step, stop + -stop % step)
            self._held_rows = range(0)
            self._held = self._read(slice(chunks.start, chunks.stop))
            self._held.flags.writeable = False  # views of it are given out
            self._held_rows = chunks
        held = self._held_rows
        values = self._held[start - held.start : stop - held.start]
        return values if stop <= held.stop else np.concatenate([values, self[held.stop : stop]])

    def scalar(self) -> Any:
        return self._read(())[()] if self.dtype.kind in "biuf" else None

    def absent(self) -> int:
        """How many of its chunks, or shards, have no file."""
        if self._array is None:
            return 0
        keys = map(self._array.metadata.encode_chunk_key, itertools.product(*map(range, self._counts)))
        return sum(self._prefix + key not in self._files for key in keys)

    def _read(self, rows: slice | tuple[()]) -> np.ndarray:
        if self._array is None:
            raise DatasetError(
                f"'{self.name}' is stored with {self._unread}, which is not read. Save it again with Blosc or "
                f"Zstandard, or leave it out with keys={{'{self.name.partition('.')[2] or self.name}': None}}."
            )
        try:
            return np.asarray(self._array[rows])
        except Exception as error:  # each codec has errors of its own
            where = f" in rows {rows.start} to {min(rows.stop, self.shape[0]) - 1}" if isinstance(rows, slice) else ""
            raise DatasetError(f"a chunk of '{self.name}'{where} is cut off or damaged ({error!s:.80}).") from error


def _chunk_shape(metadata: dict[str, Any]) -> list[int]:
    return metadata["chunk_grid"]["configuration"]["chunk_shape"] if metadata["zarr_format"] == 3 else []


def _dtype(kind: Any) -> np.dtype:
    """`object` for whatever is neither a number nor text of a fixed length."""
    try:
        dtype = np.dtype(kind if isinstance(kind, str) else object)
    except TypeError:
        return np.dtype(object)
    return dtype if dtype.kind in "biufSU" else np.dtype(object)
