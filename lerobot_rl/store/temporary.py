"""Buffers that last as long as their process uses them, and so are never synced."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from lerobot_rl import durable


def new_root() -> Path:
    """A place for a buffer, in a folder that only this user can enter."""
    with durable.disk_errors("make a temporary folder"):
        parent = Path(tempfile.mkdtemp(prefix="lerobot_rl-")).absolute()
    durable.unsynced.add(parent)
    return parent / "replay"


def delete_with(owner: object, root: Path) -> None:
    """When `owner` is collected, or this process exits."""
    weakref.finalize(owner, _delete, root.parent, os.getpid())


def _delete(parent: Path, creator: int) -> None:
    if os.getpid() == creator:  # and not a forked child
        shutil.rmtree(parent, ignore_errors=True)
        durable.unsynced.discard(parent)
