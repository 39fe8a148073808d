"""A buffer's folder as its readers see it: the last commit, and maps of the files it describes."""

import bisect
import contextlib
import json
import operator
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.spec.episode import Key, Schema, schema_from_json
from lerobot_rl.store import forks
from lerobot_rl.store import layout as formats
from lerobot_rl.store.column import Column, EncodedColumn
from lerobot_rl.store.frame_files import FrameFiles
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.columns import labelled
from lerobot_rl.store.labels.state import NO_LABELS, LabelFollower, LabelState
from lerobot_rl.store.layout import EMPTY_HEAD, EPISODE_RECORD, HEAD_BYTES, UNLIMITED, Head, Layout
from lerobot_rl.store.record_file import RecordFile
from lerobot_rl.store.sources.kept import KeptFollower, has_kept_log, holds_own_edits
from lerobot_rl.store.sources.link import Link
from lerobot_rl.store.sources.overlay import SourceFollower

MANIFEST = "buffer.json"
LABELS = "labels"
"""In the manifest's `needs`, which lists the side files that change what the steps mean."""


class Files:
    """The record files that hold a schema."""

    def __init__(self, root: Path, capacity: int, schema: Schema, encoded: Collection[Key] = ()) -> None:
        self.layout = layout = Layout(schema, encoded)
        self.rows = RecordFile(root / "rows.bin", layout.row, capacity)
        self.large = {
            key: RecordFile(root / f"{layout.names[key]}.bin", np.dtype((field.dtype, field.shape)), capacity)
            for key, field in layout.stored.items()
            if key in layout.large
        }
        self.finals = RecordFile(root / "finals.bin", layout.final, UNLIMITED)
        self.episodes = RecordFile(root / "episodes.bin", EPISODE_RECORD, UNLIMITED)
        self.all = [self.rows, *self.large.values(), self.finals, self.episodes]
        self.frames = FrameFiles(root)
        self._made: tuple[list[np.ndarray], dict[Key, Column]] | None = None  # the last maps, and their columns
        self.first_digest = xxhash.xxh3_64(json.dumps([capacity, layout.to_json()]).encode())

    def columns(self, head: Head, first_step: Callable[[], int]) -> dict[Key, Column]:
        """Maps that reach at least as far as `head`."""
        layout, slots = self.layout, min(head.stop, self.rows.limit)
        rows, finals = self.rows.cover(slots), self.finals.cover(head.final_slots)
        large = {key: file.cover(slots) for key, file in self.large.items()}
        maps = [rows, finals, *large.values()]
        if (made := self._made) and all(map(operator.is_, maps, made[0])):
            return made[1]
        columns = {
            key: Column(
                large.get(key, rows),
                None if key in large else name,
                finals[name] if key in layout.observations else None,
            )
            for key, name in layout.names.items()
        }
        for key in layout.encoded:
            columns[key] = EncodedColumn(columns[key], layout.schema[key], self.frames, first_step)
        self._made = maps, columns
        return columns


class HeadFile:
    """Reads the head through a map, since a system call would slow every sample."""

    def __init__(self, root: Path) -> None:
        self.file = RecordFile(root / "head", np.dtype(f"V{HEAD_BYTES}"), 1)
        self.file.is_held = True  # so that a prune of the cache passes this folder over
        with _advising_repair(root):
            self.read = self.file.cover(1).tobytes

    def checked(self, raw: bytes) -> tuple[bytes, Head]:
        """`raw` and its meaning, or those of a later reading if this one overlapped the writer's update."""
        for _ in range(5):
            if head := Head.unpack(raw):
                return raw, head
            time.sleep(0.002)
            raw = self.read()
        raise _damaged(self.file.path, "its checksum does not match")

    def first_step(self) -> int:
        return self.checked(self.read())[1].start


class Snapshot(NamedTuple):
    """One commit, with the labels of one moment. It never changes, so any thread may use it without a lock."""

    raw: bytes  # the head as it is on disk
    head: Head
    files: Files | None  # once an episode is committed
    columns: dict[Key, Column]  # as recorded
    table: np.ndarray  # row i is episode i as recorded, evicted or not
    digest: Any  # the running hash behind `head.digest`, to be copied and extended
    first_episode: int  # the oldest that still has a step
    ring_wrap: int  # the step at which the oldest one's lap of the ring began; subtracting is cheaper than `%`
    labels: LabelState
    labelled: dict[Key, Column]  # the columns as the labels have them

    @property
    def length(self) -> int:
        """How many steps are stored and kept."""
        total = self.head.stop - self.head.start
        if not self.labels.edits.cuts:
            return total
        numbers = self.labels.edits.numbers
        numbers = numbers[(numbers >= self.first_episode) & (numbers < self.head.episodes)]
        stored, kept = (
            int(np.maximum(records["stop"] - np.maximum(records["start"], self.head.start), 0).sum())
            for records in (self.table[numbers], self.episodes_numbered(numbers))
        )
        return total - (stored - kept)

    def slots(self, steps: np.ndarray) -> np.ndarray:
        """Where stored steps are in the ring, which these may overshoot by a lap."""
        return steps - self.ring_wrap if self.ring_wrap else steps

    def unlabelled(self) -> "Snapshot":
        return self._replace(labels=NO_LABELS, labelled=self.columns)

    def episode_at(self, step: int) -> int:
        """The number of the episode that holds a step, or the next episode's if none does yet."""
        # np.searchsorted would first copy the whole strided column.
        return bisect.bisect_right(self.table["stop"], step, lo=self.first_episode)

    def episodes_numbered(self, numbers: np.ndarray) -> np.ndarray:
        """Their records, from the first step that is kept to the last.

        Clipped, because an overwritten row may name an episode that was committed later.
        """
        records = self.table.take(numbers, mode="clip")
        return self.labels.trimmed(numbers, records) if self.labels.edits.cuts else records

    def kept_from(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The numbers, starts and stops of the episodes that keep any of the steps from `step` on."""
        numbers = np.arange(self.episode_at(step), self.head.episodes)
        records = self.episodes_numbered(numbers)
        starts, stops = np.maximum(records["start"], step), records["stop"]
        has_steps = starts < stops
        return numbers[has_steps], starts[has_steps], stops[has_steps]

    def steps_of(self, episode: int) -> np.ndarray:
        """The numbers of an episode's steps that are kept, and still stored."""
        record = self.episodes_numbered(np.array([episode]))[0] if self.labels.edits.cuts else self.table[episode]
        return np.arange(max(record["start"], self.head.start), record["stop"])

    def continues(self, earlier: Head) -> bool:
        """Whether the first episodes are those that `earlier` committed, in this folder or in another."""
        if not (self.files and earlier.episodes):
            return not earlier.episodes
        digest = self.files.first_digest.copy()
        digest.update(self.table[: earlier.episodes].view(np.uint8).data)
        return digest.intdigest() == earlier.digest


_NOTHING = Snapshot(b"", EMPTY_HEAD, None, {}, np.empty(0, EPISODE_RECORD), None, 0, 0, NO_LABELS, {})


class BufferFolder:
    """Follows the commits of whichever process writes. It changes nothing on disk.

    A writer waits for no reader, in this process or another, so reading can never hold up a robot. Instead it commits
    an eviction before it overwrites anything: what a reader copied is sound if `head.start` has not passed it since.

    Readers share `snapshot`, which stays put while one of them holds `lock`. A writer holds `writing`.

    With `follows_source`, a cache has its source's labels, and a read-only buffer any in the user's folder.
    """

    def __init__(self, root: Path, *, follows_source: bool = True) -> None:
        self.root = root
        self.after_fork()
        forks.watch(self)
        with _advising_repair(root):
            manifest = durable.read_json(root / MANIFEST)
        durable.check_version(manifest, formats.FORMAT, formats.VERSION, root / MANIFEST)
        self.capacity: int = manifest.get("capacity")
        self.id: str = manifest.get("id")
        if not isinstance(self.capacity, int) or self.capacity < 1 or not isinstance(self.id, str):
            raise _damaged(root / MANIFEST, "it has no valid capacity and id")
        self.needs_labels = check_needs(manifest, root)
        self.version: int = manifest["version"]
        self.frames: str | None = manifest.get("frames")
        self._head_file = HeadFile(root)
        self._read_head = self._head_file.read
        self.first_step = self._head_file.first_step
        self.link = Link.read(root)
        self.labels = LabelFollower(root, self._head_file.file.is_in_place)
        if follows_source and self.link and not self.link.refusal:
            self.labels = SourceFollower(root, self._head_file.file.is_in_place, self.link)
        elif follows_source and not self.link and (has_kept_log(self.id) or not holds_own_edits(root)):
            self.labels = KeptFollower(root, self._head_file.file.is_in_place, self.id)
        self.snapshot = self._latest = _NOTHING
        self.refresh()
        if self.needs_labels and not self.snapshot.labels.own_length:
            raise log.damage_error(root)

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        self.writing = threading.RLock()

    @property
    def head(self) -> Head:
        known = self._latest
        return known.head if self._read_head() == known.raw else self.latest().head

    @property
    def files(self) -> Files | None:
        return self.latest().files

    @property
    def schema(self) -> Schema:
        """Empty until the first episode is committed."""
        return files.layout.schema if (files := self.files) else {}

    @property
    def metadata(self) -> dict[str, Any]:
        path = self.root / "metadata.json"
        return durable.read_json(path) if path.exists() else {}

    def is_in_place(self) -> bool:
        """Whether `root` still leads to the files that were opened."""
        records = files.all if (files := self._latest.files) else []
        return all(file.is_in_place() for file in (self._head_file.file, self.labels.head_file, *records))

    def latest(self) -> Snapshot:
        """The last commit, without waiting for anything."""
        known = self._latest  # taken before the head is read, so it is never the newer of the two
        raw = self._read_head()
        if raw == known.raw and self.labels.latest(known) is known.labels:
            return known
        commit = known if raw == known.raw else self._follow(known, raw)
        # After the head, since an episode's labels are committed before it.
        labels = self.labels.latest(commit)
        known = self._latest = commit._replace(labels=labels, labelled=labelled(commit.columns, labels))
        return known

    def settled(self) -> Snapshot:
        """The last commit, once a write on another thread has replaced the steps that it has evicted."""
        with self.writing:
            return self.latest()

    def refresh(self) -> Head:
        """Move `snapshot` to the last commit. Its head stays the same object while nothing has changed."""
        with self.lock:
            known = self.snapshot
            if self._read_head() != known.raw or self.labels.latest(known) is not known.labels:
                self.snapshot = self.settled()
            return self.snapshot.head

    def _follow(self, known: Snapshot, raw: bytes) -> Snapshot:
        raw, head = self._head_file.checked(raw)
        if not head.episodes:
            return _NOTHING._replace(raw=raw, head=head)
        files = known.files or Files(self.root, self.capacity, *self._read_schema())
        with _advising_repair(self.root):
            table = files.episodes.cover(head.episodes)[: head.episodes]
        digest = (known.digest if known.files else files.first_digest).copy()
        digest.update(table[known.head.episodes :].view(np.uint8).data)
        if digest.intdigest() != head.digest:
            raise _damaged(self.root / "episodes.bin", f"with {MANIFEST} and schema.json, it fails its checksum")
        first_episode = bisect.bisect_right(table["stop"], head.start, lo=known.first_episode)
        ring_wrap = head.start - head.start % self.capacity
        with _advising_repair(self.root):
            columns = files.columns(head, self._head_file.first_step)
        return Snapshot(raw, head, files, columns, table, digest, first_episode, ring_wrap, NO_LABELS, columns)

    def _read_schema(self) -> tuple[Schema, list[Key]]:
        path = self.root / "schema.json"
        with _advising_repair(self.root):
            entries = durable.read_json(path)
        try:
            return schema_from_json(entries), formats.encoded_from_json(entries)
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged(path, repr(error)) from error


def check_needs(manifest: dict[str, Any], root: Path) -> bool:
    """Whether a folder has labels. One that needs anything else is refused."""
    if (needs := manifest.get("needs")) and needs != [LABELS]:
        raise StorageError(f"{root} needs {needs}, which this lerobot_rl cannot read. Upgrade it.")
    return bool(needs)


@contextlib.contextmanager
def _advising_repair(root: Path) -> Iterator[None]:
    """Say what to do about a file that is cut short, missing or not JSON."""
    try:
        yield
    except StorageError as error:
        if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError):
            raise
        raise StorageError(f"{error} {durable.repair_advice(root)}") from error


def _damaged(path: Path, reason: str) -> StorageError:
    return StorageError(f"{path} is damaged: {reason}. {durable.repair_advice(path.parent)}")
