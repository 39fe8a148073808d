"""Where this user has seen datasets that have labels, so that one that comes apart from its log can be traced to it.

A note holds no label, and losing it loses none.
"""

import contextlib
import json
import os
import stat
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
    written: int
    path: str
    inode: int
    modified: int
    places: list[tuple[str, str]]
    is_alike: bool  # or else only its inode is the same


def remember(parts: Iterable[Part]) -> None:
    folder = user_folder() / "seen"
    for part in parts:
        if not (part.is_buffer or part.is_bundled or is_protected(part.path)):
            with contextlib.suppress(OSError):
                status = Path(part.path).stat()
                inode = status.st_ino
                modified = status.st_mtime_ns if stat.S_ISREG(status.st_mode) else 0  # a folder's changes with its log
                for key in keys_for(part, inode):
                    file = folder / key / key_of(f"{inode} {modified} {part.path}")
                    if not file.exists():
                        file.parent.mkdir(parents=True, exist_ok=True)
                        note = {"path": part.path, "inode": inode, "modified": modified, "places": part.places}
                        file.write_text(json.dumps({"format": FORMAT, "version": VERSION} | note))


def keys_for(part: Part, inode: int) -> list[str]:
    """A file is known by its bytes and, if its log is its own, by its inode, in case those have changed.

    A folder takes its log along, so it is known by the path at which it had one.
    """
    log, name = part.places[0]
    if log.startswith(part.path + os.sep):
        return [key_of(part.path)]
    return [part.digest] if name else [part.digest, key_of(f"inode {inode}")]


class Notes:
    def __init__(self) -> None:
        self._folder = user_folder() / "seen"
        self._keys: set[str] = set()
        with contextlib.suppress(StorageError):
            self._keys = set(names_in(self._folder))

    def on(self, part: Part) -> list[Note]:
        """Those that may be of it, the likeliest first."""
        notes = []
        keys = keys_for(part, Path(part.path).stat().st_ino) if self._keys else []
        for key in filter(self._keys.__contains__, keys):
            for file in (self._folder / key).glob("*"):
                with contextlib.suppress(StorageError, KeyError, OSError):
                    record = durable.read_json(file)
                    durable.check_version(record, FORMAT, VERSION, file)
                    fields = [record[name] for name in ("path", "inode", "modified", "places")]
                    notes.append(Note._make([file, file.stat().st_mtime_ns, *fields, key == keys[0]]))
        return notes


def forget(note: Note) -> None:
    with contextlib.suppress(OSError):
        note.file.unlink()
        note.file.parent.rmdir()
