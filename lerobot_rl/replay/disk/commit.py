"""Everything that changes a buffer's folder, in the order that makes a crash at any instant harmless.

1. If old steps must make room, write a head that evicts them, and sync it.
2. Write the new steps, final observations and episode records where no committed step lives, and sync them.
3. Write a head that includes them, and sync it. The head fits in one disk sector, so it changes atomically.
"""

import os
import shutil
import uuid
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lerobot_rl import durable
from lerobot_rl.episode import EPISODE, FRAME_ID, Columns, Schema
from lerobot_rl.errors import StorageError
from lerobot_rl.replay.disk import layout as formats
from lerobot_rl.replay.disk.folder import MANIFEST, BufferFolder, Files, Snapshot
from lerobot_rl.replay.disk.layout import EMPTY_HEAD, EPISODE_RECORD, Head
from lerobot_rl.replay.disk.lock import WriteLock
from lerobot_rl.replay.disk.record_file import close_with

Origin = tuple[str, int]
"""Who sent an episode, and the sender's sequence number for it."""


class Finished(NamedTuple):
    """An episode that is ready to store: `[T]` columns without next observations, and the `[1]` final observation."""

    steps: Columns
    final: Columns
    length: int
    stream: Hashable


def create(root: Path, capacity: int) -> WriteLock:
    """Make an empty buffer unless one is there, and return its lock."""
    with durable.disk_errors(f"create {root}"):
        root.mkdir(parents=True, exist_ok=True)
        durable.sync_path(root.parent)
    lock = WriteLock.acquire(root)
    with lock.mutex:
        if not (root / MANIFEST).exists():
            if any((root / name).exists() for name in ("schema.json", "rows.bin")):
                raise StorageError(f"{root} holds a buffer's files but no {MANIFEST}. Restore it, or use a new folder.")
            with durable.atomic_path(root / "head") as draft:
                draft.write_bytes(EMPTY_HEAD.pack())
            manifest = {"format": formats.FORMAT, "version": formats.VERSION, "id": uuid.uuid4().hex}
            durable.write_json(root / MANIFEST, manifest | {"capacity": capacity})
    return lock


class Committer:
    """Holds the write lock and commits to a folder. With `sync=False` the caller syncs all of it at the end."""

    def __init__(self, folder: BufferFolder, *, sync: bool = True) -> None:
        self._folder = folder
        self._sync = sync
        self.lock = WriteLock.acquire(folder.root)
        self._action = f"write to {folder.root}"
        with durable.disk_errors(self._action):
            self._head_descriptor = os.open(folder.root / "head", os.O_WRONLY)
        close_with(self, self._head_descriptor)
        self._synced_start = 0  # evictions up to here are known to be on the medium
        self._origins: set[tuple[bytes, int]] = set()
        self._origins_read = 0

    def append(self, episodes: Sequence[Finished], schema: Schema, origin: Origin | None = None) -> None:
        """Commit episodes, which together fit in the capacity, all or none. A known origin stores nothing."""
        folder = self._folder
        with self.lock.mutex, durable.disk_errors(self._action):
            snapshot = folder.latest()
            head = snapshot.head
            if origin and self._knows(origin, snapshot):
                return
            files = snapshot.files or self._fix_schema(schema)
            if files.layout.schema != schema:
                raise StorageError(f"{folder.root} was given another schema while these steps were staged.")
            stop = head.stop + sum(episode.length for episode in episodes)
            head = head._replace(start=max(head.start, stop - folder.capacity))
            if head.start > self._synced_start:
                self._publish(head)

            records = self._write(files, episodes, head, _free_final_slots(snapshot, head.start, len(episodes)))
            if origin:
                records["sender"], records["sequence"] = formats.sender_digest(origin[0]), origin[1]
            files.episodes.write(head.episodes, records)
            if self._sync:
                for file in files.all:
                    file.sync()

            digest = (snapshot.digest if snapshot.files else files.first_digest).copy()
            digest.update(records.view(np.uint8).data)
            final_slots = max(head.final_slots, int(records["final_slot"].max()) + 1)
            self._publish(Head(head.start, stop, head.episodes + len(episodes), final_slots, digest.intdigest()))

    def evict_all(self) -> None:
        with self.lock.mutex, durable.disk_errors(self._action):
            head = self._folder.head
            self._publish(head._replace(start=head.stop))

    def clone(self, source: BufferFolder, head: Head) -> None:
        """Make this buffer, which was never written to, a copy of `source` as it was at `head`."""
        root = self._folder.root
        with self.lock.mutex, durable.disk_errors(self._action):
            if self._folder.head.episodes or source.capacity != self._folder.capacity:
                raise StorageError(
                    f"A checkpoint of {source.root} loads into that buffer, or into a new one of capacity "
                    f"{source.capacity:,}; {root} is neither."
                )
            _check_unevicted(source, head)
            for path in [*source.root.glob("*.bin"), *source.root.glob("*.json")]:
                if path.name != MANIFEST:
                    with durable.atomic_path(root / path.name) as draft:
                        shutil.copyfile(path, draft)
            _check_unevicted(source, head)  # its writer may have moved on during the copy
            self._publish(head)

    def _write(self, files: Files, episodes: Sequence[Finished], head: Head, slots: list[int]) -> np.ndarray:
        """Write steps and final observations after `head`, and return their episode records."""
        records = np.zeros(len(episodes), EPISODE_RECORD)
        start = head.stop
        for number, (record, episode, slot) in enumerate(zip(records, episodes, slots, strict=True), head.episodes):
            stamps = {EPISODE: np.full(episode.length, number), FRAME_ID: np.arange(episode.length)}
            files.rows.write(start, files.layout.pack_rows(episode.steps | stamps, start))
            for key, file in files.large.items():
                file.write(start, episode.steps[key])
            final = files.layout.pack_final(episode.final)
            files.finals.write(slot, final)
            record["start"], record["stop"], record["final_slot"] = start, start + episode.length, slot
            record["final_checksum"] = formats.final_checksum(final, number)
            start += episode.length
        return records

    def _knows(self, origin: Origin, snapshot: Snapshot) -> bool:
        head, unread = snapshot.head, snapshot.table[self._origins_read :]
        self._origins.update(zip(unread["sender"].tolist(), unread["sequence"].tolist(), strict=True))
        self._origins_read = head.episodes
        known = (formats.sender_digest(origin[0]), origin[1]) in self._origins
        if known:  # its writer may have died between writing the head and syncing it
            self._publish(head)
        return known

    def _fix_schema(self, schema: Schema) -> Files:
        durable.write_json(self._folder.root / "schema.json", formats.schema_to_json(schema))
        return Files(self._folder.root, self._folder.capacity, schema)

    def _publish(self, head: Head) -> None:
        os.pwrite(self._head_descriptor, head.pack(), 0)
        if self._sync:
            durable.sync(self._head_descriptor)
        self._synced_start = head.start


def _free_final_slots(snapshot: Snapshot, oldest: int, count: int) -> list[int]:
    """Slots of the episodes that end before the step `oldest` first, then new ones."""
    in_use, allocated = snapshot.table["final_slot"][snapshot.episode_at(oldest) :], snapshot.head.final_slots
    if len(in_use) == allocated:
        return list(range(allocated, allocated + count))
    free = np.ones(allocated + count, bool)
    free[in_use] = False
    return np.flatnonzero(free)[:count].tolist()


def _check_unevicted(source: BufferFolder, head: Head) -> None:
    if source.head.start > head.start:
        raise StorageError(f"{source.root} has since evicted steps that this checkpoint refers to.")
