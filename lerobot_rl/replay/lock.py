"""The lock that admits one writing process to a buffer."""

import fcntl
import os
import socket
import sys
import threading
import weakref
from pathlib import Path
from typing import ClassVar

from lerobot_rl.durable import disk_errors
from lerobot_rl.errors import StorageError
from lerobot_rl.replay.records import close_with


class WriteLock:
    """Held for as long as a reference to it lives; the system releases it when the process dies.

    Buffer objects of one process share the lock and take turns on `mutex`, so that re-running a notebook cell works.
    """

    _held: ClassVar[weakref.WeakValueDictionary] = weakref.WeakValueDictionary()
    _registry_mutex = threading.RLock()

    def __init__(self, path: Path) -> None:
        self.mutex = threading.RLock()
        self.pid = os.getpid()
        descriptor = os.open(path, os.O_RDWR)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            holder = path.read_text(errors="replace").strip() or "another process"
            raise StorageError(
                f"{path.parent} already has a writer: {holder}. Stop it, or open the buffer with read_only=True."
            ) from None
        close_with(self, descriptor)
        # One fixed length, so that taking over a buffer needs no free space.
        name = f"process {self.pid} ({Path(sys.argv[0]).name}) on {socket.gethostname()}"
        os.pwrite(descriptor, os.fsencode(name)[:255].ljust(255) + b"\n", 0)

    @classmethod
    def acquire(cls, root: Path) -> "WriteLock":
        path = root / "lock"
        with cls._registry_mutex, disk_errors(f"write to {root}"):
            path.touch()
            status = path.stat()
            identity = (os.getpid(), status.st_dev, status.st_ino)
            lock = cls._held.get(identity) or cls(path)
            cls._held[identity] = lock
            return lock
