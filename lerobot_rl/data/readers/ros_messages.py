"""What a ROS message holds for a step: named numbers, or a picture. Its fields decide, so custom types work too.

A message with joint names gives their positions, and a trajectory those of its last point. A `TFMessage` gives each
child frame's translation and rotation from its parent. Any other gives all its numbers but the header and covariances.
"""

import dataclasses
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from lerobot_rl.data.readers import picture_columns
from lerobot_rl.errors import DatasetError, spelled, suggestion

_NOT_VALUES = ("header", "layout", "stamp", "time_from_start", "structure_needs_at_least_one_member")
_WRAPPERS = ("pose", "twist", "wrench", "accel", "transform")  # which say nothing that the field within does not
_JOINT_FIELDS = ("position", "positions", "velocity", "velocities", "effort", "displacements")
_IMAGE = {"data": np.ndarray, "encoding": str, "height": int, "width": int, "step": int, "is_bigendian": int}
_COMPRESSED_IMAGE = {"data": np.ndarray, "format": str}
_PIXEL_BYTES = {"mono8": 1, "8uc1": 1, "rgb8": 3, "bgr8": 3, "8uc3": 3, "rgba8": 4, "bgra8": 4, "8uc4": 4}
_LUMA_BYTE = {"yuv422": 1, "uyvy": 1, "yuv422_yuy2": 0, "yuyv": 0}
_DEPTH_TYPES = {"16uc1": "u2", "mono16": "u2", "32fc1": "f4"}
_BT601 = np.array([[1.164, 1.164, 1.164], [0, -0.392, 2.017], [1.596, -0.813, 0]], np.float32)
_DEPTH_HEADER = struct.Struct("<iff")  # compressed_depth_image_transport's: a format, and two terms of inverse depth

Numbers = tuple[tuple[str, ...], Sequence[Any] | np.ndarray]
"""Names, and as many values."""


def is_picture(message: Any) -> bool:
    """Whether it has the fields of an Image or of a CompressedImage."""
    fields = _IMAGE if hasattr(message, "encoding") else _COMPRESSED_IMAGE
    return all(isinstance(getattr(message, name, None), kind) for name, kind in fields.items())


def joint_names(message: Any) -> list[str] | None:
    names = getattr(message, "joint_names", None) or getattr(message, "name", None)
    return names if isinstance(names, list) and all(isinstance(name, str) for name in names[:1]) else None


def is_partial(message: Any) -> bool:
    """Whether each message on its topic may hold only some of the joints or frames, as when two nodes publish."""
    return joint_names(message) is not None or _is_tf(message)


def _is_tf(message: Any) -> bool:
    transforms = getattr(message, "transforms", None)
    if not isinstance(transforms, list):
        return False
    return all(isinstance(getattr(t, "child_frame_id", None), str) and hasattr(t, "transform") for t in transforms)


def named_parts(message: Any, path: Sequence[str]) -> Numbers:
    """Of a message that `is_partial`. It has no values if it lacks what `path` names."""
    if _is_tf(message):
        names: list[str] = []
        values: list[Any] = []
        for transform in message.transforms:
            frame = transform.child_frame_id.strip("/")
            if not path or spelled(frame).replace("/", ".") == ".".join(path):
                names += [f"{frame}.{label}" for label in labels(transform.transform)]
                values += numbers(transform.transform)
        return tuple(names), values

    joints = joint_names(message) or []
    holder = message
    if isinstance(getattr(message, "points", None), list):  # a trajectory commands its last point
        holder = message.points[-1] if message.points else None
    while path and hasattr(holder, path[0]) and dataclasses.is_dataclass(getattr(holder, path[0])):
        holder = getattr(holder, path[0])
        path = path[1:]
    is_field = bool(path) and hasattr(holder, path[0])
    for field in path[:1] if is_field else _JOINT_FIELDS:
        column = getattr(holder, field, None)
        if isinstance(column, np.ndarray) and len(column):
            if len(column) != len(joints):
                raise DatasetError(f"a message has {len(column)} values of {field} for {len(joints)} joints.")
            return _of_joints(tuple(joints), field, column, ".".join(path[is_field:]))
    return (), ()


def _of_joints(joints: tuple[str, ...], field: str, values: np.ndarray, only: str) -> Numbers:
    if only:
        chosen = [place for place, joint in enumerate(joints) if spelled(joint).replace("/", ".") == only]
        joints = tuple(joints[place] for place in chosen)
        values = values[chosen]
    return joints if field.startswith("position") else tuple(f"{joint}.{field}" for joint in joints), values


def field_at(message: Any, path: Sequence[str]) -> Any:
    """A number in `path` is a place in an array."""
    for part in path:
        if isinstance(message, list | np.ndarray) and part.isdecimal() and int(part) < len(message):
            message = message[int(part)]
            continue
        fields = {spelled(name): name for name in _fields(message)}
        if part not in fields:
            raise DatasetError(f"it has no field '{part}'. {suggestion(part, fields) if fields else ''}".strip())
        message = getattr(message, fields[part])
    return message


def numbers(value: Any) -> list[Any]:
    """All that are within it, in the order of its definition."""
    if isinstance(value, np.ndarray | np.generic):
        return value.reshape(-1).tolist()
    if isinstance(value, int | float):
        return [value]
    found = []
    for part in value if isinstance(value, list) else (getattr(value, name) for name in _fields(value)):
        if type(part) is float:
            found.append(part)
        else:
            found += numbers(part)
    return found


def labels(value: Any, prefix: str = "") -> list[str]:
    """For each of its `numbers`."""
    if isinstance(value, int | float | np.generic):
        return [prefix]
    if isinstance(value, list | np.ndarray):
        return [label for place, item in enumerate(value) for label in labels(item, f"{prefix}_{place}".lstrip("_"))]
    found = []
    for name in _fields(value):
        found += labels(getattr(value, name), prefix if name in _WRAPPERS else f"{prefix}.{name}".lstrip("."))
    return found


def _fields(message: Any) -> list[str]:
    kind: Any = type(message)
    return _fields_of_type(kind)


@functools.cache
def _fields_of_type(kind: Any) -> list[str]:
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return [name for name in names if name not in _NOT_VALUES and not name.endswith("covariance")]


def pixels(name: str, message: Any) -> np.ndarray:
    """uint8 `[H, W, 3]` in RGB order; or depth, as float32 `[H, W]` in metres, with 0 where there is no reading."""
    if not hasattr(message, "encoding"):
        return _decompressed(name, message)
    encoding = message.encoding.lower()
    picture_columns.check_side(name, message.height, message.width)
    if encoding in _DEPTH_TYPES:
        dtype = np.dtype(_DEPTH_TYPES[encoding]).newbyteorder(">" if message.is_bigendian else "<")
        return _in_metres(np.ascontiguousarray(_rows(name, message, dtype.itemsize)).view(dtype)[..., 0])
    if encoding in _LUMA_BYTE and message.width % 2 == 0:
        return _from_yuv(_rows(name, message, 2), _LUMA_BYTE[encoding])
    if encoding not in _PIXEL_BYTES:
        raise DatasetError(
            f"'{name}' has the encoding {encoding!r:.40}, which is not read. Record a colour topic instead."
        )
    rows = _rows(name, message, _PIXEL_BYTES[encoding])
    colours = picture_columns.in_colour(rows)
    return colours if encoding.startswith("rgb") else colours[..., ::-1]  # OpenCV's 8UC3 is BGR too


def _rows(name: str, message: Any, pixel_bytes: int) -> np.ndarray:
    """`[H, W, pixel_bytes]`, without the padding after each row."""
    height, width, step = message.height, message.width, message.step
    if step < width * pixel_bytes or message.data.nbytes != height * step:
        raise DatasetError(
            f"'{name}' has {message.data.nbytes:,} bytes, which are no {height}×{width} {message.encoding}."
        )
    return message.data.view(np.uint8).reshape(height, step)[:, : width * pixel_bytes].reshape(height, width, -1)


def _from_yuv(pairs: np.ndarray, luma: int) -> np.ndarray:
    chroma = pairs[..., 1 - luma].reshape(len(pairs), -1, 2).repeat(2, axis=1)
    yuv = np.dstack([pairs[..., luma], chroma]) - np.array([16, 128, 128], np.float32)
    return np.rint(yuv @ _BT601).clip(0, 255).astype(np.uint8)


def _in_metres(depth: np.ndarray) -> np.ndarray:
    """By REP 118, whole numbers are millimetres."""
    if depth.dtype.kind == "f":
        return np.where(np.isfinite(depth), depth, 0).astype(np.float32, copy=False)
    return np.divide(depth, 1000, dtype=np.float32)


def _decompressed(name: str, message: Any) -> np.ndarray:
    data = message.data.tobytes()
    has_header = "compressedDepth" in message.format and data[_DEPTH_HEADER.size :].startswith(b"\x89PNG")
    picture = picture_columns.decoded(name, data[_DEPTH_HEADER.size :] if has_header else data)
    if has_header and message.format.startswith("32FC1"):
        _, scale, offset = _DEPTH_HEADER.unpack_from(data)
        with np.errstate(all="ignore"):
            return _in_metres(np.where(picture > 0, scale / (picture.astype(np.float32) - offset), 0))
    return _in_metres(picture) if picture.dtype.itemsize > 1 else picture_columns.in_colour(picture.astype(np.uint8))
