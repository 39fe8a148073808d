"""When staged steps are sealed, and the thread that syncs them so that no step waits for it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.lock import undisturbed

log = logging.getLogger(__name__)

PERIOD = 0.5
"""The seconds for which a step may be unsealed. Simulated episodes often end sooner, and need no seals."""

_POLL = 0.1


class Autosave:
    """The thread that writes saves as it goes. The background thread calls `save` only once writing has paused.

    That thread looks between any two syncs, so a slow disk delays no save, and it ends when nothing is left to do.
    All but its loop runs under the folder's `writing`.
    """

    def __init__(self, folder: BufferFolder) -> None:
        self.has_failed = False  # then what was to be synced may never reach the disk, and no later sync says so
        self._folder = folder
        self._since: float | None = None  # when the oldest unsaved step came
        self._unsynced: dict[Path, None] = {}  # oldest first
        self._thread: threading.Thread | None = None

    def is_due(self, grace: float = 0.0) -> bool:
        since = self._since
        return since is not None and time.monotonic() >= since + PERIOD + grace

    def note_staged(self, save: Callable[[], None]) -> None:
        if self._since is None:
            self._since = time.monotonic()
        if self._thread is None:
            thread = threading.Thread(target=self._run, args=(save,), name="lerobot_rl-autosave", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits, which commits what is staged
                thread.start()
                self._thread = thread

    def note_saved(self, to_sync: Iterable[Path] = ()) -> None:
        self._unsynced.update(dict.fromkeys(to_sync))
        self._since = None

    def sync_one(self, save: Callable[[], None]) -> bool:
        """Save if that is overdue, and sync the file that has waited longest. False if none was waiting."""
        path = undisturbed(self._folder, self._next_to_sync, save)
        if path is None:
            return False
        with contextlib.suppress(FileNotFoundError):  # its episode has ended
            durable.sync_path(path)
        return True

    def _run(self, save: Callable[[], None]) -> None:
        try:
            while True:
                time.sleep(_POLL)
                while self.sync_one(save):
                    pass
                if undisturbed(self._folder, self._retire):
                    return
        except (OSError, StorageError) as error:  # the next write tries again, and raises it
            log.warning("Unfinished episodes of %s would not outlast a crash: %s", self._folder.root, error)
            self.has_failed = True
            self._thread = None

    def _next_to_sync(self, save: Callable[[], None]) -> Path | None:
        if self.is_due(grace=_POLL):
            save()
        path = next(iter(self._unsynced), None)
        if path is not None:
            del self._unsynced[path]
        return path

    def _retire(self) -> bool:
        if self._unsynced or self._since is not None:
            return False
        self._thread = None
        return True
