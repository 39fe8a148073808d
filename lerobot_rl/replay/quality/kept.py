"""What has been worked out for a buffer's table, on disk. Whatever is missing, damaged or outdated is computed anew.

The files are `NAME.frames.npz`, `NAME.measures.npz` and `NAME.flags.npz`, beside the derived columns. The `stamp` in
each is JSON, with the format, its version, and the buffer's id and commit.
"""

import json
import logging
import zipfile
from collections.abc import Mapping

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.store.derived.column import homes_of
from lerobot_rl.store.folder import BufferFolder, Snapshot
from lerobot_rl.store.layout import Head

log = logging.getLogger(__name__)

FORMAT = "lerobot_rl episode table"
VERSION = 2
"""Raise it whenever a measure or a rule changes."""

Arrays = dict[str, np.ndarray]


def load(folder: BufferFolder, snapshot: Snapshot, name: str) -> Arrays:
    """What was saved of this commit or an earlier one, or else nothing."""
    for home in reversed(homes_of(folder, ("table",), FORMAT)):
        try:
            with home.with_suffix(f".{name}.npz").open("rb") as file, np.load(file) as archive:
                *stamp, head = json.loads(archive["stamp"].item())
                if stamp == [FORMAT, VERSION, folder.id] and snapshot.continues(Head(*head)):
                    return {key: archive[key] for key in archive if key != "stamp"}
        except (OSError, ValueError, KeyError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile) as error:
            log.debug("The table's %s are not taken from %s: %r", name, home, error)
    return {}


def save(folder: BufferFolder, snapshot: Snapshot, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Beside the derived columns, which for a read-only folder are in the user's cache. A full disk costs only time."""
    if not folder.is_in_place():
        return
    path = homes_of(folder, ("table",), FORMAT)[-1].with_suffix(f".{name}.npz")
    stamp = json.dumps([FORMAT, VERSION, folder.id, list(snapshot.head)])
    try:
        with durable.atomic_path(path) as draft, draft.open("wb") as file:
            np.savez(file, stamp=np.array(stamp), **arrays)  # type: ignore[arg-type]
    except StorageError as error:
        log.info("The table will be computed again. %s", error)
