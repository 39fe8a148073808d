"""One log of a source, read as it grows, with its edits given to the imported episodes that they are of."""

import abc
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lerobot_rl import durable
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.history import Step
from lerobot_rl.store.sources import log_file
from lerobot_rl.store.sources.marks import UNMATCHED, Matcher

State = tuple[int, int, int]


def state_of(path: str) -> State | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (this runs for each batch)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns


class FollowedLog(abc.ABC):
    """`steps` only grows. It is another list once the log turns out to have been replaced."""

    position: int
    _last: log.Line | None

    def __init__(self, path: str) -> None:
        self.path = path
        self.state: State | None = None  # at which all of it had been read
        self._restart()

    def read(self) -> None:
        """A log that has vanished, as when its dataset is moved, goes on saying what it said."""
        path = Path(self.path)
        with durable.disk_errors(f"read {path}"):
            state = state_of(self.path)
            if state in (None, self.state):
                self.state = state
                return
            length = self._committed(path)
            if self._last and (length < self.position or self._last != next(self._again(path), None)):
                self._restart()
            lines = list(self._lines(path, self.position, length))
        self._take([line for line in lines if line.kind == "edits"])
        if lines:
            self._last = lines[-1]
        self.position = length
        self.state = state if state and state[0] == length else (-1, 0, 0)  # an append may be under way

    def _again(self, path: Path) -> Iterator[log.Line]:
        assert self._last
        return log.lines_of(path, self._last.start, self._last.stop)

    def _restart(self) -> None:
        self.position = 0
        self._last = None
        self.steps: list[Step] = []

    @abc.abstractmethod
    def _committed(self, path: Path) -> int: ...

    @abc.abstractmethod
    def _lines(self, path: Path, start: int, stop: int) -> Iterator[log.Line]: ...

    @abc.abstractmethod
    def _take(self, lines: list[log.Line]) -> None: ...


class DatasetLog(FollowedLog):
    """It names episodes by their marks."""

    def __init__(self, path: str, matcher: Matcher) -> None:
        self._matcher = matcher
        super().__init__(path)

    def _restart(self) -> None:
        super()._restart()
        self.unmatched: dict[int, int] = {}  # the edits in force of no episode here: by mark, that of their part's name

    def _committed(self, path: Path) -> int:
        return log_file.committed_length(path)

    def _lines(self, path: Path, start: int, stop: int) -> Iterator[log.Line]:
        return log_file.read_lines(path, start, stop)

    def _take(self, lines: list[log.Line]) -> None:
        contents = [line.content() for line in lines]
        if not contents:
            return
        marks = np.concatenate([log_file.marks_in(content) for content in contents])
        found = zip(self._matcher.match(marks).tolist(), marks["whole"].tolist(), marks["name"].tolist(), strict=True)
        for content in contents:
            edits = {}
            for record, (episode, mark, name) in zip(content["edits"], found, strict=False):
                if episode != UNMATCHED:
                    edits[episode] = Edit.from_json(record)
                if episode == UNMATCHED and record:
                    self.unmatched[mark] = name
                else:
                    self.unmatched.pop(mark, None)
            self.steps.append(Step.of(content, 0, edits))


class BufferLog(FollowedLog):
    """That of a buffer which was imported, as in a merge. It names episodes by their numbers."""

    def __init__(self, path: str, episodes: np.ndarray, contents: np.ndarray, turn: tuple[int, int]) -> None:
        self._episodes: dict[int, list[int]] = {}  # several, if the buffer was given more than once
        for episode, number in zip(episodes.tolist(), contents["number"][episodes].tolist(), strict=True):
            self._episodes.setdefault(number, []).append(episode)
        self._contents = contents
        self._turn = turn  # its place among the parts, and their number
        self._ids: dict[int | None, int] = {}
        self.own_ids: dict[int | None, int] = {}
        super().__init__(path)

    def _committed(self, path: Path) -> int:
        length = log.committed_length(path.parent)
        if length is None and not (path.parent / log.HEAD).exists() and not self.position:
            return 0  # it is being made; or else the import has refused the buffer
        if length is None:
            raise log.damage_error(path.parent)
        return length

    def _lines(self, path: Path, start: int, stop: int) -> Iterator[log.Line]:
        for line in log.read_lines(path.parent, start, stop):
            if not line.kind:
                raise log.damage_error(path.parent)
            yield line

    def _take(self, lines: list[log.Line]) -> None:
        for line in lines:
            content = line.content()
            edits = {}
            for number, record in content["episodes"].items():
                for episode in self._episodes.get(int(number), ()):
                    evicted, length = self._contents[["first", "rows"]][episode].tolist()
                    edits[episode] = Edit.from_json(record).intent().shifted(evicted, length)
            step = Step.of(content, line.start, edits)
            # Offsets stand in for times in older logs, and those of two buffers must not be taken for one edit.
            id = step.id if "time" in content else step.id * self._turn[1] + self._turn[0]
            id = max(id, self.steps[-1].id + 1) if self.steps else id
            self._ids[step.id] = id
            self.own_ids[id] = step.id
            undoes = self._ids.get(step.undoes, step.undoes)
            self.steps.append(step._replace(id=id, undoes=undoes, redoes=self._ids.get(step.redoes, step.redoes)))
