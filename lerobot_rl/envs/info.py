"""The numbers in a Gymnasium `info`, which may be nested and may change from step to step, as fixed fields."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lerobot_rl.spec.episode import Columns, Field, Key, Schema

SUCCESS_NAMES = ("success", "is_success", "succeed", "next.success")  # the last is gym-hil's success key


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


def info_columns(info: Mapping[Any, Any], fields: Schema) -> Columns:
    """A new array for each of `fields`. It is zero where the entry is missing or has another shape."""
    values = dict(_leaves(info, ("info",))) if fields else {}
    columns = {}
    for key, field in fields.items():
        array = numbers_in(values.get(key))
        fits = array is not None and array.shape == field.shape
        columns[key] = np.array(array, field.dtype, order="C") if fits else np.zeros(*field)
    return columns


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
