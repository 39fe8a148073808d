"""From a sampler to finished batches: drawing, gathering, surviving evictions, and working ahead."""

import collections
import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data.replay_buffers import Sampler, SliceSampler

from lerobot_rl.errors import ConfigError, EmptyBufferError
from lerobot_rl.replay.sampling.batch_reader import BatchReader, GatherOptions
from lerobot_rl.replay.sampling.gather import INDEX, OLDEST_READ, Pick
from lerobot_rl.replay.sampling.prioritized import PRIORITY_WEIGHT, checked_priorities, takes_priorities
from lerobot_rl.replay.sampling.read_ahead import ReadAhead
from lerobot_rl.replay.sampling.samplers import EpochSampler, StepSampler, UniformSampler, WindowSampler
from lerobot_rl.replay.sampling.under_way import UnderWayDraws
from lerobot_rl.replay.sampling.under_way_priorities import UnderWayPriorities
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import Columns, Key, as_key
from lerobot_rl.store import forks
from lerobot_rl.upstream import to_tensordict


class Order(NamedTuple):
    """One draw of a sampler, not yet read."""

    pick: Pick
    info: dict[Key, np.ndarray]  # added to the batch
    ends_epoch: bool
    oldest: int  # the first stored step when it was drawn


_UNIFORM = Order(Pick(np.empty(0, np.int64)), {}, False, 0)  # stands for a draw that was read ahead

Finish = Callable[[TensorDict], Any]

Served = tuple[Any, Columns | None, Order]
"""A finished batch, the columns that it was made of, and its order. No columns: evictions left nothing of it."""


class Pipeline:
    """Draws happen on the caller's thread, so prefetching does not change which batches a seed gives."""

    def __init__(
        self, storage: EpisodeStorage, options: GatherOptions, prefetch: int, generator: torch.Generator
    ) -> None:
        self._storage = storage
        self._reader = BatchReader(storage, options)
        self._options = options
        self._index_reader = self._reader
        if options.exclude:  # only from samples
            self._index_reader = BatchReader(storage, dataclasses.replace(options, exclude=None))
        self._goal_generator = generator if options.hindsight else None
        self._prefetch = prefetch
        self._queue: collections.deque[tuple[Order, Future[Served] | None]] = collections.deque()
        self._revision = storage.revision  # that the queue was drawn and read at
        self._announced: tuple[Sampler | None, int] = None, 0  # a stock sampler, and the step up to which it knows
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._worker = ThreadPoolExecutor(1, "lerobot_rl-prefetch") if self._prefetch else None
        self._read_ahead = ReadAhead()
        self._under_way: UnderWayDraws | None = None
        self.reread()

    def next(self, sampler: Sampler, count: int, finish: Finish, *, ahead: bool) -> Served:
        """With `ahead`, the batch comes from the queue, which is topped up if there is a worker."""
        storage = self._storage
        if storage.unfinished:
            with storage.folder.lock:
                columns = self._read_with_unfinished(sampler, count)
            if columns:
                return _serve(columns, _with_weights(columns), finish)
        if not (ahead and (self._worker or self._queue)):
            with storage.folder.lock:
                columns, order = self._read_now(sampler, count)
            return _serve(columns, order, finish)

        def prepare(order: Order) -> Served:
            return _serve(*self._read(sampler, order), finish)

        with storage.folder.lock:
            self._reader.follow()
            if self._revision != storage.revision:
                self._queue = collections.deque((order, None) for order, _ in self._queue if self._is_selected(order))
                self._revision = storage.revision
            while len(self._queue) <= self._prefetch:
                self._queue.append((self._draw(sampler, count), None))
            if self._worker:
                for position, (order, future) in enumerate(list(self._queue)):
                    self._queue[position] = order, future or self._worker.submit(prepare, order)
            order, future = self._queue.popleft()
            oldest = storage.folder.snapshot.head.start
        if oldest > order.oldest and (order.pick.starts < oldest).all():  # as after `empty`
            future = None
        return future.result() if future else prepare(order)

    def read_steps(self, steps: np.ndarray) -> Columns:
        """These steps with all the options. The caller holds the folder's lock, and checks for evictions afterwards."""
        reader = self._index_reader
        limits = ranges.stops(steps) if (ranges := reader.follow()) and self._storage.has_own_filter else None
        return reader.read(Pick(steps, limits=limits, chances=self._chances(len(steps))))

    def update_priority(self, sampler: Sampler, index: Any, priority: Any) -> None:
        """By step numbers. A stock sampler is given the positions that it draws, of the steps that are still there."""
        with self._storage.folder.lock:
            ranges = self._storage.refresh()
            under_way = self.follow_priorities(sampler)
            if under_way:
                under_way.update(*checked_priorities(index, priority))
            if isinstance(sampler, StepSampler):
                sampler.update_priority(index, priority)
                return
            self._announce_new_steps(sampler)
            steps, priorities = checked_priorities(index, priority)
            held = ranges.holds(steps)
            if held.any():
                kept = torch.tensor(priorities[held], dtype=torch.float32)
                sampler.update_priority(self._positions(steps[held]), kept, storage=self._storage)

    def follow_priorities(self, sampler: Sampler) -> UnderWayPriorities | None:
        """Give the sampler those of episodes that have ended, and return the rest. Hold the folder's lock."""
        unfinished = self._storage.unfinished
        priorities = self._draws_under_way(sampler).priorities if unfinished else None
        if unfinished and priorities:
            unfinished.refresh()
            priorities.follow()
        return priorities

    def reread(self) -> None:
        """Keep the queued orders, but forget the batches that were made of them."""
        self._queue = collections.deque((order, None) for order, _ in self._queue)

    def wait(self) -> None:
        """Until the worker is idle. The caller must not hold the folder's lock."""
        wait([future for _, future in self._queue if future])

    def state_dict(self) -> list[dict[str, Any]]:
        """The orders in the queue. Their frames are not saved but read again."""
        self.wait()
        return [
            {
                "pick": [torch.tensor(part) if isinstance(part, np.ndarray) else part for part in order.pick],
                "info": {key: torch.tensor(value) for key, value in order.info.items()},
                "rest": [order.ends_epoch, order.oldest],
            }
            for order, _ in self._queue
        ]

    def load_state_dict(self, orders: list[dict[str, Any]]) -> None:
        self.wait()
        self._queue.clear()
        self._revision = self._storage.revision
        for order in orders:
            parts: list[Any] = [part.numpy() if isinstance(part, torch.Tensor) else part for part in order["pick"]]
            info = {key: value.numpy() for key, value in order["info"].items()}
            self._queue.append((Order(Pick(*parts), info, *order["rest"]), None))

    def _draws_under_way(self, sampler: Sampler) -> UnderWayDraws:
        assert self._storage.unfinished and isinstance(sampler, StepSampler)
        if self._under_way is None or self._under_way.sampler is not sampler:
            self._under_way = UnderWayDraws(self._storage.unfinished, sampler, self._reader, self._options)
        return self._under_way

    def _read_with_unfinished(self, sampler: Sampler, count: int) -> Columns | None:
        """None if no episode under way can be drawn. Nothing is read ahead, so none is served after its discard."""
        draws = self._draws_under_way(sampler)
        self._reader.follow()
        folder = self._storage.folder
        while draws.follow():
            tasks = folder.snapshot.labels.tasks
            is_under_way = draws.choose_samples(count)
            under_way_count = int(is_under_way.sum())
            under_way = draws.read(under_way_count) if under_way_count else None
            if under_way_count and under_way is None:
                continue
            stored = None
            if under_way_count < count:
                stored, _ = self._read(sampler, self._draw(sampler, count - under_way_count))
            if folder.snapshot.labels.tasks == tasks:  # or the two parts would number them differently
                return draws.join(is_under_way, under_way, stored)
        return None

    def _announce_new_steps(self, sampler: Sampler) -> None:
        """As a stock buffer does at each write, so that a sampler can give them their first priority."""
        told, stop = self._announced
        self._announced = sampler, self._storage.folder.snapshot.head.stop
        steps = self._storage.ranges.members(stop if told is sampler else 0)
        if len(steps):
            sampler.extend(self._positions(steps))
            sampler.mark_update(self._positions(steps), storage=self._storage)

    def _positions(self, steps: np.ndarray) -> torch.Tensor:
        ranges = self._storage.ranges
        return torch.from_numpy(ranges.ranks(steps) % len(ranges))

    def _is_selected(self, order: Order) -> bool:
        ranges, pick = self._storage.ranges, order.pick
        if pick.limits is None and not self._storage.is_selective:
            return True
        if not ranges.holds(pick.starts).all():
            return False
        stops = ranges.stops(pick.starts)
        if pick.limits is None:  # an edit may have cut a window short
            return pick.pad or bool((pick.starts + (pick.length or 1) <= stops).all())
        return np.array_equal(stops, pick.limits)

    def _read_now(self, sampler: Sampler, count: int) -> tuple[Columns | None, Order]:
        reader = self._reader
        if type(sampler) not in (UniformSampler, WindowSampler) or not (reader.follow() and reader.is_light):
            return self._read(sampler, self._draw(sampler, count))
        if columns := self._read_ahead.take(reader.reading, sampler, count, self._read_if_intact):
            return columns, _UNIFORM
        columns, order = self._read(sampler, self._draw(sampler, count))
        assert columns
        self._read_ahead.measure(columns)
        return columns, order

    def _read_if_intact(self, sampler: StepSampler, count: int) -> Columns | None:
        columns, sound = self._gather(self._draw(sampler, count))
        return columns if sound is None else None

    def _draw(self, sampler: Sampler, count: int) -> Order:
        storage = self._storage
        ranges = self._reader.follow()
        self._reader.check_room(count * ((getattr(sampler, "length", None) or 1) + getattr(sampler, "burn_in", 0)))
        if isinstance(sampler, StepSampler):
            steps, info = sampler.draw(count)
            length, pad, burn_in = sampler.length, sampler.pad, sampler.burn_in
        else:
            if not len(ranges):
                raise EmptyBufferError(f"{storage.folder.root} has no finished episode with steps to sample.")
            if storage.splits_episodes and isinstance(sampler, SliceSampler):
                raise ConfigError(
                    "This view keeps parts of episodes, which TorchRL's SliceSampler would join. "
                    "Use lerobot_rl.WindowSampler."
                )
            if takes_priorities(sampler):
                self._announce_new_steps(sampler)
            storage.pinned = True
            try:
                index, tensors = sampler.sample(storage, count)
            finally:
                storage.pinned = False
            steps, length, pad, burn_in = storage.steps_at(index), None, False, 0
            info = {as_key(key): torch.as_tensor(value).numpy() for key, value in tensors.items()}
        limits = ranges.stops(steps) if storage.has_own_filter else None
        pick = Pick(steps, length, pad, limits, burn_in, self._chances(len(steps)))
        return Order(pick, info, sampler.ran_out, storage.folder.snapshot.head.start)

    def _chances(self, count: int) -> np.ndarray | None:
        if self._goal_generator is None:
            return None
        return torch.rand(count, generator=self._goal_generator, dtype=torch.float64).numpy()

    def _read(self, sampler: Sampler, order: Order) -> tuple[Columns | None, Order]:
        """Gather an order, and make up for the samples that the writer evicted before or while they were copied."""
        if not len(order.pick.starts):
            return None, order
        columns, sound = self._gather(order)
        if sound is None:
            return columns, order
        if isinstance(sampler, EpochSampler):  # replacements would come from a later batch, or a later epoch
            usable = sound.any() and not sampler.drops_short_batches
            return _rows(columns, sound) if usable else None, order
        with self._storage.folder.lock:
            count = total = len(sound)
            parts = []
            while sound is not None:
                if isinstance(sampler, StepSampler) and sound.any():  # a stock sampler's samples may belong together
                    parts.append(_rows(columns, sound))
                    count -= int(sound.sum())
                redrawn = self._draw(sampler, count)
                order = order._replace(ends_epoch=order.ends_epoch or redrawn.ends_epoch)
                columns, sound = self._gather(redrawn)
                if parts and parts[0].keys() != columns.keys():  # as when the first task has come, so begin again
                    count = total
                    parts = []
                    sound = np.zeros(total, bool)
        return {key: np.concatenate([part[key] for part in (*parts, columns)]) for key in columns}, order

    def _gather(self, order: Order) -> tuple[Columns, np.ndarray | None]:
        """The batch, and which of its samples are sound unless all are."""
        columns = self._reader.read(order.pick)
        shape, oldest_read = columns[INDEX].shape, columns.pop(OLDEST_READ, order.pick.starts)
        for key, value in order.info.items():
            columns[key] = np.repeat(value[:, None], shape[1], axis=1) if value.ndim < len(shape) else value
        oldest = self._storage.folder.head.start
        if oldest == order.oldest:
            return columns, None
        sound = oldest_read >= oldest
        return columns, None if sound.all() else sound


def _serve(columns: Columns | None, order: Order, finish: Finish) -> Served:
    return finish(to_tensordict(columns, columns[INDEX].shape)) if columns else None, columns, order


def _with_weights(columns: Columns) -> Order:
    """What stands for the order of a batch that was drawn in two parts."""
    return _UNIFORM._replace(info={key: columns[key] for key in [PRIORITY_WEIGHT] if key in columns})


def _rows(columns: Columns, chosen: np.ndarray) -> Columns:
    return {key: column[chosen] for key, column in columns.items()}
