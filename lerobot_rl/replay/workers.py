"""A buffer in other processes: what it is pickled as, how each copy draws its own batches, and DataLoaders."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.replay.filters import AnyFilter
from lerobot_rl.replay.sampling.transforms import fresh_seed
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.store import forks
from lerobot_rl.store.derived.served import Layer, ServedColumns
from lerobot_rl.store.folder import BufferFolder


class StorageRecipe(NamedTuple):
    """What another process needs to serve the same steps and columns. No step is in it."""

    root: Path
    id: str
    is_synced: bool
    filters: tuple[AnyFilter, ...]
    layers: list[Layer]

    @classmethod
    def of(cls, storage: EpisodeStorage) -> "StorageRecipe":
        folder = storage.folder
        is_synced = durable.needs_syncs(folder.root)
        return cls(folder.root, folder.id, is_synced, storage.filters, storage.derived.layers())

    def open(self) -> EpisodeStorage:
        if not self.root.exists() or (folder := BufferFolder(self.root)).id != self.id:
            raise StorageError(f"{self.root} has been deleted or replaced since this buffer was pickled.")
        if not self.is_synced:
            durable.unsynced.add(self.root.parent)
        return EpisodeStorage(folder, self.filters, ServedColumns.of_layers(folder, self.layers))


class Seeding:
    """A buffer's seed, and from it a new one for each copy that is forked or unpickled in another process.

    Copies are told apart by how many were made before, so workers differ from each other and from one epoch to the
    next, and a program that is run again repeats them. A seed that the user did not give came from torch's global
    generator; then a DataLoader's worker follows the seed that the loader gives it, as stock datasets do.
    """

    def __init__(self, seed: int, *, is_given: bool) -> None:
        self.seed, self.is_given = seed, is_given
        self.is_stale = False  # in a copy that has yet to call `renew`
        self._lineage: list[int] = []
        self._forks_before, self._pickles = forks.count(), 0
        forks.watch(self)

    @classmethod
    def of(cls, seed: int | None) -> "Seeding":
        return cls(fresh_seed() if seed is None else int(seed), is_given=seed is not None)

    def after_fork(self) -> None:
        self._lineage += [forks.count() - self._forks_before, self._pickles]
        self.is_stale = True

    def __reduce__(self) -> tuple[Any, ...]:
        self._pickles += 1
        return _unpickle_seeding, (self.seed, self.is_given, [*self._lineage, 0, self._pickles], os.getpid())

    def renew(self) -> int:
        """Not at the fork itself, since a worker learns its number later."""
        lineage, worker = self._lineage, get_worker_info()
        if worker:
            lineage = [*lineage, worker.id] if self.is_given else [worker.seed]
        self.seed = int(np.random.SeedSequence(self.seed, spawn_key=lineage).generate_state(1, np.uint64)[0] >> 1)
        self._lineage, self.is_stale = [], False
        return self.seed


def _unpickle_seeding(seed: int, is_given: bool, lineage: list[int], process: int) -> Seeding:
    seeding = Seeding(seed, is_given=is_given)
    if process != os.getpid():
        seeding._lineage, seeding.is_stale = lineage, True
    return seeding


class BatchDataset(IterableDataset):
    """A buffer's batches, for a DataLoader with `batch_size=None`. Its workers share out `count` among them."""

    def __init__(self, replay: Any, count: int | None) -> None:
        self.replay_buffer, self._count = replay, count

    def __reduce__(self) -> tuple[Any, ...]:
        replay = self.replay_buffer  # which cannot be pickled itself if it is open for writing
        return BatchDataset, (replay if replay.writer.refusal else replay.view(), self._count)

    def __iter__(self) -> Iterator[Any]:
        count, worker = self._count, get_worker_info()
        if worker and count is not None:
            count = len(range(worker.id, count, worker.num_workers))
        return itertools.islice(self.replay_buffer, count)
