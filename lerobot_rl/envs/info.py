"""The numbers in a Gymnasium `info`, which may be nested and may change from step to step, as fixed fields."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lerobot_rl.spec.episode import Columns, Field, Key, Schema

SUCCESS_NAMES = ("success", "is_success", "succeed", "next.success")  # the last is gym-hil's success key
_SCALAR = Field((), np.dtype(np.float32))


def info_fields(*infos: Mapping[Any, Any]) -> Schema:
    """A field under "info" for each number, array or list of numbers in any of `infos`, at any depth."""
    fields = {}
    for info in infos:
        for key, value in _leaves(info, ("info",)):
            if (array := numbers_in(value)) is not None:
                # An entry that is 0 now may be 0.5 later. Only an array's own dtype is a promise.
                typed = isinstance(value, np.ndarray) and array.ndim and array.dtype.kind != "f"
                dtype = array.dtype if typed or array.dtype.kind == "b" else np.dtype(np.float32)
                fields[key] = Field(array.shape, dtype)
    branches = {key[:depth] for key in fields for depth in range(len(key))}
    return {key: field for key, field in fields.items() if key not in branches}


class InfoReader:
    """Makes a new `[envs, ...]` array for each of `fields`. It is zero where an entry is missing or misshapen."""

    def __init__(self, fields: Schema) -> None:
        self.fields = fields
        self._scalars = [key for key, field in fields.items() if len(key) == 2 and field == _SCALAR]
        self._names = [name for _, name in self._scalars]
        self._others = [key for key in fields if key not in self._scalars]

    def __call__(self, infos: Sequence[Mapping[Any, Any]]) -> Columns:
        columns: Columns = {}
        rest = self._others
        if self._scalars:  # most entries are such, and one conversion does for them all
            try:
                table = np.array([float(info.get(name, 0)) for name in self._names for info in infos], np.float32)
                table = table.reshape(len(self._names), len(infos))
                columns = {key: table[row] for row, key in enumerate(self._scalars)}
            except (TypeError, ValueError, RuntimeError):  # some entry is no single number now
                rest = list(self.fields)
        for key in rest:
            columns[key] = _column([_entry(info, key) for info in infos], self.fields[key])
        return columns


def _entry(info: Any, key: Key) -> Any:
    for name in key[1:]:
        if not isinstance(info, Mapping):
            return None
        info = info[name] if name in info else next((info[each] for each in info if str(each) == name), None)
    return info


def _column(values: list[Any], field: Field) -> np.ndarray:
    whole = numbers_in(values)
    if whole is not None and whole.shape[1:] == field.shape:
        return whole.astype(field.dtype, copy=False)
    column = np.zeros((len(values), *field.shape), field.dtype)
    for row, array in enumerate(map(numbers_in, values)):
        if array is not None and array.shape == field.shape:
            column[row] = array
    return column


def with_plain_keys(info: Mapping[Any, Any]) -> dict[Any, Any]:
    """LeRobot's keys are members of an enum, whose values are the usual names."""
    return {_name_of(key) if isinstance(key, enum.Enum) else key: value for key, value in info.items()}


def succeeded(info: Mapping[Any, Any]) -> bool:
    """Whether `info` says so under one of `SUCCESS_NAMES`."""
    return any(is_set(info[name]) for name in SUCCESS_NAMES if name in info)


def tells_success(info: Mapping[Any, Any]) -> bool:
    """Whether `info` says either way."""
    return any(name in info for name in SUCCESS_NAMES)


def is_set(flag: Any) -> bool:
    """An array, such as one of goals, counts when all of it is true."""
    array = None if flag is None else numbers_in(flag)
    return array is not None and bool(array.all())


def _name_of(member: enum.Enum) -> str:
    return member.value if isinstance(member.value, str) else member.name.lower()


def _leaves(info: Mapping[Any, Any], path: Key) -> Iterator[tuple[Key, Any]]:
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, str(name)))
        else:
            yield (*path, str(name)), value


def numbers_in(value: Any) -> np.ndarray | None:
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # a ragged list, or a dtype that NumPy lacks
        return None
    return array if array.dtype.kind in "biuf" and array.size else None
