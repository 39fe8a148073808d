"""Refuse damaged data before training on it, without reading again what has not changed since it was verified."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import xxhash

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.store.copying.files import record_files
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.labels import log
from lerobot_rl.store.verify import damaged_episodes

FORMAT = "lerobot_rl verified files"
VERSION = 1

_SECOND = 1_000_000_000
_TICK = _SECOND // 50  # of the clock that stamps files, at most
_ANNOUNCED_BYTES = 1_000_000_000

States = dict[str, list[int]]
"""By path within the folder."""


def check_integrity(root: Path) -> None:
    """Raise `StorageError` if an episode in a buffer's folder fails its checksums.

    The files that pass are noted in the user's cache, so the folder may be read-only. They are not read again until
    they are written to or replaced. Decay of the medium itself shows in no file's state: `verify` finds that.
    """
    folder = BufferFolder(root)  # afresh, since the open buffer may hold files that have since been replaced
    note = durable.cache_folder() / "verified" / f"{xxhash.xxh3_128_hexdigest(os.fsencode(folder.root.resolve()))}.json"
    began, states = time.time_ns(), _states(folder)
    noted = _read_note(note)
    if states == noted:
        return
    metadata = folder.metadata
    # An episode's encoded frames never change, so a buffer that has grown is read only where it has.
    unchanged = {name for name, state in states.items() if name.startswith("frames/") and noted.get(name) == state}
    if (size := sum(state[1] for name, state in states.items() if name not in unchanged)) >= _ANNOUNCED_BYTES:
        print(f"Verifying {size / 1e9:,.1f} GB of {folder.root}, once.", file=sys.stderr)
    if damaged := damaged_episodes(folder, {int(Path(name).stem) for name in unchanged}):
        is_import = "source" in metadata and re.search(r"-[0-9a-f]{12}$", folder.root.name)
        advice = "Delete it to have it imported again." if is_import else durable.repair_advice(folder.root)
        raise StorageError(f"{folder.root} is damaged: episodes {damaged} fail their checksums. {advice}")
    if all(_had_settled(state, began) for name, state in states.items() if name not in unchanged):
        with contextlib.suppress(StorageError):  # without a cache, each start verifies
            durable.write_json(note, {"format": FORMAT, "version": VERSION, "files": states})


def _states(folder: BufferFolder) -> States:
    states = {}
    for path in record_files(folder.root):
        is_labels = path.name in (log.HEAD, log.LOG)  # which are checked at each opening
        if not is_labels and (path.parent == folder.root or path.stem.isdecimal()):
            with contextlib.suppress(FileNotFoundError):  # its episode was evicted just now
                states[path.relative_to(folder.root).as_posix()] = durable.file_state(path)
    return states


def _read_note(path: Path) -> Any:
    with contextlib.suppress(StorageError, KeyError, TypeError, ValueError):
        durable.check_version(note := durable.read_json(path), FORMAT, VERSION, path)
        return dict(note["files"])
    return {}


def _had_settled(state: list[int], moment: int) -> bool:
    """Whether any later change gives the file another state. Some file systems stamp only every other second."""
    changed = state[-1]
    return changed + (_TICK if changed % _SECOND else 2 * _SECOND) < moment
