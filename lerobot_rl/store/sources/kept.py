"""The edits of a buffer that is not to be written. They are kept in the user's folder, and laid over its own labels."""

import collections
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.history import Step
from lerobot_rl.store.labels.state import LabelFollower, LabelState, edits_entry, step_of
from lerobot_rl.store.layout import EMPTY_HEAD
from lerobot_rl.store.sources import log_file
from lerobot_rl.store.sources.followed import FollowedLog, state_of
from lerobot_rl.store.sources.places import is_protected, key_of, made_at, may_write, user_folder

if TYPE_CHECKING:
    from lerobot_rl.store.folder import Snapshot


def kept_log(buffer_id: str) -> str:
    return str(user_folder() / f"buffer_{key_of(buffer_id)}.{log_file.NAME}")


def has_kept_log(buffer_id: str) -> bool:
    """Not if the user's folder is out of reach, as in a container that runs under another user."""
    return os.access(kept_log(buffer_id), os.F_OK)


def holds_own_edits(root: Path) -> bool:
    """Whether a buffer's edits go into its own folder."""
    return may_write(str(root / log.LOG)) and not is_protected(str(root.resolve()))


def kept_entry(step: Step, snapshot: "Snapshot") -> log.Entry:
    """Copies of a buffer share its id and may go on differently, so each line says which episodes it was made for."""
    return edits_entry(step.edits, **step.remarks(), commit=[snapshot.head.episodes, snapshot.head.digest])


class KeptFollower(LabelFollower):
    """A copy that can be written has the edits from before it was made. Its own log lacks those `pending`."""

    def __init__(self, root: Path, is_in_place: Callable[[], bool], buffer_id: str) -> None:
        super().__init__(root, is_in_place)
        self.is_home = not holds_own_edits(root)
        self.log = _KeptLog(kept_log(buffer_id))
        self.pending: list[Step] = []
        self._before = math.inf if self.is_home else max(made_at(str(root)), made_at(str(root / "head")))
        self._states: tuple[LabelState, LabelState] | None = None  # its own, and with ours

    def latest(self, commit: "Snapshot") -> LabelState:
        with self._mutex:
            own = super().latest(commit)
            if not (self._states or os.access(self.log.path, os.F_OK)):
                return own
            if self._states and self._states[0] is own and state_of(self.log.path) == self.log.state:
                return self._states[1]
            self._states = None
            self.log.read()
            self._take(commit)
            self._states = own, LabelState(self.ledger, self.log.position) if self.laid_over else own
            return self._states[1]

    def _take(self, commit: "Snapshot") -> None:
        is_ours: dict[tuple[int, ...], bool] = {}
        while self.log.untaken:
            step, (episodes, digest) = self.log.untaken[0]
            if (episodes, digest) not in is_ours:
                is_ours[episodes, digest] = commit.continues(EMPTY_HEAD._replace(episodes=episodes, digest=digest))
            if is_ours[episodes, digest] and step.id < self._before and step.id not in self.ledger.history.ids:
                self.laid_over.update(step.edits)
                self.pending.append(step)
                self.ledger.take_step(step)
            self.log.untaken.popleft()


class _KeptLog(FollowedLog):
    def _restart(self) -> None:
        super()._restart()
        self.untaken: collections.deque[tuple[Step, list[int]]] = collections.deque()

    def _committed(self, path: Path) -> int:
        return log_file.committed_length(path)

    def _lines(self, path: Path, start: int, stop: int) -> Iterator[log.Line]:
        return log_file.read_lines(path, start, stop)

    def _take(self, lines: list[log.Line]) -> None:
        self.untaken += [(step_of(line), line.content()["commit"]) for line in lines]
