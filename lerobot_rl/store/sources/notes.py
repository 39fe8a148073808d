"""Where this user has seen files that have labels, so that one that is moved without its log can be traced to it.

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
    """Those whose labels are outside them."""
    folder = user_folder() / "seen"
    for part in parts:
        if not (part.is_bundled or is_protected(part.path)) and not Path(part.places[0][0]).is_relative_to(part.path):
            with contextlib.suppress(OSError):
                inode = os.stat(part.path).st_ino  # noqa: PTH116
                file = folder / part.digest / key_of(f"{inode} {part.path}")
                if not file.exists():
                    file.parent.mkdir(parents=True, exist_ok=True)
                    note = {"path": part.path, "inode": inode, "places": part.places}
                    file.write_text(json.dumps({"format": FORMAT, "version": VERSION} | note))


def notes_on(parts: Iterable[Part]) -> dict[str, list[Note]]:
    """By their digest, those of files with the same bytes as any of these."""
    folder = user_folder() / "seen"
    notes: dict[str, list[Note]] = {}
    with contextlib.suppress(StorageError):
        for digest in {part.digest for part in parts} & set(names_in(folder)):
            for name in names_in(folder / digest):
                with contextlib.suppress(StorageError, KeyError):
                    file = folder / digest / name
                    record = durable.read_json(file)
                    durable.check_version(record, FORMAT, VERSION, file)
                    notes.setdefault(digest, []).append(Note(file, record["path"], record["inode"], record["places"]))
    return notes


def forget(note: Note) -> None:
    with contextlib.suppress(OSError):
        note.file.unlink()
        note.file.parent.rmdir()
