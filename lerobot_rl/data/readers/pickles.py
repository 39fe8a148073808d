"""Pickles, plain or gzipped, and the files of `torch.save`, `numpy.save` and `numpy.savez`, which may hold pickles."""

import gzip
import math
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from lerobot_rl.data.limits import check_size, size_limit
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.readers.unpickle import unpickle
from lerobot_rl.data.recording import Recording, naming
from lerobot_rl.errors import DatasetError

_GZIP, _ZIP, _NPY = b"\x1f\x8b", b"PK\x03\x04", b"\x93NUMPY"


def read(path: Path, options: ImportOptions) -> list[Recording]:
    with naming(str(path)), path.open("rb") as file:
        limit = size_limit(path.stat().st_size)
        try:
            container, value = _load(file, limit)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, NotImplementedError) as error:
            raise DatasetError(f"it is cut off or damaged ({error!s:.80}).") from error
    recordings = recordings_in(value, str(path), container, options)
    for recording in recordings:
        # HIL-SERL's actor copies exactly the takeover steps into this folder, and strips their `infos`.
        marked = any("interven" in name for name in recording.columns)
        if recording.per_step and path.parent.name == "demo_buffer" and not marked:
            recording.columns["intervention"] = [True] * max(map(len, recording.columns.values()), default=0)
    return recordings


def _load(file: Any, limit: int) -> tuple[str, Any]:
    magic = file.peek(8)
    if magic.startswith(_GZIP):
        return "gzipped pickle", unpickle(gzip.GzipFile(fileobj=file), limit)  # type: ignore[arg-type]
    if magic.startswith(_NPY):
        return "npy", _load_array(file, limit)
    if not magic.startswith(_ZIP):
        return "pickle", unpickle(file, limit)
    with zipfile.ZipFile(file) as archive:
        check_size("its contents", sum(member.file_size for member in archive.infolist()), limit)
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise DatasetError("it is encrypted.")
        names = archive.namelist()
        if root := next((name.removesuffix("data.pkl") for name in names if name.endswith("/data.pkl")), None):
            with archive.open(f"{root}data.pkl") as member:
                return "torch.save", unpickle(member, limit, lambda key: archive.read(f"{root}data/{key}"))
        if not any(name.endswith(".npy") for name in names):
            raise DatasetError("it is a zip archive, but not one of NumPy's or torch's. Unpack it first.")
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
