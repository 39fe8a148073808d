"""Steps or columns that are plain tuples: which position holds what, where the values themselves show it."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import flatten, is_mapping, plain, shape_of
from lerobot_rl.errors import DatasetError

SAMPLE = 2000
"""The number of steps that the fields are told apart by."""

_MOST_FIELDS = 16


def is_step(value: Any) -> bool:
    """Whether a value is a tuple such as `(observation, action, reward)`."""
    if not isinstance(value := plain(value), list) or not 2 <= len(value) <= _MOST_FIELDS or are_columns(value):
        return False
    return any(isinstance(field, np.ndarray | numbers.Number | np.bool_) for field in value)


def are_columns(fields: list[Any]) -> bool:
    """Whether these are such as `(observations, actions, rewards)`, each with a row for each step."""
    if not 2 <= len(fields) <= _MOST_FIELDS:
        return False
    columns = [plain(field) for field in fields if not is_mapping(field)]
    lengths = {shape[0] if (shape := shape_of(column)) else 0 for column in columns}
    if not columns or min(lengths) < 2 or max(lengths) - min(lengths) > 1:
        return False
    alike = all(isinstance(c, np.ndarray) or len({shape_of(row) for row in c[:_MOST_FIELDS]}) == 1 for c in columns)
    firsts = [plain(column[0]) for column in columns]
    has_numbers = any(not isinstance(first, list) and not is_mapping(first) for first in firsts)
    return alike and has_numbers and any(is_mapping(first) or shape_of(first) for first in firsts)


def are_one_step_episodes(items: list[Any]) -> bool:
    """Whether these are such as `([observation], [action])`."""
    fields = plain(items[0]) if items else None
    if not isinstance(fields, list) or len(fields) < 2:
        return False
    return all(isinstance(field, list) and len(field) == 1 and not is_mapping(field[0]) for field in fields)


def as_columns(steps: list[Any]) -> list[list[Any]]:
    rows = list(map(plain, steps))
    for number, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != len(rows[0]):
            raise DatasetError(f"step {number} is not a tuple of {len(rows[0])} values, as the first is.")
    return [list(column) for column in zip(*rows, strict=True)]


def named(columns: list[Any], names: list[str], roles: Roles) -> dict[str, Any]:
    """By dotted key. A next observation of None marks a terminal, as in PyTorch's tutorial."""
    if len(columns) != len(names):
        raise DatasetError(f"it has tuples of {len(names)} values and of {len(columns)}.")
    fields = dict(zip(names, map(plain, columns), strict=True))
    later = next((name for name in names if roles.of(name) in ("next", "loose next")), "")
    seen = roles.find(fields, "now", "loose now")
    if isinstance(fields.get(later), list) and isinstance(seen, list) and any(row is None for row in fields[later]):
        if roles.find(fields, "done", "terminal", "terminated") is None:
            fields["terminated"] = [row is None for row in fields[later]]
        fields[later] = [own if row is None else row for own, row in zip(seen, fields[later], strict=False)]
    return flatten(fields)


def field_names(columns: list[Any], roles: Roles) -> list[str]:
    """A name for each position. Those that `keys=` names keep their number, and the others must be told apart."""
    names = [str(position) for position in range(len(columns))]
    if any(roles.of(source) == "action" for source in roles.options.keys or ()):
        return names
    unnamed = {place: _Field(column) for place, column in enumerate(columns) if roles.of(names[place]) == "other now"}
    if (found := _tell_apart(unnamed)) is None:
        shapes = ", ".join(f"{place}: {field}" for place, field in unnamed.items())
        raise DatasetError(
            f"it holds tuples or lists of unnamed values ({shapes}) that cannot be told apart. Name them by position, "
            "as in keys={0: 'observation', 1: 'action', 2: 'reward', 3: 'next_observation', 4: 'done'}."
        )
    return [found.get(place, name) for place, name in enumerate(names)]


class _Field:
    """A sample of one position's values."""

    def __init__(self, column: Any) -> None:
        column = plain(column)
        if is_mapping(column):  # a dict of arrays
            parts = {name: part for name, part in flatten(column).items() if shape_of(part)}
            self.rows = [dict(zip(parts, row, strict=True)) for row in zip(*(p[:SAMPLE] for p in parts.values()))]  # noqa: B905
        else:
            self.rows = list(column[:SAMPLE])
        first = next((row for row in self.rows if row is not None), None)
        self.is_dict, self.shape = is_mapping(first), shape_of(first)
        self.scalars = None  # its values, if each is one number
        if not self.is_dict and all(np.prod(shape_of(row)) == 1 for row in self.rows):
            scalars = np.array([np.asarray(row).reshape(-1)[0] for row in self.rows])
            self.scalars = scalars if scalars.dtype.kind in "biuf" else None

    def __str__(self) -> str:
        if self.scalars is not None:
            return str(self.scalars.dtype)
        return "a dict" if self.is_dict else f"shape {list(self.shape)}"

    @property
    def kind(self) -> str:
        """NumPy's letter for a single number, and otherwise nothing."""
        return "" if self.scalars is None else self.scalars.dtype.kind.replace("u", "i")

    def leads_to(self, other: "_Field") -> np.ndarray:
        """For each step but the last, whether this value is the other's at the step after."""
        if (self.is_dict, self.shape) != (other.is_dict, other.shape):
            return np.zeros(max(len(self.rows) - 1, 0), bool)
        return np.array([_equal(a, b) for a, b in zip(self.rows[:-1], other.rows[1:], strict=False)], bool)

    def varies(self) -> bool:
        return not self.leads_to(self).all()


def _tell_apart(fields: dict[int, _Field]) -> dict[int, str] | None:
    """The observations are the pair that chains from step to step. The others follow from their types."""
    chains = list(_chains(fields))
    if not chains:
        return None
    # Flags and sparse rewards, being mostly zero, chain too, but less well than the observations or as scalars.
    chains.sort(key=lambda chain: (fields[chain[0]].scalars is None, chain[2].mean()), reverse=True)
    now, later, chained = chains[0]
    names = {now: "observation", later: "next_observation"}
    rest = {place: field for place, field in fields.items() if place not in names}
    flags = [place for place, field in rest.items() if field.kind == "b"]
    infos = [place for place, field in rest.items() if field.is_dict]
    values = [place for place in rest if place not in flags and place not in infos]
    if len(values) == 3 and not flags and (flag := _numeric_flag({place: rest[place] for place in values}, chained)):
        names[flag[0]] = flag[1]
        values.remove(flag[0])
    if len(flags) > 2 or len(infos) > 1 or (roles := _action_and_reward([rest[place] for place in values])) is None:
        return None
    names |= dict(zip(values, roles, strict=True)) | dict.fromkeys(infos, "info")
    return names | dict(zip(flags, ["terminated", "truncated"] if len(flags) == 2 else ["done"], strict=False))


def _chains(fields: dict[int, _Field]) -> Iterator[tuple[int, int, np.ndarray]]:
    for (now, first), (later, second) in itertools.permutations(fields.items(), 2):
        if first.kind != "b" and first.kind == second.kind and first.varies():
            chained = second.leads_to(first)
            if len(chained) and chained.mean() > 1 / 3 and not all(map(_equal, first.rows, second.rows)):
                yield now, later, chained


def _numeric_flag(fields: dict[int, _Field], chained: np.ndarray) -> tuple[int, str] | None:
    """A number that is raised, or as a mask lowered, only where the observations jump; the one that most often is."""
    candidates = []
    for place, field in fields.items():
        if field.scalars is not None and np.isin(field.scalars, (0, 1)).all():
            for name, raised in (("done", field.scalars == 1), ("mask", field.scalars == 0)):
                if not (raised[: len(chained)] & chained).any():
                    candidates.append((np.count_nonzero(raised), place, name))
    return max(candidates)[1:] if candidates else None


def _action_and_reward(fields: list[_Field]) -> list[str] | None:
    if len(fields) == 1:
        return ["action"] if fields[0].kind != "f" or fields[0].shape else None
    if len(fields) != 2 or not (fields[0].kind or fields[1].kind):
        return None
    first, second = ((not field.kind, len(field.shape)) for field in fields)
    if first != second:  # an action is a vector, and a reward a bare number
        return ["action", "reward"] if first > second else ["reward", "action"]
    return ["action", "reward"] if (fields[0].kind, fields[1].kind) == ("i", "f") else None


def _equal(first: Any, second: Any) -> bool:
    if is_mapping(first) and is_mapping(second):
        return first.keys() == second.keys() and all(_equal(first[key], second[key]) for key in first)
    try:
        return first is second or np.array_equal(first, second)
    except (TypeError, ValueError):
        return False
