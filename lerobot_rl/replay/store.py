"""A buffer's folder as its readers see it: the last commit, and maps of the files it describes."""

import bisect
import json
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lerobot_rl import durable
from lerobot_rl.episode import Key, Schema
from lerobot_rl.errors import StorageError
from lerobot_rl.replay import layout as formats
from lerobot_rl.replay.column import Column
from lerobot_rl.replay.layout import EMPTY_HEAD, EPISODE_RECORD, HEAD_BYTES, UNLIMITED, Head, Layout
from lerobot_rl.replay.records import RecordFile

MANIFEST = "buffer.json"


class Files:
    """The record files that hold a schema."""

    def __init__(self, root: Path, capacity: int, schema: Schema) -> None:
        self.layout = layout = Layout(schema)
        self.rows = RecordFile(root / "rows.bin", layout.row, capacity)
        self.large = {
            key: RecordFile(
                root / f"{layout.names[key]}.bin", np.dtype((schema[key].dtype, schema[key].shape)), capacity
            )
            for key in layout.large
        }
        self.finals = RecordFile(root / "finals.bin", layout.final, UNLIMITED)
        self.episodes = RecordFile(root / "episodes.bin", EPISODE_RECORD, UNLIMITED)
        self.all = [self.rows, *self.large.values(), self.finals, self.episodes]
        # Of everything that the head commits apart from the steps; `digested` episode records are in it.
        self.digest = xxhash.xxh3_64(json.dumps([capacity, formats.schema_to_json(schema)]).encode())
        self.digested = 0

    def columns(self) -> dict[Key, Column]:
        layout = self.layout
        return {
            key: Column(
                self.large[key].array if key in self.large else self.rows.array,
                None if key in self.large else name,
                self.finals.array[name] if key in layout.observations else None,
            )
            for key, name in layout.names.items()
        }


class Store:
    """Follows the commits of whichever process writes. It changes nothing on disk.

    Reading takes no file lock, so a reader can never hold up a robot. Instead a writer commits an eviction before it
    overwrites anything: what a reader copied is sound if `refresh().start` has not passed it afterwards.
    `lock` orders the threads of this process.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lock = threading.RLock()
        manifest = durable.read_json(root / MANIFEST)
        durable.check_version(manifest, formats.FORMAT, formats.VERSION, root / MANIFEST)
        self.capacity: int = manifest.get("capacity")
        self.id: str = manifest.get("id")
        if not isinstance(self.capacity, int) or self.capacity < 1 or not isinstance(self.id, str):
            raise StorageError(f"{root / MANIFEST} is damaged: it has no valid capacity and id.")
        head = RecordFile(root / "head", np.dtype(f"V{HEAD_BYTES}"), 1)
        head.cover(1)
        self._read_head = head.array.tobytes  # through a map, since a system call would slow every sample
        self._raw_head: bytes | None = None
        self.head = EMPTY_HEAD
        self.files: Files | None = None
        self.columns: dict[Key, Column] = {}
        self.table = np.empty(0, EPISODE_RECORD)  # row i is episode i, evicted or not
        self.first_episode = 0  # the oldest that still has a step
        self.lap = 0  # the step at which the oldest one's lap of the ring began; subtracting is cheaper than `%`
        self.refresh()

    @property
    def schema(self) -> Schema:
        """Empty until the first episode is committed."""
        return self.files.layout.schema if self.files else {}

    @property
    def metadata(self) -> dict[str, Any]:
        path = self.root / "metadata.json"
        return durable.read_json(path) if path.exists() else {}

    def refresh(self) -> Head:
        """Catch up with the last commit. `head` stays the same object while nothing has changed."""
        with self.lock:
            raw = self._read_head()
            if raw != self._raw_head:
                self._adopt(raw)
            return self.head

    def episode_at(self, step: int) -> int:
        """The number of the episode that holds a step, or the next episode's if none does yet."""
        # np.searchsorted would first copy the whole strided column.
        return bisect.bisect_right(self.table["stop"], step, lo=self.first_episode)

    def episodes_numbered(self, numbers: np.ndarray) -> np.ndarray:
        """Their records. Clipped, because an overwritten row may name one that this process has not seen committed."""
        return self.table.take(numbers, mode="clip")

    def steps_of(self, episode: int) -> np.ndarray:
        """The numbers of an episode's steps that are still stored."""
        record = self.table[episode]
        return np.arange(max(record["start"], self.head.start), record["stop"])

    def _adopt(self, raw: bytes) -> None:
        for _ in range(5):  # a read can overlap the writer's update
            if head := Head.unpack(raw):
                break
            time.sleep(0.002)
            raw = self._read_head()
        else:
            raise StorageError(f"{self.root / 'head'} is damaged: its checksum does not match.")
        if head.episodes:
            self._map(head)
        self.head, self._raw_head = head, raw

    def _map(self, head: Head) -> None:
        files = self.files or Files(self.root, self.capacity, self._read_schema())
        files.episodes.cover(head.episodes)
        digest = files.digest.copy()
        digest.update(files.episodes.array[files.digested : head.episodes].view(np.uint8).data)
        if digest.intdigest() != head.digest:
            raise StorageError(f"{self.root} is damaged: {MANIFEST}, schema.json or episodes.bin fails its checksum.")
        for file in (files.rows, *files.large.values()):
            file.cover(min(head.stop, self.capacity))
        files.finals.cover(head.final_slots)
        files.digest, files.digested = digest, head.episodes
        self.files, self.columns, self.table = files, files.columns(), files.episodes.array[: head.episodes]
        self.first_episode = self.episode_at(head.start)
        self.lap = head.start - head.start % self.capacity

    def _read_schema(self) -> Schema:
        path = self.root / "schema.json"
        try:
            return formats.schema_from_json(durable.read_json(path))
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(f"{path} is damaged: {error!r}.") from error
