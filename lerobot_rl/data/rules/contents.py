"""Hash each episode as its file has it, so that its labels find it again under any options of the import.

The hashes are stored in datasets' logs, so none may change without a new version of those.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from lerobot_rl.data.rules.spans import EpisodeBounds
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.spec.episode import ACTION, FRAME_ID, REWARD, TASK, Columns, Field, is_observation, key_name
from lerobot_rl.store.episode_store import CONTENT

_SMALL_BYTES = 1024  # of an observation that is hashed at every step; of a larger one, a single step is


class Contents:
    """Of the episodes that an importer reads, in order."""

    def __init__(self) -> None:
        self.state_keys: list[str] = []
        self._rows: list[tuple[Any, ...]] = []
        self._first_numbers: dict[int, int] = {}

    def see(self, numbers: np.ndarray, spans: EpisodeBounds) -> None:
        """Every run of episodes, wanted or not."""
        self._first_numbers.setdefault(spans.table.recording.part, int(numbers[0]))

    def add(self, numbers: np.ndarray, spans: EpisodeBounds, counts: np.ndarray, columns: Columns) -> None:
        """`columns` have `counts` steps of each episode. Of one that runs across shards, this is the first piece."""
        table = spans.table
        rows = spans.stops - spans.starts
        # Options decide whether a last step that lacks its next observation is kept, so it does not count.
        sure = counts if table.next_observations else np.minimum(counts, np.maximum(rows - ~spans.has_final, 1))
        starts = counts.cumsum() - counts
        stretches = list(map(slice, starts.tolist(), (starts + sure).tolist()))

        states, others = [], []
        self.state_keys = []
        for key in filter(is_observation, columns):
            field = Field.of(columns[key])
            if field.is_image or field.nbytes > _SMALL_BYTES:
                others.append([_hash_row(columns[key], stretch.stop - 1) for stretch in stretches])
            else:
                states += [_hashes(columns[key], stretches), _hashes(columns["next", *key], stretches, seed=1)]
                self.state_keys.append(key_name(key))
        if REWARD in columns:
            others.append(_hashes(columns[REWARD], stretches))
        ends = np.stack([spans.last_values("reward"), spans.last_values("success")], axis=1).astype(np.float32)
        others.append(map(xxhash.xxh3_64_intdigest, ends))
        constant = table.constants.get(TASK)
        actions = _as_rows(columns[ACTION])
        self._rows += zip(
            [table.recording.part] * len(counts),
            *self._places(numbers, spans),
            rows.tolist(),
            _hashes(actions, stretches),
            _summed(states, len(counts)),
            map(_hash_task, constant.at(spans.starts).tolist() if constant else [None] * len(counts)),
            _summed(others, len(counts)),
            _ever_changes(actions, starts, sure).tolist(),
            strict=True,
        )

    def array(self) -> np.ndarray:
        return np.array(self._rows, CONTENT)

    def _places(self, numbers: np.ndarray, spans: EpisodeBounds) -> tuple[list[int], list[int]]:
        """Their numbers as their part has them when it is read alone, and where each begins."""
        recording = spans.table.recording
        is_joined = recording.stops is not None
        if recording.own_number is None:
            numbers = numbers - self._first_numbers[recording.part]
        elif is_joined:
            numbers = recording.own_number + spans.table.stops.searchsorted(spans.starts, "right")
        else:
            numbers = np.full(len(spans), recording.own_number)
        if recording.keep_all and key_name(FRAME_ID) in recording.columns:
            firsts = np.asarray(recording.columns[key_name(FRAME_ID)])[spans.starts]
        else:
            firsts = spans.starts * (not is_joined)
        return numbers.tolist(), firsts.tolist()


def _as_rows(column: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(column).reshape(len(column), -1)


def _hashes(column: np.ndarray, stretches: list[slice], seed: int = 0) -> list[int]:
    rows = _as_rows(column)
    return [xxhash.xxh3_64_intdigest(rows[stretch], seed) for stretch in stretches]


def _hash_row(column: Any, row: int) -> int:
    """Encoded frames are not decoded."""
    if isinstance(column, EncodedFrames):
        return xxhash.xxh3_64_intdigest(column.chunks[column.numbers[row]].data)
    return xxhash.xxh3_64_intdigest(np.asarray(column[row]).tobytes())


@functools.lru_cache(maxsize=1024)
def _hash_task(task: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(task).encode())


def _summed(hashes: list[Any], count: int) -> Iterable[int]:
    """So that the keys' names and order do not matter."""
    return [sum(each) % 2**64 for each in zip(*hashes, strict=True)] if hashes else [0] * count


def _ever_changes(rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Judging by each episode's first, middle and last row."""
    first = rows[starts]
    return ((first != rows[starts + counts // 2]) | (first != rows[starts + counts - 1])).any(axis=1)
