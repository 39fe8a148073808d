"""Send an edit of imported episodes to their sources' own logs: to all of them, or to none."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.errors import StorageError
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.history import Step
from lerobot_rl.store.labels.recorded import recorded_outcomes, reward_scale
from lerobot_rl.store.labels.state import edits_entry
from lerobot_rl.store.labels.writing import labelling
from lerobot_rl.store.sources import labels, log_file, notes
from lerobot_rl.store.sources.followed import BufferLog
from lerobot_rl.store.sources.labels import SourceLabels
from lerobot_rl.store.sources.places import Place, appending_to


class SourceWriter:
    """Exists while the logs of some episodes are locked."""

    def __init__(self, source: SourceLabels, stack: contextlib.ExitStack, episodes: Iterable[int]) -> None:
        self._source = source
        self._parts = set(self._parts_of(episodes).tolist())
        self._buffers: dict[str, BufferFolder] = {}
        self._appenders: dict[str, log.Appender] = {}
        for part in map(source.link.parts.__getitem__, self._parts):
            if not Path(part.path).exists():
                raise StorageError(f"Cannot edit {part.path}: it was deleted or moved. Load it anew.")
        places = {place.home: place for place in map(source.places.home_of, self._parts)}
        self._locked_as: dict[str, str] = {}  # a log that has two names, by a hard link, is locked only once
        by_identity: dict[Any, str] = {}
        for home, place in sorted(places.items()):  # in one order, so that two edits cannot wait for each other
            self._locked_as[home] = by_identity.setdefault(_identity(home), home)
            if self._locked_as[home] == home:
                self._appenders[home] = stack.enter_context(self._locking(place))

    @property
    def logs(self) -> list[str]:
        return list(self._locked_as)

    def covers(self, episodes: Iterable[int]) -> bool:
        return self._parts.issuperset(self._parts_of(episodes).tolist())

    def write(self, steps: Iterable[Step]) -> None:
        entries: dict[str, list[log.Entry]] = {home: [] for home in self._appenders}
        for step in steps:
            shares: dict[Place, list[int]] = {}
            homes = {part: self._source.places.home_of(part) for part in set(self._parts_of(step.edits).tolist())}
            for episode, part in zip(step.edits, self._parts_of(step.edits).tolist(), strict=True):
                shares.setdefault(homes[part], []).append(episode)
            for place, episodes in shares.items():
                entries[self._locked_as[place.home]].append(self._entry(place, step, episodes))
        log.append_together([(self._appenders[home], lines) for home, lines in entries.items() if lines])
        labels.written.extend(self._locked_as)
        notes.remember(self._source.link.parts[part] for part in self._parts)

    def _parts_of(self, episodes: Iterable[int]) -> np.ndarray:
        return self._source.link.contents["part"][list(episodes)]

    def _locking(self, place: Place) -> contextlib.AbstractContextManager[log.Appender]:
        part = self._source.link.parts[min(place.names)]
        if not part.is_buffer:
            return appending_to(place.home)
        folder = self._buffers[place.home] = BufferFolder(Path(part.path))
        if folder.id != part.digest:
            raise StorageError(f"Cannot edit {part.path}: it was replaced. Load it anew.")
        return labelling(folder)

    def _entry(self, place: Place, step: Step, episodes: list[int]) -> log.Entry:
        if self._locked_as[place.home] in self._buffers:
            return self._buffer_entry(self._locked_as[place.home], step, episodes)
        edits = [step.edits[episode] for episode in episodes]
        records = {edit: edit.intent().to_json() for edit in set(edits)}
        marks = self._source.matcher(place).marks_of(episodes)
        return "edits", log_file.edits_line(marks, list(map(records.__getitem__, edits)), step.remarks())

    def _buffer_entry(self, home: str, step: Step, episodes: list[int]) -> log.Entry:
        """By the buffer's own numbers and steps. Episodes that it has evicted since the import are past editing."""
        folder = self._buffers[home]
        snapshot = folder.latest()
        usual_reward = reward_scale(snapshot, folder.first_step).ordinary
        edits = {}
        for episode in episodes:
            number, evicted = self._source.link.contents[["number", "first"]][episode].tolist()
            edit = step.edits[episode]
            stop = None if edit.stop is None else edit.stop + evicted
            edit = edit._replace(start=edit.start and edit.start + evicted, stop=stop)
            edits[number] = edit.resolved(*recorded_outcomes(snapshot, number, folder.first_step), lambda: usual_reward)
        followed = self._source.logs.get(home)
        own_ids: dict[Any, int] = followed.own_ids if isinstance(followed, BufferLog) else {}
        step = step._replace(undoes=own_ids.get(step.undoes, step.undoes), redoes=own_ids.get(step.redoes, step.redoes))
        return edits_entry(edits, **step.remarks())


@contextlib.contextmanager
def writing(source: SourceLabels, episodes: Iterable[int]) -> Iterator[SourceWriter]:
    with contextlib.ExitStack() as stack:
        yield SourceWriter(source, stack, episodes)


def _identity(path: str) -> Any:
    with contextlib.suppress(FileNotFoundError):
        status = Path(path).stat()
        return status.st_dev, status.st_ino
    return path
