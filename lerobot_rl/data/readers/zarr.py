"""Zarr stores of format 2 or 3, as a folder or a zip: Diffusion Policy's and UMI's. Rows are read as they are needed.

The `zarr` package builds whichever codec a store names, and one of those unpickles. Here each is from a fixed list.
"""

import bz2
import functools
import itertools
import json
import lzma
import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_size, size_limit
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.recording import Recording, naming
from lerobot_rl.data.rules.keys import ATTRIBUTES
from lerobot_rl.errors import DatasetError, LeRobotRLError, import_extra

MARKERS = (".zgroup", "zarr.json")
"""A store has one of these files at its root."""

_ARRAY, _LONGEST_METADATA = ".zarray", 1 << 24


def is_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in MARKERS)


def is_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return root_in(archive) is not None
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):  # which the reader of other zips words
        return False


def root_in(archive: zipfile.ZipFile) -> str | None:
    """What the names of a store in this zip begin with, if there is one."""
    markers = [name for name in archive.namelist() if name.rpartition("/")[2] in MARKERS]
    return min((name[: name.rfind("/") + 1] for name in markers), key=len, default=None)


def read(path: Path, options: ImportOptions) -> list[Recording]:
    with naming(str(path)):
        store = _Store(path)
        try:
            tree, arrays = _tree(store)
        except (
            AttributeError,
            KeyError,
            RecursionError,
            TypeError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise DatasetError(f"its zarr metadata is damaged ({error!r:.80}).") from error
        check_size("its contents", sum(array.claimed_bytes for array in arrays), size_limit(store.size))
    recordings = recordings_in(tree, str(path), "zarr", options)
    # Zarr omits a chunk that holds only the fill value, so this cannot be told from a partial download.
    absent = {
        f"chunks of '{array.name}' that are not there, read as its fill value": array.absent() for array in arrays
    }
    for recording in recordings[:1]:
        recording.decisions = {**recording.decisions, **absent}
    return recordings


class _Store:
    def __init__(self, path: Path) -> None:
        self._path, self._archive = path, None
        if path.is_dir():
            files = (file for file in path.rglob("*") if file.is_file())
            self.sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in files}
            self.size = sum(self.sizes.values())
            return
        self._archive = zipfile.ZipFile(path)
        self._root = root_in(self._archive) or ""
        members = (member for member in self._archive.infolist() if member.filename.startswith(self._root))
        self.sizes = {member.filename.removeprefix(self._root): member.file_size for member in members}
        self.size = path.stat().st_size
        check_size("its contents", sum(self.sizes.values()), size_limit(self.size))

    def read(self, name: str) -> bytes:
        return self._archive.read(self._root + name) if self._archive else (self._path / name).read_bytes()


def _tree(store: _Store) -> tuple[dict[str, Any], list["_Array"]]:
    tree: dict[str, Any] = {}
    arrays = []
    for name in sorted(store.sizes):
        *parents, last = name.split("/")
        if last not in (_ARRAY, ".zattrs", "zarr.json"):
            continue
        check_size(name, store.sizes[name], _LONGEST_METADATA)
        about, prefix = json.loads(store.read(name)), name.removesuffix(last)
        attributes = about if last == ".zattrs" else about.get("attributes", {})
        if last == _ARRAY or (last == "zarr.json" and about["node_type"] == "array"):
            arrays.append(array := _Array(store, prefix, about))
            _group(tree, parents[:-1])[parents[-1] if parents else "array"] = array if array.shape else array.scalar()
        if attributes and parents and (prefix + _ARRAY in store.sizes or about.get("node_type") == "array"):
            _group(tree, [*parents[:-1], ATTRIBUTES])[parents[-1]] = attributes
        elif attributes:
            _group(tree, [*parents, ATTRIBUTES]).update(attributes)
    return tree, arrays


def _group(tree: dict[str, Any], path: list[str]) -> dict[str, Any]:
    return functools.reduce(lambda group, name: group.setdefault(name, {}), path, tree)


class _Array:
    """It keeps the chunks that it read last, since an episode usually begins in the chunk where the last one ended."""

    def __init__(self, store: _Store, prefix: str, about: dict[str, Any]) -> None:
        self._store, self._prefix, self.name = store, prefix, prefix.rstrip("/").replace("/", ".")
        self.shape: tuple[int, ...] = tuple(about["shape"])
        if about["zarr_format"] == 2:
            chunks, kind, self._order = about["chunks"], about["dtype"], about["order"]
            self._codecs = [codec["id"] for codec in (*(about.get("filters") or ()), about["compressor"]) if codec]
            self._separator, self._first_part = about.get("dimension_separator") or ".", []
        else:
            chunks, kind, self._order = about["chunk_grid"]["configuration"]["chunk_shape"], about["data_type"], "C"
            settings = {codec["name"]: codec.get("configuration", {}) for codec in about["codecs"]}
            self._codecs = [name.removeprefix("numcodecs.") for name in settings if name != "bytes"]
            if settings.get("bytes", {}).get("endian") == "big":
                self._codecs.append("big-endian bytes")
            encoding = about["chunk_key_encoding"]
            self._first_part = ["c"] if encoding["name"] == "default" else []
            self._separator = encoding.get("configuration", {}).get("separator", "/" if self._first_part else ".")
        self._chunk: tuple[int, ...] = tuple(chunks)
        if len(self._chunk) != len(self.shape) or not all(type(n) is int and n >= 0 for n in self.shape + self._chunk):
            raise ValueError(f"'{self.name}' has an impossible shape")
        self._counts = [-(-side // max(step, 1)) for side, step in zip(self.shape, self._chunk, strict=True)]
        self.dtype = _dtype(kind)
        self._fill = about.get("fill_value") or 0
        padded = math.prod(max(count * step, 1) for count, step in zip(self._counts, self._chunk, strict=True))
        self.claimed_bytes = padded * self.dtype.itemsize + 256 * math.prod(max(count, 1) for count in self._counts)
        self._band = functools.lru_cache(1)(self._read_band)

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, tuple):  # an episode's steps
            return self[rows[0] : rows[0] + 1][0][rows[1]]
        start, stop, _ = rows.indices(self.shape[0])
        result, step = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype), max(self._chunk[0], 1)
        for band in range(start // step, -(-stop // step)):
            first, end = max(band * step, start), min((band + 1) * step, stop)
            result[first - start : end - start] = self._band(band)[first - band * step : end - band * step]
        return result

    def scalar(self) -> Any:
        return self._read_chunk(())[()] if self.dtype.kind in "biuf" else None

    def absent(self) -> int:
        return sum(self._key(place) not in self._store.sizes for place in itertools.product(*map(range, self._counts)))

    def _key(self, place: tuple[int, ...]) -> str:
        return self._prefix + (self._separator.join([*self._first_part, *map(str, place)]) or "0")

    def _read_band(self, band: int) -> np.ndarray:
        """The chunks that share their rows."""
        sizes = [count * step for count, step in zip(self._counts[1:], self._chunk[1:], strict=True)]
        values = np.empty((self._chunk[0], *sizes), self.dtype)
        for place in itertools.product(*map(range, self._counts[1:])):
            box = [slice(index * step, (index + 1) * step) for index, step in zip(place, self._chunk[1:], strict=True)]
            values[:, *box] = self._read_chunk((band, *place))
        return values[:, *map(slice, self.shape[1:])]

    def _read_chunk(self, place: tuple[int, ...]) -> np.ndarray:
        if unknown := [codec for codec in self._codecs if codec not in _DECODERS] or self.dtype.hasobject:
            what = f"the codec {unknown[0]!r:.40}" if isinstance(unknown, list) else "a dtype"
            raise DatasetError(
                f"'{self.name}' is stored with {what}, which is not read. Save it again with Blosc or Zstandard "
                f"and no shards, or leave it out with keys={{'{self.name.partition('.')[2] or self.name}': None}}."
            )
        key, size = self._key(place), math.prod(self._chunk) * self.dtype.itemsize
        try:
            if key not in self._store.sizes:
                return np.full(self._chunk, self._fill).astype(self.dtype)
            data: Any = self._store.read(key)
            for codec in reversed(self._codecs):
                data = _DECODERS[codec](data, size)
            return np.frombuffer(data, self.dtype).reshape(self._chunk, order=self._order)
        except LeRobotRLError:
            raise
        except Exception as error:  # each codec has errors of its own
            raise DatasetError(f"its chunk {key} is cut off or damaged ({error!s:.80}).") from error


def _dtype(kind: Any) -> np.dtype:
    """`object` for whatever is neither a number nor text of a fixed length."""
    try:
        dtype = np.dtype(kind if isinstance(kind, str) else object)
    except TypeError:
        return np.dtype(object)
    return dtype if dtype.kind in "biufSU" else np.dtype(object)


def _numcodec(name: str) -> Callable[[Any, int], Any]:
    """Decoding into memory of the chunk's size, a codec refuses data that would be larger."""
    return lambda data, size: getattr(import_extra("numcodecs", "zarr"), name)().decode(data, np.zeros(size, np.uint8))


def _image_codec(name: str) -> Callable[[Any, int], Any]:
    def decode(data: Any, size: int) -> Any:
        return getattr(import_extra("imagecodecs", "zarr"), f"{name}_decode")(data, out=bytearray(size)).reshape(-1)

    return decode


_DECODERS: dict[str, Callable[[Any, int], Any]] = {
    "blosc": _numcodec("Blosc"),
    "zstd": _numcodec("Zstd"),
    "lz4": _numcodec("LZ4"),
    "zlib": lambda data, size: zlib.decompressobj().decompress(data, size),
    "gzip": lambda data, size: zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(data, size),
    "bz2": lambda data, size: bz2.BZ2Decompressor().decompress(data, size),
    "lzma": lambda data, size: lzma.LZMADecompressor().decompress(data, size),
    "crc32c": lambda data, size: data[:-4],
    **{f"imagecodecs_{name}": _image_codec(name) for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")},
}
