"""`ExperienceReplay`: a folder of episodes behind TorchRL's replay buffer interface."""

import numbers
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import replay_buffers as stock
from torchrl.envs import Compose, Transform

from lerobot_rl.durable import PathLike
from lerobot_rl.errors import ConfigError, EmptyBufferError, check_count, check_flag
from lerobot_rl.media.resize import CropResize
from lerobot_rl.replay.admission import admit
from lerobot_rl.replay.filters import AnyFilter, BySplit, ByTask, Filter
from lerobot_rl.replay.parts import Parts, sampler_for, unfinished_steps, with_advice
from lerobot_rl.replay.quality.selection import Selection, filter_of, select_episodes
from lerobot_rl.replay.quality.table import table_of
from lerobot_rl.replay.quality.trimming import with_idle_trimmed
from lerobot_rl.replay.runs import RunFilter
from lerobot_rl.replay.sampling import sampler_state
from lerobot_rl.replay.sampling.flat import flat_steps, is_flat_observation
from lerobot_rl.replay.sampling.one_key import steps_with_key
from lerobot_rl.replay.sampling.options import SampleOptions, check_options, gather_options, to_device
from lerobot_rl.replay.sampling.pipeline import Pipeline
from lerobot_rl.replay.sampling.prioritized import PrioritizedSampler, masked_priority, takes_priorities
from lerobot_rl.replay.sampling.samplers import StepSampler
from lerobot_rl.replay.sampling.transforms import (
    RandomShift,
    apply_transforms,
    check_seed,
    check_transform,
    flatten,
    fresh_seed,
)
from lerobot_rl.replay.statistics import statistics
from lerobot_rl.replay.storage import EpisodeSequence
from lerobot_rl.replay.workers import BatchDataset, Seeding, StorageRecipe
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import REWARD, Columns, EpisodeOrigin, Key, Schema, as_key, key_name
from lerobot_rl.spec.metadata import EpisodeMetadata, Task
from lerobot_rl.spec.tag import tagged_specs
from lerobot_rl.store.derived.column import Compute, Derivation
from lerobot_rl.store.episode_store import Changed, EpisodeStore, HistoryEntry, Request
from lerobot_rl.store.labels.editing import Labels
from lerobot_rl.store.lock import after_write
from lerobot_rl.store.writer import EpisodeWriter, close_quietly
from lerobot_rl.upstream import BufferBase, unused_copy

if TYPE_CHECKING:
    import pandas as pd

_INDEX: Key = ("index",)


class ExperienceReplay(BufferBase):
    """Episodes in a memmapped folder that survives any crash, with each observation stored once.

    With a `capacity` in steps, the folder is created if need be and its write lock is taken at once. Without one, an
    existing folder is opened, and the lock is taken only by a first write; so any process can watch a running one.
    With None for `root`, the folder is a temporary one that is never synced, and goes when the buffer and its views do.

    With `frames="jpeg"`, a new buffer stores images over 128 px on their longer side as JPEG. Without it pixels stay
    exact. An existing buffer keeps its own setting.

    It is the interface to four parts: the `store` has the episodes and their labels, the writer adds to them, the
    storage selects steps and serves their columns, and the pipeline samples those.
    """

    def __init__(
        self,
        root: PathLike | None,
        capacity: int | None = None,
        *,
        read_only: bool = False,
        frames: str | None = None,
        **options: Unpack[SampleOptions],
    ) -> None:
        check_options(options)
        self._assemble(Parts.open(root, capacity, read_only, frames, options))

    @staticmethod
    def of_parts(parts: Parts) -> "ExperienceReplay":
        return object.__new__(ExperienceReplay)._assemble(parts)

    def _assemble(self, parts: Parts) -> Self:
        storage, writer, options, seeding, source = parts
        self.store = EpisodeStore(storage.folder.root, storage.folder)
        self._steps = storage
        self._episode_writer = writer
        self._source = source or writer  # whose episodes under way it can sample
        self._options = options
        self._seeding = seeding
        self._stock_generator = torch.Generator().manual_seed(seeding.seed)
        sampler = sampler_for(options)
        transform = options.get("transform")
        batch_size = options.get("batch_size")
        super().__init__(
            storage=storage,
            writer=writer,
            sampler=sampler.bind(storage.ranges, seeding.seed) if isinstance(sampler, StepSampler) else sampler,
            batch_size=batch_size and int(batch_size),
            collate_fn=options.get("collate_fn"),
            # A transform belongs to one parent, and the caller may give this one to an env as well.
            transform=transform.clone() if isinstance(transform, Transform) else transform,
            generator=self._stock_generator,
        )
        self._pipeline = Pipeline(storage, gather_options(options), options.get("prefetch") or 0, self._stock_generator)
        self._steps.unfinished = unfinished_steps(self._steps, self._source, self.sampler, self._options)
        self._device = options.get("device")
        self._pin = bool(options.get("pin_memory")) and torch.cuda.is_available()
        if not writer.refusal:
            weakref.finalize(self, after_write, close_quietly, writer)
        return self

    # What it holds

    @property
    def root(self) -> Path:
        return self.store.root

    @property
    def capacity(self) -> int:
        return self._steps.folder.capacity

    @property
    def frames(self) -> str | None:
        """How large images that are written as pixels are stored: "jpeg", or None for exactly."""
        return self._steps.folder.frames

    @property
    def schema(self) -> Schema:
        """The shape and dtype of each recorded key, after a view's `resize`. Empty until the first episode ends."""
        return self._steps.derived.schema()

    @property
    def metadata(self) -> dict[str, Any]:
        """What is known about the data as a whole, such as its `fps` and the report of its import."""
        return self.store.metadata

    @property
    def has_rewards(self) -> bool:
        return REWARD in self.schema or REWARD in self._steps.derived

    @property
    def crop_resizes(self) -> list[CropResize]:
        """How the frames that it serves were made from the recorded ones, in order."""
        return self._steps.derived.crop_resizes()

    @property
    def is_as_stored(self) -> bool:
        """Whether it serves its folder's steps, with no filter, derived column or transform."""
        return not (self._steps.filters or self._steps.derived or self.has_transforms)

    def __len__(self) -> int:
        """The steps that it samples from, which with `unfinished` include those of episodes under way."""
        unfinished = self._steps.unfinished
        if not unfinished:
            return self._stored_length()
        if self._steps.filters:
            with self._steps.folder.lock:
                return unfinished.count() + self._stored_length()
        with self._steps.folder.writing:
            return unfinished.count_unfiltered() + self._stored_length()

    def _stored_length(self) -> int:
        if self._steps.filters:
            return len(self._steps)
        return self._steps.folder.settled().length  # a writing thread that asks must not wait for a derived column

    @property
    def sampling(self) -> SampleOptions:
        """The sampling options that it was given."""
        return self._options.copy()

    @property
    def tasks(self) -> list[Task]:
        """The list that a batch's `task_index` points into: `task_order`, or else every task in order of first use."""
        order = self._options.get("task_order")
        if self._steps.unfinished and not order:
            with self._steps.folder.lock:
                self._steps.unfinished.refresh()
                return self._steps.unfinished.tasks()
        return list(order or self.store.tasks)

    @property
    def num_episodes(self) -> int:
        return len(self.episode_numbers())

    @property
    def episodes_written(self) -> int:
        """Ever, the evicted ones too. So it is the number that the next episode gets."""
        return self._steps.folder.head.episodes

    def episode_numbers(self) -> Sequence[int]:
        """Of the episodes that it holds, oldest first."""
        return self._steps.episode_numbers()

    def episodes(self) -> Sequence[TensorDict]:
        """The episodes, oldest first, untransformed, each read when asked for. The oldest may have lost its start."""
        return EpisodeSequence(self._steps, self.episode_numbers())

    def statistics(self, keys: Sequence[str | Key] | None = None) -> TensorDict:
        """The exact `mean`, `std`, `min` and `max` over the steps, under each key; for images, per channel."""
        return statistics(self._steps, None if keys is None else [as_key(key) for key in keys])

    def table(self, dropped: bool = False, *, frames: bool = True) -> "pd.DataFrame":
        """A row for each episode, by its number: what happened, measures of its quality, its `flags` and `why`.

        It is computed once and kept. With `dropped`, those episodes have rows too. With `frames=False` no frame is
        decoded, so cameras count only where an earlier call has looked at them.
        """
        return table_of(self._steps, dropped=check_flag("dropped", dropped), frames=check_flag("frames", frames))

    # Writing

    def add(
        self,
        data: TensorDictBase,
        *,
        stream: Hashable = None,
        task: Task | None = None,
        per_episode: Mapping[str, Any] | None = None,
    ) -> torch.Tensor:
        """Write one step, or one step per env. Its episode becomes durable and visible with the step that is `done`.

        Until then a kill costs at most its last second: the next writer keeps the rest as truncated. Row i of a batch
        continues env i's episode, unless it is false in `("collector", "mask")`.
        """
        return self._episode_writer.add(self._untransformed(data), stream, EpisodeMetadata.of(task, per_episode))

    def extend(
        self,
        tensordicts: TensorDictBase,
        *,
        stream: Hashable = None,
        origin: EpisodeOrigin | None = None,
        task: Task | None = None,
        per_episode: Mapping[str, Any] | None = None,
        update_priority: bool | None = None,  # part of TorchRL's signature; new steps always get the top priority
    ) -> torch.Tensor:
        """Write `[T]` or `[envs, T]` steps. Episodes that end are durable on return; the rest is staged per `stream`.

        Each episode among them gets the `task`, a sentence or an id, and the arrays or texts in `per_episode`.
        Returns the numbers of the committed steps: none if this `origin`, a `(sender, sequence)`, was stored before.
        An episode from `rollout`, even sliced or joined, brings its env's data spec, which must fit the buffer's.
        """
        specs = tagged_specs(tensordicts) if isinstance(tensordicts, TensorDictBase) else []
        if specs:
            inverted = [key_name(as_key(key)) for each in flatten(self.transform) for key in each.in_keys_inv or ()]
            self.admit([spec.without(inverted) for spec in specs], "the episode")
        metadata = EpisodeMetadata.of(task, per_episode)
        return self._episode_writer.extend(self._untransformed(tensordicts), stream, origin, metadata)

    def write_columns(self, columns: Columns, origin: EpisodeOrigin | None = None) -> torch.Tensor:
        """As `extend`, for arrays as the store reads them, among which frames may still be encoded."""
        return self._episode_writer.write(columns, origin)

    def admit(self, specs: Sequence[DataSpec], source: str) -> None:
        """Before steps with these specs are written: a new buffer takes them on, and any other must not conflict."""
        self._episode_writer.committer()  # only a writer changes the folder
        admit(self.store, specs, source)

    def cut(self, stream: Hashable) -> None:
        """Commit a stream's unfinished episode, or that of each env in it, as truncated."""
        self._episode_writer.cut(stream)

    def discard(self, stream: Hashable = None) -> None:
        """Drop a stream's unfinished episode, or that of each env in it, so that nothing is left even after a kill."""
        self._episode_writer.discard(stream)

    def flush(self) -> None:
        """Commit every unfinished episode as truncated."""
        self._episode_writer.flush()

    def close(self) -> None:
        """Commit unfinished episodes as truncated and give up the write lock, which ends its clients' writing too.

        Reading still works.
        """
        self._episode_writer.close()

    def share(self, shared: bool = True) -> Self:
        """Let copies of this buffer in other processes write as its clients. Stock collectors call this themselves."""
        if not shared:
            return super().share(False)
        if not self._episode_writer.refusal:
            self._episode_writer.share()
        self.shared = True
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Labels and derived columns

    def labels(self, episode: int) -> Labels:
        """The task, the per-episode values and the edits of the episode with this number, even if it is dropped."""
        return self.store.labels(episode)

    def edit(
        self,
        episodes: int | Selection,
        *,
        success: bool | None = None,
        success_at: int | None = None,
        reward: float | None = None,
        drop: bool | None = None,
        keep: range | slice | None = None,
        task: Task | None = None,
        trim_idle: bool = False,
        reset: bool = False,
    ) -> Changed:
        """Correct episodes, as one edit, and return those that changed. This is durable on return, and every process
        sees it in its next batch. No step is rewritten, so it needs no write lock and works on a read-only buffer.

        `episodes` are numbers, of which -1 is the latest; a flag, "flagged" or "unflagged"; or a mask over `table`.

        `success` sets the flags, the end's kind and a sparse reward; `success_at` does so at a recorded
        `frame_id`, and ends the episode there. `reward` sets the last step's. `keep` is a range of recorded
        `frame_id`s, and `trim_idle` finds one without the waits at either end. `task=""` removes the task, and
        `reset` takes back all earlier edits.
        """
        request = Request(
            task=task, success=success, reward=reward, drop=drop, keep=keep, reset=reset, success_at=success_at
        )
        numbers = select_episodes(self, episodes, dropped=reset is True or drop is False)
        if check_flag("trim_idle", trim_idle):
            return self.store.edit(with_idle_trimmed(self, numbers, request))
        return self.store.edit(dict.fromkeys(numbers, request.checked()))

    def undo(self) -> list[int]:
        """Take back the latest `edit` that is still in force, whoever made it. Returns the episodes that it changed."""
        return self.store.undo()

    def redo(self) -> list[int]:
        """Make the edit that was last undone again, unless there has been a new one. Returns its episodes."""
        return self.store.redo()

    def history(self) -> list[HistoryEntry]:
        """The edits, oldest first: their `episodes`, a `description`, the `time`, and whether each is `in_force`."""
        return self.store.history()

    def verify(self) -> list[int]:
        """The numbers of the episodes whose bytes do not match their checksums."""
        return self.store.verify()

    def derive(
        self,
        key: str | Key,
        compute: Compute | None = None,
        *,
        producer: str,
        per_step: bool = False,
        trust_producer: bool = False,
    ) -> None:
        """Serve a column that is computed once, kept on disk under `producer`, and extended as episodes arrive.

        For a key under "observation", `compute` gets an episode's `[T + 1]` observations, and batches get the result
        on both sides. For any other key it gets the `[T]` episode. A recorded key is shadowed, never changed.
        `compute` sees the columns that were derived before this one, and only the keys that it uses are read.
        `per_step` promises that each row of the result depends on its own row alone, so that a long episode can be
        given in pieces, and short ones together.

        The column is computed again if the function's code, or a constant or weight that it refers to, has changed.
        `trust_producer` promises that `producer` changes with all of those, so they are not looked at.
        """
        self._steps.derive(as_key(key), compute, producer, per_step=per_step, trusted=trust_producer)

    def derivation_of(self, key: Key) -> Derivation | None:
        column = self._steps.derived.get(key)
        return column.arguments if column else None

    def delete_derived(self, key: str | Key, *, producer: str) -> None:
        self._steps.delete_derived(as_key(key), producer)

    # Sampling

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: threading.Event | None = None,
    ) -> Any:
        """A batch of `[batch_size]` steps, or `[batch_size, length]` with a window sampler, that the caller owns."""
        count = self._count(batch_size)
        # Given an event, TorchRL polls, which notices other processes' writes too.
        if wait and not self.wait_until_sampleable(count, timeout, cancel_event or threading.Event()):
            raise TimeoutError(f"{self.root} still has nothing to sample.")
        if self._seeding.is_stale:
            self._reseed()
        columns = None
        try:
            while columns is None:
                batch, columns, order = self._pipeline.next(
                    self.sampler, count, self._finish, ahead=count == self.batch_size
                )
        except EmptyBufferError as error:
            raise with_advice(error, self._source, self._steps, self._options) from None
        self.count_sample(len(columns[_INDEX]))
        if include_info is False and isinstance(batch, TensorDictBase):
            batch = batch.exclude(_INDEX, *(key for key in order.info if key[0] != "next"))
        if return_info:
            info = {key: torch.as_tensor(columns[key], device=self._device) for key in (_INDEX, *order.info)}
            return batch, {key[0] if len(key) == 1 else key: value for key, value in info.items()}
        return batch

    def __iter__(self) -> Iterator[Any]:
        """Batches up to the end of the sampler's epoch, or for ever if it has none."""
        if self._seeding.is_stale:
            self._reseed()
        begun = False
        while True:
            batch, columns, order = self._pipeline.next(self.sampler, self._count(None), self._finish, ahead=True)
            if columns:
                begun = True
                yield batch
            if begun and order.ends_epoch:
                return

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) or (isinstance(index, tuple) and all(isinstance(part, str) for part in index)):
            if self._options.get("flat") and is_flat_observation(as_key(index), self.schema):
                return self._read_at(slice(None), numbered=True)[index]
            return self._deliver(steps_with_key(self._steps, self.transform, as_key(index)))[index]
        return self._read_at(index, numbered=True)

    def __getitems__(self, positions: list[int]) -> Any:
        """A DataLoader's batch, in one read."""
        return self._read_at(positions, numbered=False)

    def as_dataset(self, *, num_batches: int | None = None) -> BatchDataset:
        """For `DataLoader(…, batch_size=None)`: `num_batches` among its workers, or an epoch, or batches for ever."""
        self._count(None)
        count = None if num_batches is None else check_count("num_batches", num_batches, least=0)
        return BatchDataset(self, count)

    def client(self) -> "ExperienceReplay":
        """A picklable handle through which any process or thread on this machine writes to this buffer.

        Its `add`, `extend`, `discard`, `flush` and `close` make the same promises as this buffer's own, for as long as
        a writer has the folder open. Each copy stages its own unfinished episodes.
        """
        self._episode_writer.admit_clients()
        inverted = [each.clone() for each in flatten(self.transform) if getattr(each, "in_keys_inv", None)]
        options: SampleOptions = {"transform": Compose(*inverted) if inverted else None}
        return self.of_parts(Parts.of_client(self._steps, options))

    # Priorities

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set priorities by a batch's `index`. A window takes the highest of its steps' priorities."""
        sampler = self.sampler
        if not takes_priorities(sampler):
            return
        if getattr(index, "ndim", 1) == 2 and isinstance(sampler, StepSampler) and sampler.length:
            index = index[:, sampler.burn_in]
        if getattr(priority, "ndim", 1) > 1 and np.ndim(index) == 1 and len(priority) == len(index):
            priority = torch.as_tensor(priority).flatten(1).amax(1)
        self._pipeline.update_priority(sampler, index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Take priorities from the `td_error` that TorchRL's losses write into a batch."""
        if takes_priorities(self.sampler):
            self.update_priority(data["index"], masked_priority(data, self.priority_key))

    # Views

    def view(
        self,
        where: Selection | Filter | None = None,
        *,
        task: Task | Sequence[Task] | None = None,
        resize: int | Sequence[int] | None = None,
        crop: Sequence[int] | Mapping[Any, Any] | None = None,
        **options: Unpack[SampleOptions],
    ) -> "ExperienceReplay":
        """A read-only buffer over the same files that follows later writes.

        It starts with this buffer's options and priorities.

        `where` is "intervention", "success", or a function from an episode without its frames to one bool, or one
        per step. Windows, chunks and n-step returns stay within consecutive selected steps. `task` keeps the
        episodes of one task, or of any in a list. A flag, "flagged", "unflagged" or a mask over `table` keeps the
        episodes that it selects now. `weights` has a number for each step or each episode, to sample in proportion to.

        With `resize=[height, width]` or `crop=[top, left, height, width]`, which may be a dict by camera, frames come
        from a raw copy at that size. The copy is built now, kept on disk, and extended as episodes arrive.
        """
        filters = [] if where is None else [filter_of(self, where)]
        if task is not None:
            filters.append(ByTask.of(task, self._steps.folder, may_come=not self._episode_writer.refusal))
        return self._view(filters, CropResize.of(resize, crop), options)

    def narrowed(self, by: RunFilter) -> "ExperienceReplay":
        """A view that stands in for this buffer: its own views get the seeds that this one's would."""
        state = self._stock_generator.get_state()
        view = self._view([by], None, {})
        self._stock_generator.set_state(state)
        view._stock_generator = self._stock_generator
        return view

    def _view(
        self, filters: list[AnyFilter], crop_resize: CropResize | None, options: SampleOptions
    ) -> "ExperienceReplay":
        if self._seeding.is_stale:
            self._reseed()
        drawn = int(torch.randint(2**62, (), generator=self._stock_generator))
        check_options(self._current_options() | options)
        seeding = Seeding.of(options["seed"]) if "seed" in options else Seeding(drawn, is_given=self._seeding.is_given)
        view = self.of_parts(
            Parts.of_view(self._steps, filters, crop_resize, self._current_options() | options, seeding, self._source)
        )
        if isinstance(self.sampler, PrioritizedSampler) and "sampler" not in options:
            view._take_priorities(self)
        return view

    def _take_priorities(self, other: "ExperienceReplay") -> None:
        with self._steps.folder.lock:
            theirs = other._pipeline.follow_priorities(other.sampler)
            self.sampler.take_priorities(other.sampler)
            own = self._pipeline.follow_priorities(self.sampler)
            if own and theirs:
                own.take_priorities(theirs)

    def _current_options(self) -> SampleOptions:
        """For another buffer object, which gets a sampler of its own."""
        options = self._options.copy()
        if not isinstance(options.get("sampler"), StepSampler | None):
            options["sampler"] = unused_copy(self.sampler)
        elif options.get("sampler") is not None:
            options["sampler"] = self.sampler  # whose settings may have been changed since
        options["transform"] = self.transform if self.has_transforms else None
        return options

    def split(self, validation: float, *, seed: int = 0) -> tuple["ExperienceReplay", "ExperienceReplay"]:
        """Training and validation views that share no episode. An episode stays on its side as the buffer grows."""
        if not (isinstance(validation, numbers.Real) and 0 < validation < 1):
            raise ConfigError(f"validation must be a share between 0 and 1, not {validation!r}.")
        phase = np.random.default_rng(check_seed(seed)).random()
        training, held_out = (self._view([BySplit(float(validation), phase, side)], None, {}) for side in (False, True))
        return training, held_out

    # State, and other processes

    def state_dict(self) -> dict[str, Any]:
        """The sampling state and a reference to the folder. No step is copied: the folder is already durable."""
        return sampler_state.capture(self, self._pipeline, self._stock_generator)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore sampling, keeping any later episodes. A new, empty buffer first copies the steps referred to."""
        sampler_state.restore(self, self._pipeline, self._stock_generator, state_dict)

    def dumps(self, path: PathLike) -> None:
        """Save `state_dict`. A temporary buffer's steps would not outlast it, so those are copied too."""
        sampler_state.write(Path(path), self.state_dict(), self._steps.folder)

    def loads(self, path: PathLike) -> None:
        self.load_state_dict(sampler_state.read(Path(path)))

    def set_sampler(self, sampler: stock.Sampler) -> stock.Sampler:
        check_options({"sampler": sampler, "batch_size": self.batch_size, "weights": self._options.get("weights")})
        self._pipeline.load_state_dict([])
        self._options = self._options | {"sampler": sampler}
        sampler = sampler_for(self._options)
        bound = sampler.bind(self._steps.ranges, fresh_seed()) if isinstance(sampler, StepSampler) else sampler
        previous = super().set_sampler(bound)
        self.set_rng(self._stock_generator)
        self._steps.unfinished = unfinished_steps(self._steps, self._source, self.sampler, self._options)
        return previous

    def append_transform(self, transform: Transform, *, invert: bool = False) -> Self:
        self._admit(transform)
        return super().append_transform(transform, invert=invert)

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> Self:
        self._admit(transform)
        return super().insert_transform(index, transform, invert=invert)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """As its folder and options. Functions go by value, so that a lambda reaches a spawned worker."""
        writer = self._episode_writer
        if not (writer.refusal or writer.is_shared):
            raise ConfigError(
                f"{self.root} is open for writing, so this buffer is not copied or pickled. Give the other process "
                "replay.view() to read, or replay.client() to write."
            )
        options = self._current_options() | {"batch_size": self.batch_size}
        if isinstance(self.sampler, StepSampler):
            options["sampler"] = self.sampler
        if self.has_transforms:
            options["transform"] = self.transform.clone()
        recipe = cloudpickle.dumps((StorageRecipe.of(self._steps), options))
        return _unpickle, (recipe, self._seeding, writer.refusal)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.root)!r}, {len(self):,} steps in {self.num_episodes:,} episodes)"

    def _repr_html_(self) -> str:
        from lerobot_rl.inspection.notebook import buffer_html  # Jupyter asks the object itself

        return buffer_html(self)

    def _reseed(self) -> None:
        """Make a copy in another process draw batches of its own."""
        sampler_seed, *seeds = np.random.SeedSequence(self._seeding.renew()).generate_state(3).tolist()
        self._pipeline.load_state_dict([])
        self._stock_generator.manual_seed(seeds[0])
        if isinstance(self.sampler, StepSampler):
            self.sampler.reseed(sampler_seed)
        for number, transform in enumerate(flatten(self.transform)):
            if isinstance(transform, RandomShift):
                transform.set_extra_state(np.random.default_rng([seeds[1], number]).bit_generator.state)

    def _read_at(self, index: Any, *, numbered: bool) -> Any:
        if self._seeding.is_stale:
            self._reseed()
        return self._finish(
            self._steps.read_at(index, numbered=numbered, read=self._pipeline.read_steps), collate=False
        )

    def _untransformed(self, data: TensorDictBase) -> TensorDictBase:
        return self.transform.inv(data.copy()) if self.has_transforms and isinstance(data, TensorDictBase) else data

    def _count(self, batch_size: int | None) -> int:
        count = self.batch_size if batch_size is None else batch_size
        if count is None:
            raise ConfigError("Pass a batch_size, to `sample` or when opening the buffer.")
        return check_count("batch_size", count)

    def _admit(self, transform: Transform) -> None:
        check_transform(transform, gather_options(self._options).n_step)
        self._pipeline.wait()
        self._pipeline.reread()

    def _finish(self, batch: TensorDict, collate: bool = True) -> Any:
        if collate:
            batch = self.collate_fn(batch)
        if self.has_transforms:
            batch = apply_transforms(self.transform, batch)
        return self._deliver(self._flat(batch))

    def _flat(self, batch: Any) -> Any:
        if not self._options.get("flat"):
            return batch
        return flat_steps(batch, {key: len(field.shape) for key, field in self.schema.items()})

    def _deliver(self, batch: Any) -> Any:
        if self._pin:
            batch = batch.pin_memory()
        return batch if self._device is None else to_device(batch, self._device, pinned=self._pin)


def _unpickle(recipe: bytes, seeding: Seeding, refusal: str | None) -> ExperienceReplay:
    storage_recipe, options = cloudpickle.loads(recipe)
    storage = storage_recipe.open()
    writer = EpisodeWriter(storage.folder, refusal=refusal, is_client=not refusal)
    return ExperienceReplay.of_parts(Parts(storage, writer, options, seeding))
