"""Many short episodes as one recording, so that the rules see a few long columns in place of thousands of short ones.

Only episodes that come out the same either way are joined. With anything odd among them, they are read one by one.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from lerobot_rl.data.readers.rings import COUNTS
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import shape_of
from lerobot_rl.data.rules.keys import END_FLAGS, mapped
from lerobot_rl.data.rules.table import MARKERS

FEWEST, MOST = 32, 2048
"""The number of episodes that are worth joining, and the most that are joined at once."""

_LARGEST_EPISODE = 1 << 14  # values in a column
_LARGEST_FLOAT = np.finfo(np.float32).max
_SINGLE = (bool, int, float, str, np.generic, type(None))


def are_short(first: Mapping[str, Any]) -> bool:
    """Judging by one episode's columns."""
    return all(np.prod(shape_of(column)) <= _LARGEST_EPISODE for column in first.values())


def join(episodes: Mapping[str, Any], roles: Roles) -> tuple[dict[str, Any], np.ndarray] | None:
    """From each key's list of episodes, the joined columns and where each episode stops; or None."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        lengths = np.fromiter(map(len, roles.find(episodes, "action")), np.int64)
        if lengths.min() < 1 or lengths.max() < 2 or lengths.max() > _LARGEST_EPISODE:
            return None
        stops = np.cumsum(lengths)
        columns: dict[str, Any] = {}
        for name, entries in episodes.items():
            role, last = roles.of(name), (mapped(name, roles.options)[0] or ("",))[-1]
            if role == "dropped":
                columns[name] = None
                continue
            if last in MARKERS or role == "extra" or (column := _joined(entries, lengths)) is None:
                return None
            may_be_padded = last.lstrip("_") in COUNTS and not np.array_equal(column, lengths)
            if may_be_padded or not _is_plain(column, role, stops):
                return None
            columns[name] = column
        return columns, stops
    return None


def _joined(entries: Any, lengths: np.ndarray) -> Any:
    """With a row for each step, or for each observation, or for each episode."""
    kinds = set(map(type, entries))
    if all(issubclass(kind, _SINGLE) for kind in kinds):
        return list(entries) if len(kinds) == 1 else None
    spare = np.fromiter(map(len, entries), np.int64) - lengths
    if spare.any() and (spare != 1).any():
        return None
    if kinds == {np.ndarray} and len({entry.dtype for entry in entries}) > 1:
        return None
    column = np.concatenate(entries)
    return None if column.dtype.hasobject else column


def _is_plain(column: Any, role: str, stops: np.ndarray) -> bool:
    """Whether it neither ends an episode early, nor has a fault whose message must name the episode."""
    is_flag = role in (*END_FLAGS, "success", "intervention") or role.startswith(("info", "about", "nested"))
    if isinstance(column, list):
        return role.startswith("other") or role == "episode" or (is_flag and set(column) <= {0, 1})
    if role.startswith("other") or column.dtype.kind in "SU":
        return True
    if not (np.abs(column) <= _LARGEST_FLOAT).all() or (is_flag and not np.isin(column, (0, 1)).all()):
        return False
    if role.removeprefix("info ") in END_FLAGS:
        raised = (column.reshape(len(column), -1) != 0) != (role in ("mask", "countdown"))
        return len(column) == stops[-1] and np.count_nonzero(raised) == np.count_nonzero(raised[stops - 1])
    return True
