"""TFRecord files of `tf.train.Example`, without TensorFlow, and with their checksums checked."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.errors import DatasetError, import_extra

_HEAD = struct.Struct("<QI")  # a record's length, and the checksum of that
_CHECKSUM_BYTES = 4
_LONGEST_RECORD = (1 << 31) - 1  # as protobuf allows
_MASK_DELTA = 0xA282EAD8


def records(path: Path, wanted: Callable[[int], bool]) -> Iterator[memoryview | None]:
    """Each record's bytes, or None, without reading them, if its position is not wanted."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for position in itertools.count():
            head = file.read(_HEAD.size)
            if not head:
                return
            length, checksum = _HEAD.unpack(head.ljust(_HEAD.size))
            if len(head) == _HEAD.size and checksum != _masked_crc(head[:8]):
                raise DatasetError(f"the length of record {position} fails its checksum: the file is damaged.")
            if file.tell() + length + _CHECKSUM_BYTES > size:
                raise DatasetError(f"it is cut off in record {position}. Download it again.")
            if length > _LONGEST_RECORD:
                raise DatasetError(f"record {position} has {length:,} bytes, over the limit of {_LONGEST_RECORD:,}.")
            if not wanted(position):
                file.seek(length + _CHECKSUM_BYTES, 1)
                yield None
                continue
            record = file.read(length)
            if int.from_bytes(file.read(_CHECKSUM_BYTES), "little") != _masked_crc(record):
                raise DatasetError(
                    f"record {position} fails its checksum. Download the file again, or drop= its episode."
                )
            yield memoryview(record)


def _masked_crc(data: bytes) -> int:
    crc = import_extra("crc32c", "rlds").crc32c(data)
    return (((crc >> 15) | (crc << 17)) + _MASK_DELTA) & 0xFFFFFFFF


class Example:
    """A record's flat lists, by key."""

    def __init__(self, record: memoryview) -> None:
        try:
            entries = _example_class().FromString(record).features.feature
        except import_extra("google.protobuf.message", "rlds").DecodeError as error:
            raise DatasetError("it is not a tf.train.Example.") from error
        self._features = {entry.key.decode(errors="replace"): entry.value for entry in entries}

    def __contains__(self, key: str) -> bool:
        return key in self._features

    def strings(self, key: str) -> Any:
        """A sequence of bytes, each of which is copied only when it is asked for."""
        return self._features[key].bytes_list.value

    def numbers(self, key: str) -> np.ndarray:
        """float32 or int64."""
        feature = self._features[key]
        if packed := b"".join(feature.float_list.value):
            return np.frombuffer(packed, "<f4", len(packed) // 4)
        return np.array(feature.int64_list.value, np.int64)


@functools.cache
def _example_class() -> Any:
    """TensorFlow's message, in a pool of its own so that it clashes with no import of TensorFlow.

    Packed floats are declared as bytes, which is the same on the wire, so that NumPy takes them without a loop.
    """
    protos = import_extra("google.protobuf.descriptor_pb2", "rlds")
    field = protos.FieldDescriptorProto
    once, repeated = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages = {
        "Strings": [("value", repeated, field.TYPE_BYTES)],
        "Integers": [("value", repeated, field.TYPE_INT64)],
        "Feature": [("bytes_list", once, "Strings"), ("float_list", once, "Strings"), ("int64_list", once, "Integers")],
        "Entry": [("key", once, field.TYPE_BYTES), ("value", once, "Feature")],
        "Features": [("feature", repeated, "Entry")],
        "Example": [("features", once, "Features")],
    }
    file = protos.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in messages.items():
        declared = file.message_type.add(name=message)
        for number, (name, label, kind) in enumerate(fields, 1):
            typed = {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if kind in messages else {"type": kind}
            declared.field.add(name=name, number=number, label=label, **typed)
    pool = import_extra("google.protobuf.descriptor_pool", "rlds").DescriptorPool()
    pool.Add(file)
    return import_extra("google.protobuf.message_factory", "rlds").GetMessageClass(
        pool.FindMessageTypeByName("Example")
    )
