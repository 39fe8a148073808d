"""`ExperienceReplay`: a folder of episodes behind TorchRL's replay buffer interface."""

import logging
import numbers
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import replay_buffers as stock
from torchrl.envs import Transform

from lerobot_rl.durable import PathLike
from lerobot_rl.episode import REWARD, Key, Schema, as_key
from lerobot_rl.errors import ConfigError, SchemaError, StorageError, check_count, suggestion
from lerobot_rl.frames.resize import Framing
from lerobot_rl.given import Given, Task, as_task
from lerobot_rl.replay.derived.column import Compute, DerivedColumn
from lerobot_rl.replay.derived.served import ServedColumns
from lerobot_rl.replay.disk import commit
from lerobot_rl.replay.disk.folder import MANIFEST, BufferFolder
from lerobot_rl.replay.disk.lock import after_write
from lerobot_rl.replay.disk.verify import damaged_episodes
from lerobot_rl.replay.filters import AnyFilter, BySplit, ByTask, Filter, filter_of
from lerobot_rl.replay.labels import editing
from lerobot_rl.replay.labels.requests import Request, episode_numbers
from lerobot_rl.replay.sampling import sampler_state
from lerobot_rl.replay.sampling.gather import MASK
from lerobot_rl.replay.sampling.one_key import steps_with_key
from lerobot_rl.replay.sampling.options import SampleOptions, check_options, gather_options
from lerobot_rl.replay.sampling.pipeline import Pipeline
from lerobot_rl.replay.sampling.prioritized import PrioritizedSampler
from lerobot_rl.replay.sampling.samplers import StepSampler, UniformSampler
from lerobot_rl.replay.sampling.transforms import apply_transforms, check_seed, check_transform, fresh_seed
from lerobot_rl.replay.statistics import statistics
from lerobot_rl.replay.storage import Episodes, EpisodeStorage
from lerobot_rl.replay.writer import EpisodeWriter
from lerobot_rl.upstream import BufferBase, unused_copy

log = logging.getLogger(__name__)

_INDEX: Key = ("index",)


class ExperienceReplay(BufferBase):
    """Episodes in a memmapped folder that survives any crash, with each observation stored once.

    With a `capacity` in steps, the folder is created if need be and its write lock is taken at once. Without one, an
    existing folder is opened, and the lock is taken only by a first write; so any process can watch a running one.

    With `frames="jpeg"`, a new buffer stores images over 128 px on their longer side as JPEG. Without it pixels stay
    exact. An existing buffer keeps its own setting.
    """

    def __init__(
        self,
        root: PathLike,
        capacity: int | None = None,
        *,
        read_only: bool = False,
        frames: str | None = None,
        **options: Unpack[SampleOptions],
    ) -> None:
        check_options(options)
        commit.check_frames(frames)
        root = Path(root).expanduser().absolute()
        lock = None  # held until the writer has it too
        if capacity is not None:
            check_count("capacity", capacity)
            lock = None if read_only else commit.create(root, int(capacity), frames)
        if not (root / MANIFEST).exists():
            raise StorageError(f"{root} has no {MANIFEST}, so it is not a buffer. Pass a capacity to create one.")
        folder = BufferFolder(root)
        if capacity not in (None, folder.capacity):
            raise ConfigError(
                f"{root} has a capacity of {folder.capacity:,}, not {capacity:,}. Leave the capacity out."
            )
        if frames not in (None, folder.frames):
            log.warning("%s was made to keep exact pixels, and goes on doing so. JPEG needs a new folder.", root)
        writer = EpisodeWriter(folder, refusal="it was opened read-only" if read_only else None)
        if lock:
            writer.committer()
        self._assemble(EpisodeStorage(folder), writer, options)
        weakref.finalize(self, after_write, _close_quietly, writer)

    def _assemble(self, storage: EpisodeStorage, writer: EpisodeWriter, options: SampleOptions) -> None:
        self._options = options
        self._steps, self._episode_writer = storage, writer
        seed = options.get("seed")
        seed = fresh_seed() if seed is None else int(seed)
        sampler = options.get("sampler") or UniformSampler()
        transform, batch_size = options.get("transform"), options.get("batch_size")
        super().__init__(
            storage=storage,
            writer=writer,
            sampler=sampler.bind(storage.ranges, seed) if isinstance(sampler, StepSampler) else sampler,
            batch_size=batch_size and int(batch_size),
            collate_fn=options.get("collate_fn"),
            # A transform belongs to one parent, and the caller may give this one to an env as well.
            transform=transform.clone() if isinstance(transform, Transform) else transform,
            generator=(generator := torch.Generator().manual_seed(seed)),
        )
        self._stock_generator = generator
        self._pipeline = Pipeline(storage, gather_options(options), options.get("prefetch") or 0, generator)
        self._device = options.get("device")
        self._pin = bool(options.get("pin_memory")) and torch.cuda.is_available()

    @property
    def root(self) -> Path:
        return self._steps.folder.root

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
        return self._steps.folder.metadata

    @property
    def has_rewards(self) -> bool:
        return REWARD in self.schema or REWARD in self._steps.derived

    def __len__(self) -> int:
        if self._steps.filters:
            return len(self._steps)
        return self._steps.folder.settled().length  # a writing thread that asks must not wait for a derived column

    @property
    def tasks(self) -> list[Task]:
        """Every task that an episode was ever given, in order of first use. A batch's `task_index` points into it."""
        return self._steps.folder.latest().labels.tasks

    @property
    def num_episodes(self) -> int:
        return len(self._steps.episode_numbers())

    @property
    def episodes_written(self) -> int:
        """Ever, the evicted ones too. So it is the number that the next episode gets."""
        return self._steps.folder.head.episodes

    def episodes(self) -> Sequence[TensorDict]:
        """The episodes, oldest first, untransformed, each read when asked for. The oldest may have lost its start."""
        return Episodes(self._steps, self._steps.episode_numbers())

    def statistics(self, keys: Sequence[str | Key] | None = None) -> TensorDict:
        """The exact `mean`, `std`, `min` and `max` over the steps, under each key; for images, per channel."""
        return statistics(self._steps, None if keys is None else [as_key(key) for key in keys])

    def labels(self, episode: int) -> editing.Labels:
        """The task, the per-episode values and the edits of the episode with this number, even if it is dropped."""
        return editing.labels_of(self._steps.folder, *episode_numbers([episode], self._steps.folder))

    def edit(
        self,
        episodes: int | Iterable[int],
        *,
        success: bool | None = None,
        reward: float | None = None,
        drop: bool | None = None,
        keep: range | slice | None = None,
        task: Task | None = None,
        reset: bool = False,
    ) -> None:
        """Correct episodes by their numbers, of which -1 is the latest. This is durable on return, and every process
        sees it in its next batch. No step is rewritten, so it needs no write lock and works on a read-only buffer.

        `success` sets the flags, the end's kind and a sparse reward; `reward` sets the last step's. `keep` is a range
        of recorded `frame_id`s. `task=""` removes the task, and `reset` takes back all earlier edits.
        """
        request, folder = Request(task, success, reward, drop, keep, reset).checked(), self._steps.folder
        editing.change(folder, dict.fromkeys(episode_numbers(episodes, folder), request))

    def undo(self) -> list[int]:
        """Take back the latest `edit` that is still in force, whoever made it. Returns the episodes that it changed."""
        return editing.undo(self._steps.folder)

    def verify(self) -> list[int]:
        """The numbers of the episodes whose bytes do not match their checksums."""
        return damaged_episodes(self._steps.folder)

    def add(
        self,
        data: TensorDictBase,
        *,
        stream: Hashable = None,
        task: Task | None = None,
        per_episode: Mapping[str, Any] | None = None,
    ) -> torch.Tensor:
        """Write one step, or one step per env. Its episode becomes durable and visible with the step that is `done`.

        Until then a kill costs at most its last second: the next writer keeps the rest as truncated.
        """
        return self._episode_writer.add(self._untransformed(data), stream, Given.of(task, per_episode))

    def extend(
        self,
        tensordicts: TensorDictBase,
        *,
        stream: Hashable = None,
        origin: commit.Origin | None = None,
        task: Task | None = None,
        per_episode: Mapping[str, Any] | None = None,
        update_priority: bool | None = None,  # part of TorchRL's signature; new steps always get the top priority
    ) -> torch.Tensor:
        """Write `[T]` or `[envs, T]` steps. Episodes that end are durable on return; the rest is staged per `stream`.

        Each episode among them gets the `task`, a sentence or an id, and the arrays or texts in `per_episode`.
        Returns the numbers of the committed steps: none if this `origin`, a `(sender, sequence)`, was stored before.
        """
        return self._episode_writer.extend(
            self._untransformed(tensordicts), stream, origin, Given.of(task, per_episode)
        )

    def discard(self, stream: Hashable = None) -> None:
        """Drop a stream's unfinished episode, or that of each env in it, so that nothing is left even after a kill."""
        self._episode_writer.discard(stream)

    def flush(self) -> None:
        """Commit every unfinished episode as truncated."""
        self._episode_writer.flush()

    def close(self) -> None:
        """Commit unfinished episodes as truncated and give up the write lock. Reading still works."""
        self._episode_writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
        columns = None
        while columns is None:
            batch, columns, order = self._pipeline.next(
                self.sampler, count, self._finish, ahead=count == self.batch_size
            )
        self.count_sample(len(columns[_INDEX]))
        if include_info is False and isinstance(batch, TensorDictBase):
            batch = batch.exclude(_INDEX, *(key for key in order.info if key[0] != "next"))
        if return_info:
            info = {key: torch.as_tensor(columns[key], device=self._device) for key in (_INDEX, *order.info)}
            return batch, {key[0] if len(key) == 1 else key: value for key, value in info.items()}
        return batch

    def __iter__(self) -> Iterator[Any]:
        """Batches up to the end of the sampler's epoch, or for ever if it has none."""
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
            return self._deliver(steps_with_key(self._steps, self.transform, as_key(index)))[index]
        return self._finish(self._steps.read_at(index, numbered=True), collate=False)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set priorities by a batch's `index`. A window takes the highest of its steps' priorities."""
        if isinstance(sampler := self.sampler, PrioritizedSampler):
            if getattr(index, "ndim", 1) == 2 and sampler.length:
                index = index[:, sampler.burn_in]
            if getattr(priority, "ndim", 1) > 1 and np.ndim(index) == 1 and len(priority) == len(index):
                priority = torch.as_tensor(priority).flatten(1).amax(1)
            sampler.update_priority(index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Take priorities from the `td_error` that TorchRL's losses write into a batch."""
        if isinstance(self.sampler, PrioritizedSampler):
            self.update_priority(data["index"], _masked_priority(data, self.priority_key))

    def view(
        self,
        where: str | Filter | None = None,
        *,
        task: Task | Sequence[Task] | None = None,
        resize: int | Sequence[int] | None = None,
        crop: Sequence[int] | Mapping[Any, Any] | None = None,
        **options: Unpack[SampleOptions],
    ) -> "ExperienceReplay":
        """A read-only buffer over the same files that follows later writes. Options default to this buffer's.

        `where` is "intervention", "success", or a function from an episode without its frames to one bool, or one
        per step. Windows, chunks and n-step returns stay within consecutive selected steps. `task` keeps the
        episodes of one task, or of any in a list.

        With `resize=[height, width]` or `crop=[top, left, height, width]`, which may be a dict by camera, frames come
        from a raw copy at that size. The copy is built now, kept on disk, and extended as episodes arrive.
        """
        filters = [] if where is None else [filter_of(where)]
        if task is not None:
            filters.append(ByTask(self._tasks_named(task)))
        return self._view(filters, Framing.of(resize, crop), options)

    def _tasks_named(self, task: Task | Sequence[Task]) -> tuple[Task, ...]:
        """One that no episode has is a mistake in a dataset. Where episodes are being written, it may yet come."""
        named = [as_task(each) for each in (task if isinstance(task, list | tuple | set) else [task])]
        labels = self._steps.folder.latest().labels
        for each in named:
            if self.episodes_written and (each is None or labels.index_of(each) is None):
                hint = suggestion(str(each), map(str, labels.tasks[:1000])) if labels.task_count else "None has a task."
                if self._episode_writer.refusal:
                    raise ConfigError(f"No episode of {self.root} has the task {each!r}. {hint:.500}")
                log.warning("No episode of %s has the task %r yet. %.500s", self.root, each, hint)
        return tuple(each for each in named if each is not None)

    def _view(self, filters: list[AnyFilter], framing: Framing | None, options: SampleOptions) -> "ExperienceReplay":
        inherited = self._options | {"seed": int(torch.randint(2**62, (), generator=self._stock_generator))}
        if not isinstance(inherited.get("sampler"), StepSampler | None):
            inherited["sampler"] = unused_copy(self.sampler)
        inherited["transform"] = self.transform if self.has_transforms else None
        options = inherited | options
        check_options(options)
        view = object.__new__(ExperienceReplay)
        served = ServedColumns(self._steps.folder, self._steps.derived, framing)
        storage = EpisodeStorage(self._steps.folder, (*self._steps.filters, *filters), served)
        if framing:
            storage.refresh()
        view._assemble(storage, EpisodeWriter(storage.folder, refusal="this is a view of it"), options)
        return view

    def split(self, validation: float, *, seed: int = 0) -> tuple["ExperienceReplay", "ExperienceReplay"]:
        """Training and validation views that share no episode. An episode stays on its side as the buffer grows."""
        if not (isinstance(validation, numbers.Real) and 0 < validation < 1):
            raise ConfigError(f"validation must be a share between 0 and 1, not {validation!r}.")
        phase = np.random.default_rng(check_seed(seed)).random()
        training, held_out = (self._view([BySplit(float(validation), phase, side)], None, {}) for side in (False, True))
        return training, held_out

    def derive(self, key: str | Key, compute: Compute | None = None, *, producer: str, per_step: bool = False) -> None:
        """Serve a column that is computed once, kept on disk under `producer`, and extended as episodes arrive.

        For a key under "observation", `compute` gets an episode's `[T + 1]` observations, and batches get the result
        on both sides. For any other key it gets the `[T]` episode. A recorded key is shadowed, never changed.
        `compute` sees the columns that were derived before this one, and only the keys that it uses are read.
        `per_step` promises that each row of the result depends on its own row alone, so that a long episode can be
        given in pieces.
        """
        column = DerivedColumn(self._steps.folder, as_key(key), producer, compute, per_step)
        with self._steps.folder.lock:
            self._steps.folder.refresh()
            self._steps.derived.add(column)

    def delete_derived(self, key: str | Key, *, producer: str) -> None:
        with self._steps.folder.lock:
            self._steps.derived.delete(as_key(key), producer)

    def state_dict(self) -> dict[str, Any]:
        """The sampling state and a reference to the folder. No step is copied: the folder is already durable."""
        return sampler_state.capture(self, self._pipeline, self._stock_generator)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore sampling, keeping any later episodes. A new, empty buffer first copies the steps referred to."""
        sampler_state.restore(self, self._pipeline, self._stock_generator, state_dict)

    def dumps(self, path: PathLike) -> None:
        sampler_state.write(Path(path), self.state_dict())

    def loads(self, path: PathLike) -> None:
        self.load_state_dict(sampler_state.read(Path(path)))

    def set_sampler(self, sampler: stock.Sampler) -> stock.Sampler:
        check_options({"sampler": sampler, "batch_size": self.batch_size})
        self._pipeline.load_state_dict([])
        self._options = self._options | {"sampler": sampler}
        bound = sampler.bind(self._steps.ranges, fresh_seed()) if isinstance(sampler, StepSampler) else sampler
        previous = super().set_sampler(bound)
        self.set_rng(self._stock_generator)
        return previous

    def append_transform(self, transform: Transform, *, invert: bool = False) -> Self:
        self._admit(transform)
        return super().append_transform(transform, invert=invert)

    def insert_transform(self, index: int, transform: Transform, *, invert: bool = False) -> Self:
        self._admit(transform)
        return super().insert_transform(index, transform, invert=invert)

    def __getstate__(self) -> Any:
        raise ConfigError(f"A buffer is not copied or pickled. Open its folder, {self.root}, in the other process.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.root)!r}, {len(self):,} steps in {self.num_episodes:,} episodes)"

    def _repr_html_(self) -> str:
        from lerobot_rl.inspection.notebook import buffer_html  # Jupyter asks the object itself

        return buffer_html(self)

    def _count(self, batch_size: int | None) -> int:
        count = self.batch_size if batch_size is None else batch_size
        if count is None:
            raise ConfigError("Pass a batch_size, to `sample` or when opening the buffer.")
        return check_count("batch_size", count)

    def _admit(self, transform: Transform) -> None:
        check_transform(transform, gather_options(self._options).n_step)
        self._pipeline.wait()
        self._pipeline.reread()

    def _untransformed(self, data: TensorDictBase) -> TensorDictBase:
        return self.transform.inv(data.copy()) if self.has_transforms and isinstance(data, TensorDictBase) else data

    def _finish(self, batch: TensorDict, collate: bool = True) -> Any:
        if collate:
            batch = self.collate_fn(batch)
        if self.has_transforms:
            batch = apply_transforms(self.transform, batch)
        return self._deliver(batch)

    def _deliver(self, batch: Any) -> Any:
        if self._pin:
            batch = batch.pin_memory()
        return batch if self._device is None else batch.to(self._device, non_blocking=self._pin)


def _masked_priority(batch: TensorDictBase, key: str) -> torch.Tensor:
    """A batch's priorities, with zero where a window is padding."""
    if (priority := batch.get(key, None)) is None:
        raise SchemaError(f"The batch has no '{key}' to take priorities from.")
    mask = batch.get(MASK, None)
    if mask is None or priority.shape[:2] != mask.shape:
        return priority
    return torch.where(mask[..., None].to(priority.device), priority.reshape(*mask.shape, -1), 0)


def _close_quietly(writer: EpisodeWriter) -> None:
    """At exit, or when a buffer is dropped, keep its unfinished episodes. There is nobody left to raise to."""
    try:
        writer.close()
    except StorageError as error:
        log.error("Unfinished episodes were lost: %s", error)
