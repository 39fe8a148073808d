"""The edits that were made, which of them are undone, and which an undo or a redo takes next.

An import may hold only some of an edit's episodes. It undoes and redoes the edit for those alone.
"""

import dataclasses
import datetime
import functools
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lerobot_rl.store.labels.edit import Edit

UNDOES, REDOES = "undoes", "redoes"

_EARLIEST_TIME = 10**17  # in nanoseconds; smaller ids are offsets, from logs that gave no times
_MOST_PHRASES = 4
_OF_NO_TASK: dict[object, str] = {None: "task as recorded", "": "no task"}


class Step(NamedTuple):
    """One line of edits: each episode's whole edit from here on. Its `id` is its time, if it has one."""

    id: int
    edits: dict[int, Edit]
    undoes: int | None = None
    redoes: int | None = None
    copied: bool = False  # from another buffer, so that it cannot be undone

    @classmethod
    def of(cls, line: Mapping[str, Any], offset: int, edits: dict[int, Edit]) -> "Step":
        return cls(line.get("time", offset), edits, line.get(UNDOES), line.get(REDOES), line.get("copied", False))

    def remarks(self) -> dict[str, Any]:
        """What its line says beside the edits."""
        remarks = {"time": self.id, UNDOES: self.undoes, REDOES: self.redoes, "copied": self.copied or None}
        return {name: value for name, value in remarks.items() if value is not None}


class HistoryEntry(NamedTuple):
    episodes: tuple[int, ...]
    description: str
    time: datetime.datetime | None  # None for an edit from a release that kept no times
    in_force: bool  # or else undone


@dataclasses.dataclass
class _Change:
    before: dict[int, Edit] = dataclasses.field(default_factory=dict)
    after: dict[int, Edit] = dataclasses.field(default_factory=dict)
    undone: set[int] = dataclasses.field(default_factory=set)

    @property
    def in_force(self) -> bool:
        return len(self.undone) < len(self.after)

    @functools.cached_property
    def summary(self) -> tuple[tuple[int, ...], str]:
        """Its episodes, and in words what it did to them."""
        kinds = dict.fromkeys(zip(self.before.values(), self.after.values(), strict=True))
        phrases = list(dict.fromkeys(phrase for before, after in kinds for phrase in _differences(before, after)))
        if len(phrases) > _MOST_PHRASES:
            phrases[_MOST_PHRASES:] = ["…"]
        return tuple(sorted(self.after)), ", ".join(phrases) or "edited"

    def forget_summary(self) -> None:
        vars(self).pop("summary", None)


class History:
    """Taking a step a second time changes nothing."""

    def __init__(self) -> None:
        self._changes: dict[int, _Change] = {}
        self._redoable: dict[int, set[int]] = {}  # the episodes that were undone since the last new edit
        self.ids: set[int] = set()  # of all steps
        self.latest_id = 0

    def take(self, step: Step, before: Mapping[int, Edit]) -> None:
        self.ids.add(step.id)
        self.latest_id = max(self.latest_id, step.id)
        if step.undoes is not None:
            if step.undoes in self._changes:
                undone = step.edits.keys() & self._changes[step.undoes].after.keys()
                self._changes[step.undoes].undone |= undone
                self._redoable.setdefault(step.undoes, set()).update(undone)
        elif step.redoes is not None:
            if step.redoes in self._changes:
                self._changes[step.redoes].undone.difference_update(step.edits)
                self._redoable.get(step.redoes, set()).difference_update(step.edits)
        elif step.edits and not step.copied:
            change = self._changes.setdefault(step.id, _Change())
            change.before = {**before, **change.before}
            change.after = {
                number: step.edits.get(number, change.after.get(number, Edit())) for number in change.before
            }
            change.forget_summary()
            self._redoable.clear()

    def forget_from(self, first: int) -> None:
        for change in self._changes.values():
            for number in [number for number in change.after if number >= first]:
                del change.before[number], change.after[number]
                change.undone.discard(number)
                change.forget_summary()
        for numbers in self._redoable.values():
            numbers -= {number for number in numbers if number >= first}

    def next_id(self) -> int:
        """The time, but later than every step so far, whatever the clocks of the machines that made those said."""
        return max(time.time_ns(), self.latest_id + 1)

    def undo_step(self) -> Step | None:
        """For the latest edit that is in force."""
        for id, change in reversed(self._changes.items()):
            if change.in_force:
                edits = {number: edit for number, edit in change.before.items() if number not in change.undone}
                return Step(self.next_id(), edits, undoes=id)
        return None

    def redo_step(self) -> Step | None:
        """For the earliest edit that was undone since the last new one."""
        id = min((id for id, numbers in self._redoable.items() if numbers), default=None)
        if id is None:
            return None
        after = self._changes[id].after
        return Step(self.next_id(), {number: after[number] for number in sorted(self._redoable[id])}, redoes=id)

    def entries(self) -> list[HistoryEntry]:
        """Oldest first. An edit that was undone is listed for as long as it can be redone."""
        return [
            HistoryEntry(*change.summary, _time_of(id), change.in_force)
            for id, change in self._changes.items()
            if change.in_force or self._redoable.get(id)
        ]


def _time_of(id: int) -> datetime.datetime | None:
    return datetime.datetime.fromtimestamp(id / 1e9).astimezone() if id >= _EARLIEST_TIME else None


def _differences(before: Edit, after: Edit) -> Iterator[str]:
    if not after and before != Edit(dropped=True):
        yield "reset"
        return
    if after.dropped != before.dropped:
        yield "dropped" if after.dropped else "restored"
    if after.success != before.success:
        yield {True: "success", False: "failure", None: "outcome as recorded"}[after.success]
    elif after.reward != before.reward:
        yield "reward as recorded" if after.reward is None else f"last reward {after.reward:g}"
    if (after.start, after.stop) != (before.start, before.stop):
        yield "trimmed" if after.start or after.stop is not None else "untrimmed"
    if after.task != before.task:
        yield _OF_NO_TASK.get(after.task, f"task {json.dumps(after.task, ensure_ascii=False)}")
