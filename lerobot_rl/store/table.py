"""A row of totals for each stored episode, dropped ones too. It reads no frame, and each recorded step only once."""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lerobot_rl.spec.episode import INTERVENTION, REWARD, SUCCESS, TERMINATED
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.in_force import NO_TASK
from lerobot_rl.store.reader import EpisodeReader

_SUMMED = (REWARD, SUCCESS, TERMINATED, INTERVENTION)
_EPISODES_AT_ONCE = 1000


class EpisodeRow(NamedTuple):
    """The totals are of the steps that its edit keeps or, if it is dropped, would keep."""

    number: int
    evicted_steps: int  # at its start
    steps: int
    total_reward: float | None
    success: bool
    terminated: bool
    intervention_steps: int
    task: Task | None
    edit: Edit


class EpisodeTable:
    def __init__(self, folder: BufferFolder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._rows: dict[int, EpisodeRow] = {}

    def rows(self) -> list[EpisodeRow]:
        """Oldest first, as of the last commit and the last edit."""
        with self._lock:
            snapshot = self._folder.latest()
            if not snapshot.files:
                return []
            numbers = range(snapshot.first_episode, snapshot.head.episodes)
            evicted = np.maximum(snapshot.head.start - snapshot.table["start"][numbers.start :], 0).tolist()
            rows = {}
            stale = []
            for number, evicted_steps in zip(numbers, evicted, strict=True):
                row = self._rows.get(number)
                if row and row.evicted_steps == evicted_steps and row.edit == snapshot.labels.edits[number]:
                    rows[number] = row
                else:
                    stale.append(number)
            for run in _consecutive(stale):
                rows |= {row.number: row for row in _summed(EpisodeReader.of(snapshot), run)}
            self._rows = rows
            return [rows[number] for number in numbers]


def _consecutive(numbers: list[int]) -> Iterator[range]:
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
        for start in range(0, len(run), _EPISODES_AT_ONCE):
            part = run[start : start + _EPISODES_AT_ONCE]
            yield range(part[0], part[-1] + 1)


def _summed(reader: EpisodeReader, numbers: range) -> Iterator[EpisodeRow]:
    records = reader.table[numbers.start : numbers.stop]
    starts = np.maximum(records["start"], reader.oldest)
    offsets = starts - starts[0]
    lengths = (records["stop"] - starts).tolist()
    evicted = (starts - records["start"]).tolist()
    columns = reader.read_small(numbers, [key for key in _SUMMED if key in reader.files.layout.schema])
    sums = {key: np.add.reduceat(column[:, 0], offsets, dtype=np.float64).tolist() for key, column in columns.items()}
    tasks = reader.labels.tasks
    task_indices = reader.labels.task_indices(np.array(numbers)).tolist()

    for place, number in enumerate(numbers):
        steps = lengths[place]
        first = evicted[place]
        total = {key: each[place] for key, each in sums.items()}
        edit = reader.labels.edits[number]
        if edit:
            episode = edit.applied({key: each[offsets[place] :][:steps] for key, each in columns.items()}, first)
            kept = slice(max(edit.start - first, 0), None if edit.stop is None else max(edit.stop - first, 0))
            total = {key: float(column[kept].sum(dtype=np.float64)) for key, column in episode.items()}
            steps = len(range(steps)[kept])
        yield EpisodeRow(
            number=number,
            evicted_steps=first,
            steps=steps,
            total_reward=total.get(REWARD),
            success=total[SUCCESS] > 0,
            terminated=total[TERMINATED] > 0,
            intervention_steps=int(total[INTERVENTION]),
            task=None if task_indices[place] == NO_TASK else tasks[task_indices[place]],
            edit=edit,
        )
