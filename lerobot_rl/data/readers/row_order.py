"""What a table's episode, step and time columns say of the order of its rows, and of where a log starts again."""

import re
from typing import Any

import numpy as np

from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import is_text
from lerobot_rl.data.rules.keys import mapped
from lerobot_rl.errors import DatasetError, spelled

_ENV = re.compile(r"env(_?(id|ids|idx|index))?")
# These may as well be something that one robot observes or chooses, so they count only if rows share their times.
_AGENT = re.compile(r"agent|(environment|agent|arena|worker|actor|robot|vehicle|drone)_?(id|ids|idx|index|name)")
_COUNTER = re.compile(r"(episode_|ep_)?(step|time_?step|frame)(_?(index|idx|id|num|number))?")
_RUN = re.compile("run|game")  # which may be one episode, or many
_OUTER_LOOP = re.compile("iter|iteration|epoch|generation|seed")
_FEWEST_STEPS = 10  # fewer may be the phases of a task
_TIME = re.compile(r"t|(time|time_?stamp|stamp|sim_time|elapsed|elapsed_time)(_?[\[(]?(s|sec|seconds|ms|us|ns)[\])]?)?")


def put_in_order(columns: dict[str, Any], roles: Roles, restarts: np.ndarray) -> dict[str, int]:
    """Sorts `columns` if need be, and adds `is_first` where a clock starts again, or `restarts` says that a log does.

    Returns what was done, for the report.
    """
    paths = {name: ".".join(mapped(name, roles.options)[0]) for name in columns}
    scalars = {name: paths[name] for name, column in columns.items() if _is_number_per_row(column)}
    counter = next((name for name, path in scalars.items() if _COUNTER.fullmatch(path)), None)
    clock = counter or next((name for name, path in scalars.items() if _TIME.fullmatch(path)), None)
    episode = next((name for name in scalars if roles.of(name) == "episode"), None)
    apart = [name for name, path in paths.items() if _ENV.fullmatch(path)]
    agents = [name for name, path in paths.items() if _AGENT.fullmatch(path)]
    if agents and clock and _share_times(columns[clock], columns[episode] if episode else None):
        apart += agents
    for name in apart:
        if isinstance(columns[name], list) and is_text(columns[name]):
            columns[name] = np.unique(np.asarray(columns[name], str), return_inverse=True)[1]
    decisions: dict[str, int] = {}
    envs = _envs([columns[name] for name in apart])
    if envs is not None:
        by_env = np.argsort(envs, kind="stable")
        _reorder(columns, by_env)
        restarts = restarts[by_env] | np.append(False, np.diff(envs[by_env]) != 0)
        decisions["envs kept apart"] = len(np.unique(envs))
    ids = columns[episode] if episode else None
    episodes = np.zeros(len(restarts)) if ids is None else ids

    if counter and "step" in paths[counter]:  # a frame may well last for several steps
        _check_one_row_per_step(counter, columns[counter], episodes)
    order = None if restarts.any() else _sorting(episodes, columns[clock] if clock else None)
    if order is not None:
        _reorder(columns, order)
        return {"rows put in the order of their episodes and steps": len(order)}
    changes = np.append(True, np.diff(episodes) != 0)
    if clock:
        restarts = restarts | _restarts(clock, columns[clock], changes | restarts)
    if roles.find(columns, "first") is not None:
        return decisions
    flagged = _after_flags(columns, roles, len(restarts))
    if episode and not clock:
        for name, path in scalars.items():
            if _OUTER_LOOP.fullmatch(path):
                _check_within_episodes(name, columns[name], changes | restarts | flagged)
    if episode and _RUN.match(spelled(episode)) and np.count_nonzero(flagged & ~changes) > np.count_nonzero(changes):
        restarts = restarts | flagged  # which the rules would otherwise ignore, as flags inside an episode
        decisions[f"end flags that end an episode within a '{episode}'"] = int(np.sum(flagged & ~changes))
    restarts = restarts & ~changes
    if not restarts.any():
        return decisions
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


def _share_times(clock: np.ndarray, episodes: np.ndarray | None) -> bool:
    moments = clock if episodes is None else np.stack([episodes, clock], axis=1)
    return 3 * len(np.unique(moments, axis=0)) <= 2 * len(clock)


def _envs(columns: list[Any]) -> np.ndarray | None:
    """A number for each row, by the columns that number an env or an agent. None if there is only one."""
    changing = [column for column in columns if _is_number_per_row(column) and np.diff(column).any()]
    return np.unique(np.stack(changing, axis=1), axis=0, return_inverse=True)[1].reshape(-1) if changing else None


def _check_one_row_per_step(name: str, steps: np.ndarray, episodes: np.ndarray) -> None:
    """A counter that runs 0, 0, 1, 1 shows several robots, whose rows would be taken for one's."""
    ticks = np.diff(steps)[np.diff(episodes) == 0]
    repeats = np.count_nonzero(ticks == 0)
    rises = np.count_nonzero(ticks > 0)
    if repeats >= rises >= _FEWEST_STEPS:
        raise DatasetError(
            f"several of its rows have the same '{name}', as when agents or envs are logged in turns. Name the column "
            f"that tells them apart, as in keys={{'name': 'env_id'}}. If each row is a step, keys={{'{name}': None}}."
        )


def _check_within_episodes(name: str, rounds: np.ndarray, starts: np.ndarray) -> None:
    """An episode's number may begin anew in each round of an outer loop, or the episode may outlast the round."""
    turns = np.append(False, np.diff(rounds) != 0)
    unexplained = np.flatnonzero(turns & ~starts)
    if len(unexplained) and 2 * np.count_nonzero(turns) < len(rounds):  # else it counts the steps
        raise DatasetError(
            f"'{name}' changes in row {unexplained[0] + 1:,} of the data, but the episode's number does not. If an "
            f"episode begins there, pass keys={{'{name}': 'env_id'}}; if not, keys={{'{name}': None}}."
        )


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
