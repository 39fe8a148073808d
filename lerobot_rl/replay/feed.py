"""From a sampler to finished batches: drawing, gathering, surviving evictions, and working ahead."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data.replay_buffers import Sampler

from lerobot_rl.episode import Key, as_key
from lerobot_rl.errors import EmptyBufferError
from lerobot_rl.replay.gather import Pick, Reach
from lerobot_rl.replay.samplers import StepSampler
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.upstream import to_tensordict


class Order(NamedTuple):
    """One draw of a sampler, not yet read."""

    pick: Pick
    info: dict[Key, np.ndarray]  # added to the batch
    ends_epoch: bool
    oldest: int  # the first stored step when it was drawn


class Feed:
    """Draws happen on the caller's thread, so prefetching does not change which batches a seed gives."""

    def __init__(self, storage: EpisodeStorage, reach: Reach, prefetch: int) -> None:
        self._storage = storage
        self._reach = reach
        self._prefetch = prefetch
        self._worker = ThreadPoolExecutor(1, "lerobot_rl-prefetch") if prefetch else None
        self._queue: collections.deque[tuple[Order, Future[Any] | None]] = collections.deque()

    def next(
        self, sampler: Sampler, count: int, finish: Callable[[TensorDict], Any], *, ahead: bool
    ) -> tuple[Any, Order]:
        """A finished batch and its order. With `ahead`, it comes from the queue, which is topped up."""
        lock = self._storage.store.lock
        if not (ahead and self._worker):
            with lock:
                order = self._draw(sampler, count)
                batch = self._read(sampler, order)
            return finish(batch), order

        def prepare(order: Order) -> Any:
            return finish(self._read(sampler, order))

        with lock:
            while len(self._queue) <= self._prefetch:
                self._queue.append((self._draw(sampler, count), None))
            for position, (order, future) in enumerate(list(self._queue)):
                self._queue[position] = order, future or self._worker.submit(prepare, order)
            order, future = self._queue.popleft()
        assert future
        return future.result(), order

    def state_dict(self) -> list[dict[str, Any]]:
        """The orders in the queue. Their frames are not saved but read again."""
        wait([future for _, future in self._queue if future])
        return [
            {
                "pick": [torch.tensor(part) if isinstance(part, np.ndarray) else part for part in order.pick],
                "info": {key: torch.tensor(value) for key, value in order.info.items()},
                "rest": [order.ends_epoch, order.oldest],
            }
            for order, _ in self._queue
        ]

    def load_state_dict(self, orders: list[dict[str, Any]]) -> None:
        wait([future for _, future in self._queue if future])
        self._queue.clear()
        for order in orders:
            pick = Pick._make(part.numpy() if isinstance(part, torch.Tensor) else part for part in order["pick"])
            info = {key: value.numpy() for key, value in order["info"].items()}
            self._queue.append((Order(pick, info, *order["rest"]), None))

    def _draw(self, sampler: Sampler, count: int) -> Order:
        storage = self._storage
        runs = storage.refresh()
        if isinstance(sampler, StepSampler):
            steps, info = sampler.draw(count)
            length, pad = sampler.length, sampler.pad
        else:
            if not len(runs):
                raise EmptyBufferError(f"{storage.store.root} has no finished episode with steps to sample.")
            storage.pinned = True
            try:
                index, tensors = sampler.sample(storage, count)
            finally:
                storage.pinned = False
            steps, length, pad = storage.steps_at(index), None, False
            info = {as_key(key): torch.as_tensor(value).numpy() for key, value in tensors.items()}
        limits = runs.stops(steps) if storage.filters else None
        return Order(Pick(steps, length, pad, limits), info, sampler.ran_out, storage.store.head.start)

    def _read(self, sampler: Sampler, order: Order) -> TensorDict:
        """Gather an order, and replace the samples that a writer evicted before or while they were copied."""
        store = self._storage.store
        batch, sound = self._gather(order)
        if sound is None:
            return batch
        with store.lock:
            count, parts = len(batch), []
            while sound is not None:
                if isinstance(sampler, StepSampler):  # a stock sampler's samples may belong together
                    parts.append(batch[torch.from_numpy(sound)])
                    count = len(batch) - len(parts[-1])
                batch, sound = self._gather(self._draw(sampler, count))
            return torch.cat([*parts, batch])

    def _gather(self, order: Order) -> tuple[TensorDict, np.ndarray | None]:
        """The batch, and which of its samples are sound unless all are."""
        columns = self._storage.read(order.pick, self._reach)
        shape = columns[("index",)].shape
        for key, value in order.info.items():
            columns[key] = np.repeat(value[:, None], shape[1], axis=1) if value.ndim < len(shape) else value
        batch = to_tensordict(columns, shape)
        oldest = self._storage.store.refresh().start
        if oldest == order.oldest:
            return batch, None
        sound = order.pick.starts - ((self._reach.frame_stack or 1) - 1) >= oldest
        return batch, None if sound.all() else sound
