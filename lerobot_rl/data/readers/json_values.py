"""JSON and JSON Lines as the dicts, lists and arrays that a pickle would hold, with tables of steps joined."""

import contextlib
import itertools
import json
import re
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.data.readers import arrow
from lerobot_rl.data.readers.tables import Tables
from lerobot_rl.data.recording import flatten, shape_of
from lerobot_rl.errors import DatasetError, import_extra
from lerobot_rl.spec.names import natural_order

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_SPACE = re.compile(r"\s*")
_SECOND_RECORD = re.compile(rb"\}[ \t\r]*\n\s*\{")
_KEY = re.compile(rb'"([^"]*)": ?')
_WINDOW = 1 << 12
_LONGEST_SHORT_LINE = 1 << 20


def parse(content: bytes, tables: Tables) -> tuple[str, Any]:
    """The kind of file, and its contents."""
    check_nesting(_depth(content))  # pyarrow would overflow its stack
    table = _records(content) if _SECOND_RECORD.search(content, 0, _LONGEST_SHORT_LINE) else None
    if table and _is_step(table.slice(len(table) // 2, 1).to_pylist()[0], tables):
        return "JSON Lines", tables.columns(table.column_names, table.columns)
    values = _values(content.decode())
    if len(values) == 1:
        return "JSON", _with_arrays(values[0], tables)
    return "JSON Lines", _with_arrays(values, tables)


def _depth(content: bytes) -> int:
    if b"\\" in content:
        content = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(content.translate(None, _NOT_STRUCTURE).replace(b'""', b""), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(2 * opens.view(np.int8) - 1, dtype=np.int32).max(initial=0))


def _records(content: bytes) -> Any:
    """As a table, unless they differ in kind or have a fault, which the slower parser then deals with."""
    if _has_changing_keys(content):
        return None
    library = import_extra("pyarrow", "tables")
    with contextlib.suppress(library.ArrowException):
        return import_extra("pyarrow.json", "tables").read_json(library.BufferReader(content))
    return None


def _has_changing_keys(content: bytes) -> bool:
    """Whether lines from all over it have many more keys than the first. pyarrow would fill a column for each."""
    starts = range(0, len(content), max(len(content) // 32, _WINDOW))
    keys = {key for start in starts for key in _KEY.findall(content, start, start + _WINDOW)}
    return len(keys) > 200 + content.count(b":", 0, content.find(b"\n"))


def _values(text: str) -> list[Any]:
    """One after another, on a line each or not."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    values = []
    position = _after_space(text, 0)
    try:
        while position < len(text):
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            position = _after_space(text, position)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20]
        cause = f"{error.msg} before {found!r}" if found.strip() else "it is cut off"
        raise DatasetError(
            f"it is not valid JSON at line {error.lineno:,}, column {error.colno:,}: {cause}."
        ) from error
    except ValueError as error:  # a whole number of thousands of digits
        raise DatasetError(f"it is not valid JSON ({error!s:.60}).") from error
    return values


def _after_space(text: str, position: int) -> int:
    return _SPACE.match(text, position).end()  # type: ignore[union-attr]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        names = [name for name, _ in pairs]
        repeated = next(name for name, first in zip(names, [*entries, None], strict=False) if name != first)
        raise DatasetError(f"one of its objects has the key '{repeated}' twice.")
    return entries


def _with_arrays(value: Any, tables: Tables) -> Any:
    value = _unindexed(value)
    if isinstance(value, list) and value and all(type(item) is dict for item in value) and _is_step(value[0], tables):
        names = dict.fromkeys(itertools.chain.from_iterable(value))
        if len(names) > max(map(len, value)) + 1000:
            raise DatasetError(f"its steps have {len(names):,} different keys, over 1,000 more than any one has.")
        columns = {name: [step.get(name) for step in value] for name in names}
        return _table(columns, tables) or value
    if isinstance(value, list):
        return [_with_arrays(item, tables) for item in value] if _holds_dicts(value) else _array(value)
    if not isinstance(value, dict):
        return value
    if _is_split_frame(value.get("columns"), value.get("data")):
        return _with_arrays([dict(zip(map(str, value["columns"]), row, strict=True)) for row in value["data"]], tables)
    entries = {name: _unindexed(item) for name, item in value.items()}
    columns = {name: item for name, item in entries.items() if isinstance(item, list)}
    is_flat = not any(isinstance(item, dict) and _has_lists(item) for item in entries.values())
    if is_flat and len(set(map(len, columns.values()))) == 1 and (table := _table(columns, tables)):
        return {name: item for name, item in entries.items() if name not in columns} | table
    return {name: _with_arrays(item, tables) for name, item in entries.items()}


def _unindexed(value: Any) -> Any:
    """A dict by the numbers of its rows or episodes, as pandas writes one, is a list."""
    if isinstance(value, dict) and len(value) > 1 and all(map(str.isdecimal, value)):
        return [value[number] for number in sorted(value, key=natural_order)]
    return value


def _is_split_frame(names: Any, rows: Any) -> bool:
    """As pandas writes with `orient="split"`."""
    are_lists = isinstance(names, list) and isinstance(rows, list)
    return are_lists and all(isinstance(row, list) and len(row) == len(names) for row in rows)


def _holds_dicts(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict)


def _has_dicts(items: Any) -> bool:
    """In its first or its last item."""
    return isinstance(items, list) and any(map(_holds_dicts, items[:1] + items[-1:]))


def _has_lists(entries: dict[str, Any]) -> bool:
    return any(isinstance(item, list) for item in flatten(entries).values())


def _is_step(record: dict[str, Any], tables: Tables) -> bool:
    """Whether records like this one are the rows of a table, rather than episodes with tables of their own."""
    if any(isinstance(item, list) and _holds_dicts(item) for item in record.values()):
        return False
    entries = flatten(record)
    action = tables.roles.find(entries, "action")
    if action is None:
        return not tables.finds_action([name for name, item in entries.items() if isinstance(item, list)])
    return len(shape_of(action)) < 2 and not shape_of(tables.roles.find(entries, "reward"))


def _table(columns: dict[str, list[Any]], tables: Tables) -> dict[str, Any] | None:
    """None unless they hold steps, and each list has items of one kind."""
    if not tables.finds_action(list(columns)):
        return None
    arrays = list(map(_arrow_array, columns.values()))
    if any(array is None for array in arrays):
        mixed = {name: items for (name, items), array in zip(columns.items(), arrays, strict=True) if array is None}
        if any(_has_dicts(items) for items in mixed.values()):
            return None
        arrays = [
            _as_texts(columns[name]) if array is None else array for name, array in zip(columns, arrays, strict=True)
        ]
    return tables.columns(list(columns), arrays)


def _arrow_array(items: list[Any]) -> Any:
    """None if the items differ in kind."""
    if _has_dicts(items) and any(map(_has_dicts, flatten(items).values())):  # which also limits their keys
        return None
    library = import_extra("pyarrow", "tables")
    with contextlib.suppress(library.ArrowException, OverflowError, UnicodeError):
        return library.array(items)
    return None


def _as_texts(items: list[Any]) -> Any:
    """Such as numbers among which some are in quotes, or true beside 0. They are then read as a CSV's cells are."""
    return _arrow_array([item if item is None else json.dumps(item).replace('"', "") for item in items])


def _array(items: list[Any]) -> Any:
    array = _arrow_array(items) if len(items) > 1 else None
    column = None if array is None else arrow.column_of("", array)
    return column if isinstance(column, np.ndarray) else items
