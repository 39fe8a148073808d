"""The files of a derived column, and the proof that they belong to the steps beside them.

Each value has two checksums: that of the step that it came from, and its own. The first is compared
with the record by every process before it serves the value. The second needs the values read, so it is compared only
when the files are not as the last commit left them. A build that fails either is replaced, never mended in place,
since another process may be serving it for the data that it does belong to.

An episode that is edited is computed again in place. It is first marked as unfinished, so a crash cannot leave values
that pass for those of other labels.

The format (version 2). Each build is a folder in `derived/`, named by the hash of its key and producer and a random id.

- `steps.bin` and `finals.bin` hold the values, in the buffer's slots.
- `seals.bin` has two 32-bit numbers for each slot: the step's checksum, and the low half of the value's XXH3-64. On an
  episode's last step, those of the final observation and its value are added.
- `column.json` is written after the others are synced. It has the field, a hash of the `function` unless its producer
  is trusted, how many episodes are done, each key that the function read with the build that supplied it, a hash of the
  `edits` that each edited episode was computed under, the other files' inodes, sizes and times, and its own checksum.
"""

import contextlib
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lerobot_rl import durable
from lerobot_rl.spec.episode import TASK_INDEX, Field, Key, is_observation, schema_from_json, schema_to_json
from lerobot_rl.store.column import Column
from lerobot_rl.store.derived.rows import Rows
from lerobot_rl.store.derived.stamps import UNFINISHED, Stamps, checksum_of, stamp_of
from lerobot_rl.store.folder import BufferFolder, Snapshot
from lerobot_rl.store.labels.edit import OUTCOMES
from lerobot_rl.store.layout import UNLIMITED, Head
from lerobot_rl.store.record_file import RecordFile

FORMAT = "lerobot_rl derived column"
VERSION = 2
PROGRESS = "column.json"

RECORDED = ""
"""Stands for the record where a build's name would: the key was not a derived one."""

_CHECKSUM = np.dtype([("step", "<u4"), ("value", "<u4")])
_CHECKED_BYTES = 1 << 23


class Build:
    """One column's values for one set of inputs, in the same slots as their steps. Callers hold the column's lock."""

    def __init__(self, folder: BufferFolder, path: Path, key: Key, field: Field) -> None:
        self.path = path
        self.key = key
        self.field = field
        self.inputs: dict[Key, str] = {}  # each key that the function asked for, and the build that supplied it
        self.episodes = 0  # that are done
        self.stamps = Stamps({})
        self.labels_position = 0  # in the labels' log, up to which `stamps` have been compared
        self.function: str | None = None  # the fingerprint of what computed it, unless its producer stands for that
        self.taken_on_trust = False  # copied from version 1, with no function to check it against
        self._folder = folder
        self._committed: list[list[int]] | None = None  # the files' states at the last commit
        self._known: list[list[int]] | None = None  # their states when this process last knew them to be right
        self._compared = 0  # the step up to which this process has compared checksums with the record
        self._open()

    @classmethod
    def create(cls, folder: BufferFolder, home: Path, key: Key, field: Field) -> "Build":
        path = home.with_name(f"{home.name}-{uuid.uuid4().hex[:16]}")
        path.mkdir(parents=True)
        return cls(folder, path, key, field)

    @classmethod
    def load(cls, folder: BufferFolder, path: Path, key: Key, known: "Build | None") -> "Build | None":
        """What is committed at `path`, or None if that cannot be read. `known` is brought up to date if it is there."""
        known = known if known and known.path == path else None
        content = _read_text(path / PROGRESS)
        without_stamps = known and known.stamps.taken_out_of(content)
        record = _parse_progress(without_stamps or content, path / PROGRESS)
        if not record:
            return None
        try:
            stamps = known.stamps if known and without_stamps else Stamps(record.get("edits", {}))
            if "edits" in record:
                record["edits"] = {}
            field = schema_from_json(record["field"])[key]
            inputs = {tuple(entry["key"]): entry["build"] for entry in record["inputs"]}
            is_whole = record.pop("checksum") == checksum_of(stamps.put_into(record))
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
        if not is_whole:
            return None
        build = known or cls(folder, path, key, field)
        build.inputs, build.episodes, build.taken_on_trust = inputs, record["episodes"], record["taken_on_trust"]
        build.stamps = stamps
        build.labels_position = record.get("labels_position", 0)
        build.function = record.get("function")
        # Within one tick of the clock, a file could have changed again and kept its state. A process that follows the
        # column already accepts that, or it would read all values again for each episode that another one adds.
        is_telling = (path / PROGRESS).stat().st_mtime_ns > max(state[-1] for state in record["files"])
        build._committed = record["files"] if is_telling or build._known else None
        return build

    @property
    def name(self) -> str:
        """By which other builds refer to this one."""
        return self.path.name

    def bytes_to_add(self, head: Head) -> int:
        return max(size_on_disk(self._folder, head, self.key, self.field) - sum(_sizes(self._paths)), 0)

    def is_intact(self, producer: str) -> bool:
        """Whether the files hold what was computed from the steps that are stored now."""
        snapshot = self._folder.latest()
        if self.episodes > snapshot.head.episodes or not all(path.exists() for path in self._paths):
            return False
        states = list(map(durable.file_state, self._paths))
        untouched = states in (self._known, self._committed)
        if states != self._known:
            self._open()
        stop = int(snapshot.table["stop"][self.episodes - 1]) if self.episodes else 0
        if not self._reaches(snapshot, stop):
            return False
        start = max(snapshot.head.start, self._compared if untouched else 0)
        for steps in _stretches(start, stop, 1 if untouched else self.field.nbytes):
            checksums = self._checksums.read(steps % self._folder.capacity)
            wrong = checksums["step"] != step_checksums(snapshot, steps)
            if not untouched:
                wrong |= checksums["value"] != self._stored_checksums(snapshot, steps)
            suspects = steps[wrong & (steps >= self._folder.head.start)]  # the writer has overwritten the others
            if self._count_any(snapshot, suspects):
                return False
        self._known, self._compared = states, stop
        if not untouched and os.access(self.path, os.W_OK):  # spares the next process the reading
            self._write_progress(producer)
        return True

    def outdated(self, snapshot: Snapshot) -> list[int]:
        """The stored episodes that were computed under other edits than the snapshot's."""
        if snapshot.labels.position < self.labels_position <= self._folder.latest().labels.position:
            return []  # another process has got further, and this one is about to
        done = range(snapshot.first_episode, self.episodes)
        return self.stamps.outdated(snapshot.labels.edits, done, self._sees_outcomes())

    def reopen(self, snapshot: Snapshot, numbers: list[int], producer: str) -> None:
        """Say on disk that these episodes are about to be overwritten."""
        for number in numbers:
            self.stamps.set(number, UNFINISHED)
        self.labels_position = snapshot.labels.position
        self._write_progress(producer)

    def note_done(self, snapshot: Snapshot, numbers: Iterable[int]) -> None:
        sees_outcomes = self._sees_outcomes()
        for number in numbers:
            stamp = stamp_of(snapshot.labels.edits[number], sees_outcomes)
            self.stamps.set(number, stamp)
            if stamp:
                self.labels_position = max(self.labels_position, snapshot.labels.position)

    def write(self, snapshot: Snapshot, rows: Rows, pieces: Iterable[np.ndarray]) -> None:
        """Store the values of these rows, which come in pieces of any length."""
        of_values = np.empty(len(rows.steps), np.uint32)
        done = 0
        for piece in pieces:
            chosen = slice(done, done + len(piece))
            part = rows.part(chosen)
            is_final = part.is_final
            _scatter(self._values, part.steps[~is_final], piece[~is_final])
            _scatter(self._finals, part.final_slots[is_final], piece[is_final])
            of_values[chosen] = _value_checksums(piece)
            done = chosen.stop
        of_steps = np.flatnonzero(~rows.is_final)
        steps = rows.steps[of_steps]
        checksums = np.empty(len(steps), _CHECKSUM)
        checksums["step"] = step_checksums(snapshot, steps)
        checksums["value"] = np.add.reduceat(of_values, of_steps, dtype=np.uint32)  # a final one's joins its step's
        _scatter(self._checksums, steps, checksums)

    def commit(self, head: Head, episodes: int, producer: str) -> None:
        """Make the first `episodes` count. Slots of those that were evicted before their turn stay unwritten."""
        slots, final_slots = _slot_counts(self._folder, head, self.key)
        for file, count in ((self._values, slots), (self._checksums, slots), (self._finals, final_slots)):
            file.lengthen(count)
            file.sync()
        self.episodes, self._known = episodes, list(map(durable.file_state, self._paths))
        self._write_progress(producer)

    def column(self, head: Head) -> Column:
        # Cut to size, because a map may reach past its file's end, and overwritten rows lead reads astray.
        slots, final_slots = _slot_counts(self._folder, head, self.key)
        finals = self._finals.cover(final_slots)[:final_slots] if is_observation(self.key) else None
        return Column(self._values.cover(slots)[:slots], None, finals)

    def _sees_outcomes(self) -> bool:
        """Whether the function has read anything that an edit can change, beside which steps there are."""
        from_derived = any(build != RECORDED and not is_observation(key) for key, build in self.inputs.items())
        return from_derived or not self.inputs.keys().isdisjoint((*OUTCOMES, TASK_INDEX))

    def _count_any(self, snapshot: Snapshot, steps: np.ndarray) -> bool:
        """Whether any of these steps is kept, in an episode that is not about to be computed again."""
        if not (len(steps) and (self.stamps or snapshot.labels.edits)):
            return bool(len(steps))
        numbers = snapshot.table["stop"].searchsorted(steps, "right")
        kept = snapshot.episodes_numbered(numbers)
        is_kept = (steps >= kept["start"]) & (steps < kept["stop"])
        edits = snapshot.labels.edits
        sees_outcomes = self._sees_outcomes()
        return any(self.stamps.get(n) == stamp_of(edits[n], sees_outcomes) for n in set(numbers[is_kept].tolist()))

    def _open(self) -> None:
        dtype = np.dtype((self.field.dtype, self.field.shape))
        self._values = RecordFile(self.path / "steps.bin", dtype, self._folder.capacity)
        self._finals = RecordFile(self.path / "finals.bin", dtype, UNLIMITED)
        self._checksums = RecordFile(self.path / "seals.bin", _CHECKSUM, self._folder.capacity)
        self._paths = [self._values.path, self._finals.path, self._checksums.path]

    def _reaches(self, snapshot: Snapshot, stop: int) -> bool:
        """Whether no file has been cut. Reading a map past its file's end would kill the process."""
        slots, final_slots = min(stop, self._folder.capacity), 0
        if is_observation(self.key):
            final_slots = int(snapshot.table["final_slot"][: self.episodes].max(initial=-1)) + 1
        needed = slots * self.field.nbytes, final_slots * self.field.nbytes, slots * _CHECKSUM.itemsize
        return all(size >= least for size, least in zip(_sizes(self._paths), needed, strict=True))

    def _stored_checksums(self, snapshot: Snapshot, steps: np.ndarray) -> np.ndarray:
        checksums = _value_checksums(self._values.read(steps % self._folder.capacity))
        ends, records = _episode_ends(snapshot, steps)
        if is_observation(self.key) and len(ends):
            checksums[ends] += _value_checksums(self._finals.read(records["final_slot"]))
        return checksums

    def _write_progress(self, producer: str) -> None:
        record = {
            "format": FORMAT,
            "version": VERSION,
            "producer": producer,
            "function": self.function,
            "field": schema_to_json({self.key: self.field}),
            "inputs": [{"key": list(key), "build": build} for key, build in sorted(self.inputs.items())],
            "episodes": self.episodes,
            "taken_on_trust": self.taken_on_trust,
            "files": self._known,
        }
        if self.stamps or self.labels_position:
            self.stamps.forget_evicted(self._folder.latest().first_episode)
            record |= {"edits": {}, "labels_position": self.labels_position}
        record["checksum"] = checksum_of(self.stamps.put_into(record))
        with durable.atomic_path(self.path / PROGRESS) as draft:
            draft.write_text(self.stamps.put_into(record) + "\n", encoding="utf-8")


def builds_at(home: Path) -> list[Path]:
    """A column's builds are named as its `home`, where version 1 kept it, and then a random id."""
    return sorted(home.parent.glob(f"{home.name}-*"))


def read_progress(path: Path) -> dict | None:
    """None if the file is missing or damaged, which only costs a rebuild. One that is too new is refused."""
    return _parse_progress(_read_text(path), path)


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return ""


def _parse_progress(content: str, path: Path) -> dict | None:
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        return None
    if not (isinstance(record, dict) and record.get("format") == FORMAT and isinstance(record.get("version"), int)):
        return None
    durable.check_version(record, FORMAT, VERSION, path)
    return record


def discard(path: Path) -> None:
    """Processes that have a build's files open keep their values."""
    with contextlib.suppress(OSError):  # in a read-only folder it is passed over each time instead
        shutil.rmtree(path)


def size_on_disk(folder: BufferFolder, head: Head, key: Key, field: Field) -> int:
    slots, final_slots = _slot_counts(folder, head, key)
    return (slots + final_slots) * field.nbytes + slots * _CHECKSUM.itemsize


def step_checksums(snapshot: Snapshot, steps: np.ndarray) -> np.ndarray:
    """The record's checksums of ascending steps. That of an episode's last step includes its final observation's."""
    assert snapshot.files
    rows = snapshot.files.rows
    slots = steps % rows.limit
    checksums = rows.cover(int(slots.max()) + 1)["checksum"][slots]
    ends, records = _episode_ends(snapshot, steps)
    checksums[ends] += records["final_checksum"].astype(np.uint32)
    return checksums


def _episode_ends(snapshot: Snapshot, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions among ascending steps at which an episode ends, and those episodes' records."""
    first, stop = int(steps[0]), int(steps[-1]) + 1
    records = snapshot.table[snapshot.episode_at(first) : snapshot.episode_at(stop)]
    lasts = records["stop"] - 1
    positions = steps.searchsorted(lasts)
    is_among = steps[positions] == lasts
    return positions[is_among], records[is_among]


def _scatter(file: RecordFile, places: np.ndarray, records: np.ndarray) -> None:
    """With one write for each stretch of consecutive places."""
    if len(places):
        edges = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(places)]
        for start, stop in itertools.pairwise(edges):
            file.write(int(places[start]), records[start:stop])


def _value_checksums(values: np.ndarray) -> np.ndarray:
    rows: Any = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows)).astype(np.uint32)


def _stretches(start: int, stop: int, bytes_per_step: int) -> Iterator[np.ndarray]:
    length = max(_CHECKED_BYTES // max(bytes_per_step, 256), 1)
    return (np.arange(first, min(first + length, stop)) for first in range(start, stop, length))


def _slot_counts(folder: BufferFolder, head: Head, key: Key) -> tuple[int, int]:
    return min(head.stop, folder.capacity), head.final_slots if is_observation(key) else 0


def _sizes(paths: list[Path]) -> list[int]:
    return [path.stat().st_size if path.exists() else 0 for path in paths]
