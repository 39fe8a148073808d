"""Columns that mark episodes in some files and mean something else in others, so that their values must decide."""

from typing import Any

import numpy as np

from lerobot_rl.data.recording import is_text, shape_of
from lerobot_rl.errors import DatasetError

FIRST, MIDDLE, LAST = range(3)
"""dm_env's step types."""

_STEP_TYPES = {"FIRST": FIRST, "MID": MIDDLE, "LAST": LAST}


def numbers(column: Any, length: int, *, allow_nan: bool = False) -> np.ndarray | None:
    """The column as `[length]`, if it holds just so many finite numbers."""
    if shape_of(column) not in ((length,), (length, 1)):
        return None
    try:
        values = np.asarray(column[:], np.float64).reshape(length)
    except (TypeError, ValueError, OverflowError):
        return None
    return values if allow_nan or np.isfinite(values).all() else None


def step_types(column: Any, length: int) -> np.ndarray | None:
    """If a first step follows each last one. Other files have a phase of the task under this name."""
    if is_text(column) and shape_of(column) == (length,):
        words = (str(word).rpartition(".")[2].upper() for word in column[:])
        column = [_STEP_TYPES.get(word, -1) for word in words]
    types = numbers(column, length)
    if types is None or not np.isin(types, (FIRST, MIDDLE, LAST)).all():
        return None
    after_last, after_first = types[1:][types[:-1] == LAST], types[1:][types[:-1] == FIRST]
    return types if (after_last == FIRST).all() and (after_first != FIRST).all() else None


def counter_starts(column: Any, length: int) -> np.ndarray | None:
    """The rows at which a step counter is 0. A ROS frame name, or a camera's count that repeats, is no such counter."""
    counter = numbers(column, length)
    if counter is None or not counter.any() or not ((np.diff(counter) > 0) | (counter[1:] == 0)).all():
        return None
    return counter == 0


def end_flags(column: Any, length: int) -> np.ndarray | None:
    flags = numbers(column, length)
    return flags if flags is not None and np.isin(flags, (0, 1)).all() else None


def episode_ends(name: str, column: Any, length: int) -> np.ndarray:
    """From Diffusion Policy's list of where each episode stops."""
    stops = numbers(column, (shape_of(column) or (0,))[0])
    if stops is None or not len(stops) or stops[-1] != length or (np.diff(stops, prepend=0) < 0).any():
        raise DatasetError(
            f"'{name}' should rise to the number of steps, {length}, or be a flag for each step. "
            f"keys={{'{name}': None}} leaves it out."
        )
    return np.unique(stops[stops >= 1]).astype(np.int64)


def stops_from_lengths(column: Any, length: int) -> np.ndarray | None:
    """If the column lists the lengths of episodes that make up just so many steps."""
    lengths = numbers(column, (shape_of(column) or (0,))[0])
    if lengths is None or lengths.sum() != length or (lengths < 1).any():
        return None
    return np.cumsum(lengths).astype(np.int64)


def stops_from_splits(column: Any, length: int, observations: int) -> np.ndarray | None:
    """From imitation's `indices`, where each later episode starts. Its spare observations, one each, confirm that."""
    splits = numbers(column, observations - length - 1) if observations > length else None
    if splits is None or (np.diff(splits, prepend=0, append=length) < 1).any():
        return None
    return np.append(splits, length).astype(np.int64)
