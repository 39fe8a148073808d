"""What a buffer or a view serves, as episodes for a writer. Each stretch of consecutive steps is one episode."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from lerobot_rl.errors import StorageError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.outcomes import judgements, outcomes
from lerobot_rl.replay.sampling.gather import Pick
from lerobot_rl.spec.episode import (
    DONE,
    INDEX_COLUMNS,
    JUDGEMENT,
    REWARD,
    SUCCESS,
    TASK,
    TASK_INDEX,
    TERMINATED,
    TRUNCATED,
    Columns,
    Key,
    Outcome,
    Schema,
)
from lerobot_rl.spec.judgements import AS_IN_SOURCE
from lerobot_rl.spec.metadata import EpisodeMetadata
from lerobot_rl.store.column import EncodedColumn

_PIECE_BYTES = 1 << 23


def served_fields(replay: ExperienceReplay) -> Schema:
    """The recorded and the derived ones, less those that the writer stamps."""
    with replay.storage.folder.lock:
        replay.storage.refresh()
        columns = replay.storage.columns()
    return {key: column.field for key, column in columns.items() if key not in (*INDEX_COLUMNS, TASK_INDEX)}


def sparse_reward(steps: Columns) -> np.ndarray:
    return (steps[SUCCESS] & steps[DONE]).astype(np.float32)


class Stretches:
    """Of the steps that were selected when this was made, with their edits, tasks and outcomes built in.

    `keys` may have a reward that the buffer lacks, which is then 1 at each successful end. Encoded frames stay
    encoded, and no transform is applied.
    """

    def __init__(self, replay: ExperienceReplay, keys: Collection[Key], is_wanted: Callable[[int], bool]) -> None:
        self._replay = replay
        self._keys = keys
        storage = replay.storage
        with storage.folder.lock:
            starts, stops = storage.refresh().bounds()
            snapshot = storage.folder.snapshot
            numbers = snapshot.table["stop"].searchsorted(starts, "right")
            steps = storage.ranges.members()
            flags = storage.read(Pick(steps), [SUCCESS, DONE])
            ends = np.cumsum(stops - starts)
            succeeded = np.logical_or.reduceat(flags[SUCCESS][:, 0], ends - (stops - starts))
            self._said = judgements(storage.folder, numbers)
            self._outcomes = outcomes(storage.folder, numbers, succeeded)
            self._columns = {key: column for key, column in storage.columns().items() if key in keys}
        self._labels = snapshot.labels
        self._firsts = snapshot.table["start"][numbers]
        self._starts = starts
        self._stops = stops
        self._numbers = numbers
        self._places = np.flatnonzero(list(map(is_wanted, numbers.tolist())))
        self._encoded = [key for key, column in self._columns.items() if isinstance(column, EncodedColumn)]
        self._step_bytes = sum(c.field.nbytes for key, c in self._columns.items() if key not in self._encoded)

        self._outcomes[~succeeded & ~flags[DONE][ends - 1, 0]] = Outcome.UNJUDGED  # it lacks its episode's end
        self._succeeded = succeeded

    @property
    def nbytes(self) -> int:
        """About as many as a copy takes, besides encoded frames."""
        return int((self._stops - self._starts)[self._places].sum()) * self._step_bytes

    def __len__(self) -> int:
        return len(self._places)

    def writes(self) -> Iterator[Columns]:
        """Long ones come in pieces, and short ones together."""
        lengths = (self._stops - self._starts)[self._places]
        most = max(_PIECE_BYTES // self._step_bytes, 1)
        is_alone = np.isin(self._numbers[self._places], list(self._labels.episodes_with_values()))
        is_alone |= (lengths > most) | bool(self._encoded)
        judged = self._judgements()
        breaks = is_alone[:-1] | is_alone[1:] | (np.diff(np.cumsum(lengths) // most) > 0)
        breaks |= judged[self._places[:-1]] != judged[self._places[1:]]
        for places in np.split(self._places, np.flatnonzero(breaks) + 1):
            said = judged[places[0]]
            if len(places) > 1:
                yield self._read(places, self._starts[places], self._stops[places], said)
                continue
            stop = self._stops[places[0]]
            for start in range(self._starts[places[0]], stop, most):
                yield self._read(places, np.array([start]), np.array([min(start + most, stop)]), said)

    def _judgements(self) -> np.ndarray:
        """Each outcome that a person gave, or that the copy's flags and rewards would not show; else None."""
        has_success = self._succeeded[self._places].any()
        shown = np.empty(len(self._outcomes), object)
        shown[:] = Outcome.FAILURE if has_success and REWARD in self._keys else Outcome.UNJUDGED
        shown[self._succeeded] = Outcome.SUCCESS
        is_said = self._said.astype(bool) & (self._said != Outcome.SUCCESS)
        judged = self._outcomes.copy()
        for outcome, text in AS_IN_SOURCE.items():
            judged[~is_said & (self._outcomes == outcome)] = text
        judged[(self._outcomes == shown) & ~(is_said & (REWARD in self._keys))] = None
        return judged

    def _read(self, places: np.ndarray, starts: np.ndarray, stops: np.ndarray, said: str | None) -> Columns:
        storage = self._replay.storage
        lengths = stops - starts
        ends = np.cumsum(lengths)
        steps = np.arange(ends[-1]) + np.repeat(stops - ends, lengths)
        columns = storage.read(Pick(steps), [key for key in self._columns if key not in self._encoded])
        del columns[("index",)]
        if self._encoded:
            columns = self._frames(places[0], int(starts[0]), int(stops[0])) | columns
        if storage.folder.head.start > starts[0]:
            raise StorageError(f"The writer of {self._replay.root} evicted steps before they were copied. Stop it.")

        is_last = np.zeros((len(steps), 1), bool)
        is_last[ends[stops == self._stops[places]] - 1] = True
        if REWARD in self._keys and REWARD not in columns:
            columns[REWARD] = sparse_reward(columns)
        columns[TRUNCATED] = columns[TRUNCATED] | (is_last & ~columns[TERMINATED])
        columns[DONE] = columns[DONE] | is_last
        return columns | self._metadata(places, lengths, said)

    def _frames(self, place: int, start: int, stop: int) -> Columns:
        oldest = max(int(self._firsts[place]), self._replay.storage.folder.head.start)
        steps = slice(start - oldest, stop - oldest)
        stored = self._replay.store.read_episode(int(self._numbers[place]), self._encoded, steps=steps, edited=False)
        sides = [*self._encoded, *(("next", *key) for key in self._encoded)]
        return {key: column for key, column in (stored or {}).items() if key in sides}

    def _metadata(self, places: np.ndarray, lengths: np.ndarray, said: str | None) -> Columns:
        """Several together have the same judgement, and no other value."""
        values = dict(self._labels.metadata(int(self._numbers[places[0]])).values)
        values.pop(JUDGEMENT, None)
        if said:
            values[JUDGEMENT] = str(said)
        columns = EpisodeMetadata(values=values).columns(int(lengths.sum()))
        if self._labels.task_count and TASK not in self._columns:
            tasks = np.array([*self._labels.tasks, None], object)[self._labels.task_indices(self._numbers[places])]
            columns[TASK] = np.repeat(tasks, lengths)
        return columns
