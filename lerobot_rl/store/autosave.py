"""When unfinished episodes go to their journals, and the thread that syncs those so that no step waits for it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from lerobot_rl.errors import StorageError
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.journal import Journal
from lerobot_rl.store.lock import undisturbed

log = logging.getLogger(__name__)

PERIOD = 0.5
"""The seconds for which a step may be in memory only. Simulated episodes often end sooner, and need no journal."""

MOST_UNSAVED_BYTES = 1 << 25
_POLL = 0.1


class Autosave:
    """The thread that writes saves as it goes, because another would wait for the GIL at each of many streams' files.

    The background thread calls `save` only once writing has paused, and ends when nothing is left to do.
    All but that thread's loop runs under the folder's `writing`.
    """

    def __init__(self, folder: BufferFolder) -> None:
        self._folder = folder
        self._since: float | None = None  # when the oldest unsaved step came
        self._bytes = 0
        self._unsynced: set[Journal] = set()
        self._thread: threading.Thread | None = None

    def is_due(self, grace: float = 0.0) -> bool:
        since = self._since
        return since is not None and (time.monotonic() >= since + PERIOD + grace or self._bytes > MOST_UNSAVED_BYTES)

    def note_staged(self, size: int, save: Callable[[], None]) -> None:
        self._bytes += size
        if self._since is None:
            self._since = time.monotonic()
        if self._thread is None:
            thread = threading.Thread(target=self._run, args=(save,), name="lerobot_rl-autosave", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits, which commits what is staged
                thread.start()
                self._thread = thread

    def note_written(self, journal: Journal) -> None:
        self._unsynced.add(journal)

    def note_all_saved(self) -> None:
        self._since, self._bytes = None, 0

    def _run(self, save: Callable[[], None]) -> None:
        try:
            while True:
                time.sleep(_POLL)
                if (journals := undisturbed(self._folder, self._collect, save)) is None:
                    return
                for journal in journals:
                    journal.sync()
        except (OSError, StorageError) as error:  # the next write tries again, and raises it
            log.warning("Unfinished episodes of %s would not outlast a crash: %s", self._folder.root, error)
            self._thread = None

    def _collect(self, save: Callable[[], None]) -> set[Journal] | None:
        """The journals to sync, or None if this thread is to end."""
        if self.is_due(grace=_POLL):
            save()
        journals, self._unsynced = self._unsynced, set()
        if journals or self._since is not None:
            return journals
        self._thread = None
        return None
