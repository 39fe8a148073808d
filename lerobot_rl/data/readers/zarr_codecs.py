"""The codecs that a zarr store may name. The `zarr` package builds any, and one of those unpickles.

Nor does it limit what a chunk expands to. So it is given our own decompressors, which stop at the chunk's size.
"""

import dataclasses
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import imagecodecs
import numpy as np
from numcodecs.abc import Codec
from zarr.abc.codec import BytesBytesCodec

_CHECKSUMS = {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
_FILTERS = {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"}
_LEFT_TO_ZARR = _CHECKSUMS | _FILTERS | {"bytes", "transpose"}
_HEADERS = 1024  # bytes that checksums and filters may add to a chunk


class UnlistedCodecError(Exception):
    """Its argument is the codec's name."""


def with_listed_codecs(metadata: dict[str, Any], values: int, dtype: np.dtype) -> dict[str, Any]:
    """An array's metadata as `zarr` may be given it, for chunks of so many values."""
    limit = values * max(dtype.itemsize, 8) + _HEADERS  # a filter may store wider numbers
    if metadata["zarr_format"] == 3:
        return metadata | {"codecs": _format_3_codecs(metadata["codecs"], limit)}
    filters = [_format_2_codec(codec, limit) for codec in metadata.get("filters") or ()]
    compressor = metadata["compressor"] and _format_2_codec(metadata["compressor"], limit)
    separator = metadata.get("dimension_separator") or "."
    listed = {"filters": filters or None, "compressor": compressor, "dimension_separator": separator}
    return {"fill_value": None} | metadata | listed


def _format_2_codec(codec: dict[str, Any], limit: int) -> Any:
    if codec["id"] in _DECOMPRESSORS:
        return _Format2Decompressor(codec["id"], limit)
    if codec["id"] not in _LEFT_TO_ZARR:
        raise UnlistedCodecError(codec["id"])
    return codec


def _format_3_codecs(codecs: list[dict[str, Any]], limit: int) -> list[Any]:
    return [_format_3_codec(codec, limit) for codec in codecs]


def _format_3_codec(codec: dict[str, Any], limit: int) -> Any:
    name = codec["name"].removeprefix("numcodecs.")
    if name == "sharding_indexed":
        settings = codec["configuration"]
        inner = {part: _format_3_codecs(settings[part], limit) for part in ("codecs", "index_codecs")}
        return codec | {"configuration": settings | inner}
    if name in _DECOMPRESSORS:
        return _Format3Decompressor(name, limit)
    if name not in _LEFT_TO_ZARR:
        raise UnlistedCodecError(name)
    return codec


@dataclasses.dataclass
class _Format2Decompressor(Codec):
    name: str
    limit: int
    codec_id: ClassVar[str] = "lerobot_rl"

    def decode(self, buf: Any, out: Any = None) -> np.ndarray:
        return np.frombuffer(_DECOMPRESSORS[self.name](buf, self.limit), np.uint8)

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class _Format3Decompressor(BytesBytesCodec):
    name: str
    limit: int
    is_fixed_size = False

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = _DECOMPRESSORS[self.name](chunk_data.as_numpy_array(), self.limit)
        return chunk_spec.prototype.buffer.from_bytes(data)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError


def _blosc(data: Any, limit: int) -> Any:
    """Blosc trusts the lengths in its header, and would read past the end of a chunk that is cut off."""
    size, _, stored = struct.unpack_from("<III", data, 4)
    if size > limit or stored > len(data):
        raise ValueError(f"its header claims {size:,} bytes from {stored:,}")
    return imagecodecs.blosc_decode(data)


def _stream(name: str, **settings: Any) -> Callable[[Any, int], Any]:
    return lambda data, limit: getattr(imagecodecs, f"{name}_decode")(data, out=limit, **settings)


def _image(name: str) -> Callable[[Any, int], Any]:
    return lambda data, limit: getattr(imagecodecs, f"{name}_decode")(
        data, out=np.empty(limit, np.uint8).data
    ).tobytes()


_DECOMPRESSORS: dict[str, Callable[[Any, int], Any]] = {
    "blosc": _blosc,
    "lz4": _stream("lz4", header=True),
    **{name: _stream(name) for name in ("zstd", "zlib", "gzip", "bz2", "lzma")},
    **{f"imagecodecs_{name}": _image(name) for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")},
}
