"""A table with a column for each dimension, whichever file held it, as the columns that the import's rules know.

A file is read whole. An empty cell in a column that is used is refused, except for the action and reward of a row that
holds only the first or the final observation, and a flag that is written only where it is set.
"""

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_rl.data.limits import MAX_COLUMNS, check_nesting
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers import arrow, cells, frame_paths
from lerobot_rl.data.readers.numbered import EPISODE_WORDS
from lerobot_rl.data.readers.row_order import is_clock, put_in_order
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.readers.vectors import Holds, Vector, check_which_state_came_first, find_vectors, in_numeric_order
from lerobot_rl.data.recording import Recording, Timing, flatten, naming
from lerobot_rl.data.rules.keys import mapped
from lerobot_rl.errors import DatasetError, import_extra, spelled
from lerobot_rl.spec.actions import part_order, part_path
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.observations import spell

_EPISODE_COLUMN = re.compile(rf"(?:{EPISODE_WORDS}|run|game)(_?(id|idx|index|no|nr|num|number|name))?")
# An index, or what a spreadsheet saves beyond the last column.
_UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
_NUMBER_TYPES = ("int", "uint", "float", "double", "halffloat", "bool", "decimal", "null")
_FLAGS = {"done", "terminal", "terminated", "truncated", "success", "intervention", "first"}
_NUMERIC = {"action", "reward", "mask", "countdown", *_FLAGS}


class Tables:
    """Joins the columns of a file's tables, and then tells the recordings that are found in it what was done."""

    def __init__(self, options: ImportOptions, folder: Path | None = None) -> None:
        """`folder` is where the pictures that cells name are looked for."""
        self._options = options
        self._folder = folder
        self.picture_folders: set[Path] = set()  # those in which some were found
        self.decimal_point = "."  # of numbers that are still text
        self._has_discrete_actions = False
        self._keys = dict(options.keys or {})
        self._labels: dict[str, list[str]] = {}
        self.roles = Roles(options)
        self.decisions: collections.Counter[str] = collections.Counter()

    @property
    def options(self) -> ImportOptions:
        """With `keys=` as it applies to the joined columns."""
        return dataclasses.replace(self._options, keys=self._keys)

    def described(self, recordings: list[Recording]) -> list[Recording]:
        """Those that were found in what `columns` returned, with their dimensions' names and what was done."""
        data_spec = DataSpec(names=self._labels) if self._labels else None
        for recording in recordings:
            recording.keys = self._keys
            recording.data_spec = data_spec
            if self.picture_folders:
                _with_frames(recording)
            if self._has_discrete_actions:
                _fill_discrete_actions(recording, Roles(self.options))
        if recordings:
            recordings[0].decisions = {**self.decisions, **recordings[0].decisions}
        return recordings

    def finds_action(self, names: Sequence[str]) -> bool:
        """Whether columns of these names would be a table of steps."""
        tops = {spell(key)[:1] for key in self._options.keys or ()}
        if any(self.roles.of(name) == "action" or spell(name)[:1] in tops for name in names):
            return True
        if self._options.action_from:
            return True
        try:
            vectors, keys = find_vectors(dict.fromkeys(names, Holds.NUMBER), self._options)
        except DatasetError:  # keys= is meant for another part of the file
            return False
        return any(vector.key in keys or self.roles.of(vector.key) == "action" for vector in vectors)

    def columns(
        self, names: Sequence[str], arrays: Sequence[Any], restarts: np.ndarray | None = None
    ) -> dict[str, Any]:
        """From pyarrow arrays of one length. `restarts` marks the rows at which a logger began again."""
        if len(names) > MAX_COLUMNS:
            raise DatasetError(f"it has {len(names):,} columns, over the limit of {MAX_COLUMNS:,}.")
        own = {name: array for name, array in zip(names, arrays, strict=True) if not _UNNAMED.fullmatch(name)}
        found = _without_structs(own, self.roles)
        unfilled = dict.fromkeys(name for name, array in found.items() if name not in own and _is_unfilled(array))
        found = {name: array for name, array in found.items() if name not in unfilled}
        contents = {name: _holds(array) if name in own else Holds.OTHER for name, array in found.items()}
        check_which_state_came_first(list(found), self._options)
        vectors, keys = find_vectors(contents, self._options)
        roles = self._roles(keys, found)
        used = [each for each in vectors if _is_used(roles.of(each.key)) or roles.stands_for_action(each.key)]
        needed = {name for name in found if _is_used(roles.of(name))}
        needed.update(member for vector in used for member in vector.members)
        _check_distinct(names, needed)

        length = len(arrays[0]) if arrays else 0
        rows = _without_notes([found[name] for name in needed], length)
        self.decisions["rows with no step in them, before or after the steps, left out"] += length - len(rows)
        found = {name: array[rows.start : rows.stop] for name, array in found.items()}
        joined = {member for vector in vectors for member in vector.members}
        columns: dict[str, Any] = {vector.key: None for vector in vectors}  # so that unused ones are listed once
        columns |= {vector.key: self._joined(vector, found) for vector in used}
        columns |= {name: self._column(name, array, roles) for name, array in found.items() if name not in joined}
        columns = flatten(columns | unfilled)
        if rows:
            restarts = np.zeros(length, bool) if restarts is None else restarts
            self.decisions.update(put_in_order(columns, roles, restarts[rows.start : rows.stop]))
        return columns

    def one_key(self, key: str, names: Sequence[str], arrays: Sequence[Any]) -> np.ndarray:
        """A table such as actions.csv: all its columns, but for an index, a clock and an episode's number."""
        found = dict(zip(names, arrays, strict=True))
        _check_distinct(names, set(names) - {""})
        others = [
            name for name in names if _UNNAMED.fullmatch(name) or is_clock(name) or self.roles.of(name) == "episode"
        ]
        members = [name for name in names if name not in others] or list(names)
        return self._joined(Vector(key, in_numeric_order(members)), found)

    def _roles(self, keys: dict[str, str | None], columns: dict[str, Any]) -> Roles:
        """Under `keys`, and with a column such as `trial` as the episode, unless there is another."""
        roles = Roles(dataclasses.replace(self._options, keys=keys))
        if roles.find(columns, "episode") is None:
            likely = [name for name in columns if _EPISODE_COLUMN.fullmatch(spelled(name))]
            likely = [name for name in likely if not mapped(name, roles.options)[1]]
            likely.sort(key=lambda name: (not spelled(name).startswith("ep"), spelled(name).startswith("run")))
            keys |= dict.fromkeys(likely[:1], "episode")
        self._keys = keys
        return Roles(dataclasses.replace(self._options, keys=keys))

    def _joined(self, vector: Vector, arrays: dict[str, Any]) -> np.ndarray:
        parts = [self._numbers(member, arrays[member]) for member in vector.members]
        labels = []
        for member, label, part in zip(vector.members, vector.labels(), parts, strict=True):
            if not isinstance(part, np.ndarray) or part.dtype.kind not in "biuf" or part.ndim > 2:
                raise DatasetError(f"'{member}' has no number or vector in each row, so it cannot join '{vector.key}'.")
            labels += [label] if part.ndim == 1 else [f"{label}_{place}" for place in range(part.shape[1])]
        if self._labels.setdefault(vector.key, labels) != labels:
            raise DatasetError(f"'{vector.key}' is made of {self._labels[vector.key]} in places, and of {labels}.")
        if len(labels) == 1:
            return parts[0]
        self.decisions[f"rows whose '{vector.key}' is joined from {_in_short(vector.members)}"] += len(parts[0])
        rows = [part.reshape(len(part), -1).T for part in parts]
        with np.errstate(over="ignore"):  # what is too large is refused later, as infinite
            return np.ascontiguousarray(np.concatenate(rows, dtype=np.float32, casting="unsafe").T)

    def _column(self, name: str, array: Any, roles: Roles) -> Any:
        role = roles.of(name).removeprefix("info ")
        if role == "dropped":
            return None
        if role == "episode":
            return _episode_ids(name, array)
        if not _is_used(role) and not _is_text(array) and not _is_number(array) and "string" in str(array.type):
            return arrow.column_of(name, array)
        if _is_text(array) and role not in _NUMERIC and not (_is_used(role) and _holds(array) is not Holds.WORDS):
            return self._paths_or_texts(name, _texts(array))
        if role == "action" and _holds(array) is Holds.WORDS:
            words = sorted(set(filter(None, _texts(array[:1000]))))
            raise DatasetError(
                f"'{name}' holds words ({', '.join(words):.100}), and only the env knows their numbers. Replace them "
                f"by those, as with a DataFrame's map, or leave it out with keys={{'{name}': None}}."
            )
        column = self._numbers(name, array)
        if role == "action" and array.null_count and str(array.type).startswith(("int", "uint")):
            self._has_discrete_actions = True
        is_float = isinstance(column, np.ndarray) and column.dtype.kind == "f"
        if role in _FLAGS and is_float and not (column == 0).any():  # a flag that is written only where it is set
            return np.nan_to_num(column)
        return column

    def _paths_or_texts(self, name: str, texts: list[str | None]) -> list[Any]:
        paths = frame_paths.located(name, texts, self._folder) if self._folder else None
        if paths is None:
            return texts
        self.picture_folders.update(paths[0].parents)
        return paths

    def _numbers(self, name: str, array: Any) -> Any:
        """An empty cell is NaN, and a date is the seconds since the first."""
        types = import_extra("pyarrow.types", "tables")
        array = _decoded(array)
        if _is_text(array):
            return cells.numbers(name, array, self.decimal_point)
        if types.is_timestamp(array.type) or types.is_duration(array.type):
            times = array.to_numpy(zero_copy_only=False)
            return (times - times[:1]) / np.timedelta64(1, "s")
        if _is_number(array) and (array.null_count or types.is_decimal(array.type)):
            return array.cast("float64", safe=False).to_numpy(zero_copy_only=False)
        if types.is_list(array.type) and _is_text(array.values) and cells.has_numbers(array.values):
            return cells.numbers(name, import_extra("pyarrow.compute", "tables").binary_join(array, ", "))
        if types.is_list(array.type) and _is_number(array.values) and array.values.null_count and not array.null_count:
            array = type(array).from_arrays(array.offsets, array.values.cast("float64", safe=False).fill_null(np.nan))
        return arrow.column_of(name, array)


def _without_structs(arrays: dict[str, Any], roles: Roles, depth: int = 0) -> dict[str, Any]:
    """By dotted key. A struct with `bytes` is an image, and an action's is a dict, whose order means nothing."""
    check_nesting(depth)
    flat: dict[str, Any] = {}
    for name, array in arrays.items():
        if str(array.type).startswith("struct") and array.type.get_field_index("bytes") < 0:
            fields = {f"{name}.{field.name}": part for field, part in zip(array.type, array.flatten(), strict=True)}
            if roles.of(name) == "action":
                fields = {key: fields[key] for key in sorted(fields, key=lambda key: part_order(part_path([key])))}
            flat |= _without_structs(fields, roles, depth + 1)
        else:
            flat[name] = array
    return flat


def _is_unfilled(array: Any) -> bool:
    """A logger may write a field for every sensor that a robot could have, with null or [] for those that it lacks."""
    return str(array.type) in ("null", "list<item: null>")


def _with_frames(recording: Recording) -> None:
    """In place of its columns of paths."""
    files: list[str] = []
    for name, column in recording.columns.items():
        if isinstance(column, list) and column and isinstance(column[0], Path):
            with naming(recording.source):
                recording.columns[name] = frame_paths.frames(name, column)
            files += map(str, column)
    recording.files = files


def _check_distinct(names: Sequence[str], needed: set[str]) -> None:
    for name, count in collections.Counter(names).items():
        if count > 1 and name in needed:
            raise DatasetError(f"{count} of its columns are named '{name}'. Give each a name of its own.")


def _without_notes(arrays: list[Any], length: int) -> range:
    """The rows from the first to the last that has a value in any of these arrays."""
    if not arrays or not all(array.null_count for array in arrays):
        return range(length)
    filled = np.flatnonzero(np.any([np.asarray(array.is_valid()) for array in arrays], axis=0))
    return range(filled[0], filled[-1] + 1) if len(filled) else range(length)


def _is_used(role: str) -> bool:
    return not role.startswith(("other", "dropped"))


def _is_text(array: Any) -> bool:
    kind = getattr(array.type, "value_type", None) if hasattr(array.type, "index_type") else array.type
    return str(kind) in ("string", "large_string", "string_view")


def _is_number(array: Any) -> bool:
    return str(array.type).startswith(_NUMBER_TYPES)


def _holds(array: Any) -> Holds:
    if not _is_text(array):
        is_list = hasattr(array.type, "value_type") and str(array.type.value_type).startswith(_NUMBER_TYPES)
        return Holds.NUMBER if _is_number(array) else Holds.LIST if is_list else Holds.OTHER
    sample = _decoded(array[:1000])
    if not cells.has_numbers(sample):
        return Holds.WORDS
    return Holds.LIST if cells.has_lists(sample) else Holds.NUMBER


def _decoded(array: Any) -> Any:
    """In one piece, and with categories spelled out."""
    if hasattr(array, "combine_chunks"):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array.dictionary_decode() if hasattr(array, "dictionary_decode") else array


def _texts(array: Any) -> list[str | None]:
    """Rows that say the same share one string."""
    coded = _decoded(array).dictionary_encode(null_encoding="encode")
    texts = [text and text.replace("\N{NO-BREAK SPACE}", " ").strip() for text in coded.dictionary.to_pylist()]
    return np.array(texts, object)[coded.indices.to_numpy()].tolist()


def _episode_ids(name: str, array: Any) -> Any:
    """Numbers, also for names. An empty cell repeats the one above, as under a spreadsheet's merged cell."""
    array = _decoded(array)
    if _is_text(array):
        array = import_extra("pyarrow.compute", "tables").utf8_trim_whitespace(array).dictionary_encode().indices
    if _is_number(array) and 0 < array.null_count < len(array):
        array = import_extra("pyarrow.compute", "tables").fill_null_forward(array)
    return arrow.column_of(name, array)


def _fill_discrete_actions(recording: Recording, roles: Roles) -> None:
    """Whole numbers have no NaN, by which the rules would know the reset's row, or that of a final observation."""
    name = next(name for name in recording.columns if roles.of(name) == "action")
    is_empty = np.isnan(recording.columns[name][:])
    if is_empty.ndim != 1:
        return
    firsts = np.arange(len(is_empty)) == 0
    if np.shape(ids := roles.find(recording.columns, "episode")) == firsts.shape:
        firsts[1:] |= np.diff(ids) != 0
    if np.shape(flags := roles.find(recording.columns, "first")) == firsts.shape:
        firsts |= flags == 1
    if np.array_equal(is_empty, firsts):
        recording.timing = Timing(1, 1, origin="each first row has no action")
    elif np.array_equal(is_empty, np.roll(firsts, -1)):
        recording.timing = Timing(final_row=True)
    elif is_empty.any():
        raise DatasetError(f"{recording.source}: '{name}' is empty in row {is_empty.argmax() + 1:,} of the data.")
    recording.columns[name] = np.nan_to_num(recording.columns[name][:]).astype(np.int64)


def _in_short(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:3], "…", *names[-2:]])
