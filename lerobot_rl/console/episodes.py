"""A buffer as the review page sees it. Dropped episodes and trimmed steps are shown too, so that they can come back."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.errors import ConsoleError
from lerobot_rl.inspection import pictures
from lerobot_rl.inspection.page import details_of, rounded
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import recorded_data_spec
from lerobot_rl.replay.sampling.gather import read_episode
from lerobot_rl.spec.episode import INTERVENTION, REWARD, SUCCESS, TERMINATED, Columns, Key, is_observation
from lerobot_rl.store.folder import Snapshot
from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.imports import ImportLink
from lerobot_rl.store.labels.state import NO_TASK

_SUMMED = (REWARD, SUCCESS, TERMINATED, INTERVENTION)
_EPISODES_AT_ONCE, _FRAMES_AT_ONCE = 1000, 64
_VIDEO_HEIGHT = 360


class ReviewedEpisodes:
    """Follows whichever process writes or edits. Listing reads no frame, and each recorded step only once.

    Episodes go by their source's numbers, as in `inspect` and `edit`. A cache's differ where those have gaps.
    """

    def __init__(self, replay: ExperienceReplay) -> None:
        self._replay, self._folder = replay, replay.storage.folder
        self._source_numbers = link.source_numbers if (link := ImportLink.of(self._folder)) else None
        self._lock = threading.Lock()
        self._rows: dict[int, tuple[tuple[int, Edit], dict[str, Any]]] = {}  # with the first step and edit behind each

    @property
    def revision(self) -> str:
        """Changes whenever the list does."""
        snapshot = self._folder.latest()
        return f"{snapshot.head.start}.{snapshot.head.episodes}.{snapshot.labels.position}"

    def rows(self) -> list[dict[str, Any]]:
        with self._lock:
            snapshot = self._folder.latest()
            numbers, labels = np.arange(snapshot.first_episode, snapshot.head.episodes), snapshot.labels
            starts = np.maximum(snapshot.table["start"][numbers], snapshot.head.start).tolist()
            bases = {
                number: (start, labels.edits[number]) for number, start in zip(numbers.tolist(), starts, strict=True)
            }
            rows = {number: known for number, known in self._rows.items() if known[0] == bases.get(number)}
            stale = [number for number in bases if number not in rows]
            for at in range(0, len(stale), _EPISODES_AT_ONCE):
                for row in _summed(snapshot, np.array(stale[at : at + _EPISODES_AT_ONCE])):
                    rows[row["number"]] = bases[row["number"]], row | {"number": self._in_source(row["number"])}
            self._rows = rows
            return [rows[number][1] for number in bases]

    def details(self, number: int) -> dict[str, Any]:
        """Steps are counted from the first that is stored, whose `frame_id` is `first`."""
        number = self._stored_as(number)
        labels, schema = self._replay.labels(number), self._folder.schema
        keys = [key for key, field in schema.items() if len(field.shape) <= 1 and key[:2] != ("next", "observation")]
        record, snapshot = self._read(number, keys, slice(None)), self._folder.latest()
        length = len(record[INTERVENTION])
        first = int(snapshot.table["stop"][number] - snapshot.table["start"][number]) - length
        kept = labels.keep or range(first + length)
        return details_of(snapshot.labels.edits[number].applied(record, first), recorded_data_spec(self._replay)) | {
            "cameras": [key[-1] for key in self._cameras()],
            "first": first,
            "keep": [max(kept.start - first, 0), max(kept.stop - first, 0)],
        }

    def film(self, number: int, path: Path) -> None:
        """All that was recorded, so that no edit outdates it."""
        number = self._stored_as(number)
        if not self._cameras():
            raise ConsoleError("These episodes have no cameras.")
        fps = recorded_data_spec(self._replay).fps or pictures.DEFAULT_FPS
        pictures.write_film(path, self._moments(number), fps, _VIDEO_HEIGHT)

    def edit(self, number: Any, changes: dict[str, Any]) -> list[int]:
        self._replay.edit(self._stored_as(number), **changes)
        return [number]

    def undo(self) -> list[int]:
        return list(map(self._in_source, self._replay.undo()))

    def _in_source(self, stored: int) -> int:
        return self._source_numbers[stored] if self._source_numbers else stored

    def _stored_as(self, number: Any) -> int:
        snapshot = self._folder.latest()
        known = self._source_numbers or range(snapshot.first_episode, snapshot.head.episodes)
        if type(number) is not int or number not in known:
            raise ConsoleError(f"There is no episode {number!r:.40}.")
        return known.index(number) if self._source_numbers else number

    def _cameras(self) -> list[Key]:
        return sorted(key for key, field in self._folder.schema.items() if is_observation(key) and field.is_image)

    def _moments(self, number: int) -> Iterator[tuple[np.ndarray, ...]]:
        cameras, length = self._cameras(), len(self._folder.latest().unlabelled().steps_of(number))
        for start in range(0, length, _FRAMES_AT_ONCE):
            piece = self._read(number, cameras, slice(start, start + _FRAMES_AT_ONCE))
            yield from zip(*(piece[key] for key in cameras), strict=True)
        last = self._read(number, cameras, slice(-1, None))
        yield from zip(*(last.get(("next", *key), last[key]) for key in cameras), strict=True)

    def _read(self, number: int, keys: list[Key], steps: slice) -> Columns:
        if (record := read_episode(self._folder, number, keys, steps=steps, edited=False)) is None:
            raise ConsoleError(f"Episode {number} has just been evicted.")
        return record


def _summed(snapshot: Snapshot, numbers: np.ndarray) -> Iterator[dict[str, Any]]:
    """A row for each of these episodes, of the steps that it keeps; or if it is dropped, of those it would keep."""
    records, labels = snapshot.table[numbers], snapshot.labels
    starts = np.maximum(records["start"], snapshot.head.start)
    lengths = records["stop"] - starts
    offsets = np.cumsum(lengths) - lengths
    slots = np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths) - snapshot.ring_wrap
    stored = {key: snapshot.columns[key] for key in _SUMMED if key in snapshot.columns}
    slots %= len(stored[SUCCESS].records)
    columns = {key: column.records[column.name][slots] for key, column in stored.items()}
    sums = {key: np.add.reduceat(column[:, 0], offsets, dtype=np.float64).tolist() for key, column in columns.items()}
    tasks, task_indices = labels.tasks, labels.task_indices(numbers).tolist()
    for place, (number, steps) in enumerate(zip(numbers.tolist(), lengths.tolist(), strict=True)):
        total = {key: each[place] for key, each in sums.items()}
        if edit := labels.edits[number]:
            first = int(starts[place] - records["start"][place])
            episode = edit.applied({key: each[offsets[place] :][:steps] for key, each in columns.items()}, first)
            kept = slice(max(edit.start - first, 0), None if edit.stop is None else max(edit.stop - first, 0))
            total = {key: float(column[kept].sum(dtype=np.float64)) for key, column in episode.items()}
            steps = len(range(steps)[kept])
        yield {
            "number": number,
            "steps": steps,
            "total_reward": rounded(total.get(REWARD)),
            "success": total[SUCCESS] > 0,
            "terminated": total[TERMINATED] > 0,
            "takeover_steps": int(total[INTERVENTION]),
            "task": None if task_indices[place] == NO_TASK else tasks[task_indices[place]],
            "marked_failure": edit.success is False,
            "dropped": edit.dropped,
            "edited": bool(edit),
        }
