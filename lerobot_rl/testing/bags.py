"""ROS bags in each container, written by `rosbags`, for tests and benchmarks."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

CONTAINERS = ("ros1", "ros1 lz4", "sqlite3", "sqlite3 file", "sqlite3 message", "mcap", "mcap storage")
"""The second word is how it is compressed."""
START = 1_700_000_000 * 10**9


class BagWriter:
    """Makes messages for one container, and writes them."""

    def __init__(self, container: str) -> None:
        self._storage, _, self._compression = container.partition(" ")
        self._is_ros1 = self._storage == "ros1"
        self.store = get_typestore(Stores.ROS1_NOETIC if self._is_ros1 else Stores.ROS2_JAZZY)

    def define(self, name: str, definition: str) -> None:
        self.store.register(get_types_from_msg(definition, name.replace("/", "/msg/")))

    def message(self, kind: str, /, *values: Any, **fields: Any) -> Any:
        """Of a type such as "std_msgs/Bool". It is given a header if it has one."""
        name = kind.replace("/", "/msg/")
        if self.store.fielddefs[name][1][0][0] == "header":
            stamp = self.message("builtin_interfaces/Time", 0, 0)
            values = (self.message("std_msgs/Header", *[0] * self._is_ros1, stamp, ""), *values)
        return self.store.types[name](*values, **fields)

    def joints(self, names: Iterable[str], positions: Any, velocities: Any = ()) -> Any:
        columns = (np.array(column, float) for column in (positions, velocities, ()))
        return self.message("sensor_msgs/JointState", list(names), *columns)

    def array(self, values: Any) -> Any:
        layout = self.message("std_msgs/MultiArrayLayout", [], 0)
        return self.message("std_msgs/Float64MultiArray", layout, np.array(values, float))

    def image(self, pixels: np.ndarray, encoding: str, padding: int = 0) -> Any:
        rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, padding)))
        is_big = int(pixels.dtype.byteorder == ">")
        return self.message("sensor_msgs/Image", *pixels.shape[:2], encoding, is_big, rows.shape[1], rows.reshape(-1))

    def compressed(self, data: bytes, form: str) -> Any:
        return self.message("sensor_msgs/CompressedImage", form, np.frombuffer(data, np.uint8))

    def write(self, path: Path, messages: Iterable[tuple[float, str, Any]]) -> Path:
        """From each message's time in seconds, its topic and itself. Returns the bag, which is named after `path`."""
        path = path.with_suffix(".bag") if self._is_ros1 else path
        serialize = self.store.serialize_ros1 if self._is_ros1 else self.store.serialize_cdr
        connections = {}
        with self._writer(path) as writer:
            for seconds, topic, message in messages:
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=self.store)
                writer.write(connections[topic], START + round(seconds * 1e9), serialize(message, message.__msgtype__))
        return path

    def _writer(self, path: Path) -> Any:
        if self._is_ros1:
            old = rosbag1.Writer(path)
            if self._compression:
                old.set_compression(old.CompressionFormat[self._compression.upper()])
            return old
        new = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[self._storage.upper()])
        if self._compression:
            new.set_compression(rosbag2.CompressionMode[self._compression.upper()], rosbag2.CompressionFormat.ZSTD)
        return new
