"""Keys that are read at other steps than the sampled one. Frame stacks and action chunks are two cases of that."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.errors import LONGEST_SPAN, ConfigError, suggestion
from lerobot_rl.spec.episode import ACTION, Columns, Key, is_next_observation, is_observation, key_name
from lerobot_rl.spec.observations import spell
from lerobot_rl.store.column import BatchColumns, Column, Entries

ACTION_CHUNK: Key = ("action_chunk",)
ACTION_IS_PAD: Key = ("action_is_pad",)

Offsets = dict[Key, tuple[int, ...]]

_TOLERANCE = 1e-4  # seconds by which a time may miss a step, as in LeRobot
_FARTHEST = 2**40


class Shifted(NamedTuple):
    """Columns that are read at the same offsets."""

    offsets: np.ndarray
    source: BatchColumns
    masks: dict[Key, Key]  # where to say which of a key's offsets are padding, for those keys that say so

    def mark_padding(self, batch: Columns, entries: Entries, is_pad: np.ndarray) -> list[Key]:
        """Returns the keys that were set."""
        keys = [self.masks[key] for key, _ in entries if key in self.masks]
        batch.update({key: is_pad.copy() for key in keys})
        return keys


def parse_offsets(option: str, given: Any) -> dict[Key, tuple[Any, ...]]:
    """The option `offsets` or `delta_timestamps`, with tuples for keys and for values."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"{option} must be a dict from keys to lists, such as {{'action': [0, 1]}}; not {given!r}.")
    parsed = {}
    for name, values in given.items():
        key = (name,) if isinstance(name, str) else name
        if not (isinstance(key, tuple) and key and all(isinstance(part, str) for part in key)):
            raise ConfigError(f"The keys of {option} are strings or tuples of them, unlike {name!r}.")
        parsed[key] = _numbers(f"{option} of '{key_name(key)}'", values, whole=option == "offsets")
    return parsed


def in_steps(seconds: Mapping[Key, Iterable[float]], fps: float | None) -> Offsets:
    if not fps:
        raise ConfigError("delta_timestamps needs the data's rate, and its metadata has no fps. Use offsets, in steps.")
    for key, times in seconds.items():
        for time in times:
            if abs(time - (nearest := round(time * fps) / fps)) > _TOLERANCE:
                raise ConfigError(
                    f"delta_timestamps of '{key_name(key)}' has {time} s, which is between two steps at {fps:g} fps. "
                    f"The nearest step is at {nearest:.4f} s."
                )
    return {key: tuple(round(time * fps) for time in times) for key, times in seconds.items()}


def by_column(asked: Iterable[tuple[Key, tuple[int, ...]]], columns: Collection[Key]) -> Offsets:
    """The offsets of each column that a key names. One for a single column overrides one for its branch."""
    named = [(_resolve(key, columns), offsets) for key, offsets in asked]
    found: Offsets = {}
    for key, offsets in named:
        if found.setdefault(key, offsets) != offsets:
            raise ConfigError(f"'{key_name(key)}' is given two different lists of offsets.")
    shallowest_first = sorted(found, key=len)
    return {column: found[key] for key in shallowest_first for column in columns if column[: len(key)] == key}


def shift(
    columns: dict[Key, Column], offsets: Offsets, frame_stack: int | None, action_chunk: int | None
) -> tuple[BatchColumns, tuple[Shifted, ...]]:
    """Divide columns into those that are read at the sampled step, and groups that are read at the same offsets."""
    masks = {key: (*key[:-1], f"{key[-1]}_is_pad") for key in offsets}
    masks |= {("next", *key): ("next", *mask) for key, mask in masks.items() if is_observation(key)}
    if frame_stack:
        stacked = [key for key, column in columns.items() if column.finals is not None]
        offsets = dict.fromkeys(stacked, tuple(range(1 - frame_stack, 1))) | offsets
    if action_chunk:
        if ACTION in offsets:
            raise ConfigError("action_chunk and offsets for 'action' would both write 'action_is_pad'. Choose one.")
        columns = columns | {ACTION_CHUNK: columns[ACTION]}
        offsets = offsets | {ACTION_CHUNK: tuple(range(action_chunk))}
        masks[ACTION_CHUNK] = ACTION_IS_PAD
    groups: dict[tuple[int, ...] | None, dict[Key, Column]] = {None: {}}
    for key, column in columns.items():
        groups.setdefault(offsets.get(key), {})[key] = column
    in_place = BatchColumns(groups.pop(None))
    return in_place, tuple(Shifted(np.array(steps), BatchColumns(group), masks) for steps, group in groups.items())


def _numbers(what: str, given: Any, *, whole: bool) -> tuple[Any, ...]:
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str | Mapping) or not isinstance(values, Collection) or not 0 < len(values) <= LONGEST_SPAN:
        raise ConfigError(f"{what} must be a list or a range of 1 to {LONGEST_SPAN:,} numbers, not {given!r:.80}.")
    for value in values:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
        if not is_number or abs(value) > _FARTHEST:
            raise ConfigError(f"{what} must be numbers of {'steps' if whole else 'seconds'}, unlike {value!r}.")
        if whole and value != int(value):
            raise ConfigError(f"{what} must be whole steps, unlike {value!r}. For seconds, use delta_timestamps.")
    return tuple(map(int if whole else float, values))


def _resolve(key: Key, columns: Collection[Key]) -> Key:
    """The column or branch that a key names, as we spell it or as LeRobot does: "observation.images.wrist"."""
    known = {column[:depth] for column in columns for depth in range(1, len(column) + 1)}
    dotted = tuple(part for name in key for part in name.split("."))
    spelled = tuple(part for name in key for part in spell(name))
    camera = ("observation", "_".join(spelled[2:])) if spelled[:2] == ("observation", "images") else ()
    for candidate in (key, dotted, spelled, camera, ("next", *spelled)):
        if candidate in known:
            return candidate
    if is_next_observation(spelled):
        raise ConfigError(f"Give offsets to '{key_name(spelled[1:])}'. Its twin under 'next' follows, one step later.")
    names = [key_name(column) for column in columns]
    raise ConfigError(f"There is no '{key_name(key)}' to take offsets of. {suggestion(key_name(key), names)}")
