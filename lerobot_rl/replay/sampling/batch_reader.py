"""A buffer's sampling options, applied to the columns that it serves at the moment."""

import dataclasses
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_rl.errors import LONGEST_SPAN, TO_GET_REWARDS, ConfigError, check_count, check_flag, check_known
from lerobot_rl.replay.sampling.gather import Pick, Plan, gather
from lerobot_rl.replay.sampling.hindsight import Hindsight, Relabelling
from lerobot_rl.replay.sampling.offsets import Offsets, by_column, in_steps, parse_offsets, shift
from lerobot_rl.replay.sampling.ranges import StepRanges
from lerobot_rl.replay.sampling.returns import CONTINUED, RETURN_TO_GO, ReturnsToGo
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import (
    EPISODE,
    REWARD,
    TASK_INDEX,
    TERMINATED,
    Columns,
    Key,
    as_key,
    is_observation,
    key_name,
)
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store.column import BatchColumns, Column
from lerobot_rl.store.folder import Snapshot
from lerobot_rl.store.labels.columns import LabelledColumn
from lerobot_rl.store.labels.in_force import NO_TASK

_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_SCRATCH = 48  # bytes of step numbers, masks and weights for each step that is looked at


@dataclasses.dataclass(frozen=True)
class GatherOptions:
    """How far around each sampled step a batch looks."""

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int | None = None
    action_chunk: int | None = None
    offsets: Mapping[Any, Any] | None = None
    delta_timestamps: Mapping[Any, Any] | None = None
    returns_to_go: bool | str = False
    hindsight: Hindsight | None = None
    task_order: Sequence[Task] | None = None
    exclude: Collection[Any] | None = None

    @property
    def needs_ends(self) -> bool:
        """Whether a sample depends on the whole rest of its episode."""
        return bool(self.returns_to_go) or self.hindsight is not None

    def __post_init__(self) -> None:
        check_count("n_step", self.n_step, most=LONGEST_SPAN)
        for name in ("frame_stack", "action_chunk"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), most=LONGEST_SPAN)
        if not (isinstance(self.gamma, numbers.Real) and 0 <= self.gamma <= 1):
            raise ConfigError(f"gamma must be between 0 and 1, not {self.gamma!r}.")
        for name in ("offsets", "delta_timestamps"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, parse_offsets(name, getattr(self, name)))
        if self.returns_to_go != CONTINUED:
            check_flag("returns_to_go", self.returns_to_go)
        elif self.gamma == 1:
            raise ConfigError(f"returns_to_go='{CONTINUED}' has no end, so it needs a gamma below 1.")
        if not isinstance(self.hindsight, Hindsight | None):
            raise ConfigError(f"hindsight must be a lerobot_rl.Hindsight, not {self.hindsight!r:.80}.")
        if not isinstance(self.task_order, list | tuple | None):
            raise ConfigError(f"task_order must be a list of tasks, not {self.task_order!r:.80}.")
        if self.exclude is not None:
            object.__setattr__(self, "exclude", _observation_keys(self.exclude))
        if self.hindsight and self.returns_to_go:
            raise ConfigError("returns_to_go are for the recorded goals, so they cannot be had with hindsight.")


class BatchReader:
    """`follow` needs the folder's lock. `read` does not, and serves the steps that were stored at the last `follow`."""

    def __init__(self, storage: EpisodeStorage, options: GatherOptions) -> None:
        self._storage = storage
        self._options = options
        self._followed: object = None
        self.reading: tuple[Snapshot, BatchColumns, Plan]  # one value, as the prefetch thread has no lock
        self.is_light = False  # whether a batch has no frames, and follows from its steps' numbers alone
        self._step_bytes = 0  # that reading one step takes, once there is a schema
        self._returns: ReturnsToGo | None = None
        self._revision = storage.revision  # that the returns are of
        self._timed: Offsets | None = None if options.delta_timestamps else {}

    def follow(self) -> StepRanges:
        """Catch up with the last commit, and return the selected steps. Options that do not fit them are refused."""
        storage = self._storage
        ranges = storage.refresh()
        if self._followed is not storage.reading:
            snapshot, source = reading = storage.reading
            if snapshot.files:
                self.reading = snapshot, *self._plan_stored(snapshot, source.columns)
                self.is_light = not (self._options.hindsight or self._has_frames())
            self._followed = reading
        return ranges

    def check_room(self, steps: int) -> None:
        """Refuse a batch that the machine could not hold, before any of it is allocated."""
        if steps * self._step_bytes > _MEMORY:
            raise ConfigError(
                f"A batch of {steps:,} steps would take {steps * self._step_bytes / 1e9:,.0f} GB, and this machine has "
                f"{_MEMORY / 1e9:,.0f} GB. Lower batch_size, or n_step, frame_stack, action_chunk or a window's length."
            )

    def read(self, pick: Pick) -> Columns:
        snapshot, source, plan = self.reading
        return gather(snapshot, source, pick, plan)

    def _measure_step(self, in_place: BatchColumns, plan: Plan) -> int:
        total = _SCRATCH * plan.n_step
        for source, copies in [(in_place, 1), *((each.source, len(each.offsets)) for each in plan.shifted)]:
            sizes = [column.field.nbytes * (1 + is_observation(key)) for key, column in source.columns.items()]
            total += copies * (sum(sizes) + _SCRATCH)
        return total

    def _has_frames(self) -> bool:
        _, in_place, plan = self.reading
        return any(source.frames or source.encoded for source in (in_place, *(each.source for each in plan.shifted)))

    def _plan_stored(self, snapshot: Snapshot, columns: dict[Key, Column]) -> tuple[BatchColumns, Plan]:
        options = self._options
        relabelling = Relabelling(options.hindsight, columns) if options.hindsight else None
        if options.returns_to_go:
            columns = columns | {RETURN_TO_GO: self._returns_to_go(snapshot, columns)}
        if options.task_order:
            columns = columns | {TASK_INDEX: _task_indices(snapshot, options.task_order)}
        return self.plan(columns, relabelling)

    def plan(self, columns: dict[Key, Column], relabelling: Relabelling | None = None) -> tuple[BatchColumns, Plan]:
        """How a batch is gathered from these columns."""
        options = self._options
        if self._timed is None:
            self._timed = in_steps(options.delta_timestamps or {}, self._storage.folder.metadata.get("fps"))
        offsets = by_column([*(options.offsets or {}).items(), *self._timed.items()], columns)
        if options.n_step > 1 and (outcomes := [key for key in offsets if key[0] == "next"]):
            raise ConfigError(f"n_step moves '{key_name(outcomes[0])}' already, so it cannot have offsets too.")
        left_out = options.exclude or ()
        check_known(map(key_name, left_out), list(map(key_name, columns)), "exclude names no stored key")
        sampled = {key: column for key, column in columns.items() if key not in left_out}
        in_place, shifted = shift(sampled, offsets, options.frame_stack, options.action_chunk)
        plan = Plan(True, options.n_step, options.gamma, shifted, relabelling)
        self._step_bytes = self._step_bytes or self._measure_step(in_place, plan)
        return in_place, plan

    def _returns_to_go(self, snapshot: Snapshot, columns: dict[Key, Column]) -> Column:
        storage = self._storage
        if REWARD not in columns:
            raise ConfigError(f"returns_to_go needs rewards, and this data has none. {TO_GET_REWARDS}")
        if self._returns is None or self._revision != storage.revision:
            self._returns, self._revision = ReturnsToGo(self._options.gamma, storage.folder.capacity), storage.revision
        terminated = columns[TERMINATED] if self._options.returns_to_go == CONTINUED else None
        return self._returns.catch_up(snapshot, columns[REWARD], terminated)


def task_positions(tasks: Sequence[Task | None], order: Sequence[Task], *, is_given: bool = True) -> np.ndarray:
    """If an order that the user gave has only one task, an episode without any is of that one."""
    positions: dict[Task | None, int] = {task: position for position, task in enumerate(order)}
    if is_given and len(order) == 1:
        positions[None] = 0
    return np.array([positions.get(task, NO_TASK) for task in tasks])


def _task_indices(snapshot: Snapshot, order: Sequence[Task]) -> Column:
    """Each step's task as a position in `order`."""
    labels = snapshot.labels
    episodes = snapshot.columns[EPISODE]
    renumbered = task_positions([*labels.tasks, None], order)
    return LabelledColumn(episodes, episodes.field, lambda rows: renumbered[labels.task_indices(rows[episodes.name])])


def _observation_keys(exclude: Any) -> frozenset[Key]:
    """Every batch needs its other keys."""
    is_list = isinstance(exclude, list | set | frozenset) and all(isinstance(key, str | tuple) for key in exclude)
    if not (is_list and all(is_observation(as_key(key)) for key in exclude)):
        raise ConfigError(
            f"exclude takes a list of observations, as in [('observation', 'image')]; not {exclude!r:.80}."
        )
    return frozenset(map(as_key, exclude))
