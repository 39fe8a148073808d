"""The features that an RLDS dataset declares in features.json, and an episode's columns by them."""

import dataclasses
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting, check_size
from lerobot_rl.data.readers import picture_columns
from lerobot_rl.data.readers.tfrecords import Example
from lerobot_rl.data.recording import DeferredFrames, is_text
from lerobot_rl.errors import DatasetError

STEPS = "steps/"
_NUMBERS = {"bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))}
_NUMBERS |= {"float16", "float32", "float64"}


@dataclasses.dataclass(frozen=True)
class Feature:
    key: str  # in a record, as "steps/observation/state"
    kind: str  # "tensor", "image" or "text"; any other is not read
    shape: tuple[int, ...] = ()  # of one step, with -1 for a side that is not declared
    dtype: str = ""
    encoding: str = "none"

    @property
    def name(self) -> str:
        return self.key.removeprefix(STEPS).replace("/", ".")


def declared(node: Any, key: str = "", depth: int = 0) -> Iterator[Feature]:
    """From the contents of features.json. One that is malformed raises whatever its indexing does."""
    check_nesting(depth)
    if "featuresDict" in node:
        for name, child in node["featuresDict"].get("features", {}).items():
            yield from declared(child, f"{key}/{name}".lstrip("/"), depth + 1)
    elif "sequence" in node and key == "steps":
        yield from declared(node["sequence"]["feature"], key, depth + 1)
    elif "text" in node or node.get("tensor", {}).get("dtype") in ("string", "object", "str"):
        yield Feature(key, "text")
    elif "classLabel" in node:
        yield Feature(key, "tensor", (), "int64")
    elif "tensor" in node or "image" in node:
        kind = "tensor" if "tensor" in node else "image"
        shape = tuple(map(int, node[kind].get("shape", {}).get("dimensions", ())))
        dtype = node[kind].get("dtype", "uint8")
        is_readable = dtype in _NUMBERS and (kind == "image" or shape.count(-1) < 2) and min(shape, default=1) >= -1
        yield Feature(key, kind if is_readable else "other", shape, dtype, node[kind].get("encoding") or "none")
    else:
        yield Feature(key, "other")


def count_steps(features: list[Feature], example: Example) -> int:
    for feature in features:
        if feature.key.startswith(STEPS) and feature.key in example and feature.kind != "other":
            if feature.kind != "tensor" or feature.encoding != "none":
                return len(example.strings(feature.key))
            if min(feature.shape, default=1) > 0:
                return len(example.numbers(feature.key)) // math.prod(feature.shape)
    raise DatasetError("it has none of the steps' features that features.json lists.")


def column(feature: Feature, example: Example, length: int, limit: int) -> Any:
    """With `length` rows. `limit` is on the bytes that compressed tensors may come to."""
    if feature.key not in example:
        raise DatasetError(f"it lacks '{feature.name}', which features.json lists.")
    if feature.kind == "tensor":
        return _tensor(feature, example, length, limit)
    strings = example.strings(feature.key)
    if len(strings) != length and feature.kind == "image":
        raise DatasetError(f"'{feature.name}' has {len(strings):,} pictures for {length:,} steps.")
    if feature.kind == "image":
        return _images(feature, strings)
    texts = list(strings)
    is_constant = is_text(texts) and texts.count(texts[0]) == len(texts)
    return texts[:1] if is_constant else texts  # the rules then decode an instruction once


def _tensor(feature: Feature, example: Example, length: int, limit: int) -> Any:
    if feature.encoding == "none":
        values = example.numbers(feature.key)
        if (values.dtype.kind == "f") != feature.dtype.startswith("float") and len(values):
            raise DatasetError(f"'{feature.name}' is not stored as the {feature.dtype} that features.json declares.")
        return _shaped(feature, values if values.dtype.kind == "f" else values.astype(feature.dtype), (length,))
    strings = example.strings(feature.key)
    if len(strings) != length:
        raise DatasetError(f"'{feature.name}' has {len(strings):,} rows for {length:,} steps.")
    step_bytes = abs(math.prod(feature.shape)) * np.dtype(feature.dtype).itemsize
    check_size(f"'{feature.name}'", step_bytes * length, limit)
    most = limit // length if -1 in feature.shape else step_bytes

    def step(row: int) -> np.ndarray:
        try:
            data = (
                zlib.decompressobj().decompress(strings[row], most + 1) if feature.encoding == "zlib" else strings[row]
            )
            return _shaped(feature, np.frombuffer(data, feature.dtype), ())
        except (zlib.error, ValueError) as error:
            raise DatasetError(f"'{feature.name}' is damaged at step {row} ({error!s:.80}).") from error

    return picture_columns.DecodedRows(feature.name, length, step)


def _shaped(feature: Feature, values: np.ndarray, rows: tuple[int, ...]) -> np.ndarray:
    shape = (*rows, *feature.shape)
    try:
        return values.reshape(shape)
    except ValueError as error:
        raise DatasetError(f"'{feature.name}' has {values.size:,} values, which is not {list(shape)}.") from error


def _images(feature: Feature, files: Any) -> Any:
    """Colour frames; or `[T, H, W]` for one channel, such as depth, in its stored unit."""
    name = feature.name
    is_colour = feature.dtype == "uint8" and feature.shape[-1:] != (1,)
    if is_colour and files[0].startswith(picture_columns.JPEG):
        is_declared = len(feature.shape) == 3 and min(feature.shape) > 0
        size = (feature.shape[0], feature.shape[1]) if is_declared else picture_columns.size_of(name, files[0])
        picture_columns.check_side(name, *size)
        return DeferredFrames(
            len(files), size, lambda: picture_columns.still_encoded(list(files), size, np.arange(len(files)))
        )

    def picture(row: int) -> np.ndarray:
        pixels = picture_columns.decoded(name, files[row])
        if feature.dtype == "float32" and pixels.shape[2:] == (4,):  # TFDS keeps a float's bytes as four channels
            return np.ascontiguousarray(pixels).view("<f4")[..., 0]
        if is_colour:
            return picture_columns.in_colour(pixels)
        if feature.dtype not in ("uint8", "uint16") or pixels.ndim != 2:
            raise DatasetError(f"'{name}' cannot be decoded as {feature.dtype}. keys={{'{name}': None}} leaves it out.")
        return pixels.astype(feature.dtype, copy=False)

    return picture_columns.DecodedRows(name, len(files), picture)
