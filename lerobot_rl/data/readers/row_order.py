"""What a table's episode, step and time columns say of the order of its rows, and of where a log starts again."""

import re
from typing import Any

import numpy as np

from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.rules.keys import mapped
from lerobot_rl.errors import DatasetError, spelled

_ENV = re.compile(r"env(_?(id|ids|idx|index))?")
_COUNTER = re.compile(r"(episode_|ep_)?(step|time_?step|frame)(_?(index|idx|id|num|number))?")
_TIME = re.compile(r"t|(time|time_?stamp|stamp|sim_time|elapsed|elapsed_time)(_?[\[(]?(s|sec|seconds|ms|us|ns)[\])]?)?")


def put_in_order(columns: dict[str, Any], roles: Roles, restarts: np.ndarray) -> dict[str, int]:
    """Sorts `columns` if need be, and adds `is_first` where a clock starts again, or `restarts` says that a log does.

    Returns what was done, for the report.
    """
    paths = {name: mapped(name, roles.options)[0] for name in columns}
    scalars = {name: ".".join(paths[name]) for name, column in columns.items() if _is_number_per_row(column)}
    envs = next((columns[name] for name, path in scalars.items() if _ENV.fullmatch(path)), None)
    decisions = {}
    if envs is not None and np.diff(envs).any():
        by_env = np.argsort(envs, kind="stable")
        _reorder(columns, by_env)
        restarts = restarts[by_env] | np.append(False, np.diff(envs[by_env]) != 0)
        decisions["envs kept apart"] = len(np.unique(envs))
    counter = next((name for name, path in scalars.items() if _COUNTER.fullmatch(path)), None)
    clock = counter or next((name for name, path in scalars.items() if _TIME.fullmatch(path)), None)
    ids = roles.find({name: columns[name] for name in scalars}, "episode")
    episodes = np.zeros(len(restarts)) if ids is None else ids

    order = None if restarts.any() else _sorting(episodes, columns[clock] if clock else None)
    if order is not None:
        _reorder(columns, order)
        return {"rows put in the order of their episodes and steps": len(order)}
    changes = np.append(True, np.diff(episodes) != 0)
    if clock:
        restarts = restarts | _restarts(clock, columns[clock], changes | restarts)
    restarts = restarts & ~changes
    if not restarts.any() or roles.find(columns, "first") is not None:
        return decisions
    flagged = _after_flags(columns, roles, len(restarts))
    marks_sessions = ids is None and 2 * np.count_nonzero(flagged & restarts) < np.count_nonzero(flagged)
    columns["is_first"] = restarts | flagged if marks_sessions else restarts
    return decisions or {
        f"episodes begun where the header repeats, or '{clock or 'time'}' starts again": int(restarts.sum())
    }


def is_clock(name: str) -> bool:
    words = set(re.findall("[a-z]+", spelled(name)))
    return bool(_COUNTER.fullmatch(spelled(name)) or words & {"time", "timestamp", "stamp", "date"} or name == "t")


def _is_number_per_row(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf"


def _sorting(episodes: np.ndarray, clock: np.ndarray | None) -> np.ndarray | None:
    """The order of rows that were shuffled, reversed or logged in turns; None if none is needed, or is clear."""
    is_same = np.diff(episodes) == 0
    runs = np.append(episodes[:1], episodes[1:][~is_same])
    recurs = len(np.unique(runs)) < len(runs)
    if clock is None:
        return np.argsort(episodes, kind="stable") if recurs and 2 * len(runs) > len(episodes) else None
    if not recurs and not (clock[1:] < clock[:-1])[is_same].any():
        return None
    order = np.lexsort((clock, episodes))
    ticks = np.diff(clock[order])[np.diff(episodes[order]) == 0]
    is_steady = len(ticks) and ticks.min() > 0 and ticks.max() < 1.5 * ticks.min()
    return order if is_steady else None


def _reorder(columns: dict[str, Any], order: np.ndarray) -> None:
    for name, column in columns.items():
        if isinstance(column, list):
            columns[name] = [column[row] for row in order.tolist()]
        elif column is not None:
            columns[name] = column[:][order]


def _restarts(name: str, clock: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The rows at which it falls back to about its least value. Any other fall within an episode is refused."""
    falls = np.append(False, clock[1:] < clock[:-1]) & ~starts
    if not falls.any():
        return falls
    tick = np.nanmedian(np.abs(np.diff(clock.astype(float))))
    odd = falls & ((clock > np.nanmin(clock) + 2 * tick) | np.append(False, falls[:-1]))
    if odd.any():
        row = int(odd.argmax())
        raise DatasetError(
            f"its rows are not in time order: '{name}' falls from {clock[row - 1]} to {clock[row]} in row {row + 1:,} "
            f"of the data. Sort them, or take them as they are with keys={{'{name}': None}}."
        )
    return falls


def _after_flags(columns: dict[str, Any], roles: Roles, length: int) -> np.ndarray:
    """The rows that follow a run of end flags."""
    flagged = np.zeros(length, bool)
    for name, column in columns.items():
        is_flag = roles.of(name) in ("done", "terminal", "terminated", "truncated")
        if is_flag and isinstance(column, np.ndarray) and column.shape == (length,):
            flagged |= column == 1
    return np.append(False, flagged[:-1] & ~flagged[1:])
