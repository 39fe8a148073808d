"""Episodes on an actor's disk, from when they have ended until the learner has them.

The format (version 3). `spool.json` has the format and version. Each episode is a file
`SEQUENCE_SENDER_CHECKSUM.safetensors`, synced and then renamed into place. The first two parts are its origin, and the
third is the XXH3-64 of its bytes, which are what the transport sends.

Each tensor is named by its key as a JSON list. An observation has T + 1 rows, unless its key under `next` is there too.
Encoded frames are four arrays, each named `{"frames": KEY, "array": NAME}`: the `size`, each chunk's codec and length,
each row's chunk and position, and the `data`. A task and per-episode values are JSON in the bytes of `{"given": 1}`,
which version 2 lacks.

The episode under way is a buffer, `SEQUENCE_SENDER.take`. A thread packs it into such a file once it has ended, or the
next actor does after a kill. One that fails its checksums is renamed to `.damaged`. `refused/` holds what the learner
would not take, each beside a `.txt` with the reason. Version 1 has neither `.take` buffers nor encoded frames.
"""

import logging
import re
import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import xxhash

from lerobot_rl import durable
from lerobot_rl.spec.episode import EpisodeOrigin

log = logging.getLogger(__name__)

FORMAT = "lerobot_rl spool"
VERSION = 3
_MOST_PARTS = 1_000_000
_NAME = re.compile(r"(\d{20})_([0-9a-f]{32})_([0-9a-f]{16})\.safetensors")


class Entry(NamedTuple):
    """A file is named for all that is known of it, so there is no index that could fall out of step."""

    sequence: int
    sender: str
    checksum: int

    @property
    def name(self) -> str:
        return f"{self.sequence:020d}_{self.sender}_{self.checksum:016x}.safetensors"


class UploadQueue:
    """One thread puts, and another takes. The caller keeps other processes out of the folder.

    Each opening is a new sender, so no origin is used twice, whatever was lost in a crash or copied to another robot.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sender = uuid.uuid4().hex
        stamp = folder / "spool.json"
        if stamp.exists():
            durable.check_version(durable.read_json(stamp), FORMAT, VERSION, stamp)
        durable.write_json(stamp, {"format": FORMAT, "version": VERSION})  # each version only adds to the one before
        for draft in folder.glob(".*.draft"):
            draft.unlink()
        found = sorted((match, path) for path in folder.iterdir() if (match := _parse(path.name)))
        self._sizes = {entry: path.stat().st_size for entry, path in found}  # oldest first
        self._sequence = found[-1][0].sequence if found else 0
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def megabytes(self) -> float:
        with self._changed:
            return sum(self._sizes.values()) / 1e6

    def count_inherited(self) -> int:
        """How many of the episodes that wait were left by an earlier actor."""
        with self._changed:
            return sum(entry.sender != self.sender for entry in self._sizes)

    def next_sequence(self) -> int:
        """A number for the next episode, with room after it for the parts that the episode may be cut into."""
        self._sequence = max(self._sequence + _MOST_PARTS, time.time_ns())
        return self._sequence

    def put(self, payload: bytes, origin: EpisodeOrigin | None = None) -> None:
        """Add an encoded episode, which is durable on return. Without an `origin`, it gets the next one."""
        sender, sequence = origin or (self.sender, self.next_sequence())
        entry = Entry(sequence, str(sender), xxhash.xxh3_64_intdigest(payload))
        with durable.atomic_path(self.folder / entry.name) as draft:
            draft.write_bytes(payload)
        with self._changed:
            self._sizes[entry] = len(payload)
            self._changed.notify_all()

    def oldest(self, timeout: float) -> tuple[Entry, bytes] | None:
        """The oldest episode, if one comes in time. It stays until it is removed or set aside."""
        with self._changed:
            if not self._changed.wait_for(self.__len__, timeout):
                return None
            entry = next(iter(self._sizes))
        with durable.disk_errors(f"read {self.folder / entry.name}"):
            payload = (self.folder / entry.name).read_bytes()
        if xxhash.xxh3_64_intdigest(payload) == entry.checksum:
            return entry, payload
        self.set_aside(entry, "It was damaged on this disk.")
        return None

    def remove(self, entry: Entry) -> None:
        """No sync is needed: should the file come back, the learner knows its origin."""
        with durable.disk_errors(f"delete {self.folder / entry.name}"):
            (self.folder / entry.name).unlink(missing_ok=True)
        self._forget(entry)

    def set_aside(self, entry: Entry, reason: str) -> None:
        path = self.folder / "refused" / entry.name
        with durable.disk_errors(f"write {path}"):
            path.parent.mkdir(exist_ok=True)
            path.with_suffix(".txt").write_text(f"{reason}\n", encoding="utf-8")
            (self.folder / entry.name).rename(path)
        log.warning("An episode was set aside as %s. %s", path, reason)
        self._forget(entry)

    def _forget(self, entry: Entry) -> None:
        with self._changed:
            del self._sizes[entry]


def _parse(name: str) -> Entry | None:
    match = _NAME.fullmatch(name)
    return Entry(int(match[1]), match[2], int(match[3], 16)) if match else None
