"""The labels' two files: an append-only log of checksummed lines, and a head that says how much of it counts.

Any process may append, under a lock of the log's own. Lines are written beyond the committed length and synced, and
then the head is. So a crash at any instant leaves all of an append or none, and a log that is cut is known to be.
"""

import abc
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
    """Those of a buffer's log."""
    for line in lines_of(root / LOG, start, stop):
        if line.kind == "format":
            durable.check_version(line.content(), FORMAT, VERSION, root / LOG)
        yield line


def lines_of(path: Path, start: int, stop: int | None) -> Iterator[Line]:
    """The lines between two offsets, or up to the file's end. What is missing before `stop` is one damaged line."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        while (stop is None or start < stop) and (raw := file.readline()):
            line = parse_line(raw, start)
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


class Appender(abc.ABC):
    """Exists while the log's lock is held."""

    def __init__(self, path: Path, descriptor: int, sync: bool) -> None:
        self._path = path
        self._descriptor = descriptor
        self._sync = sync

    def append(self, entries: Iterable[Entry]) -> None:
        append_together([(self, entries)])

    @abc.abstractmethod
    def _committed(self) -> int:
        """The log's length, which is refused if the head or the file does not bear it out."""

    @abc.abstractmethod
    def _write_head(self, length: int) -> None: ...

    def _write(self, descriptor: int, content: bytes, offset: int) -> None:
        write_at(descriptor, content, offset)
        if self._sync:
            durable.sync(descriptor)


def append_together(appends: Iterable[tuple[Appender, Iterable[Entry]]]) -> None:
    """To all of these logs or, after an error, to none."""
    planned = []
    for appender, entries in appends:
        length = appender._committed()
        planned.append((appender, encode(entries, length), length))
    _commit(planned)


def _commit(planned: list[tuple[Appender, bytes, int]]) -> None:
    """No head is written until all the lines are, so a full disk shows before any of them counts."""
    with contextlib.ExitStack() as take_back:
        for appender, content, length in planned:
            with durable.disk_errors(f"write to {appender._path}"):
                # Without the head, a repair would take the lines of an append that was killed or had failed.
                os.ftruncate(appender._descriptor, length)
                take_back.callback(_cut_back, appender, length)
                appender._write(appender._descriptor, content, length)
        for appender, content, length in planned:
            with durable.disk_errors(f"write to {appender._path}"):
                take_back.callback(_restore_head, appender, length)
                appender._write_head(length + len(content))
        take_back.pop_all()


def _restore_head(appender: Appender, length: int) -> None:
    """It may have been written though its sync failed. It is rewritten in place, which needs no room."""
    with contextlib.suppress(OSError):
        appender._write_head(length)


def _cut_back(appender: Appender, length: int) -> None:
    with contextlib.suppress(OSError, StorageError):
        if appender._committed() == length:
            os.ftruncate(appender._descriptor, length)


class BufferAppender(Appender):
    def start(self) -> None:
        """Make an empty log, unless there is one."""
        root = self._path.parent
        if not (root / HEAD).exists():
            stamp = encode([("format", {"format": FORMAT, "version": VERSION})], 0)
            self._write(self._descriptor, stamp, 0)
            durable.sync_path(root)
            with durable.atomic_path(root / HEAD) as draft:
                draft.write_bytes(pack_head(len(stamp)))

    def extend_to_match(self, source: Path, stop: int) -> None:
        """Take the bytes of another log up to `stop`, with their checksums. This one must be a start of that one."""
        length = self._committed()
        if stop > length:
            with (source / LOG).open("rb") as file:
                file.seek(length)
                _commit([(self, file.read(stop - length), length)])

    def _committed(self) -> int:
        length = committed_length(self._path.parent)
        if length is None or os.fstat(self._descriptor).st_size < length:
            raise damage_error(self._path.parent)
        return length

    def _write_head(self, length: int) -> None:
        with self._path.with_name(HEAD).open("r+b", buffering=0) as head:
            self._write(head.fileno(), pack_head(length), 0)


@contextlib.contextmanager
def appending(root: Path, *, sync: bool = True) -> Iterator[BufferAppender]:
    with durable.disk_errors(f"write to {root / LOG}"), locked(root / LOG, os.O_RDWR | os.O_CREAT) as descriptor:
        yield BufferAppender(root / LOG, descriptor, sync and durable.needs_syncs(root))


@contextlib.contextmanager
def locked(path: Path, flags: int) -> Iterator[int]:
    """Wait for a log's lock, which others hold for about two syncs."""
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile has the descriptor too
        os.close(descriptor)


def damage_error(root: Path) -> StorageError:
    return StorageError(f"The labels of {root} are damaged: see {LOG} and {HEAD}. {durable.repair_advice(root)}")


def encode(entries: Iterable[Entry], offset: int) -> bytes:
    lines = []
    for kind, content in entries:
        body = f"{kind} {json.dumps(content, separators=(',', ':'))}\n".encode()
        lines.append(xxhash.xxh3_64_hexdigest(body, offset).encode() + b" " + body)
        offset += len(lines[-1])
    return b"".join(lines)
