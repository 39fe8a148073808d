"""The episode layout: its key names, and the schema that describes one step."""

import enum
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

Key = tuple[str, ...]
Columns = dict[Key, np.ndarray | Any]
"""Arrays that share a leading time dimension, by nested key. `EncodedFrames` may stand for an array of images."""

STATE: Key = ("observation", "state")
ENVIRONMENT_STATE: Key = ("observation", "environment_state")
ACTION: Key = ("action",)
REWARD: Key = ("next", "reward")
TERMINATED: Key = ("next", "terminated")
TRUNCATED: Key = ("next", "truncated")
DONE: Key = ("next", "done")
SUCCESS: Key = ("next", "success")
INTERVENTION: Key = ("intervention",)
EPISODE: Key = ("episode",)
FRAME_ID: Key = ("frame_id",)
TASK: Key = ("task",)
TASK_INDEX: Key = ("task_index",)
PER_EPISODE = "per_episode"
JUDGEMENT = "judgement"  # the per-episode value that holds a person's `Outcome`, or says that one was needed

FLAGS = (TERMINATED, TRUNCATED, DONE, SUCCESS, INTERVENTION)
INDEX_COLUMNS = (EPISODE, FRAME_ID)

# What TorchRL's envs, collectors and losses add, and what our own samplers and writer stamp. None of it is stored.
_BOOKKEEPING_ANYWHERE = frozenset({"_reset", "_step", "info", "is_init", "operator_report", "step_count"})
BOOKKEEPING: dict[Key, frozenset[str]] = {
    ("next",): _BOOKKEEPING_ANYWHERE,
    (): _BOOKKEEPING_ANYWHERE
    | {"done", "terminated", "truncated", "reward", "success", "collector"}
    | {"episode", "frame_id", "index", "member", "priority_weight", "td_error"},
}

EpisodeOrigin = tuple[str | bytes, int]
"""Who sent an episode, by name or by the digest that a buffer's record has, and the sender's sequence number for it."""

_TESTED_BYTES = 1 << 20


class Outcome(enum.StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"
    UNJUDGED = "unjudged"


class Field(NamedTuple):
    """The shape and dtype of one key at one step."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, column: np.ndarray | Any) -> "Field":
        return cls(column.shape[1:], column.dtype)

    @property
    def is_image(self) -> bool:
        return self.dtype == np.uint8 and len(self.shape) == 3 and self.shape[0] == 3

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


Schema = dict[Key, Field]
"""The fields of a step. An observation is listed once; its counterpart under `next` is implied."""


def is_observation(key: Key) -> bool:
    """Whether a key is (part of) the observation. `pixels` is where stock TorchRL envs put frames."""
    return key[0] in ("observation", "pixels")


def is_next_observation(key: Key) -> bool:
    """Whether a key is an observation's under `next`."""
    return len(key) > 1 and key[0] == "next" and is_observation(key[1:])


def as_key(key: str | Key) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def key_name(key: Key) -> str:
    return ".".join(key)


def first_difference(ours: Mapping[Key, Field], theirs: Mapping[Key, Field], names: tuple[str, str]) -> str | None:
    """A sentence on the first key in which two schemas differ, or None if they are equal."""
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            here, there = (str(schema.get(key, "missing")) for schema in (ours, theirs))
            return f"'{key_name(key)}' is {here} in {names[0]} but {there} in {names[1]}"
    return None


def first_non_finite(column: np.ndarray) -> int | None:
    """The first row that holds a NaN or an infinity."""
    if column.dtype.kind != "f":
        return None
    if column.nbytes > _TESTED_BYTES and len(column) > 1:  # a long episode's depth may not fit in memory
        rows = max(_TESTED_BYTES * len(column) // column.nbytes, 1)
        for start in range(0, len(column), rows):
            if (row := first_non_finite(column[start : start + rows])) is not None:
                return start + row
        return None
    finite = np.isfinite(column)
    if np.count_nonzero(finite) == finite.size:
        return None
    return int(np.argmin(finite.reshape(len(column), -1).all(axis=1)))


def rows_differ(first: np.ndarray | Any, second: np.ndarray | Any) -> np.ndarray:
    """For each row, whether two columns of one field differ in any bit. Bool `[T]`. Frames may be encoded."""
    if not (isinstance(first, np.ndarray) or isinstance(second, np.ndarray)):
        return first.differ_from(second)
    first, second = np.asarray(first), np.asarray(second)
    if first.__array_interface__ == second.__array_interface__:  # two views of one array of T + 1 observations
        return np.zeros(len(first), bool)
    size = Field.of(first).nbytes
    word = next(word for word in (8, 4, 2, 1) if size % word == 0)  # wide words compare faster
    first, second = (np.ascontiguousarray(c).reshape(len(c), size // c.itemsize) for c in (first, second))
    return (first.view(f"u{word}") != second.view(f"u{word}")).any(axis=1)


def schema_to_json(schema: Schema, encoded: Collection[Key] = ()) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for key, field in sorted(schema.items()):
        entries.append({"key": list(key), "shape": list(field.shape), "dtype": field.dtype.name})
        if key in encoded:
            entries[-1]["encoded"] = True
    return entries


def schema_from_json(entries: list[dict[str, Any]]) -> Schema:
    return {tuple(entry["key"]): Field(tuple(entry["shape"]), np.dtype(entry["dtype"])) for entry in entries}
