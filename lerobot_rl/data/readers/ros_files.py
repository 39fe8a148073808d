"""A ROS 1 bag, a ROS 2 bag's folder, or an MCAP or SQLite file of one, opened through `rosbags`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lerobot_rl.data.limits import check_size, size_limit
from lerobot_rl.data.readers import ros_types
from lerobot_rl.data.readers.ros_unpacking import Unpacker, limit_mcap_chunks
from lerobot_rl.data.recording import check_is_data
from lerobot_rl.errors import DatasetError, import_extra

_ROS1 = b"#ROSBAG"
_MCAP = b"\x89MCAP"
MAGICS = (_ROS1, _MCAP, b"SQLite format")
SUFFIXES = {".bag", ".mcap", ".db3"}
_METADATA = "metadata.yaml"


def is_folder(folder: Path) -> bool:
    if not (folder / _METADATA).is_file():
        return False
    with (folder / _METADATA).open("rb") as file:
        return b"rosbag2_bagfile_information" in file.read(4096)


@dataclasses.dataclass
class Topic:
    name: str
    type_name: str
    count: int
    connections: list[Any]


class Bag:
    """Its times are those at which the recorder received the messages, in nanoseconds."""

    def __init__(self, reader: Any, container: str, limit: int) -> None:
        self._reader = reader
        self._limit = limit
        self._has_packed_messages = getattr(getattr(reader, "metadata", None), "compression_mode", None) == "message"
        if self._has_packed_messages:  # which are then left to us
            reader.metadata = reader.metadata._replace(compression_mode=None)
        if container == "ROS 1 bag":
            Unpacker(limit).limit_ros1_chunks(reader)
        self.container = container
        self.topics: dict[str, Topic] = {}
        for connection in sorted(reader.connections, key=lambda connection: str(connection.topic)):
            topic = Topic(str(connection.topic), str(connection.msgtype), 0, [])
            topic = self.topics.setdefault(topic.name, topic)
            topic.count += int(connection.msgcount)
            topic.connections.append(connection)
        self.seconds = getattr(reader, "metadata", reader).duration / 1e9

    def deserializer(self, topic: Topic) -> Callable[[bytes], Any]:
        if len({connection.msgtype for connection in topic.connections}) > 1:
            raise DatasetError("it has messages of several types.")
        definition = topic.connections[0].msgdef
        is_idl = definition.format.name == "IDL"
        return ros_types.deserializer(topic.type_name, definition.data, is_idl, self.container == "ROS 1 bag")

    def messages(self, topics: Sequence[Topic]) -> Iterator[tuple[Any, int, bytes]]:
        """Each one's connection, time and bytes, in order of time."""
        with _library_errors():
            messages = self._reader.messages([connection for topic in topics for connection in topic.connections])
            if self._has_packed_messages:
                unpacker = Unpacker(self._limit)
                messages = ((connection, time, unpacker.unpack("zstd", data)) for connection, time, data in messages)
            yield from messages


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Bag]:
    module, name, container = _reader_of(path)
    reader_class = getattr(import_extra(f"rosbags.{module}", "ros"), name)
    files = list(path.iterdir()) if path.is_dir() else [path]
    for log in (file.with_name(f"{file.name}-wal") for file in files):
        if log.is_file() and log.stat().st_size:  # rosbags would not see the messages in it
            raise DatasetError(
                f"its last messages are still in {log.name}. Stop recording, and run `ros2 bag reindex`."
            )
    limit = size_limit(sum(file.stat().st_size for file in files))
    limit_mcap_chunks()
    with _library_errors():
        unpacker = Unpacker(limit)
        for file in filter(Path.is_file, files):
            unpacker.check_file(file)
        reader = reader_class(path)
        reader.open()
    with contextlib.closing(reader):
        for storage in getattr(reader, "storages", [reader]):
            sizes = [getattr(chunk, "uncompressed_size", 0) for chunk in getattr(storage, "chunks", ())]
            check_size("its contents", sum(sizes), limit)
        with _library_errors():
            bag = Bag(reader, container, limit)
        yield bag


def _reader_of(path: Path) -> tuple[str, str, str]:
    """By contents, where the library's own choice goes by the suffix."""
    if path.is_dir():
        return "rosbag2.reader", "DirectoryReader", "ROS 2 bag"
    start = check_is_data(path)
    if start.startswith(_ROS1):
        return "rosbag1", "Reader", "ROS 1 bag"
    if start.startswith(_MCAP):
        return "rosbag2.storage_mcap", "McapReader", "MCAP"
    return "rosbag2.storage_sqlite3", "Sqlite3Reader", "ROS 2 bag"


@contextlib.contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    except DatasetError:
        raise
    except Exception as error:  # beside its own errors, it lets out those of asserts, struct, SQLite and each codec
        if "Profile is not ros2" in str(error):
            raise DatasetError("it is an MCAP file of other messages than ROS 2's, which are not read.") from error
        raise DatasetError(
            f"it is cut off or damaged, or no ROS bag ({str(error) or type(error).__name__:.150}). If its recorder "
            "was killed, run `rosbag reindex`, `ros2 bag reindex` or `mcap recover`."
        ) from error
