"""A dataset's log of labels. It is a buffer's log in one file, whose first line is the head, so it travels whole.

The format (version 1). The head is in hex. An `edits` line has a list of `edits`, without `last`, `terminal` and
`ceiling`, and in base64 the `marks` of their episodes: eleven 64-bit hashes each, of the file, the place in it and the
content, from the strictest to the loosest. `marks.py` and `data/rules/contents.py` define them. All the logs that serve
a file add up in the order of their lines' times.

A cache holds no edit. Its `source.link` (version 1) names its files and their logs, and `source.episodes` has each
episode's hashes.
"""

import base64
import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.store.labels import log
from lerobot_rl.store.sources.marks import MARKS

FORMAT = "lerobot_rl dataset labels"
VERSION = 1
NAME = "lerobot_rl.labels"
"""Of a folder's log. A file's has that file's name and a dot before it."""

HEAD_BYTES = 2 * log.HEAD_BYTES + 1

Edits = dict[str, Any]
"""The content of a line of edits."""


def is_labels_file(path: Path) -> bool:
    """A log, or a draft of one."""
    return NAME in path.name


def edits_line(marks: np.ndarray, edits: Sequence[Mapping[str, Any]], remarks: Mapping[str, Any]) -> Edits:
    return {**remarks, "edits": list(edits), "marks": base64.b64encode(marks.tobytes()).decode()}


def marks_in(line: Edits) -> np.ndarray:
    return np.frombuffer(base64.b64decode(line["marks"]), MARKS)


def committed_length(path: Path) -> int:
    for _ in range(5):  # a read can overlap an update
        with path.open("rb", buffering=0) as file, contextlib.suppress(ValueError):
            length = log.unpack_head(bytes.fromhex(file.read(HEAD_BYTES).decode()))
            if length is not None:
                return length
        time.sleep(0.002)
    raise damage_error(path)


def read_lines(path: Path, start: int, stop: int) -> Iterator[log.Line]:
    for line in log.lines_of(path, max(start, HEAD_BYTES), stop):
        if not line.kind:
            raise damage_error(path)
        if line.kind == "format":
            durable.check_version(line.content(), FORMAT, VERSION, path)
        yield line


def read_edits(path: Path) -> list[Edits]:
    """None if there is no such log."""
    with durable.disk_errors(f"read {path}"):
        lines = read_lines(path, 0, committed_length(path)) if path.exists() else ()
        return [line.content() for line in lines if line.kind == "edits"]


def damage_error(path: Path) -> StorageError:
    return StorageError(
        f"The labels in {path} are damaged. Restore that file from a copy, or move it away to go on without its edits."
    )


class _Appender(log.Appender):
    def _committed(self) -> int:
        length = committed_length(self._path)
        if os.fstat(self._descriptor).st_size < length:
            raise damage_error(self._path)
        return length

    def _write_head(self, length: int) -> None:
        self._write(self._descriptor, _head(length), 0)


@contextlib.contextmanager
def appending(path: Path) -> Iterator[log.Appender]:
    """Wait for the lock of a log, which is made if need be."""
    with durable.disk_errors(f"write to {path}"):
        if not path.exists():
            _create(path)
        with log.locked(path, os.O_RDWR) as descriptor:
            yield _Appender(path, descriptor, durable.needs_syncs(path))


def _head(length: int) -> bytes:
    return log.pack_head(length).hex().encode() + b"\n"


def _create(path: Path) -> None:
    """It appears whole, so an empty or cut file is known to be damaged. One that another process has made stays."""
    stamp = log.encode([("format", {"format": FORMAT, "version": VERSION})], HEAD_BYTES)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}.{NAME}.draft")
    try:
        draft.write_bytes(_head(HEAD_BYTES + len(stamp)) + stamp)
        durable.sync_path(draft)
        try:
            os.link(draft, path)
        except OSError:  # it exists by now, or this file system has no links
            if not path.exists():
                draft.rename(path)
        durable.sync_path(path.parent)
    finally:
        draft.unlink(missing_ok=True)
