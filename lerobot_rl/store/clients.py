"""Many processes that write for one: each checks, encodes and journals its own steps, and they take turns to commit.

A client's commit is the writer's own code under the turn, so it is as durable, happens exactly once, and reports its
errors where the steps came from. All locks are files in `clients/`, which the system releases when a holder dies.
"""

import fcntl
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from lerobot_rl.durable import disk_errors
from lerobot_rl.errors import StorageError
from lerobot_rl.store import forks

FOLDER = "clients"
_TURN, _WRITER = "turn", "writer"
_NAME_BYTES = 8


class LockFile:
    """A descriptor to `flock`, which is closed when this is collected, and at once in a forked child."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.release = weakref.finalize(self, _release, self.descriptor, os.getpid())
        self.release.atexit = False  # staged steps are still being committed then
        forks.watch(self)

    def after_fork(self) -> None:
        """The child's copy of the descriptor would keep the lock after the parent's death."""
        self.release()

    def is_free(self) -> bool:
        """Take the lock, unless it is held through another descriptor."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def _release(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # a child that was forked a moment ago may not have closed its copy yet
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


class Permit:
    """The right to commit to a folder. Threads take turns on `mutex`, and processes on `turn` if there are clients."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.mutex = threading.RLock()
        self.journals: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()  # in use here, by id
        self.turn: LockFile | None = None
        self._presence: LockFile | None = None

    def admit_clients(self) -> None:
        """For as long as this lives. Only the holder of the write lock may."""
        with self.mutex, disk_errors(f"write to {self.root}"):
            if self._presence is None:
                (self.root / FOLDER).mkdir(exist_ok=True)
                self.turn, presence = (LockFile(self.root / FOLDER / name) for name in (_TURN, _WRITER))
                fcntl.flock(presence.descriptor, fcntl.LOCK_EX)  # a client that looks for it holds it for a moment
                self._presence = presence

    def check(self) -> None:
        """Called at the start of each turn."""

    def new_journal_id(self) -> bytes:
        return time.time_ns().to_bytes(8) + os.urandom(_NAME_BYTES)  # so that they sort by age

    def abandoned(self, journals: list[bytes]) -> list[bytes]:
        """Those that no living process writes to. The caller has the turn."""
        living = set()
        for path in (self.root / FOLDER).glob("[0-9a-f]" * 2 * _NAME_BYTES):
            if LockFile(path).is_free():
                path.unlink()
            else:
                living.add(bytes.fromhex(path.name))
        return [name for name in journals if name not in self.journals and name[-_NAME_BYTES:] not in living]


class ClientPermit(Permit):
    """Good while a process holds the write lock and admits clients. The ids of its journals end in its name."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._name = os.urandom(_NAME_BYTES)
        self._last_id = 0
        with disk_errors(f"write to {root}"):
            self.turn = LockFile(root / FOLDER / _TURN)

    def check(self) -> None:
        with disk_errors(f"write to {self.root}"):
            writer = LockFile(self.root / FOLDER / _WRITER)
            has_no_writer = writer.is_free()
            writer.release()
            if has_no_writer:
                raise StorageError(
                    f"{self.root} has no writer for this client: its buffer was closed, or its process has ended. "
                    "Open the buffer with its capacity again, and repeat this write."
                )
            if self._presence is None:
                presence = LockFile(self.root / FOLDER / self._name.hex())
                fcntl.flock(presence.descriptor, fcntl.LOCK_EX)
                self._presence = presence

    def new_journal_id(self) -> bytes:
        self._last_id = max(self._last_id + 1, time.time_ns())
        return self._last_id.to_bytes(8) + self._name
