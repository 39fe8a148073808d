"""All that a source's logs say of the episodes that were imported from it, in the order in which it was said.

A part may have several logs: its own, its folder's, and one in the user's folder. Every line has its time, and says
each of its episodes' whole edit, so logs add up whichever way they are met, and a line that is met twice counts once.
"""

import functools
import os
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.history import Step
from lerobot_rl.store.sources.followed import BufferLog, DatasetLog, FollowedLog, state_of
from lerobot_rl.store.sources.link import Link
from lerobot_rl.store.sources.marks import Matcher, hash_text
from lerobot_rl.store.sources.places import Place, Places, names_in

_WATCHED = 4  # logs that are looked at for every batch
_SECONDS = 0.5  # between looks at any others

written: list[str] = []
"""The logs that this process has appended to, in turn."""


class SourceLabels:
    """`steps` only grows. It is another list once an earlier step has turned up, or a log was replaced."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.places = Places(link.parts)
        self.steps: list[Step] = []
        self.logs: dict[str, FollowedLog] = {}  # those that have been seen to exist
        homes = {place.home: place for place in map(self.places.home_of, range(len(link.parts)))}
        self._place_of = {path: place for place in self.places for path in place.logs()} | homes
        self._homes = list(homes)
        self._matchers: dict[str, Matcher] = {}
        self._taken: dict[str, tuple[list[Step], int]] = {}
        self._watched: list[str] = []
        self._written = len(written)
        self._next_look = 0.0

    def is_current(self) -> bool:
        """Quickly: it is asked for every batch."""
        if self._written != len(written) or time.monotonic() > self._next_look:
            return False
        for path in self._watched:
            known = self.logs.get(path)
            if state_of(path) != known.state if known else os.access(path, os.F_OK):
                return False
        return True

    def refresh(self, also: Iterable[str] = ()) -> None:
        began = time.monotonic()
        is_due = began > self._next_look
        next_look, self._next_look = self._next_look, 0.0  # until this has succeeded
        count = len(written)
        paths = self._place_of if is_due else {*self._watched, *written[self._written :], *also}
        for path in paths:
            if path not in self.logs and path in self._place_of and os.access(path, os.F_OK):
                self.logs[path] = self._follow(path)
            if path in self.logs:
                self.logs[path].read()
        self._add_up()
        self._watched = list(dict.fromkeys([*self.logs, *self._homes[:_WATCHED]]))[:_WATCHED]
        self._written = count
        self._next_look = began + _SECONDS + len(self._place_of) / 2000 if is_due else next_look

    def edits(self) -> dict[int, Edit]:
        """Those in force."""
        latest = {episode: edit for step in self.steps for episode, edit in step.edits.items()}
        return {episode: edit for episode, edit in latest.items() if edit}

    @property
    def position(self) -> int:
        """Grows with each line."""
        return sum(log.position for log in self.logs.values())

    def count_unmatched(self) -> int:
        """Of the edits in force, those of no episode. Episodes and files that were not asked for do not count."""
        if self.link.is_partial:
            return 0
        unmatched: set[int] = set()
        for path, log in self.logs.items():
            if isinstance(log, DatasetLog) and log.unmatched:
                place = self._place_of[path]
                beside = set(names_in(Path(place.path).parent)) - set(place.names.values())
                others = set(map(hash_text, beside))
                unmatched.update(mark for mark, name in log.unmatched.items() if name not in others)
        return len(unmatched)

    def matcher(self, place: Place) -> Matcher:
        if place.path not in self._matchers:
            self._matchers[place.path] = Matcher(self.link, place.names, self.episodes_of(place.names))
        return self._matchers[place.path]

    def episodes_of(self, parts: Iterable[int]) -> np.ndarray:
        """Ascending."""
        order, starts = self._by_part
        return np.sort(np.concatenate([order[starts[part] : starts[part + 1]] for part in parts]))

    @functools.cached_property
    def _by_part(self) -> tuple[np.ndarray, np.ndarray]:
        parts = self.link.contents["part"]
        order = parts.argsort(kind="stable")
        return order, parts[order].searchsorted(np.arange(len(self.link.parts) + 1))

    def _follow(self, path: str) -> FollowedLog:
        place = self._place_of[path]
        first = min(place.names)
        if self.link.parts[first].is_buffer:
            return BufferLog(path, self.episodes_of(place.names), self.link.contents, (first, len(self.link.parts)))
        return DatasetLog(path, self.matcher(place))

    def _add_up(self) -> None:
        new: list[Step] = []
        is_replaced = False
        for path, log in self.logs.items():
            steps, count = self._taken.get(path, (log.steps, 0))
            is_replaced |= steps is not log.steps
            new += log.steps[count:]
        new.sort(key=_id_of)
        if is_replaced or (new and self.steps and new[0].id < self.steps[-1].id):
            self.steps = sorted((step for log in self.logs.values() for step in log.steps), key=_id_of)
        else:
            self.steps += new
        self._taken = {path: (log.steps, len(log.steps)) for path, log in self.logs.items()}


def _id_of(step: Step) -> int:
    return step.id
