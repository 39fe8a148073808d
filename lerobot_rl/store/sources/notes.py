"""Where this user has seen datasets that have labels, so that one that comes apart from its log can be traced to it.

A note holds no label, and losing it loses none.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.store.sources.link import Part
from lerobot_rl.store.sources.places import is_protected, key_of, names_in, user_folder

FORMAT = "lerobot_rl labelled file"
VERSION = 1


class Note(NamedTuple):
    file: Path  # the note's own
    path: str
    inode: int
    places: list[tuple[str, str]]


def remember(parts: Iterable[Part]) -> None:
    folder = user_folder() / "seen"
    for part in parts:
        if not (part.is_buffer or part.is_bundled or is_protected(part.path)):
            with contextlib.suppress(OSError):
                inode = os.stat(part.path).st_ino  # noqa: PTH116
                file = folder / key_for(part) / key_of(f"{inode} {part.path}")
                if not file.exists():
                    file.parent.mkdir(parents=True, exist_ok=True)
                    note = {"path": part.path, "inode": inode, "places": part.places}
                    file.write_text(json.dumps({"format": FORMAT, "version": VERSION} | note))


def key_for(part: Part) -> str:
    """A file is known by its bytes. A folder takes its log along, so it is known by the path at which it had one."""
    return key_of(part.path) if part.places[0][0].startswith(part.path + os.sep) else part.digest


def notes_on(parts: Iterable[Part]) -> dict[str, list[Note]]:
    """By `key_for` these parts."""
    folder = user_folder() / "seen"
    notes: dict[str, list[Note]] = {}
    with contextlib.suppress(StorageError):
        for key in set(map(key_for, parts)) & set(names_in(folder)):
            for name in names_in(folder / key):
                with contextlib.suppress(StorageError, KeyError):
                    file = folder / key / name
                    record = durable.read_json(file)
                    durable.check_version(record, FORMAT, VERSION, file)
                    notes.setdefault(key, []).append(Note(file, record["path"], record["inode"], record["places"]))
    return notes


def forget(note: Note) -> None:
    with contextlib.suppress(OSError):
        note.file.unlink()
        note.file.parent.rmdir()
