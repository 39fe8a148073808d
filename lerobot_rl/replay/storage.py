"""The steps of a store, or a selection of them, as a TorchRL storage."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np
import torch
from tensordict import TensorDict

from lerobot_rl.episode import Columns, Key, as_key
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.replay.column import Column, Source
from lerobot_rl.replay.derived import DerivedColumn
from lerobot_rl.replay.gather import Pick, Reach, gather
from lerobot_rl.replay.runs import Bounds, Runs
from lerobot_rl.replay.store import Store
from lerobot_rl.upstream import StorageBase, to_tensordict

Filter = Callable[[TensorDict], Any]
"""From an episode without its frames to one bool for all of it, or one for each step."""

_ONE_STEP = Reach()


class EpisodeStorage(StorageBase):
    """Positions `0 .. len - 1` run round the ring as in any TorchRL storage.

    Without a filter a stored step's number, which batches carry as `index`, is a valid position too.
    """

    def __init__(
        self, store: Store, filters: Sequence[Filter] = (), derived: dict[Key, DerivedColumn] | None = None
    ) -> None:
        super().__init__(store.capacity)
        self.store = store
        self.filters = tuple(filters)
        self.derived = {} if derived is None else derived  # shared with views
        self.runs = Runs(store, self._find_selected) if filters else Runs.of_episodes(store)
        self.pinned = False  # set, under the store's lock, while a sampler must see one commit throughout
        self._source = Source({})
        self._whole: AllSteps | None = None

    def refresh(self) -> Runs:
        """Catch up with the last commit, and return the selected steps."""
        with self.store.lock:
            if self.pinned:
                return self.runs
            self.store.refresh()
            for column in self.derived.values():
                column.catch_up()
            return self.runs.update()

    def span(self) -> tuple[int, int]:
        return self.runs.first, self.runs.end

    def __len__(self) -> int:
        return len(self.refresh())

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    def columns(self) -> dict[Key, Column]:
        """The columns that batches are made of: the recorded ones, with derived ones added or in their place."""
        if not self.derived:
            return self.store.columns
        return self.store.columns | {key: derived.column for key, derived in self.derived.items() if derived.column}

    def steps_at(self, index: Any) -> np.ndarray:
        """The step numbers at an int, a slice, a mask or an array of positions."""
        if isinstance(index, tuple) and len(index) == 1:
            index = index[0]
        runs, count = self.runs, len(self.runs)
        if isinstance(index, slice):
            positions = np.arange(*index.indices(count))
        else:
            positions = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
            if positions.dtype == bool and positions.shape == (count,):
                positions = np.flatnonzero(positions)
            elif positions.dtype.kind not in "iu" and positions.size:
                raise IndexError(f"Steps are indexed by whole numbers, not by {positions.dtype}.")
            positions = positions.astype(np.int64)
            valid = (positions >= -count) & (positions < count)
            if not self.filters:
                valid |= (positions >= runs.first) & (positions < runs.end)
            if not valid.all():
                raise IndexError(f"Index {positions[~valid].flat[0]} is not among the {count} stored steps.")
        return runs.steps(runs.first + (positions - runs.first) % max(count, 1))

    def read(self, pick: Pick, reach: Reach = _ONE_STEP, keys: Sequence[Key] | None = None) -> Columns:
        columns = self.columns()
        if keys is not None:
            return gather(self.store, Source({key: columns[key] for key in keys}), pick, reach)
        source = self._source
        if source.columns is not columns and source.columns != columns:
            source = self._source = Source(columns)
        return gather(self.store, source, pick, reach)

    def read_at(self, index: Any, keys: Sequence[Key] | None = None) -> TensorDict:
        """A copy of the steps at `index`, read again if another process evicted one of them meanwhile."""
        with self.store.lock:
            while True:
                self.refresh()
                steps = self.steps_at(index)
                if not steps.size and not self.store.files:
                    return TensorDict(batch_size=steps.shape)
                columns = self.read(Pick(steps.reshape(-1)), keys=keys)
                if self.pinned or not steps.size or self.store.refresh().start <= steps.min():
                    shaped = {key: c.reshape(steps.shape + c.shape[1:]) for key, c in columns.items()}
                    return to_tensordict(shaped, steps.shape)

    def get(self, index: Any) -> "TensorDict | AllSteps":
        """`storage[:]` is lazy, because stock slice samplers evaluate it for every batch."""
        if not (isinstance(index, slice) and index == slice(None)):
            return self.read_at(index)
        self.refresh()
        if self._whole is None or self._whole.span != self.span():
            self._whole = AllSteps(self)
        return self._whole

    def episode(self, number: int, keys: Sequence[Key] | None = None) -> TensorDict | None:
        """A copy of what is stored of an episode, or None if it has been evicted."""
        with self.store.lock:
            while True:
                self.refresh()
                steps = self.store.steps_of(number)
                if not len(steps):
                    return None
                columns = self.read(Pick(steps), keys=keys)
                if self.store.refresh().start <= steps[0]:
                    del columns[("index",)]
                    return to_tensordict(columns, steps.shape)

    def episode_numbers(self) -> Sequence[int]:
        """The episodes that have a selected step, oldest first."""
        with self.store.lock:
            runs = self.refresh()
            if not self.filters:
                return range(self.store.first_episode, self.store.head.episodes)
            return list(dict.fromkeys(map(self.store.episode_at, runs.bounds()[0].tolist())))

    def contains(self, item: Any) -> bool:
        return bool(np.all((np.asarray(item) >= 0) & (np.asarray(item) < len(self))))

    def state_dict(self) -> dict[str, Any]:
        raise StorageError("The steps live in the buffer's folder. Use the buffer's own state_dict or dumps.")

    def _find_selected(self, step: int) -> Bounds:
        store = self.store
        edges = [np.empty(0, np.int64)]
        keys = [key for key in self.columns() if store.files and key not in store.files.large]
        for number in range(store.episode_at(step), store.head.episodes):
            steps = store.steps_of(number)
            episode = to_tensordict(self.read(Pick(steps), keys=keys), steps.shape)
            selected = np.ones(len(steps), bool)
            for where in self.filters:
                verdict = np.asarray(where(episode)).reshape(-1)
                if verdict.dtype != bool or len(verdict) not in (1, len(steps)):
                    raise ConfigError(
                        f"A filter must return one bool, or one for each of the episode's {len(steps)} steps; "
                        f"this one returned {len(verdict)} of {verdict.dtype}."
                    )
                selected &= verdict
            edges.append(steps[0] + np.flatnonzero(np.diff(selected, prepend=False, append=False)))
        bounds = np.concatenate(edges)
        return bounds[0::2], bounds[1::2]


class AllSteps:
    """Every step of a storage, of which only the keys that are asked for are read."""

    def __init__(self, storage: EpisodeStorage) -> None:
        self._storage = storage
        self.span = storage.span()
        self._read: dict[Key, torch.Tensor] = {}

    def __len__(self) -> int:
        return self.span[1] - self.span[0]

    def __getitem__(self, key: str | Key) -> torch.Tensor:
        key = as_key(key)
        if key not in self._read:
            stored = key[1:] if key[0] == "next" and key not in self._storage.columns() else key
            self._read[key] = self._storage.read_at(slice(None), keys=[stored])[key]
        return self._read[key]

    def get(self, key: str | Key, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


class Episodes(Sequence[TensorDict]):
    """The episodes that were stored when this was made. Each is copied from disk when it is asked for."""

    def __init__(self, storage: EpisodeStorage, numbers: Sequence[int]) -> None:
        self._storage = storage
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> TensorDict: ...
    @overload
    def __getitem__(self, index: slice) -> "Episodes": ...
    def __getitem__(self, index: int | slice) -> "TensorDict | Episodes":
        if isinstance(index, slice):
            return Episodes(self._storage, self._numbers[index])
        episode = self._storage.episode(self._numbers[index])
        if episode is None:
            raise StorageError(f"Episode {self._numbers[index]} has been evicted.")
        return episode

    def __iter__(self) -> Iterator[TensorDict]:
        return (episode for episode in map(self._storage.episode, self._numbers) if episode is not None)

    def __repr__(self) -> str:
        return f"<{len(self)} episodes of {self._storage.store.root}>"
