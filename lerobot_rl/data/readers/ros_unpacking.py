"""`rosbags` decompresses whatever it is given, so these stop at the limit on a bag's contents in its place.

They reach into that library, so check them at each of its releases.
"""

import bz2
import functools
import importlib
import io
import sys
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import IO, Any

from lerobot_rl.data.limits import size_limit
from lerobot_rl.errors import DatasetError

_ZSTD = b"\x28\xb5\x2f\xfd"
_MODULES = {"lz4": "lz4.frame", "zstd": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"}
_BLOCK_BYTES = 1 << 20


class Unpacker:
    """For one bag, whose contents may come to `limit` bytes. A chunk that is read again counts once."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0
        self._sizes: dict[Hashable, int] = {}

    def check_file(self, path: Path) -> None:
        """A compressed file of a bag, before `rosbags` unpacks it onto the disk. Others are passed over."""
        with path.open("rb") as file:
            if file.read(len(_ZSTD)) == _ZSTD or path.suffix == ".zstd":
                file.seek(0)
                self._total += sum(map(len, _blocks("zstd", file, self._limit - self._total)))

    def unpack(self, codec: str, data: bytes, place: Hashable = None) -> bytes:
        """`place` tells apart the chunks that may be read again."""
        self._total -= self._sizes.pop(place, 0)
        limit = min(self._limit - self._total, size_limit(len(data)))
        content = b"".join(_blocks(codec, io.BytesIO(data), limit))
        self._total += len(content)
        if place is not None:
            self._sizes[place] = len(content)
        return content

    def limit_ros1_chunks(self, reader: Any) -> None:
        codecs = {unpack: name for name, unpack in sys.modules[type(reader).__module__].decompressors.items()}
        for place, chunk in reader.chunks.items():
            if (codec := codecs[chunk.decompressor]) != "none":
                reader.chunks[place] = chunk._replace(decompressor=functools.partial(self.unpack, codec, place=place))


def limit_mcap_chunks() -> None:
    """For the whole process. `rosbags` refuses a chunk that is longer than it claims, but only once it is unpacked."""
    decompressors = importlib.import_module("rosbags.rosbag2.storage_mcap").DECOMPRESSORS
    decompressors.update({codec: functools.partial(_mcap_chunk, codec) for codec in _MODULES})


def _mcap_chunk(codec: str, data: bytes, claimed: int) -> bytes:
    return b"".join(_blocks(codec, io.BytesIO(data), claimed))


def _blocks(codec: str, packed: IO[bytes], limit: int) -> Iterator[bytes]:
    module: Any = bz2 if codec == "bz2" else importlib.import_module(_MODULES[codec])
    size = 0
    with module.open(packed, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            size += len(block)
            if size > limit:
                raise DatasetError(f"its {codec} contents unpack to more than their limit of {limit:,} bytes.")
            yield block
