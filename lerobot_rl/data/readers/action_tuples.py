"""Tuple actions in pickles, JSON and memory, told from the tuples that hold steps or episodes."""

import math
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import flatten, is_mapping, shape_of
from lerobot_rl.data.rules.keys import END_FLAGS

_MOST_PARTS = 64


def with_numbered_parts(entries: Any, roles: Roles) -> Any:
    """A step, an episode or many, with each Tuple action as a dict by position. Anything else is as it was."""
    if not isinstance(entries, dict):
        return entries
    names = [name for name in entries if roles.of(str(name)) == "action" and _may_have_parts(entries[name])]
    if not names:
        return entries
    others = flatten({name: value for name, value in entries.items() if name not in names})
    beside = roles.find(others, "reward", *END_FLAGS, "now", "loose now")
    is_vector = roles.find(others, "reward", *END_FLAGS) is None
    return entries | {name: _numbered(entries[name], beside, is_vector) for name in names}


def _may_have_parts(value: Any, depth: int = 0) -> bool:
    """By first elements, so that it is quickly false for a list of arrays or numbers."""
    check_nesting(depth)
    if is_mapping(value):
        return any(_may_have_parts(part, depth + 1) for part in value.values())
    if not isinstance(value, list | tuple) or not value:
        return False
    return _could_be_parts(value) or _may_have_parts(value[0], depth + 1)


def _could_be_parts(value: list[Any] | tuple[Any, ...]) -> bool:
    """A tuple of single numbers is a vector already, and so is any list that an array could hold."""
    if len(value) > _MOST_PARTS:
        return False
    if isinstance(value, list):
        kinds = {(is_mapping(part), shape_of(part)) for part in value}
        return len(kinds) > 1 and any(is_dict or math.prod(shape) > 1 for is_dict, shape in kinds)
    return any(is_mapping(part) or shape_of(part) for part in value)


def _numbered(value: Any, beside: Any, is_vector: bool, depth: int = 0) -> Any:
    """`beside` is the reward or a flag of the same steps; or else, with `is_vector`, their observation."""
    check_nesting(depth)
    if is_mapping(value):
        return {name: _numbered(part, beside, is_vector, depth + 1) for name, part in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if _could_be_parts(value) and _are_parts(value, shape_of(beside), is_vector):
        return {place: _numbered(part, beside, is_vector, depth + 1) for place, part in enumerate(value)}
    has_rows = isinstance(beside, list | tuple | np.ndarray) and shape_of(beside)[:1] >= (len(value),)
    if not (value and has_rows and _may_have_parts(value[0])):
        return value
    return [_numbered(row, own, is_vector, depth + 1) for row, own in zip(value, beside, strict=False)]


def _are_parts(value: list[Any] | tuple[Any, ...], beside: tuple[int, ...], is_vector: bool) -> bool:
    """Or else they are steps or episodes, as many as there are `beside` them."""
    if not beside:
        return True
    counts = (beside[0], beside[0] - 1)
    are_unlike = len({(is_mapping(part), len(shape_of(part)), shape_of(part)[1:]) for part in value}) > 1
    if isinstance(value, list):
        return is_vector and len(beside) == 1 and are_unlike
    if len(value) in counts:
        return are_unlike
    columns = [shape_of(part) for part in value if not (is_mapping(part) or isinstance(part, tuple))]
    return is_vector or all(shape and shape[0] in counts for shape in columns)
