"""Replay buffers as libraries save them: allocated in full, written in a circle, and by several envs at once.

The rules go by what the fields are called and what the rows hold, never by the buffer's class.

Stable-Baselines3's `optimize_memory_usage` overwrites the observation after each end, and does not mark time limits.
"""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lerobot_rl.data.readers.selection import Roles, select
from lerobot_rl.data.recording import flatten, shape_of
from lerobot_rl.data.rules.keys import ATTRIBUTES, END_FLAGS
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.observations import spell

BATCH_SIZE = "_batch_size"
"""The key under which a reader puts a TensorDict's batch size."""

_CURSORS = ["pos", "ptr", "pointer", "position", "cursor", "top", "mem_cntr"]
_CURSORS += ["insert_index", "insertion_idx", "insert_idx", "next_idx", "write_index"]
_LOOSE_CURSORS = ["idx", "index", "count", "counter", "head"]  # only beside a capacity or a flag for being full
_FULL = ["full", "is_full", "filled"]
_SIZES = ["size", "len", "length", "current_size", "cur_size", "num_in_buffer", "n_entries", "num_samples"]
_CAPACITIES = ["capacity", "max_size", "maxsize", "buffer_size", "mem_size", "max_len", "max_replay_buffer_size"]
_ENVS = ["n_envs", "num_envs"]
_ENV_IDS = {("collector", "traj_ids"), ("traj_ids",), ("env_id",), ("env_ids",), ("env_index",), ("env_idx",)}
COUNTS = {*_CURSORS, *_LOOSE_CURSORS, *_SIZES}
"""The names of numbers that may say how much was written."""

_BLOCK_BYTES = 1 << 22


class Streams(NamedTuple):
    envs: list[dict[str, Any]]  # each one's columns, oldest row first
    decisions: dict[str, int]


def written_streams(columns: dict[str, Any], near: Mapping[str, Any], roles: Roles, *, whole: bool) -> Streams | None:
    """The rows that were written, or None if the columns are just that already.

    `near` has the fields of the objects that hold these columns. With `whole`, they seem to be one episode.
    """
    if not shape_of(roles.find(columns, "action")):
        return None
    return _Buffer(columns, _fields({**near, **columns}), roles).streams(whole)


def _fields(entries: Mapping[str, Any]) -> dict[str, Any]:
    """By bare name, those that are not nested, or only in a part that keeps the counts. TorchRL adds a suffix."""
    fields = {}
    for name, value in entries.items():
        *parents, last = [part.lstrip("_").removesuffix("__context") for part in spell(name)] or [""]
        if parents in ([], [ATTRIBUTES], ["writer"]):
            fields[last] = value[()] if isinstance(value, np.ndarray) and not value.ndim else value
    return fields


class _Buffer:
    def __init__(self, columns: dict[str, Any], fields: dict[str, Any], roles: Roles) -> None:
        self._columns, self._fields, self._roles = dict(columns), fields, roles
        self._shape = shape_of(roles.find(columns, "action"))
        self._pair = roles.observation_pair(columns)
        self._decisions: dict[str, int] = {}

    def streams(self, whole: bool) -> Streams | None:
        capacity, width = self._shape[0], self._env_count()
        rings = self._sub_rings() or [self._ring(capacity, width, whole)]
        self._count("unwritten rows left out", (capacity - sum(map(len, rings))) * (width or 1))
        finals = self._apply_stable_baselines(rings)
        if width:
            envs = [self._selected(rings[0], finals, env) for env in range(width)]
        elif self._decisions or len(rings) > 1 or finals:
            envs = [self._selected(rows, finals, None) for rows in rings if len(rows) or len(rings) == 1]
        else:
            envs = [self._columns]
        if len(envs) == 1 and not width:
            envs = [self._regrouped(self._unbatched(envs[0]))]
        self._count("envs kept apart", len(envs) if len(envs) > 1 else 0)
        return Streams(envs, self._decisions) if self._decisions or envs[0] is not self._columns else None

    def _count(self, decision: str, times: int) -> None:
        if times:
            self._decisions[decision] = self._decisions.get(decision, 0) + times

    def _number(self, names: list[str]) -> int | None:
        values = (self._fields.get(name) for name in names)
        return next((int(v) for v in values if isinstance(v, numbers.Integral | np.bool_) and int(v) >= 0), None)

    def _second_axis(self) -> int | None:
        """Its length, if the action, the reward or flag, and the observation all have a second axis of rows."""
        seen = shape_of(self._roles.find(self._columns, "now", "loose now"))
        if len(self._shape) < 2 or seen[1:2] != self._shape[1:2]:
            return None
        width, outcomes = self._shape[1], ("reward", *END_FLAGS)
        shapes = {shape_of(c)[:2] for name, c in self._columns.items() if self._roles.of(name) in outcomes} - {()}
        if self._number(_ENVS) == width or self._batch_size() == self._shape[:2]:
            return width if shapes <= {self._shape[:2]} else None
        return width if shapes == {self._shape[:2]} and len(seen) > 2 and width > 1 else None

    def _batch_size(self) -> tuple[Any, ...]:
        size = self._fields.get(BATCH_SIZE.lstrip("_"))
        return tuple(size) if isinstance(size, list) and all(type(side) is int for side in size) else ()

    def _env_count(self) -> int | None:
        """The number of envs, if the columns are `[step, env, …]`."""
        if not (width := self._second_axis()):
            return None
        if self._number(_ENVS) == width:
            return width
        size, cursor = self._number(["len"]), self._number(_CURSORS)
        if size is not None and size > self._shape[0]:  # TorchRL counts the steps of all envs
            return width
        steps, envs = range(min(self._shape[0] - 1, 4)), range(min(width - 1, 4))
        down = sum(self._leads_to((step, env), (step + 1, env)) for step in steps for env in envs or [0])
        across = sum(self._leads_to((step, env), (step, env + 1)) for step in steps or [0] for env in envs)
        return width if down > across or (down == across and cursor and size == cursor * width) else None

    def _leads_to(self, row: tuple[int, ...], later: tuple[int, ...]) -> bool:
        """Whether the next observation at one place is the observation at another."""
        if self._pair is None:
            return False
        try:
            return np.array_equal(_at(self._pair[1], row), _at(self._pair[0], later))
        except (IndexError, TypeError, ValueError):  # which the import's rules will name
            return False

    def _sub_rings(self) -> list[np.ndarray]:
        """Tianshou gives each env a stretch of the rows, as a ring of its own."""
        about = [self._fields.get(name) for name in ("offset", "lengths", "last_index")]
        if len(shapes := set(map(shape_of, about))) != 1 or len(shapes.pop()) != 1:
            return []
        starts, lengths, newest = (np.asarray(values[:]) for values in about)  # type: ignore[index]
        if any(values.dtype.kind not in "iu" for values in (starts, lengths, newest)):
            return []
        rooms = np.diff(starts, append=self._shape[0])
        if (starts < 0).any() or (lengths < 0).any() or (lengths > rooms).any():
            raise DatasetError(f"its '_offset' and '_lengths' do not fit its {self._shape[0]:,} rows.")
        oldest = np.where(lengths == rooms, (newest + 1 - starts) % np.maximum(rooms, 1), 0)
        self._count("rings put in order, oldest step first", int(np.count_nonzero(oldest)))
        return [start + np.roll(np.arange(n), -first) for start, n, first in zip(starts, lengths, oldest, strict=True)]

    def _ring(self, capacity: int, width: int | None, whole: bool) -> np.ndarray:
        """The written rows, oldest first. A count is believed if another one, or the blank rows after it, agree."""
        full, size, limit = self._number(_FULL), self._number(_SIZES), self._number(_CAPACITIES)
        is_ring = full is not None or limit is not None
        cursor = self._number(_CURSORS + _LOOSE_CURSORS if is_ring else _CURSORS)
        if width and size is not None and size == self._number(["len"]) and self._number(_ENVS) is None:
            size //= width
        has_wrapped = full or (cursor is not None and cursor >= capacity)
        if not has_wrapped:
            if cursor is not None and (full is not None or cursor == size):
                return np.arange(cursor)
            if (count := self._rows_before_blanks(capacity, whole)) < capacity:
                return np.arange(count)
        oldest = (cursor or 0) % max(capacity, 1)
        # Where rows carry on across the cursor, it only counts what went through a queue.
        place = (0,) if width else ()
        if oldest and not full and size is None and self._leads_to((oldest - 1, *place), (oldest, *place)):
            oldest = 0
        self._count("rings put in order, oldest step first", (width or 1) if oldest else 0)
        return np.roll(np.arange(capacity), -oldest)

    def _rows_before_blanks(self, capacity: int, whole: bool) -> int:
        """A blank row has nothing but zeros. Since a true step may be blank too, something must agree with that."""
        counts = [count for name in COUNTS if (count := self._number([name])) is not None and count < capacity]
        if whole and not counts:
            return capacity
        roles = ("now", "next", "loose now", "loose next", "action", "reward")
        columns = [column for name, column in self._columns.items() if self._roles.of(name) in roles]
        columns = [column for column in columns if shape_of(column)[:1] == (capacity,)]
        if not all(getattr(column, "dtype", np.dtype(object)).kind in "biuf" for column in columns):
            return capacity
        used = max(map(_rows_in_use, columns), default=capacity)
        if not used or used == capacity:
            return capacity
        if agreeing := [count for count in counts if count >= used]:
            return min(agreeing)
        is_counted = any(isinstance(value, numbers.Integral) and value == used for value in self._fields.values())
        seen = self._roles.find(self._columns, "now", "loose now")
        is_rich = len(shape_of(seen)) > 2 or (shape_of(seen)[1:] > (1,) and getattr(seen, "dtype", "") != np.int64)
        return used if is_counted or (is_rich and capacity - used > 1) else capacity

    def _apply_stable_baselines(self, rings: list[np.ndarray]) -> list[int]:
        """Its options change what the rows mean. Returns the row of the newest next observation, if it is apart."""
        if self._number(["handle_timeout_termination"]) == 0:  # the column is then all zeros
            self._columns.pop("timeouts", None)
        low, high = (self._columns.get(f"action_space.{side}") for side in ("low", "high"))
        is_lean = self._number(["optimize_memory_usage"])
        if is_lean is not None and isinstance(low, np.ndarray) and not (np.all(low == -1) and np.all(high == 1)):
            scaled = "actions kept as stored, which Stable-Baselines3's agents scale from the env's bounds to ±1"
            self._count(scaled, len(rings[0]) * self._shape[1])
        if not is_lean or (cursor := self._number(_CURSORS)) is None:
            return []
        if len(rings[0]) == self._shape[0]:
            rings[0] = rings[0][1:]
            self._count("oldest steps left out, whose observation had been overwritten", self._shape[1])
        return [cursor % self._shape[0]]

    def _selected(self, rows: np.ndarray, finals: list[int], env: int | None) -> dict[str, Any]:
        capacity, selected = self._shape[0], dict(self._columns)
        for name, column in self._columns.items():
            shape, is_seen = shape_of(column), self._roles.of(name) in ("now", "loose now")
            has_envs = env is not None and (isinstance(column, list) or shape[1:2] == self._shape[1:2])
            if shape[:1] == (capacity,):
                own_rows = np.append(rows, finals).astype(int) if finals and is_seen else rows
            elif shape[:1] == (capacity + 1,) and is_seen and (np.diff(rows) == 1).all():
                own_rows = np.arange(len(rows) + 1)
            else:
                continue
            selected[name] = select(column, own_rows, env if has_envs else None)
        return flatten(selected)

    def _unbatched(self, columns: dict[str, Any]) -> dict[str, Any]:
        """A TensorDict of `[env, step]` as one stream. Its rows need not be whole episodes: jumps cut them."""
        is_storage = self._number(["len"]) is not None or len(self._batch_size()) == 2
        if not (is_storage and self._second_axis() and self._pair):
            return columns
        batch = shape_of(self._roles.find(columns, "action"))[:2]
        return {
            name: np.asarray(column[:]).reshape(-1, *shape[2:]) if (shape := shape_of(column))[:2] == batch else column
            for name, column in columns.items()
        }

    def _regrouped(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Envs that took turns are brought together, by the id of the env or trajectory that each row has."""
        shape = shape_of(self._roles.find(columns, "action"))[:1]
        found = (column for name, column in columns.items() if spell(name) in _ENV_IDS)
        ids = next((column for column in found if shape_of(column) in (shape, (*shape, 1))), None)
        if ids is None or self._pair is None or (ids := np.asarray(ids[:]).reshape(-1)).dtype.kind not in "iu":
            return columns
        _, first_rows, groups = np.unique(ids, return_index=True, return_inverse=True)
        order = np.argsort(first_rows[groups], kind="stable")
        if (np.diff(order) == 1).all():
            return columns
        self._count("envs or trajectories that took turns, brought together by their ids", len(first_rows))
        return {name: select(c, order, None) if shape_of(c)[:1] == shape else c for name, c in columns.items()}


def _at(column: Any, place: tuple[int, ...]) -> np.ndarray:
    return np.asarray(column[place[0] : place[0] + 1][0])[place[1:]]


def _rows_in_use(column: Any) -> int:
    """Up to the last that is not all zeros. The search begins with the very last row, which is usually enough."""
    stop, count = column.shape[0], 1
    while stop:
        start = max(stop - count, 0)
        block = np.asarray(column[start:stop]).reshape(stop - start, -1)
        if len(used := np.flatnonzero(block.any(axis=1))):
            return start + int(used[-1]) + 1
        stop, count = start, max(_BLOCK_BYTES // max(block[0].nbytes, 1), 1)
    return 0
