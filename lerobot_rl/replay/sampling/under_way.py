"""The share of a batch that comes from episodes under way. It is drawn and gathered as the rest is, and then joined."""

import numpy as np

from lerobot_rl.errors import StorageError
from lerobot_rl.replay.sampling.batch_reader import BatchReader, GatherOptions, task_positions
from lerobot_rl.replay.sampling.gather import INDEX, OLDEST_READ, Pick, Plan, gather
from lerobot_rl.replay.sampling.prioritized import PRIORITY_WEIGHT, PrioritizedSampler
from lerobot_rl.replay.sampling.samplers import StepSampler
from lerobot_rl.replay.sampling.under_way_priorities import UnderWayPriorities
from lerobot_rl.replay.unfinished import UnfinishedSteps
from lerobot_rl.spec.episode import EPISODE, TASK_INDEX, Columns
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store import pool
from lerobot_rl.store.column import BatchColumns
from lerobot_rl.store.labels.columns import LabelledColumn
from lerobot_rl.store.labels.state import NO_TASK
from lerobot_rl.store.under_way import StageSnapshot


class UnderWayDraws:
    """For one sampler. Callers hold the folder's lock, and `follow` before anything else."""

    def __init__(
        self, steps: UnfinishedSteps, sampler: StepSampler, reader: BatchReader, options: GatherOptions
    ) -> None:
        self.sampler = sampler
        self.priorities = UnderWayPriorities(steps, sampler) if isinstance(sampler, PrioritizedSampler) else None
        self._steps = steps
        self._reader = reader
        self._task_order = options.task_order
        self._tasks: list[Task] = []
        self._planned: tuple[object, bool] = None, False  # the columns that the plan is for, and whether with tasks
        self._plan: tuple[BatchColumns, Plan]

    def follow(self) -> bool:
        """Catch up with the writer. Returns whether there is anything to draw."""
        snapshot = self._steps.refresh()
        if self.priorities:
            self.priorities.follow()
        starts, stops = self._steps.window_starts(self.sampler.needed_in_a_row)
        if snapshot is None or not len(starts):
            return False
        self._stops = stops
        self._end_ranks = (stops - starts).cumsum()
        self._tasks = list(self._task_order or self._steps.tasks())
        if self._planned[0] is not snapshot.columns or self._planned[1] != bool(self._tasks):
            self._make_plan(snapshot)
        return True

    def choose_samples(self, count: int) -> np.ndarray:
        """Which of a batch's samples are to be of episodes under way."""
        if self.priorities:
            stored, under_way = self.priorities.totals()
        else:
            stored = len(self.sampler.starts.update())
            under_way = self._end_ranks[-1]
        self._reader.check_room(count * ((self.sampler.length or 1) + self.sampler.burn_in))
        return self.sampler.generator.random(count) * (stored + under_way) >= stored

    def read(self, count: int) -> Columns | None:
        """Draw and gather. None if another thread stored or discarded one of the episodes meanwhile."""
        sampler = self.sampler
        snapshot = self._steps.snapshot
        assert snapshot is not None
        if self.priorities:
            steps, importance = self.priorities.draw(count)
        else:
            ranks = (sampler.generator.random(count) * self._end_ranks[-1]).astype(np.int64)
            runs = self._end_ranks.searchsorted(ranks, "right")
            steps = ranks + (self._stops[runs] - self._end_ranks[runs])
        run_stops = self._steps.bounds[1]
        limits = run_stops[run_stops.searchsorted(steps, "right")]
        try:
            source, plan = self._plan
            columns = gather(snapshot, source, Pick(steps, sampler.length, sampler.pad, limits, sampler.burn_in), plan)
        except StorageError:
            if snapshot.is_under_way(steps):
                raise
            return None
        columns.pop(OLDEST_READ, None)
        if self.priorities:
            width = sampler.length and sampler.length + sampler.burn_in
            columns[PRIORITY_WEIGHT] = importance[:, None].repeat(width, axis=1) if width else importance
        return columns if snapshot.is_under_way(steps) else None

    def join(self, is_under_way: np.ndarray, under_way: Columns | None, stored: Columns | None) -> Columns:
        """One batch, with each sample in the place that was chosen for it."""
        if stored and self.priorities:
            stored[PRIORITY_WEIGHT] = self.priorities.rescaled(stored[PRIORITY_WEIGHT])
        if stored and self._tasks and TASK_INDEX not in stored:  # no stored episode has a task
            stored[TASK_INDEX] = np.full(stored[INDEX].shape, NO_TASK)
        if not (stored and under_way):
            return stored or under_way or {}
        own = np.flatnonzero(is_under_way)
        others = np.flatnonzero(~is_under_way)
        batch = {}
        for key, values in stored.items():
            batch[key] = pool.empty((len(is_under_way), *values.shape[1:]), values.dtype)
            batch[key][others] = values
            batch[key][own] = under_way[key]
        return batch

    def _make_plan(self, snapshot: StageSnapshot) -> None:
        columns = self._steps.served_columns(snapshot)
        if self._tasks:
            episodes = columns[EPISODE]
            task_index = LabelledColumn(episodes, episodes.field, lambda rows: self._task_indices(rows[episodes.name]))
            columns = columns | {TASK_INDEX: task_index}
        self._plan = self._reader.plan(columns)
        self._planned = snapshot.columns, bool(self._tasks)

    def _task_indices(self, episodes: np.ndarray) -> np.ndarray:
        assert self._steps.snapshot is not None
        numbers, places = np.unique(episodes, return_inverse=True)
        tasks = self._steps.snapshot.tasks(numbers)
        return task_positions(tasks, self._tasks, is_given=bool(self._task_order))[places.reshape(episodes.shape)]
