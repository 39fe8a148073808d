"""What the log says at one moment, and how a process keeps up with it."""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lerobot_rl import durable
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata, Task
from lerobot_rl.store import forks
from lerobot_rl.store.labels import log
from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.history import History, HistoryEntry, Step
from lerobot_rl.store.labels.in_force import NO_TASK, Edits, EditsInForce
from lerobot_rl.store.record_file import RecordFile, close_with

if TYPE_CHECKING:
    from lerobot_rl.store.folder import Snapshot


class LabelState:
    """The labels up to a `position`, which grows with each line. What they say of committed episodes never changes."""

    def __init__(self, ledger: "Ledger", laid_over: int = 0) -> None:
        self.own_length = ledger.position  # of the buffer's own log
        self.position = ledger.position + laid_over
        self.edits = ledger.edits()
        self.task_count = len(ledger.tasks)
        self.end = ledger.end  # no later episode has a label
        self._ledger = ledger
        self._recorded_tasks = ledger.recorded_tasks

    @property
    def tasks(self) -> list[Task]:
        return self._ledger.tasks[: self.task_count]

    def index_of(self, task: Task) -> int | None:
        return self._ledger.index_of.get(task)

    def task_indices(self, numbers: np.ndarray, *, edited: bool = True) -> np.ndarray:
        recorded = self._recorded_tasks.take(numbers, mode="clip")
        return self.edits.retitled(numbers, recorded) if edited else recorded

    def metadata(self, number: int, *, edited: bool = True) -> EpisodeMetadata:
        if number >= self.end:
            return NO_METADATA
        index = int(self.task_indices(np.array([number]), edited=edited)[0])
        return EpisodeMetadata(None if index == NO_TASK else self._ledger.tasks[index], self._ledger.values_of(number))

    def tasks_of(self, numbers: range, *, edited: bool = True) -> np.ndarray:
        """An array of objects, with None for an episode that has no task."""
        return np.array([*self.tasks, None], object)[self.task_indices(np.array(numbers), edited=edited)]

    def episodes_with_values(self) -> set[int]:
        return set(self._ledger.values)

    def trimmed(self, numbers: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Change a copy of these episodes' records to the steps that are kept, of which a dropped one has none."""
        rules, starts = self.edits.rules(numbers), records["start"].copy()
        records["stop"] = np.minimum(records["stop"], starts + rules["stop"])
        records["start"] = starts + rules["start"]
        return records


class Ledger:
    """Adds up the log's lines. Taking a line a second time changes nothing, so an interrupt does no harm.

    With `holds_log`, per-episode values can still be read once the folder has been replaced, which costs a descriptor.
    """

    def __init__(self, root: Path, *, holds_log: bool = False) -> None:
        self._holds_log = holds_log
        self.root = root
        self.position = 0
        self.end = 0
        self.tasks: list[Task] = []
        self.index_of: dict[Task, int] = {}
        self.recorded_tasks = np.full(1, NO_TASK)  # by episode; the last entry serves all later ones
        self.damaged_lines = 0
        self.history = History()
        self.values: dict[int, tuple[int, int]] = {}  # where they are in the log; they are read when asked for
        self.in_force = EditsInForce(self.index_of)
        self._descriptor: int | None = None

    def read(self, *, salvage: bool = False) -> None:
        """Take all that is committed. With `salvage`, damage is counted and passed over."""
        if (length := log.committed_length(self.root)) is None and not salvage:
            raise log.damage_error(self.root)
        self.advance(length, salvage=salvage)

    def advance(self, stop: int | None, *, salvage: bool = False) -> None:
        with durable.disk_errors(f"read {self.root / log.LOG}"):
            for line in log.read_lines(self.root, self.position, stop):
                if line.kind:
                    self._take(line)
                elif salvage:
                    self.damaged_lines += 1
                else:
                    raise log.damage_error(self.root)
                self.position = line.stop

    def edits(self) -> Edits:
        return self.in_force.frozen()

    def values_of(self, number: int) -> Mapping[str, Any]:
        if (place := self.values.get(number)) is None:
            return NO_METADATA.values
        with durable.disk_errors(f"read {self.root / log.LOG}"):
            line = log.parse_line(self._read_bytes(*place), place[0])
        if not line.kind:
            raise log.damage_error(self.root)
        return EpisodeMetadata.from_json({"values": line.content()[1]}).values

    def _read_bytes(self, start: int, stop: int) -> bytes:
        if self._descriptor is not None:
            return os.pread(self._descriptor, stop - start, start)
        with (self.root / log.LOG).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), stop - start, start)

    def _take(self, line: log.Line) -> None:
        if line.kind == "episodes":
            self._take_episodes(**line.content())
        elif line.kind == "values":
            if self._holds_log and self._descriptor is None:
                self._descriptor = os.open(self.root / log.LOG, os.O_RDONLY)
                close_with(self, self._descriptor)
            self.values[int(line.text[1 : line.text.index(b",")])] = line.start, line.stop
        elif line.kind == "edits":
            self.take_step(step_of(line))

    def _take_episodes(self, first: int, tasks: list[Task], indices: list[int]) -> None:
        if first < self.end:
            self._forget_from(first)
        stop = first + len(indices)
        if stop >= len(self.recorded_tasks):
            self.recorded_tasks = np.append(self.recorded_tasks, np.full(stop + 1, NO_TASK))
        numbered = [*map(self._number, tasks), NO_TASK]
        self.recorded_tasks[first:stop] = [numbered[index] for index in indices]
        self.end = stop

    def _forget_from(self, first: int) -> None:
        """These numbers go to other episodes, since those that were labelled never reached their commit."""
        self.recorded_tasks[first:] = NO_TASK
        self.values = {number: place for number, place in self.values.items() if number < first}
        self.history.forget_from(first)
        self.in_force.forget_from(first)

    def forget_edits(self) -> None:
        """Tasks keep their numbers."""
        self.history = History()
        self.in_force = EditsInForce(self.index_of)

    def take_step(self, step: Step) -> None:
        self.history.take(step, {number: self.in_force[number] for number in step.edits})
        for edit in step.edits.values():
            if edit.task not in (None, ""):
                self._number(edit.task)
        self.in_force.update(step.edits)
        self.end = max(self.end, max(step.edits, default=-1) + 1)

    def _number(self, task: Task) -> int:
        if (index := self.index_of.setdefault(task, len(self.tasks))) == len(self.tasks):
            self.tasks.append(task)
        return index


NO_LABELS = LabelState(Ledger(Path()))


def episodes_entries(first: int, all_metadata: list[EpisodeMetadata]) -> list[log.Entry]:
    """For the episodes of one commit, which are numbered from `first`."""
    tasks = dict.fromkeys(metadata.task for metadata in all_metadata if metadata.task is not None)
    places = {task: place for place, task in enumerate(tasks)}
    indices = [NO_TASK if metadata.task is None else places[metadata.task] for metadata in all_metadata]
    entries: list[log.Entry] = [("episodes", {"first": first, "tasks": list(tasks), "indices": indices})]
    numbered = enumerate(all_metadata, first)
    return entries + [
        ("values", [number, metadata.to_json()["values"]]) for number, metadata in numbered if metadata.values
    ]


def step_of(line: log.Line) -> Step:
    """Of an `edits_entry`."""
    entry = line.content()
    return Step.of(entry, line.start, {int(number): Edit.from_json(edit) for number, edit in entry["episodes"].items()})


def edits_entry(changes: Mapping[int, Edit], **remarks: Any) -> log.Entry:
    return "edits", {"episodes": {number: edit.to_json() for number, edit in changes.items()}, **remarks}


class LabelFollower:
    """Keeps up with whichever processes append. Once there is a log, its head is read through a map."""

    def __init__(self, root: Path, is_in_place: Callable[[], bool]) -> None:
        self.ledger = Ledger(root, holds_log=True)
        self.head_file = RecordFile(root / log.HEAD, np.dtype(f"V{log.HEAD_BYTES}"), 1)
        self._path = str(self.head_file.path)
        self._is_in_place = is_in_place
        self._read_head: Callable[[], bytes] | None = None
        self._known = b"", NO_LABELS
        self.laid_over: set[int] = set()  # the episodes that have been edited in another log than this one
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._mutex = threading.RLock()

    def planned(self, plan: Callable[[History], Step | None]) -> Step | None:
        with self._mutex:
            return plan(self.ledger.history)

    def history(self) -> list[HistoryEntry]:
        with self._mutex:
            return self.ledger.history.entries()

    def latest(self, commit: "Snapshot") -> LabelState:
        """The edits of episodes that this commit has evicted may be left out."""
        if self._read_head is None:
            # A folder that has taken this one's place has labels of its own.
            if not (os.access(self._path, os.F_OK) and self._is_in_place()):
                return NO_LABELS
            if log.committed_length(self.ledger.root) is None:
                raise log.damage_error(self.ledger.root)
            self._read_head = self.head_file.cover(1).tobytes
        raw, state = self._known
        return state if self._read_head() == raw else self._follow(self._read_head, commit.first_episode)

    def _follow(self, read_head: Callable[[], bytes], first_episode: int) -> LabelState:
        with self._mutex:
            length = log.unpack_head(read_head()) or log.committed_length(self.ledger.root)
            if length is None:
                raise log.damage_error(self.ledger.root)
            if length < self.ledger.position:  # an append was seen before it failed, and has been taken back
                self.ledger = Ledger(self.ledger.root, holds_log=True)
            if length != self._known[1].position:
                self.ledger.advance(length)
                self.ledger.in_force.forget_evicted(first_episode)
                self._known = log.pack_head(length), LabelState(self.ledger)
            return self._known[1]
