"""Pickles, plain or compressed, and the files of `torch.save`, `numpy.save` and `savez`, which may hold them."""

import bz2
import gzip
import io
import lzma
import math
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from lerobot_rl.data.limits import check_size, size_limit
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.foreign import check_not_foreign
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.readers.unpickle import unpickle
from lerobot_rl.data.recording import NoStepsError, Recording, naming
from lerobot_rl.errors import DatasetError

ZIP, _NPY = b"PK\x03\x04", b"\x93NUMPY"


class _Inflated(io.RawIOBase):
    """A bare zlib stream, as `joblib.dump` compresses by default."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._inflater = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self._inflater.eof:
            if not (packed := self._inflater.unconsumed_tail or self._file.read(1 << 16)):
                raise EOFError
            data = self._inflater.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        return len(data)


_COMPRESSED: dict[tuple[bytes, ...], tuple[str, Any]] = {
    (b"\x1f\x8b",): ("gzipped", gzip.open),
    (b"BZh",): ("bzip2", bz2.open),
    (b"\xfd7zXZ",): ("xz", lzma.open),
    (b"x\x01", b"x^", b"x\x9c", b"x\xda"): ("zlib", _Inflated),
}


def load(path: Path) -> tuple[str, Any]:
    """The kind of file, and its contents."""
    with naming(str(path)), path.open("rb") as file:
        try:
            return _load(file, size_limit(path.stat().st_size))
        except (
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            EOFError,
            ValueError,
            KeyError,
            NotImplementedError,
        ) as error:
            raise DatasetError(f"it is cut off or damaged ({error!s:.80}).") from error


def read(path: Path, options: ImportOptions) -> list[Recording]:
    container, value = load(path)
    recordings = recordings_in(value, str(path), container, options)
    for recording in recordings:
        # HIL-SERL's actor copies exactly the intervention steps into this folder, and strips their `infos`.
        marked = any("interven" in name for name in recording.columns)
        if recording.per_step and path.parent.name == "demo_buffer" and not marked:
            recording.columns["intervention"] = [True] * max(map(len, recording.columns.values()), default=0)
    return recordings


def _load(file: Any, limit: int) -> tuple[str, Any]:
    magic = file.peek(8)
    if magic.startswith(_NPY):
        return "npy", _load_array(file, limit)
    if not magic.startswith(ZIP):
        packing, unpacked = next((how for starts, how in _COMPRESSED.items() if magic.startswith(starts)), ("", None))
        stream = io.BufferedReader(unpacked(file)) if unpacked else file
        start = stream.peek(512)[:512]
        try:
            return f"{packing} pickle".lstrip(), unpickle(stream, limit)
        except DatasetError:
            check_not_foreign(start)
            raise
    with zipfile.ZipFile(file) as archive:
        check_size("its contents", sum(member.file_size for member in archive.infolist()), limit)
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise DatasetError("it is encrypted.")
        names = archive.namelist()
        if root := next((name.removesuffix("data.pkl") for name in names if name.endswith("/data.pkl")), None):
            with archive.open(f"{root}data.pkl") as member:
                return "torch.save", unpickle(member, limit, lambda key: archive.read(f"{root}data/{key}"))
        if not any(name.endswith(".npy") for name in names):
            if "policy.pth" in names:
                raise NoStepsError(
                    "it is a Stable-Baselines3 model, which has no steps. Its save_replay_buffer writes them."
                )
            raise NoStepsError("it is a zip archive, but not one of NumPy's, torch's or zarr's. Unpack it first.")
        arrays = {}
        for name in (name for name in names if name.endswith(".npy")):
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = _load_array(member, limit)
        return "npz", arrays


def _load_array(file: IO[bytes], limit: int) -> Any:
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        return unpickle(file, limit)
    check_size("an array", max(math.prod(shape) * dtype.itemsize, *shape, 0), limit)
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)
