"""Everything that changes a buffer's record, in the order that makes a crash at any instant harmless.

1. If old steps must make room, write a head that evicts them, and sync it. Only then delete their encoded frames.
2. Write the new steps, final observations and episode records where no committed step lives, and sync them.
   Commit their labels, which count for nothing until the episodes do.
3. Write a head that includes them, and sync it. The head fits in one disk sector, so it changes atomically.

An episode that comes from a journal has the journal's id in its record, so it is stored once whenever the crash comes.
"""

import itertools
import os
import uuid
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.migrations.buffers import upgrade_buffer
from lerobot_rl.spec.episode import DONE, EPISODE, FRAME_ID, TRUNCATED, Columns, EpisodeOrigin
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata
from lerobot_rl.store import frame_files, journal
from lerobot_rl.store import layout as formats
from lerobot_rl.store.clients import ClientPermit, Permit
from lerobot_rl.store.copying.files import copy_files, files_to_copy
from lerobot_rl.store.folder import MANIFEST, BufferFolder, Files, Snapshot
from lerobot_rl.store.frame_files import ChunkWriter, FrameFiles
from lerobot_rl.store.journal import Journal, Progress
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.state import episodes_entries
from lerobot_rl.store.labels.writing import copy_labels, labelling
from lerobot_rl.store.layout import EMPTY_HEAD, EPISODE_RECORD, ID_BYTES, STREAMED, Head, Layout
from lerobot_rl.store.lock import WriteLock
from lerobot_rl.store.record_file import close_with

_NOTHING_SAVED = Progress()


class Several(NamedTuple):
    """Of whole episodes that are stored in one pass, since a pass for each would cost more than their steps."""

    lengths: np.ndarray
    all_metadata: list[EpisodeMetadata]


class Finished(NamedTuple):
    """An episode that is ready to store: `[T]` columns without next observations, and the `[1]` final observation.

    With a `journal`, they are only what follows the steps that are `saved` in it, and are empty if nothing does.
    With `several`, they are those of whole episodes in a row, none of them encoded, with a final observation each.
    """

    steps: Columns
    final: Columns
    length: int
    stream: Hashable
    journal: Journal | None = None
    saved: Progress = _NOTHING_SAVED
    metadata: EpisodeMetadata = NO_METADATA
    several: Several | None = None

    @property
    def all_metadata(self) -> list[EpisodeMetadata]:
        """One for each of its episodes."""
        return self.several.all_metadata if self.several else [self.metadata]


def check_frames(frames: object) -> None:
    if frames not in (None, "jpeg"):
        raise ConfigError(f"frames must be 'jpeg', or None for exact pixels, not {frames!r}.")


def create(root: Path, capacity: int, frames: str | None = None) -> WriteLock:
    """Make an empty buffer unless one is there, and return its lock."""
    check_frames(frames)
    with durable.disk_errors(f"create {root}"):
        root.mkdir(parents=True, exist_ok=True)
        durable.sync_path(root.parent)
    lock = WriteLock.acquire(root)
    with lock.mutex:
        if not (root / MANIFEST).exists():
            if any((root / name).exists() for name in ("schema.json", "rows.bin")):
                raise StorageError(f"{root} holds a buffer's files but no {MANIFEST}. {durable.repair_advice(root)}")
            with durable.atomic_path(root / "head") as draft:
                draft.write_bytes(EMPTY_HEAD.pack())
            manifest = {"format": formats.FORMAT, "version": formats.VERSION, "id": uuid.uuid4().hex}
            durable.write_json(root / MANIFEST, manifest | {"capacity": capacity, "frames": frames})
    return lock


class Committer:
    """Holds the write lock, or is its client, and commits. With `sync=False` the caller syncs the folder at the end."""

    def __init__(self, folder: BufferFolder, *, sync: bool = True, is_client: bool = False) -> None:
        self._folder = folder
        self._sync = sync and durable.needs_syncs(folder.root)
        self._frames = FrameFiles(folder.root)
        self.action = f"write to {folder.root}"
        self.check_in_place()  # before taking the lock, which might be another buffer's
        self.lock: Permit = ClientPermit(folder.root) if is_client else WriteLock.acquire(folder.root)
        if folder.version < formats.VERSION:
            with log.appending(folder.root):  # whose lock is held by whatever else changes the manifest
                upgrade_buffer(folder.root)
        with durable.disk_errors(self.action):
            self._head_descriptor = os.open(folder.root / "head", os.O_WRONLY)
        close_with(self, self._head_descriptor)
        self._synced_start = 0  # evictions up to here are known to be on the medium
        self._origins: set[tuple[bytes, int]] = set()
        self._origins_read = 0

    def append(self, episodes: Sequence[Finished], layout: Layout, origin: EpisodeOrigin | None = None) -> None:
        """Commit episodes in as few commits as fit in the ring, each whole or not at all.

        A known origin stores nothing. Journals are deleted once their episodes are durable.
        """
        with self.lock.mutex, durable.disk_errors(self.action):
            self.check_in_place()
            if origin and self.knows(origin):
                return
            for group in _groups(episodes, self._folder.capacity):
                self._commit(group, layout, origin)
                for episode in group:
                    if episode.journal:
                        episode.journal.delete()

    def knows(self, origin: EpisodeOrigin) -> bool:
        """Whether an episode of this origin is durable."""
        snapshot = self._folder.latest()
        unread = snapshot.table[self._origins_read :]
        self._origins.update(zip(unread["sender"].tolist(), unread["sequence"].tolist(), strict=True))
        self._origins_read = snapshot.head.episodes
        known = (formats.sender_digest(origin[0]), origin[1]) in self._origins
        if known:  # its writer may have died between writing the head and syncing it
            self._publish(snapshot.head)
        return known

    def check_in_place(self) -> None:
        """Writes to files that are open succeed even when nobody will ever find them."""
        if not self._folder.is_in_place():
            raise StorageError(
                f"Cannot {self.action}: the folder, or a file in it, was deleted, moved or replaced since it was "
                "opened. Put it back and write again, or open the buffer anew."
            )

    def evict_all(self) -> None:
        with self.lock.mutex, durable.disk_errors(self.action):
            self.check_in_place()
            snapshot = self._folder.latest()
            self._evict(snapshot, snapshot.head._replace(start=snapshot.head.stop))

    def tidy(self) -> None:
        """Deal with the encoded frames that a killed writer had evicted, or had not yet committed."""
        snapshot = self._folder.latest()
        numbers = self._frames.episodes()
        if evicted := [number for number in numbers if number < snapshot.first_episode]:
            self._publish(snapshot.head)  # which that writer may not have synced
        for number in evicted:
            frame_files.delete(self._frames.path(number))
        self._withdraw([number for number in numbers if number >= snapshot.head.episodes])

    def clone(self, source: BufferFolder, head: Head) -> None:
        """Make this buffer, which was never written to, a copy of `source` as it was at `head`."""
        folder = self._folder
        with self.lock.mutex, durable.disk_errors(self.action):
            if folder.head.episodes or source.capacity != folder.capacity:
                raise StorageError(
                    f"A checkpoint of {source.root} loads into that buffer, or into a new one of capacity "
                    f"{source.capacity:,}; {folder.root} is neither."
                )
            _check_unevicted(source, head)
            later = set(map(FrameFiles(source.root).path, range(head.episodes, source.head.episodes + 1)))
            paths = [path for path in files_to_copy(source.root) if path not in later]
            try:
                copy_files(paths, source.root, folder.root, f"Copying {source.root.name}", is_draft=False)
            finally:
                _check_unevicted(source, head)  # its writer may have moved on during the copy
            durable.sync_path(folder.root)
            copy_labels(source, folder)
            self._publish(head)

    def _commit(self, episodes: Sequence[Finished], layout: Layout, origin: EpisodeOrigin | None) -> None:
        snapshot = self._folder.latest()
        head = snapshot.head
        files = snapshot.files or self._fix_layout(layout)
        if files.layout != layout:
            raise StorageError(f"{self._folder.root} was given another schema while these steps were staged.")
        stop = head.stop + sum(episode.length for episode in episodes)
        head = head._replace(start=max(head.start, stop - self._folder.capacity))
        if head.start > self._synced_start:
            self._evict(snapshot, head)
        if layout.encoded:
            later = itertools.count(head.episodes)  # a commit that failed may have left their files
            self._withdraw(list(itertools.takewhile(lambda number: self._frames.path(number).exists(), later)))

        all_metadata = [metadata for episode in episodes for metadata in episode.all_metadata]
        records = self._write(files, episodes, head, _free_final_slots(snapshot, head.start, len(all_metadata)))
        if origin:
            records["sender"], records["sequence"] = formats.sender_digest(origin[0]), origin[1]
        files.episodes.write(head.episodes, records)
        if self._sync:
            for file in files.all:
                file.sync()
            if layout.encoded:
                durable.sync_path(self._frames.folder)
        self.check_in_place()
        if any(all_metadata) or snapshot.labels.end > head.episodes:  # what a failed commit left must not pass to these
            with labelling(self._folder, sync=self._sync) as labels:
                labels.append(episodes_entries(head.episodes, all_metadata))

        digest = (snapshot.digest if snapshot.files else files.first_digest).copy()
        digest.update(records.view(np.uint8).data)
        final_slots = max(head.final_slots, int(records["final_slot"].max()) + 1)
        self._publish(Head(head.start, stop, head.episodes + len(records), final_slots, digest.intdigest()))

    def _write(self, files: Files, episodes: Sequence[Finished], head: Head, slots: list[int]) -> np.ndarray:
        """Write steps and final observations after `head`, and return their episode records."""
        records = np.zeros(len(slots), EPISODE_RECORD)
        start, place = head.stop, 0
        for episode in episodes:
            number, count = head.episodes + place, len(episode.all_metadata)
            if episode.several:
                records[place : place + count] = _write_several(
                    files, episode, number, start, slots[place : place + count]
                )
            else:
                self._write_one(files, episode, number, start, slots[place], records[place])
            start, place = start + episode.length, place + count
        return records

    def _write_one(self, files: Files, episode: Finished, number: int, start: int, slot: int, record: Any) -> None:
        written = 0
        for steps, following in self._parts(episode, files.layout, number):
            count = len(steps[DONE])
            index_columns = {EPISODE: np.full(count, number), FRAME_ID: np.arange(written, written + count)}
            if written + count == episode.length:
                steps, final = _ended(steps), files.layout.pack_final(following)
            files.rows.write(start + written, files.layout.pack_rows(steps | index_columns, start + written))
            for key, file in files.large.items():
                file.write(start + written, steps[key])
            written += count
        files.finals.write(slot, final)
        record["start"], record["stop"], record["final_slot"] = start, start + episode.length, slot
        record["final_checksum"] = formats.final_checksum(final, number)
        if episode.journal:
            record["sender"], record["sequence"] = episode.journal.id, STREAMED

    def _parts(self, episode: Finished, layout: Layout, number: int) -> Iterator[tuple[Columns, Columns]]:
        """Put an episode's encoded frames in place. Yields runs of its steps, each with the observation after it."""
        if episode.journal and episode.steps:
            episode.journal.append(episode.saved, episode.steps, episode.final, episode.metadata)
        parts = episode.journal.read(episode.length) if episode.journal else iter([(episode.steps, episode.final)])
        if layout.encoded:
            if not self._frames.folder.exists():
                self._frames.folder.mkdir()
                durable.sync_path(self._folder.root)
            if episode.journal:
                episode.journal.move_frames(self._frames.path(number))
            else:
                parts = iter([self._write_frames(episode, layout, number)])
        for part in parts:
            for columns, key in itertools.product(part, layout.encoded):
                if key in columns:
                    columns[key]["episode"] = number
            yield part

    def _write_frames(self, episode: Finished, layout: Layout, number: int) -> tuple[Columns, Columns]:
        with self._frames.path(number).open("xb", buffering=0) as file:
            chunks = ChunkWriter(file.fileno())
            steps, final = (journal.with_references(part, layout, chunks) for part in (episode.steps, episode.final))
            if self._sync:
                durable.sync(file.fileno())
        return steps, final

    def _withdraw(self, numbers: list[int]) -> None:
        """Give uncommitted episodes' frames back to their journals, and delete those that have none."""
        for path in map(self._frames.path, reversed(numbers)):  # the last first, so that an interrupt leaves no gap
            with path.open("rb") as file:
                steps_path, frames_path = journal.paths(self._folder.root, file.read(ID_BYTES))
            if steps_path.exists():
                path.replace(frames_path)
            else:
                frame_files.delete(path)

    def _evict(self, snapshot: Snapshot, head: Head) -> None:
        self._publish(head)
        if snapshot.files and snapshot.files.layout.encoded:
            for number in range(snapshot.first_episode, snapshot.episode_at(head.start)):
                frame_files.delete(self._frames.path(number))

    def _fix_layout(self, layout: Layout) -> Files:
        # Twice, for a repair, since without a schema no step can be read.
        durable.write_json(self._folder.root / "schema_copy.json", layout.to_json())
        durable.write_json(self._folder.root / "schema.json", layout.to_json())
        return Files(self._folder.root, self._folder.capacity, layout.schema, layout.encoded)

    def _publish(self, head: Head) -> None:
        os.pwrite(self._head_descriptor, head.pack(), 0)
        if self._sync:
            durable.sync(self._head_descriptor)
        self._synced_start = head.start


def _write_several(files: Files, episodes: Finished, first: int, start: int, slots: list[int]) -> np.ndarray:
    """As `Committer._write_one` for each of them, numbered from `first`. Returns their records."""
    assert episodes.several
    lengths, layout = episodes.several.lengths, files.layout
    numbers, starts = first + np.arange(len(lengths)), np.cumsum(lengths) - lengths
    index_columns = {
        EPISODE: np.repeat(numbers, lengths),
        FRAME_ID: np.arange(episodes.length) - np.repeat(starts, lengths),
    }
    files.rows.write(start, layout.pack_rows(episodes.steps | index_columns, start))
    for key, file in files.large.items():
        file.write(start, episodes.steps[key])
    finals = layout.pack_final(episodes.final)
    for run in np.split(np.arange(len(slots)), np.flatnonzero(np.diff(slots) != 1) + 1):
        files.finals.write(slots[run[0]], finals[run[0] : run[-1] + 1])
    records = np.zeros(len(lengths), EPISODE_RECORD)
    records["start"], records["stop"], records["final_slot"] = start + starts, start + starts + lengths, slots
    as_bytes = finals.view(np.uint8).reshape(len(finals), -1)
    records["final_checksum"] = list(map(formats.final_checksum, as_bytes, numbers.tolist()))
    return records


def _ended(steps: Columns) -> Columns:
    """With the last step marked as truncated, unless it already ends the episode."""
    if steps[DONE][-1, 0]:
        return steps
    is_last = np.zeros_like(steps[DONE])
    is_last[-1] = True
    return steps | {DONE: is_last, TRUNCATED: is_last}


def _groups(episodes: Sequence[Finished], capacity: int) -> Iterator[list[Finished]]:
    """As few commits as there can be, given that one commit must fit in the ring."""
    group: list[Finished] = []
    size = 0
    for episode in episodes:
        if size + episode.length > capacity:
            yield group
            group, size = [], 0
        group.append(episode)
        size += episode.length
    yield group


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
