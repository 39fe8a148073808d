"""The labels' two files: an append-only log of checksummed lines, and a head that says how much of it counts.

Any process may append, under a lock of the log's own. Lines are written beyond the committed length and synced, and
then the head is. So a crash at any instant leaves all of an append or none, and a log that is cut is known to be.
"""

import contextlib
import fcntl
import json
import os
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.store.record_file import write_at

FORMAT = "lerobot_rl labels"
VERSION = 1
LOG, HEAD = "labels.log", "labels.head"

_LENGTH = struct.Struct("<Q")
HEAD_BYTES = 2 * _LENGTH.size
_CHECKSUM_DIGITS = 16

Entry = tuple[str, Any]
"""A line's kind, and its content as JSON values."""


class Line(NamedTuple):
    start: int
    stop: int
    kind: str  # empty if the line fails its checksum
    text: bytes

    def content(self) -> Any:
        return json.loads(self.text)


def pack_head(length: int) -> bytes:
    body = _LENGTH.pack(length)
    return body + xxhash.xxh3_64_digest(body)


def unpack_head(raw: bytes) -> int | None:
    """The committed length, or None if the checksum fails."""
    body = raw[: _LENGTH.size]
    return _LENGTH.unpack(body)[0] if raw[_LENGTH.size :] == xxhash.xxh3_64_digest(body) else None


def committed_length(root: Path) -> int | None:
    """None if the head is missing or damaged."""
    for _ in range(5):  # a read can overlap an update
        try:
            length = unpack_head((root / HEAD).read_bytes())
        except FileNotFoundError:
            return None
        if length is not None:
            return length
        time.sleep(0.002)
    return None


def read_lines(root: Path, start: int, stop: int | None) -> Iterator[Line]:
    """The lines between two offsets, or up to the file's end. What is missing before `stop` is one damaged line."""
    with contextlib.suppress(FileNotFoundError), (root / LOG).open("rb") as file:
        file.seek(start)
        while (stop is None or start < stop) and (raw := file.readline()):
            line = parse_line(raw, start)
            if line.kind == "format":
                durable.check_version(line.content(), FORMAT, VERSION, root / LOG)
            yield line
            start = line.stop
    if stop is not None and start < stop:
        yield Line(start, stop, "", b"")


def parse_line(raw: bytes, offset: int) -> Line:
    checksum, body = raw[:_CHECKSUM_DIGITS], raw[_CHECKSUM_DIGITS + 1 :]
    if checksum != xxhash.xxh3_64_hexdigest(body, offset).encode():
        return Line(offset, offset + len(raw), "", b"")
    kind, _, text = body.partition(b" ")
    return Line(offset, offset + len(raw), kind.decode(), text)


class Appender:
    """Exists while the log's lock is held."""

    def __init__(self, root: Path, descriptor: int, sync: bool) -> None:
        self._root, self._descriptor, self._sync = root, descriptor, sync

    def start(self) -> None:
        """Make an empty log, unless there is one."""
        if not (self._root / HEAD).exists():
            stamp = _encode([("format", {"format": FORMAT, "version": VERSION})], 0)
            self._write(self._descriptor, stamp, 0)
            durable.sync_path(self._root)
            with durable.atomic_path(self._root / HEAD) as draft:
                draft.write_bytes(pack_head(len(stamp)))

    def append(self, entries: Iterable[Entry]) -> None:
        length = self._length()
        self._commit(_encode(entries, length), length)

    def extend_to_match(self, source: Path, stop: int) -> None:
        """Take the bytes of another log up to `stop`, with their checksums. This one must be a start of that one."""
        with (source / LOG).open("rb") as file:
            file.seek(length := self._length())
            self._commit(file.read(stop - length), length)

    def _length(self) -> int:
        length = committed_length(self._root)
        if length is None or os.fstat(self._descriptor).st_size < length:
            raise damage_error(self._root)
        return length

    def _commit(self, content: bytes, length: int) -> None:
        os.ftruncate(self._descriptor, length)  # without the head, a repair would take a killed append's lines
        self._write(self._descriptor, content, length)
        with (self._root / HEAD).open("r+b", buffering=0) as head:
            self._write(head.fileno(), pack_head(length + len(content)), 0)

    def _write(self, descriptor: int, content: bytes, offset: int) -> None:
        write_at(descriptor, content, offset)
        if self._sync:
            durable.sync(descriptor)


@contextlib.contextmanager
def appending(root: Path, *, sync: bool = True) -> Iterator[Appender]:
    """Wait for the log's lock, which others hold for about two syncs."""
    with durable.disk_errors(f"write to {root / LOG}"):
        descriptor = os.open(root / LOG, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield Appender(root, descriptor, sync and durable.needs_syncs(root))
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile has the descriptor too
            os.close(descriptor)


def damage_error(root: Path) -> StorageError:
    return StorageError(f"The labels of {root} are damaged: see {LOG} and {HEAD}. {durable.repair_advice(root)}")


def _encode(entries: Iterable[Entry], offset: int) -> bytes:
    lines = []
    for kind, content in entries:
        body = f"{kind} {json.dumps(content, separators=(',', ':'))}\n".encode()
        lines.append(xxhash.xxh3_64_hexdigest(body, offset).encode() + b" " + body)
        offset += len(lines[-1])
    return b"".join(lines)
