"""Dicts whose every key holds all episodes: as a list with an array for each, or as one `[episode, step, …]` array."""

import numbers
from typing import Any

import numpy as np

from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import flatten, shape_of
from lerobot_rl.data.rules.keys import END_FLAGS
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.observations import is_rgb


def batch_size(columns: dict[str, Any], roles: Roles) -> int:
    """The number of episodes, or 0 if the rows are steps."""

    def having(*wanted: str) -> dict[str, Any]:
        return {name: column for name, column in columns.items() if roles.of(name) in wanted}

    name, actions = next(iter(having("action").items()), ("", None))
    outcomes = having("reward") or having(*END_FLAGS)
    if not _rows_are_episodes(name, actions, having("now") or having("loose now"), outcomes):
        return 0
    if not isinstance(actions, list):
        length = shape_of(actions)[1]
        for name, flags in having(*END_FLAGS).items():
            _check_ends_last(name, flags, length, inverted=roles.of(name) in ("mask", "countdown"))
    return shape_of(actions)[0]


def _rows_are_episodes(name: str, actions: Any, observations: dict[str, Any], outcomes: dict[str, Any]) -> bool:
    listed = isinstance(actions, list)
    shapes = [shape_of(row) for row in actions[:99]] if listed else [shape_of(actions)[1:]]
    if (row := next((row for row, shape in enumerate(shapes) if shape[:1] > (1,)), None)) is None:
        return False
    length, *action = shapes[row]
    seen = [shape for column in observations.values() if (shape := _row_shape(column, row))]
    timed = all(shape[0] in (length, length + 1) for shape in seen)
    timed &= any(len(shape) > 1 and not is_rgb(shape) for shape in seen)
    if action:
        return timed or (listed and not (seen and all(is_chunk(shapes[row], shape) for shape in seen)))
    # A row of actions is one vector, or one number for each step: only the other columns can tell.
    if timed and len(set(shapes)) > 1:
        return True
    if outcomes:
        return (timed or listed) and any(_row_shape(column, row)[:1] == (length,) for column in outcomes.values())
    count = shape_of(actions)[0]
    if timed and count and not isinstance(actions[row : row + 1][0][0], numbers.Integral):
        raise DatasetError(
            f"'{name}' could be {count} episodes of {length} steps, or {count} steps with stacked observations. "
            f"Save episodes with actions of shape [{count}, {length}, 1], and steps with a reward or end flag each."
        )
    return timed and count > 0


def is_chunk(actions: tuple[int, ...], observation: tuple[int, ...]) -> bool:
    """Whether several actions stand beside one observation, rather than beside one for each of them."""
    is_single = is_rgb(observation) or (len(observation) == 1 and observation[0] not in (actions[0], actions[0] + 1))
    return len(actions) == 2 and actions[0] > 1 and is_single


def _row_shape(column: Any, row: int) -> tuple[int, ...]:
    return shape_of(column[row : row + 1] if isinstance(column, list) else column)[1:]


def _check_ends_last(name: str, flags: Any, length: int, *, inverted: bool) -> None:
    if isinstance(flags, list) or shape_of(flags)[1:2] != (length,) or flags.dtype.kind not in "biuf":
        return
    if len(early := np.argwhere((flags[:][:, :-1] != 0) != inverted)):
        raise DatasetError(
            f"'{name}' ends an episode at step {early[0][1]} of row {early[0][0]}, so its rows may be padded, or be "
            "the steps of parallel envs. Save a list with a dict for each episode or, if the flag means success, "
            f"pass keys={{'{name}': None}}."
        )


def episode_of(columns: dict[str, Any], count: int, number: int) -> dict[str, Any]:
    """Columns without a row for each of the `count` episodes go along as they are, to be left out or refused."""
    return flatten({name: _row(c, number) if shape_of(c)[:1] == (count,) else c for name, c in columns.items()})


def _row(column: Any, number: int) -> Any:
    if isinstance(column, list | np.ndarray) or len(column.shape) == 1:
        return column[number : number + 1][0]
    return _FileRow(column, number)


class _FileRow:
    """One episode of an array that is still in its file."""

    def __init__(self, batch: Any, number: int) -> None:
        self._batch, self._number = batch, number
        self.shape: tuple[int, ...] = batch.shape[1:]
        self.dtype: np.dtype = batch.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._batch[self._number, rows]
