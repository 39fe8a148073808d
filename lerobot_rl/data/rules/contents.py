"""Hash each episode as its file has it, so that its labels find it again under any options of the import.

The hashes are stored in datasets' logs, so none may change without a new version of those.
"""

import functools
from typing import Any

import numpy as np
import xxhash

from lerobot_rl.data.rules.spans import EpisodeBounds
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.spec.episode import ACTION, FRAME_ID, REWARD, TASK, Columns, Field, is_observation, key_name
from lerobot_rl.store.episode_store import CONTENT

_SMALL_BYTES = 1024  # of an observation that is hashed at every step; of a larger one, a single step is
_WEIGHTS = np.array([xxhash.xxh3_64_intdigest(b"", seed) | 1 for seed in range(_SMALL_BYTES)], np.uint64)


class Contents:
    """Of the episodes that an importer reads, in order."""

    def __init__(self) -> None:
        self.state_keys: list[str] = []
        self._groups: list[bytes] = []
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
        stops = starts + sure
        contents = np.zeros(len(counts), CONTENT)
        contents["part"] = table.recording.part
        contents["number"], contents["first"] = self._places(numbers, spans)
        contents["rows"] = rows
        contents["actions"] = _hashes(columns[ACTION], starts, stops)
        contents["acts"] = _ever_changes(columns[ACTION], starts, stops)
        constant = table.constants.get(TASK)
        if constant:
            contents["task"] = list(map(_hash_task, constant.at(spans.starts).tolist()))

        # Hashes are added up, so that the keys' names and order do not matter.
        self.state_keys = []
        for key in filter(is_observation, columns):
            field = Field.of(columns[key])
            if field.is_image or field.nbytes > _SMALL_BYTES:
                contents["rest"] += np.array([_hash_row(columns[key], stop - 1) for stop in stops.tolist()], np.uint64)
            else:
                contents["states"] += _hashes(columns[key], starts, stops)
                contents["states"] += _weighted(columns["next", *key][stops - 1])
                self.state_keys.append(key_name(key))
        outcome = np.stack([spans.last_values("reward"), spans.last_values("success")], axis=1)
        contents["rest"] += _weighted(outcome)
        if REWARD in columns:
            bits = columns[REWARD][:, 0].astype(np.float32).view(np.uint32)
            totals = bits.cumsum(dtype=np.uint64)
            contents["rest"] += totals[stops - 1] - totals[starts] + bits[starts]
        self._groups.append(contents.tobytes())

    def array(self) -> np.ndarray:
        return np.frombuffer(b"".join(self._groups), CONTENT)

    def _places(self, numbers: np.ndarray, spans: EpisodeBounds) -> tuple[np.ndarray, np.ndarray]:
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
        return numbers, firsts


def _hashes(column: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    content = np.ascontiguousarray(column).reshape(-1).view(np.uint8).data
    row_bytes = len(content) // len(column)
    stretches = map(slice, (starts * row_bytes).tolist(), (stops * row_bytes).tolist())
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(content.__getitem__, stretches)), np.uint64, len(starts))


def _weighted(rows: np.ndarray) -> np.ndarray:
    """A quick hash of each row: its values' bits, each times an odd number of its own."""
    bits = np.ascontiguousarray(rows, np.float32).reshape(len(rows), -1).view(np.uint32)
    return bits.astype(np.uint64) @ _WEIGHTS[: bits.shape[1]]


def _hash_row(column: Any, row: int) -> int:
    """Encoded frames are not decoded."""
    if isinstance(column, EncodedFrames):
        return xxhash.xxh3_64_intdigest(column.chunks[column.numbers[row]].data)
    return xxhash.xxh3_64_intdigest(np.asarray(column[row]).tobytes())


@functools.lru_cache(maxsize=1024)
def _hash_task(task: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(task).encode())


def _ever_changes(column: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Judging by each episode's first, middle and last row."""
    first = column[starts]
    differs = (first != column[(starts + stops) // 2]) | (first != column[stops - 1])
    return differs.reshape(len(starts), -1).any(axis=1)
