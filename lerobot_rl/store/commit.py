"""Everything that changes a buffer's record, in the order that makes a crash at any instant harmless.

1. If old steps must make room, write a head that evicts them, and sync it. Only then delete their encoded frames.
2. Write the new steps, final observations and episode records where no committed step lives, and sync them.
   Commit their labels, which count for nothing until the episodes do.
3. Write a head that includes them, and sync it. The head fits in one disk sector, so it changes atomically.

An episode that comes from a journal has its id there in its record, so it is stored once whenever the crash comes.
"""

import bisect
import itertools
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.migrations.buffers import upgrade_buffer
from lerobot_rl.spec.episode import DONE, EPISODE, FRAME_ID, TRUNCATED, Columns, EpisodeOrigin
from lerobot_rl.spec.metadata import NO_METADATA
from lerobot_rl.store import frame_files, journal
from lerobot_rl.store import layout as formats
from lerobot_rl.store.clients import ClientPermit, Permit
from lerobot_rl.store.copying.files import copy_files, files_to_copy
from lerobot_rl.store.finished import Finished
from lerobot_rl.store.folder import MANIFEST, BufferFolder, Files, Snapshot
from lerobot_rl.store.frame_files import FrameFiles
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.state import episodes_entries
from lerobot_rl.store.labels.writing import copy_labels, labelling
from lerobot_rl.store.layout import EMPTY_HEAD, EPISODE_RECORD, STREAMED, Head, Layout
from lerobot_rl.store.lock import WriteLock
from lerobot_rl.store.record_file import close_with


class _Share(NamedTuple):
    """Those of some episodes that go into one commit."""

    episodes: Finished
    start: int
    stop: int

    @property
    def lengths(self) -> np.ndarray:
        return self.episodes.lengths[self.start : self.stop]


class _SpareSlots(NamedTuple):
    """The final slots that a commit left free, so that the next need not look at every episode."""

    digest: int  # of that commit's head
    first_kept: int
    slots: np.ndarray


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
        self._spare: _SpareSlots | None = None

    @property
    def head(self) -> Head:
        return self._folder.head

    def append(self, finished: Sequence[Finished], origin: EpisodeOrigin | None = None) -> None:
        """Commit episodes in as few commits as fit in the ring, each whole or not at all.

        A known origin stores nothing.
        """
        with self.lock.mutex, durable.disk_errors(self.action):
            self.check_in_place()
            if origin and self.knows(origin):
                return
            for shares in _groups(finished, self._folder.capacity):
                self._commit(shares, origin)

    def knows(self, origin: EpisodeOrigin) -> bool:
        """Whether an episode of this origin is durable."""
        snapshot = self._folder.latest()
        unread = snapshot.table[self._origins_read :]
        self._origins.update(zip(unread["sender"].tolist(), unread["sequence"].tolist(), strict=True))
        self._origins_read = snapshot.head.episodes
        known = (formats.sender_digest(origin[0]), origin[1]) in self._origins
        if known:  # its writer may have died between writing the head and syncing it
            self.confirm()
        return known

    def confirm(self) -> None:
        """Make sure that the last commit is durable."""
        with durable.disk_errors(self.action):
            self._publish(self.head)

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
        self._delete_frames(evicted)
        self._delete_frames([number for number in numbers if number >= snapshot.head.episodes])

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

    def _commit(self, shares: list[_Share], origin: EpisodeOrigin | None) -> None:
        snapshot = self._folder.latest()
        head = snapshot.head
        layout = shares[0].episodes.layout
        files = snapshot.files or self._fix_layout(layout)
        if files.layout != layout:
            raise StorageError(f"{self._folder.root} was given another schema while these steps were staged.")
        lengths = np.concatenate([share.lengths for share in shares])
        records = np.zeros(len(lengths), EPISODE_RECORD)
        records["stop"] = head.stop + lengths.cumsum()
        records["start"] = records["stop"] - lengths
        stop = int(records["stop"][-1])
        head = head._replace(start=max(head.start, stop - self._folder.capacity))
        if head.start > self._synced_start:
            self._evict(snapshot, head)
        if layout.encoded:
            self._prepare_frames(head.episodes)

        first_kept = snapshot.episode_at(head.start)
        free = self._free_final_slots(snapshot, first_kept)
        new = head.final_slots + np.arange(len(records) - len(free))
        records["final_slot"] = np.concatenate([free[: len(records)], new])
        place = 0
        for share in shares:
            count = share.stop - share.start
            self._write(files, share, head.episodes + place, records[place : place + count])
            place += count
        if origin:
            records["sender"] = formats.sender_digest(origin[0])
            records["sequence"] = origin[1]
        files.episodes.write(head.episodes, records)
        if self._sync:
            for file in files.all:
                file.sync()
            if layout.encoded:
                durable.sync_path(self._frames.folder)
        self.check_in_place()

        metadata = [each for share in shares for each in share.episodes.metadata[share.start : share.stop]]
        has_labels = metadata.count(NO_METADATA) < len(metadata) and any(metadata)
        if has_labels or snapshot.labels.end > head.episodes:  # what a failed commit left must not pass to these
            with labelling(self._folder, sync=self._sync) as labels:
                labels.append(episodes_entries(head.episodes, metadata))

        digest = (snapshot.digest if snapshot.files else files.first_digest).copy()
        digest.update(records.view(np.uint8).data)
        final_slots = max(head.final_slots, int(records["final_slot"][-1]) + 1)
        self._publish(Head(head.start, stop, head.episodes + len(records), final_slots, digest.intdigest()))
        self._spare = _SpareSlots(digest.intdigest(), first_kept, free[len(records) :])

    def _free_final_slots(self, snapshot: Snapshot, first_kept: int) -> np.ndarray:
        """In order, those that no episode from `first_kept` on has. After our own commit, only evictions add any."""
        slots = snapshot.table["final_slot"]
        spare = self._spare
        if spare and spare.digest == snapshot.head.digest:
            return np.sort(np.concatenate([spare.slots, slots[spare.first_kept : first_kept]]))
        is_free = np.ones(snapshot.head.final_slots, bool)
        is_free[slots[first_kept:]] = False
        return np.flatnonzero(is_free)

    def _write(self, files: Files, share: _Share, first: int, records: np.ndarray) -> None:
        """Write episodes, numbered from `first`, where their records say. Complete those records."""
        episodes = share.episodes
        layout = files.layout
        places = np.arange(share.start, share.stop)
        numbers = places + (first - share.start)
        if layout.encoded:
            for place, number in zip(places.tolist(), numbers.tolist(), strict=True):
                episodes.place_frames(place, self._frames.path(number), sync=self._sync)
        _write_steps(files, share, first, records)

        observations = episodes.finals(places)
        _name_frames(layout, observations, numbers)
        finals = layout.pack_final(observations)
        slots = records["final_slot"]
        edges = [0, *((slots[1:] - slots[:-1] != 1).nonzero()[0] + 1).tolist(), len(slots)]
        for start, stop in itertools.pairwise(edges):
            files.finals.write(int(slots[start]), finals[start:stop])
        records["final_checksum"] = formats.final_checksums(finals, first)
        if episodes.ids is not None:
            records["sender"] = episodes.ids[share.start : share.stop]
            records["sequence"] = STREAMED

    def _prepare_frames(self, first: int) -> None:
        """Make their folder, and delete the files that a failed commit left for episodes from `first` on."""
        if not self._frames.folder.exists():
            self._frames.folder.mkdir()
            durable.sync_path(self._folder.root)
        left = itertools.takewhile(lambda number: self._frames.path(number).exists(), itertools.count(first))
        self._delete_frames(list(left))

    def _delete_frames(self, numbers: list[int]) -> None:
        for number in reversed(numbers):  # the last first, so that an interrupt leaves no gap
            frame_files.delete(self._frames.path(number))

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


def _write_steps(files: Files, share: _Share, first: int, records: np.ndarray) -> None:
    layout = files.layout
    names = layout.names
    starts = records["start"].copy()
    stops = records["stop"].copy()
    begin = int(starts[0])
    for part in journal.stretches(int(stops[-1]) - begin, layout):
        start = begin + part.start
        stop = begin + part.stop
        low = bisect.bisect_right(stops, start)
        high = bisect.bisect_left(stops, stop)
        ends = np.minimum(stops[low : high + 1], stop)
        places = np.arange(low, high + 1).repeat(ends - np.maximum(starts[low : high + 1], start))
        times = np.arange(start, stop) - starts[places]
        rows, large = share.episodes.steps(places + share.start, times)

        numbers = places + first
        rows[names[EPISODE]] = numbers
        rows[names[FRAME_ID]] = times
        _name_frames(layout, large, numbers)
        lasts = ends[ends == stops[low : high + 1]] - (start + 1)
        cut = lasts[~rows[names[DONE]][lasts, 0]]
        if len(cut):
            rows[names[DONE]][cut] = True
            rows[names[TRUNCATED]][cut] = True

        rows["checksum"] = layout.step_checksums(rows, large, start)
        files.rows.write(start, rows)
        for key, file in files.large.items():
            file.write(start, large[key])


def _name_frames(layout: Layout, columns: Columns, numbers: np.ndarray) -> None:
    """Point references at the files of these episodes."""
    for key in layout.encoded:
        if key in columns:
            columns[key]["episode"] = numbers


def _groups(finished: Sequence[Finished], capacity: int) -> Iterator[list[_Share]]:
    """As few commits as there can be, given that one commit must fit in the ring."""
    group: list[_Share] = []
    room = capacity
    for episodes in finished:
        start = 0
        while start < len(episodes.lengths):
            totals = episodes.lengths[start:].cumsum()
            count = int(totals.searchsorted(room, "right"))
            if count:
                group.append(_Share(episodes, start, start + count))
                room -= int(totals[count - 1])
                start += count
            else:
                assert group, "an episode is longer than the capacity"
                yield group
                group = []
                room = capacity
    yield group


def _check_unevicted(source: BufferFolder, head: Head) -> None:
    if source.head.start > head.start:
        raise StorageError(f"{source.root} has since evicted steps that this checkpoint refers to.")
