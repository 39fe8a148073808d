"""The steps of a buffer's folder, or a selection of them, as a TorchRL storage."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict

from lerobot_rl.errors import StorageError
from lerobot_rl.migrations.derived import upgrade_column
from lerobot_rl.replay.filters import AnyFilter, select
from lerobot_rl.replay.runs import RunFilter
from lerobot_rl.replay.sampling.gather import OLDEST_READ, ONE_STEP, SEQUENCE_KEYS, Pick, Plan, gather, gather_episode
from lerobot_rl.replay.sampling.ranges import Bounds, StepRanges
from lerobot_rl.replay.unfinished import UnfinishedSteps
from lerobot_rl.spec.episode import PER_EPISODE, TASK, Columns, Key, as_key, is_next_observation
from lerobot_rl.spec.judgements import own_values
from lerobot_rl.store.column import BatchColumns, Column
from lerobot_rl.store.derived.column import Compute, DerivedColumn
from lerobot_rl.store.derived.fingerprint import fingerprint
from lerobot_rl.store.derived.served import ServedColumns
from lerobot_rl.store.folder import BufferFolder, Snapshot
from lerobot_rl.upstream import StorageBase, to_tensordict


class EpisodeStorage(StorageBase):
    """Positions `0 .. len - 1` run round the ring as in any TorchRL storage.

    While no step is left out, a stored step's number, which batches carry as `index`, is a valid position too.
    """

    def __init__(
        self, folder: BufferFolder, filters: Sequence[AnyFilter] = (), derived: ServedColumns | None = None
    ) -> None:
        super().__init__(folder.capacity)
        self.folder = folder
        self.filters = tuple(filters)
        # What an agent leaves out follows from the data, as a drop does, and never cuts an episode's end.
        self.has_own_filter = not all(isinstance(each, RunFilter) for each in filters)
        self.derived = ServedColumns(folder) if derived is None else derived
        self.ranges = StepRanges(folder, self._find_selected) if filters else StepRanges.of_episodes(folder)
        self.unfinished: UnfinishedSteps | None = None  # if episodes under way are sampled too
        self.pinned = False  # set, under the folder's lock, while a sampler must see one commit throughout
        self.splits_episodes = False  # whether the filters have kept only part of some episode
        # One value, as the prefetch thread has no lock.
        self._reading = folder.snapshot, BatchColumns(folder.snapshot.labelled)
        self._builds: dict[Key, str] = {}  # of the derived columns in `_reading`
        self._whole: AllSteps | None = None

    def refresh(self) -> StepRanges:
        """Catch up with the last commit, and return the selected steps."""
        with self.folder.lock:
            if self.pinned:
                return self.ranges
            self.folder.refresh()
            if self._reading[0] is not self.folder.snapshot or self.derived or self._builds:
                self._follow_columns()
            return self.ranges.update()

    @property
    def is_selective(self) -> bool:
        """Whether filters or edits leave out steps, as of the folder's snapshot."""
        return bool(self.filters) or self.folder.snapshot.labels.edits.cuts

    def span(self) -> tuple[int, int]:
        return self.ranges.first, self.ranges.end

    def __len__(self) -> int:
        return len(self.refresh())

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    def columns(self) -> dict[Key, Column]:
        """The recorded columns, with derived ones added or in their place, as of the folder's snapshot."""
        return self.derived.columns()

    def steps_at(self, index: Any) -> np.ndarray:
        """The step numbers at an int, a slice, a mask or an array of positions."""
        if isinstance(index, tuple) and len(index) == 1:
            index = index[0]
        ranges, count = self.ranges, len(self.ranges)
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
            if not self.is_selective:
                valid |= (positions >= ranges.first) & (positions < ranges.end)
            if not valid.all():
                raise IndexError(f"Index {positions[~valid].flat[0]} is not among the {count} stored steps.")
        return ranges.steps(ranges.first + (positions - ranges.first) % max(count, 1))

    def steps_numbered(self, index: Any) -> np.ndarray:
        """Like `steps_at`, but an array of whole numbers is a batch's `index`, even if steps are left out."""
        if isinstance(index, tuple) and len(index) == 1:
            index = index[0]
        if not (self.is_selective and isinstance(index, torch.Tensor | np.ndarray | list)):
            return self.steps_at(index)
        steps = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
        if steps.dtype.kind not in "iu":
            return self.steps_at(index)
        if not (held := self.ranges.holds(steps)).all():
            raise IndexError(
                f"Step {steps[~held].flat[0]} is not in this view, which takes arrays as step numbers. "
                "A filter or an edit may have left it out."
            )
        return steps.astype(np.int64)

    @property
    def reading(self) -> tuple[Snapshot, BatchColumns]:
        """The commit and the served columns of the last `refresh`; the same object for as long as neither changes."""
        return self._reading

    def read(self, pick: Pick, keys: Sequence[Key] | None = None, *, next_keys: bool = True) -> Columns:
        """Copy steps that were stored at the last `refresh` or earlier. This needs no lock."""
        snapshot, source = self._reading
        stored = None if keys is None else [key for key in keys if key not in SEQUENCE_KEYS]
        if stored is not None:
            source = BatchColumns({key: source.columns[key] for key in stored}, next_keys=next_keys)
        return gather(snapshot, source, pick, ONE_STEP if keys and stored == list(keys) else Plan(sequence_keys=True))

    def read_at(
        self,
        index: Any,
        keys: Sequence[Key] | None = None,
        *,
        numbered: bool = False,
        read: Callable[[np.ndarray], Columns] | None = None,
    ) -> TensorDict:
        """A copy of the steps at `index`. Where the writer evicts one meanwhile, its successor is read.

        `read` replaces the plain way from step numbers to their values.
        """
        read = read or (lambda steps: self.read(Pick(steps), keys))
        with self.folder.lock:
            copied = None
            while True:
                self.refresh()
                steps = self.steps_numbered(index) if numbered else self.steps_at(index)
                if not steps.size and not self.folder.snapshot.files:
                    return TensorDict(batch_size=steps.shape)
                wanted = steps.reshape(-1)
                if copied is None or len(copied) != len(wanted):
                    columns = read(wanted)
                else:  # copying everything again might never outrun the writer
                    changed = (wanted != copied) | (columns.get(OLDEST_READ, copied) < self.folder.snapshot.head.start)
                    for key, values in read(wanted[changed]).items():
                        columns[key][changed] = values
                if self.pinned or not steps.size or self.folder.head.start <= columns.get(OLDEST_READ, steps).min():
                    columns.pop(OLDEST_READ, None)
                    shaped = {key: c.reshape(steps.shape + c.shape[1:]) for key, c in columns.items()}
                    return to_tensordict(shaped, steps.shape)
                copied = wanted

    def get(self, index: Any) -> "TensorDict | AllSteps":
        """`storage[:]` is lazy, because stock slice samplers evaluate it for every batch."""
        if not (isinstance(index, slice) and index == slice(None)):
            return self.read_at(index)
        self.refresh()
        if self._whole is None or self._whole.span != self.span():
            self._whole = AllSteps(self)
        return self._whole

    def episode(self, number: int) -> TensorDict | None:
        """A copy of what is stored of an episode, or None if it has been evicted or dropped."""
        with self.folder.lock:
            self.refresh()
            columns = gather_episode(self.folder, *self._reading, number)
            labels = self._reading[0].labels
        if not columns:
            return None
        episode, metadata = to_tensordict(columns, columns.pop(("index",)).shape), labels.metadata(number)
        if labels.task_count and TASK not in columns:
            episode.set_non_tensor(TASK, metadata.task)
        for name, value in own_values(metadata.values).items():
            if isinstance(value, str):
                episode.set((PER_EPISODE, name), NonTensorData(value, batch_size=episode.shape))
            else:
                episode.set((PER_EPISODE, name), torch.from_numpy(value).expand(len(episode), *value.shape))
        return episode

    def episode_numbers(self) -> Sequence[int]:
        """The episodes that have a selected step, oldest first."""
        with self.folder.lock:
            ranges = self.refresh()
            if not self.is_selective:
                return range(self.folder.snapshot.first_episode, self.folder.snapshot.head.episodes)
            first, table = self.folder.snapshot.first_episode, self.folder.snapshot.table
            return (first + np.unique(table["stop"][first:].searchsorted(ranges.bounds()[0], "right"))).tolist()

    def derive(self, key: Key, compute: Compute | None, producer: str, *, per_step: bool, trusted: bool) -> None:
        function = None if compute is None or trusted else fingerprint(compute)
        column = DerivedColumn(self.folder, key, producer, compute, per_step, function)
        with self.folder.lock:
            self.folder.refresh()
            upgrade_column(self.folder, key, producer)
            self.derived.add(column)

    def delete_derived(self, key: Key, producer: str) -> None:
        with self.folder.lock:
            self.derived.delete(key, producer)

    def contains(self, item: Any) -> bool:
        return bool(np.all((np.asarray(item) >= 0) & (np.asarray(item) < len(self))))

    def state_dict(self) -> dict[str, Any]:
        raise StorageError("The steps live in the buffer's folder. Use the buffer's own state_dict or dumps.")

    def _follow_columns(self) -> None:
        snapshot, columns = self.folder.snapshot, self.columns()
        if snapshot is self._reading[0] and columns == self._reading[1].columns:
            return
        builds = self.derived.builds()
        is_edited = snapshot.labels.edits is not self._reading[0].labels.edits
        if is_edited or builds != self._builds:
            self._builds, self._whole, self.splits_episodes = builds, None, False
            self.revision += 1
            if is_edited or self.filters:
                self.ranges.restart()
        self._reading = snapshot, BatchColumns(columns)

    def _find_selected(self, step: int) -> Bounds:
        starts, stops, splits_episodes = select(self.folder, self.columns(), self.filters, step)
        self.splits_episodes |= splits_episodes
        return starts, stops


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
            with self._storage.folder.lock:
                stored = key[1:] if is_next_observation(key) and key not in self._storage.columns() else key
            self._read[key] = self._storage.read_at(slice(None), keys=[stored])[key]
        return self._read[key]

    def get(self, key: str | Key, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


class EpisodeSequence(Sequence[TensorDict]):
    """The episodes that were stored when this was made. Each is copied from disk when it is asked for."""

    def __init__(self, storage: EpisodeStorage, numbers: Sequence[int]) -> None:
        self._storage = storage
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> TensorDict: ...
    @overload
    def __getitem__(self, index: slice) -> "EpisodeSequence": ...
    def __getitem__(self, index: int | slice) -> "TensorDict | EpisodeSequence":
        if isinstance(index, slice):
            return EpisodeSequence(self._storage, self._numbers[index])
        episode = self._storage.episode(self._numbers[index])
        if episode is None:
            raise StorageError(f"Episode {self._numbers[index]} has been evicted or dropped.")
        return episode

    def __iter__(self) -> Iterator[TensorDict]:
        return (episode for episode in map(self._storage.episode, self._numbers) if episode is not None)

    def __repr__(self) -> str:
        return f"<{len(self)} episodes of {self._storage.folder.root}>"
