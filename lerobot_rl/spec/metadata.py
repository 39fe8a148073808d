"""What is given once for an episode: its task, and values such as an initial state.

They travel among an episode's columns, repeated on each step without taking memory, so whatever cuts or resamples
steps carries them along. The writer takes them out and stores them once.
"""

import base64
import functools
import numbers
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.errors import SchemaError
from lerobot_rl.spec.episode import PER_EPISODE, TASK, Columns, Key, key_name

Task = str | int
Value = np.ndarray | str


class EpisodeMetadata(NamedTuple):
    task: Task | None = None
    values: Mapping[str, Value] = MappingProxyType({})

    @classmethod
    def of(cls, task: Any, values: Any) -> "EpisodeMetadata":
        """Checked copies of a caller's arguments."""
        if task is None and (values is None or values is NO_METADATA.values):
            return NO_METADATA
        if not (values is None or hasattr(values, "items")):
            raise SchemaError(f"per_episode must be a dict of values by name, not a {type(values).__name__}.")
        named = () if values is None else values.items()
        return cls(as_task(task), {name: _as_value(name, value) for name, value in named})

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "EpisodeMetadata":
        return cls.of(record.get("task"), {name: _from_json(value) for name, value in record.get("values", {}).items()})

    def to_json(self) -> dict[str, Any]:
        return {"task": self.task, "values": {name: _to_json(value) for name, value in self.values.items()}}

    def __bool__(self) -> bool:
        return self.task is not None or bool(self.values)

    def updated(self, later: "EpisodeMetadata") -> "EpisodeMetadata":
        """With what `later` gives in place of its own. The result is this very object if nothing differs."""
        task = self.task if later.task is None else later.task
        changed = {name: value for name, value in later.values.items() if not _same(value, self.values.get(name))}
        return EpisodeMetadata(task, {**self.values, **changed}) if changed or task != self.task else self

    def columns(self, length: int) -> Columns:
        """Read-only columns of `length` equal rows. Text and the task have the dtype `object`."""
        values: dict[Key, Any] = {(PER_EPISODE, name): value for name, value in self.values.items()}
        if self.task is not None:
            values[TASK] = self.task
        arrays = {key: v if isinstance(v, np.ndarray) else np.array(v, object) for key, v in values.items()}
        return {key: np.broadcast_to(array, (length, *array.shape)) for key, array in arrays.items()}


NO_METADATA = EpisodeMetadata()


def is_metadata(key: Key, column: Any) -> bool:
    """A tensor that is called "task" is a column like any other."""
    return (key[0] == PER_EPISODE and len(key) > 1) or (key == TASK and column.dtype == object)


def split_metadata(columns: Columns) -> tuple[Columns, EpisodeMetadata]:
    """One episode's own columns, and what is given for it."""
    task, values, plain = None, {}, {}
    for key, column in columns.items():
        if not is_metadata(key, column):
            plain[key] = column
        elif key == TASK:
            task = _only_row(key, column)
        else:
            values[key_name(key[1:])] = _only_row(key, column)
    return plain, EpisodeMetadata.of(task, values or None)


def metadata_for_each(once: Columns, done: np.ndarray, for_all: EpisodeMetadata) -> list[EpisodeMetadata]:
    """For whole episodes in a row, what each has in the columns that are given once, and then `for_all`."""
    stops = np.flatnonzero(done) + 1
    starts = np.append(0, stops[:-1])
    if not once:
        return [for_all] * len(stops)
    if once.keys() == {TASK} and (once[TASK] == np.repeat(once[TASK][starts], stops - starts)).all():
        of_task = functools.lru_cache(None, typed=True)(lambda task: EpisodeMetadata.of(task, None).updated(for_all))
        return list(map(of_task, once[TASK][starts]))
    bounds = zip(starts.tolist(), stops.tolist(), strict=True)
    return [
        split_metadata({key: c[start:stop] for key, c in once.items()})[1].updated(for_all) for start, stop in bounds
    ]


def as_task(task: Any) -> Task | None:
    """A sentence or an id. An empty sentence is no task."""
    if getattr(task, "ndim", None) == 0:
        task = task.item()
    if task is None or isinstance(task, str):
        return str(task) if task else None
    if isinstance(task, numbers.Integral) and not isinstance(task, bool):
        return int(task)
    raise SchemaError(f"A task is a sentence or a whole number, not {task!r:.80}.")


def _only_row(key: Key, column: np.ndarray) -> Any:
    if column.strides[0] and not _same(column[1:], column[:-1]):
        raise SchemaError(
            f"'{key_name(key)}' changes within an episode, which has only one. "
            "End the episode where it changes, or store it as a tensor under another key."
        )
    return column[0]


def _same(first: Any, second: Any) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    return first.dtype == second.dtype and np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


def _as_value(name: Any, value: Any) -> Value:
    if not (isinstance(name, str) and name):
        raise SchemaError(f"The names in per_episode must be text, not {name!r}.")
    if isinstance(value, str):
        return str(value)
    try:
        array = np.array(value.numpy(force=True) if hasattr(value, "is_cpu") else value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise SchemaError(f"'{PER_EPISODE}.{name}' must be text or an array of numbers, not {value!r:.80}.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _to_json(value: Value) -> Any:
    if isinstance(value, str):
        return value
    return {"dtype": value.dtype.name, "shape": list(value.shape), "base64": base64.b64encode(value.tobytes()).decode()}


def _from_json(value: Any) -> Value:
    if isinstance(value, str):
        return value
    return np.frombuffer(base64.b64decode(value["base64"]), np.dtype(value["dtype"])).reshape(value["shape"])
