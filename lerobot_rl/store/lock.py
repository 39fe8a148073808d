"""One writing process to a buffer, and one write at a time to a thread."""

import fcntl
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from lerobot_rl.durable import disk_errors
from lerobot_rl.errors import StorageError
from lerobot_rl.store import clients, forks
from lerobot_rl.store.clients import LockFile, Permit
from lerobot_rl.store.folder import BufferFolder

Result = TypeVar("Result")


class WriteLock(Permit):
    """Held for as long as a reference to it lives; the system releases it when the process dies.

    Buffer objects of one process share the lock and take turns on `mutex`, so that re-running a notebook cell works.
    """

    _held: ClassVar[weakref.WeakValueDictionary] = weakref.WeakValueDictionary()
    _registry_mutex = threading.RLock()

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent)
        self._file = LockFile(path)
        if not self._file.is_free():
            holder = path.read_text(errors="replace").strip() or "another process"
            raise StorageError(
                f"{path.parent} already has a writer: {holder}. Stop it, or open the buffer with read_only=True. "
                "Several processes can write through its replay.client()."
            )
        forks.watch(self)
        # One fixed length, so that taking over a buffer needs no free space.
        name = f"process {os.getpid()} ({Path(sys.argv[0]).name}) on {socket.gethostname()}"
        os.pwrite(self._file.descriptor, os.fsencode(name)[:255].ljust(255) + b"\n", 0)
        if (self.root / clients.FOLDER).exists():  # an earlier writer's clients may still be running
            self.admit_clients()

    def after_fork(self) -> None:
        WriteLock._registry_mutex = threading.RLock()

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


def in_turn(permit: Permit, commit: Callable[..., Result], *arguments: Any) -> Result:
    """Run `commit` while no other thread or process does one. Like `undisturbed`, this is no context manager."""
    with permit.mutex:
        if (turn := permit.turn) is None:
            return commit(*arguments)
        try:
            fcntl.flock(turn.descriptor, fcntl.LOCK_EX)
            permit.check()
            return commit(*arguments)
        finally:
            fcntl.flock(turn.descriptor, fcntl.LOCK_UN)


class _Thread(threading.local):
    """A signal handler or a finalizer can run in the middle of a write, on the same thread, where no lock stops it."""

    deferred: list[Callable[[], None]] | None = None  # a list during a write


_thread = _Thread()


def undisturbed(folder: BufferFolder, write: Callable[..., Result], *arguments: Any) -> Result:
    """Run a write with no other in its way, and then whatever `after_write` put off.

    This is no context manager because a KeyboardInterrupt can land between one's `yield` and its `with` block.
    """
    if _thread.deferred is not None:
        raise StorageError(
            f"Cannot write to {folder.root} in the middle of another write on this thread. "
            "A signal handler may call flush or close, but must leave other writes to the main program."
        )
    deferred: list[Callable[[], None]] = []
    try:
        _thread.deferred = deferred
        with folder.writing:
            return write(*arguments)
    finally:
        _thread.deferred = None
        for job in deferred:
            job()


def after_write(job: Callable[..., None], *arguments: Any) -> None:
    """Run `job` now or, if this thread is in the middle of a write, as soon as that ends."""
    if _thread.deferred is None:
        job(*arguments)
    else:
        _thread.deferred.append(lambda: job(*arguments))
