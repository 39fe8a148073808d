"""Columns of text that stand for numbers: padded, as True and False, or as a list in each cell."""

import contextlib
import json
import math
import re
from typing import Any

import numpy as np

from lerobot_rl.data.readers.frame_paths import PICTURE_PATH
from lerobot_rl.errors import DatasetError, import_extra

_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_NUMBER = r"(?i)^\s*([^\pL]*\pN|(true|false|nan|-?inf)\s*$)"  # or what was meant for one, such as 1,200.5 or (3)
_LIST = r"(?s)^\s*([\w.]*[\[(].*\d|[-+.\deE]+((\s|;|,\s)\s*[-+.\deE]+)+\s*$)"
_NO_LIST = r"\([\d.,]+\)|[-+]?[1-9]\d{0,2}(\s\d{3})+([.,]\d+)?"  # an accountant's minus, and grouped thousands
# What Python prints around the numbers of an array or a tensor.
_WRAPPING = r"\b(dtype|device|grad_fn|requires_grad)=[^,)]+|[A-Za-z_][\w.]*\(|\{\}"
_SEPARATORS = r"[\s,;()\[\]]+"


def has_numbers(column: Any) -> bool:
    """Whether it is a column of numbers or lists, perhaps with faults in it, rather than one of words."""
    compute = import_extra("pyarrow.compute", "tables")
    cells = column[:1000].drop_null()
    if len(cells) and PICTURE_PATH.search(cells[0].as_py()):  # whose name may begin with its number
        return False
    matches = compute.match_substring_regex(cells, f"({_NUMBER})|({_LIST})")
    return 2 * (compute.sum(matches).as_py() or 0) >= len(cells) > 0


def has_lists(column: Any) -> bool:
    """Judging by its first cell."""
    filled = column.drop_null()
    first = filled[0].as_py().strip() if len(filled) else ""
    return bool(re.search(_LIST, first)) and not re.fullmatch(_NO_LIST, first)


def numbers(name: str, column: Any, decimal_point: str = ".") -> np.ndarray:
    """`[rows]`, or `[rows, …]` for lists. An empty cell is NaN. `column` is a pyarrow array of strings."""
    compute = import_extra("pyarrow.compute", "tables")
    cells = compute.utf8_trim_whitespace(column)
    cells = compute.if_else(compute.equal(cells, ""), None, cells)
    filled = cells.drop_null()
    rows = np.flatnonzero(cells.is_valid().to_numpy(zero_copy_only=False))
    values = _lists(name, filled, rows) if has_lists(filled) else _scalars(name, filled, rows, decimal_point)
    if len(rows) == len(cells):
        return values
    with_gaps = np.full((len(cells), *values.shape[1:]), np.nan)
    with_gaps[rows] = values
    return with_gaps


def _scalars(name: str, cells: Any, rows: np.ndarray, decimal_point: str) -> np.ndarray:
    compute = import_extra("pyarrow.compute", "tables")
    texts = compute.replace_substring(compute.utf8_lower(cells), "−", "-")
    for word, number in _WORDS.items():
        texts = compute.if_else(compute.equal(texts, word), number, texts)
    if decimal_point == ",":  # a point then groups thousands, or is a slip, and so must not parse
        texts = compute.replace_substring(compute.replace_substring(texts, ".", "?"), ",", ".")
    values = _parsed(texts)
    if values is None:
        raise _refusal(name, cells, rows, _first_fault(texts), "which is not a number")
    return values


def _lists(name: str, cells: Any, rows: np.ndarray) -> np.ndarray:
    compute = import_extra("pyarrow.compute", "tables")
    items = compute.split_pattern(compute.utf8_trim(cells, "[]()"), ",")
    values = _parsed(compute.ascii_trim_whitespace(items.flatten()))
    if values is None:  # not the plain lists that are quick to split
        bare = compute.replace_substring_regex(cells, _WRAPPING, " ")
        bare = compute.ascii_trim_whitespace(compute.replace_substring_regex(bare, _SEPARATORS, " "))
        items = compute.split_pattern(bare, " ")
        values = _parsed(items.flatten())
    lengths = compute.list_value_length(items).to_numpy()
    if values is None:
        fault = int(np.cumsum(lengths).searchsorted(_first_fault(items.flatten()), "right"))
        is_abridged = "..." in cells[fault].as_py()
        cause = "which was abridged when it was printed" if is_abridged else "which is not a list of numbers"
        raise _refusal(name, cells, rows, fault, cause)
    if (lengths != lengths[0]).any():
        fault = int((lengths != lengths[0]).argmax())
        raise _refusal(name, cells, rows, fault, f"which has {lengths[fault]} numbers, not {lengths[0]}")
    return values.reshape(len(cells), *_shape(cells[0].as_py(), int(lengths[0])))


def _shape(cell: str, size: int) -> tuple[int, ...]:
    """Of a list that may be nested."""
    skeleton = re.sub(r"[^\[\]\s,;()]+", "0", re.sub(_WRAPPING, " ", cell))
    skeleton = re.sub(r"(?<=[0\]])[\s,;()]+(?=[0\[])", ",", skeleton).strip("(), ")
    with contextlib.suppress(ValueError, RecursionError):
        shape = np.shape(json.loads(skeleton))
        if math.prod(shape) == size:
            return shape
    return (size,)


def _parsed(texts: Any) -> np.ndarray | None:
    """Whole numbers stay whole."""
    for dtype in ("int64", "float64"):
        with contextlib.suppress(ValueError):
            texts[:100].cast(dtype)  # a cast goes on to the end after a fault, and slowly
            return texts.cast(dtype).to_numpy()
    return None


def _first_fault(texts: Any) -> int:
    low = 0
    high = len(texts)
    while high - low > 1:
        middle = (low + high) // 2
        if _parsed(texts[low:middle]) is None:
            high = middle
        else:
            low = middle
    return low


def _refusal(name: str, cells: Any, rows: np.ndarray, fault: int, cause: str) -> DatasetError:
    return DatasetError(
        f"'{name}' is {cells[fault].as_py()[:60]!r} in row {rows[fault] + 1:,} of the data, {cause}. "
        f"Correct it, or leave the column out with keys={{'{name}': None}}."
    )
