"""What a file gives once for each episode: its task, and the values that `keys=` asks to keep."""

import contextlib
import dataclasses
import functools
import json
import numbers
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.recording import Recording, decoded, is_text, shape_of
from lerobot_rl.data.rules.keys import is_info, is_observed, mapped
from lerobot_rl.errors import DatasetError, spelled
from lerobot_rl.spec.episode import PER_EPISODE, TASK, Key

_SENTENCES = "language_instruction natural_language_instruction task_description instruction language lang prompt"
_TASK_NAMES = ["task", *_SENTENCES.split(), "mission", "task_name", "task_id", "task_ids", "task_index", "task_idx"]


@dataclasses.dataclass
class Constant:
    """Values that hold for whole episodes, with a row for all of them, for each listed one, or for each step."""

    name: str
    values: np.ndarray
    stops: np.ndarray | None  # the row of the table up to which each holds; None if there is one for each step

    def at(self, rows: np.ndarray) -> np.ndarray:
        return self.values[rows if self.stops is None else np.searchsorted(self.stops, rows, side="right")]

    def count_changes(self, rows: np.ndarray, lengths: np.ndarray, report: Report) -> None:
        """Of the episodes that have these rows, and these lengths, those in which it is not constant after all."""
        if self.stops is None and self.values.strides[0]:
            firsts = np.cumsum(lengths) - lengths
            differs = self.values[rows] != np.repeat(self.values[rows[firsts]], lengths, axis=0)
            changed = np.logical_or.reduceat(differs.reshape(len(rows), -1).any(axis=1), firsts)
            report.count(f"episodes in which '{self.name}' changes, given its first value", changed.sum())


def find_constants(recording: Recording, stops: np.ndarray, options: ImportOptions) -> dict[Key, Constant]:
    """By their keys in an episode. `stops` are the ends of the episodes that the recording lists."""
    constants = {key: Constant("", column, stops[-1:]) for key, column in recording.metadata.columns(1).items()}
    if recording.tasks is not None:
        constants[TASK] = Constant("", recording.tasks, stops)
    tasks: list[tuple[tuple[int, ...], Constant]] = []  # each with its rank
    for distance, entries in enumerate((recording.columns, recording.beside)):
        for name, value in entries.items():
            path, renamed = mapped(name, options)
            if path[:1] == (PER_EPISODE,) and path[1:]:
                by_step = is_text(value) or not recording.whole
                constants[PER_EPISODE, ".".join(path[1:])] = _kept(name, value, stops, by_step=by_step)
            elif (recording.keep_all and not renamed) or (
                renamed and path == TASK and is_number_per_step(value, stops[-1])
            ):
                continue  # an ordinary column
            elif path and (found := _task_in(name, path, value, stops)):
                spelling, task = found
                is_id = not isinstance(task.values[0], str)
                tasks.append(((not renamed, is_id, distance, spelling, len(tasks)), task))
            elif renamed and path == TASK:
                raise DatasetError(f"'{name}' is neither a sentence nor a whole number, so it cannot be the task.")
    return constants | ({TASK: min(tasks)[1]} if tasks else {})


def is_number_per_step(value: Any, length: int) -> bool:
    return shape_of(value)[:1] == (length,) and not is_text(value)


def as_constant(name: str, value: Any, stops: np.ndarray) -> Constant:
    """A value that is to be kept, though it has no number for each step."""
    return _kept(name, value, stops, by_step=is_text(value))


def _kept(name: str, value: Any, stops: np.ndarray, *, by_step: bool) -> Constant:
    try:
        values = _texts(name, value) if is_text(value) else _array(value)
    except ValueError:
        values = np.array(None)
    if not is_text(value) and values.dtype.kind not in "biuf":
        raise DatasetError(f"'{name}' is neither text nor an array of numbers, so it cannot be kept.")
    if by_step and values.shape[:1] == (stops[-1],):
        return Constant(name, values, None)
    if len(stops) > 1 and values.shape[:1] == stops.shape:
        return Constant(name, values, stops)
    if is_text(value) and values.size != 1:
        raise DatasetError(f"'{name}' has {values.size} texts, which is not one for each episode or step.")
    return Constant(name, values.reshape(1) if is_text(value) else values[None], stops[-1:])


def _task_in(name: str, path: tuple[str, ...], value: Any, stops: np.ndarray) -> tuple[int, Constant] | None:
    """With the place of its spelling among ours."""
    if isinstance(value, str) and value.startswith("{") and is_info(path) and (entry := _task_in_json(value)):
        path, value = (*path, entry[0]), entry[1]
    path = path[:-1] if path[1:] and path[-1] == "data" else path  # where a TensorDict keeps text
    if path[-1] not in _TASK_NAMES or not (len(path) == 1 or is_info(path) or (is_observed(path) and is_text(value))):
        return None
    shape, length = shape_of(value), stops[-1]
    count = shape[0] if shape else 1
    if shape[1:] not in ((), (1,)) or not count or count not in (1, len(stops), length, length + len(stops)):
        return None
    with contextlib.suppress(ValueError):
        values = (_texts(name, value) if is_text(value) else _array(value)).reshape(count)
        if not (is_text(value) or values.dtype.kind in "iu" or _are_tasks(values)):
            return None
        if count == length + len(stops):  # like the observations, it has a row after each episode's last step
            values = np.delete(values, stops + np.arange(len(stops)))
        holds_until = None if len(values) == length else stops[-count:]
        return _TASK_NAMES.index(path[-1]), Constant(name, values.astype(object, copy=False), holds_until)
    return None


def _are_tasks(values: np.ndarray) -> bool:
    return values.dtype == object and all(
        type(value) is not bool and isinstance(value, numbers.Integral) for value in values
    )


@functools.lru_cache(8)
def _task_in_json(text: str) -> tuple[str, str] | None:
    """robomimic's descendants keep the sentence in an attribute of JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        entries = {spelled(key): value for key, value in json.loads(text).items()}
        for spelling in _TASK_NAMES:
            if isinstance(entries.get(spelling), str):
                return spelling, entries[spelling].strip('"')
    return None


def _array(value: Any) -> np.ndarray:
    return np.asarray(value[:] if shape_of(value) else value)


def _texts(name: str, value: Any) -> np.ndarray:
    """An array of objects, in which all that is not text is None."""

    def text_of(item: Any) -> str | None:
        item = decoded(item, f"'{name}'") if isinstance(item, bytes) else item
        return str(item) if isinstance(item, str) else None

    items = np.array(value[:] if shape_of(value) else value, object)
    return np.array(list(map(text_of, items.flat)), object).reshape(items.shape)
