"""An actor's episodes on their way to the upload queue, so that neither a kill nor a long one costs time."""

import contextlib
import logging
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from lerobot_rl import durable
from lerobot_rl.collect.grpc.upload_queue import UploadQueue
from lerobot_rl.collect.wire import encode_columns
from lerobot_rl.errors import StorageError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.episode import INDEX_COLUMNS, Columns
from lerobot_rl.store.episode_store import UNLIMITED, EpisodeStore

log = logging.getLogger(__name__)

_NAME = re.compile(r"(\d{20})_([0-9a-f]{32})\.take")


class EpisodeStaging:
    """Each episode is played into a buffer of its own beside the upload queue. A thread then packs that into the queue.

    The buffer is named for the episode's origin, so one that is packed again after a kill is still stored only once.
    """

    def __init__(self, upload_queue: UploadQueue, frames: str | None) -> None:
        """What an earlier actor left is packed at once, an unfinished episode as truncated."""
        self._upload_queue, self._frames = upload_queue, frames
        self._worker = ThreadPoolExecutor(1, "lerobot_rl-packing")
        self._packing: list[Future[None]] = []
        for folder in sorted(upload_queue.folder.glob("*.take")):
            self._pack(folder, {})

    @contextlib.contextmanager
    def new(self) -> Iterator[tuple[ExperienceReplay, Columns]]:
        """A buffer for the next episode, and a place for columns to send with it that need not outlast a kill."""
        self._raise_any_error()
        extra: Columns = {}
        self.origin = sender, sequence = self._upload_queue.sender, self._upload_queue.next_sequence()
        folder = self._upload_queue.folder / f"{sequence:020d}_{sender}.take"
        try:
            with ExperienceReplay(folder, UNLIMITED, frames=self._frames) as take:
                yield take, extra
        finally:
            self._packing.append(self._worker.submit(self._pack, folder, extra))

    def close(self) -> None:
        """Wait until every episode is in the upload queue."""
        self._worker.shutdown()
        self._raise_any_error()

    def _raise_any_error(self) -> None:
        while self._packing and self._packing[0].done():
            self._packing.pop(0).result()

    def _pack(self, folder: Path, extra: Columns) -> None:
        if not (origin := _NAME.fullmatch(folder.name)):
            return
        try:
            episodes = _read(folder) if EpisodeStore(folder).exists() else []
        except StorageError as error:
            with durable.disk_errors(f"rename {folder}"):
                log.warning("An episode was set aside as %s. %s", folder.rename(folder.with_suffix(".damaged")), error)
            return
        for number, columns in enumerate(episodes):  # several only if the writer had to cut it
            payload = encode_columns(columns | extra if len(episodes) == 1 else columns)
            self._upload_queue.put(payload, (origin[2], int(origin[1]) + number))
        EpisodeStore(folder).delete()


def _read(folder: Path) -> list[Columns]:
    with ExperienceReplay(folder, UNLIMITED) as take:  # as its writer, which commits what was unfinished
        if take.verify():
            raise StorageError("It was damaged on this disk.")
        episodes = (take.store.read_episode(number) or {} for number in range(take.episodes_written))
        return [{key: column for key, column in episode.items() if key not in INDEX_COLUMNS} for episode in episodes]
