"""The numbers in a Gymnasium `info`, which may be nested and may change from step to step, as fixed fields."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lerobot_rl.episode import Columns, Field, Key, Schema

SUCCESS_NAMES = ("success", "is_success", "succeed", "next.success")  # the last is gym-hil's success key


def info_fields(*infos: Mapping[Any, Any]) -> Schema:
    """A field under "info" for each number, array or list of numbers in any of `infos`, at any depth."""
    fields = {}
    for info in infos:
        for key, value in _leaves(info, ("info",)):
            if (array := _numbers(value)) is not None:
                # An entry that is 0 now may be 0.5 later. Only an array's own dtype is a promise.
                typed = isinstance(value, np.ndarray) and array.ndim and array.dtype.kind != "f"
                dtype = array.dtype if typed or array.dtype.kind == "b" else np.dtype(np.float32)
                fields[key] = Field(array.shape, dtype)
    branches = {key[:depth] for key in fields for depth in range(len(key))}
    return {key: field for key, field in fields.items() if key not in branches}


def info_columns(info: Mapping[Any, Any], fields: Schema) -> Columns:
    """A new array for each of `fields`. It is zero where the entry is missing or has another shape."""
    values = dict(_leaves(info, ("info",))) if fields else {}
    columns = {}
    for key, field in fields.items():
        array = _numbers(values.get(key))
        fits = array is not None and array.shape == field.shape
        columns[key] = np.array(array, field.dtype, order="C") if fits else np.zeros(*field)
    return columns


def reports_success(info: Mapping[Any, Any]) -> bool:
    """Whether `info` says so under one of `SUCCESS_NAMES`. An array of goals succeeds when all of them do."""
    arrays = (_numbers(info[name]) for name in SUCCESS_NAMES if name in info)
    return any(array is not None and array.all() for array in arrays)


def _leaves(info: Mapping[Any, Any], path: Key) -> Iterator[tuple[Key, Any]]:
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, str(name)))
        else:
            yield (*path, str(name)), value


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # a ragged list, or a tensor that NumPy cannot read
        return None
    return array if array.dtype.kind in "biuf" and array.size else None
