"""`ExperienceReplay`: a folder of episodes behind TorchRL's replay buffer interface."""

import logging
import numbers
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import replay_buffers as stock
from torchrl.envs import Compose, Transform

from lerobot_rl.durable import PathLike
from lerobot_rl.errors import ConfigError, EmptyBufferError, StorageError, check_count
from lerobot_rl.media.resize import CropResize
from lerobot_rl.replay.filters import AnyFilter, BySplit, ByTask, Filter, RunFilter, filter_of
from lerobot_rl.replay.sampling import sampler_state
from lerobot_rl.replay.sampling.one_key import steps_with_key
from lerobot_rl.replay.sampling.options import SampleOptions, check_options, gather_options, to_device
from lerobot_rl.replay.sampling.pipeline import Pipeline
from lerobot_rl.replay.sampling.prioritized import PrioritizedSampler, masked_priority, takes_priorities
from lerobot_rl.replay.sampling.samplers import StepSampler, UniformSampler
from lerobot_rl.replay.sampling.transforms import (
    RandomShift,
    apply_transforms,
    check_seed,
    check_transform,
    flatten,
    fresh_seed,
)
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.replay.workers import BatchDataset, Seeding, StorageRecipe
from lerobot_rl.replay.writable import Writable
from lerobot_rl.spec.episode import Key, as_key
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store import commit, temporary
from lerobot_rl.store.derived.served import ServedColumns
from lerobot_rl.store.folder import MANIFEST, BufferFolder
from lerobot_rl.store.writer import EpisodeWriter
from lerobot_rl.upstream import unused_copy

log = logging.getLogger(__name__)

_INDEX: Key = ("index",)


class ExperienceReplay(Writable):
    """Episodes in a memmapped folder that survives any crash, with each observation stored once.

    With a `capacity` in steps, the folder is created if need be and its write lock is taken at once. Without one, an
    existing folder is opened, and the lock is taken only by a first write; so any process can watch a running one.
    With None for `root`, the folder is a temporary one that is never synced, and goes when the buffer and its views do.

    With `frames="jpeg"`, a new buffer stores images over 128 px on their longer side as JPEG. Without it pixels stay
    exact. An existing buffer keeps its own setting.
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
        commit.check_frames(frames)
        if capacity is not None:
            check_count("capacity", capacity)
        if (is_temporary := root is None) and (capacity is None or read_only):
            raise ConfigError("A temporary buffer starts empty, so it needs a capacity and cannot be read-only.")
        root = temporary.new_root() if root is None else Path(root).expanduser().absolute()
        # Held until the writer has it too.
        lock = None if capacity is None or read_only else commit.create(root, int(capacity), frames)
        if not (root / MANIFEST).exists():
            raise StorageError(f"{root} has no {MANIFEST}, so it is not a buffer. Pass a capacity to create one.")
        folder = BufferFolder(root)
        if is_temporary:
            temporary.delete_with(folder, root)
        if capacity not in (None, folder.capacity):
            raise ConfigError(
                f"{root} has a capacity of {folder.capacity:,}, not {capacity:,}. Leave the capacity out."
            )
        if frames not in (None, folder.frames):
            log.warning("%s was made to keep exact pixels, and goes on doing so. JPEG needs a new folder.", root)
        writer = EpisodeWriter(folder, refusal="it was opened read-only" if read_only else None)
        if lock:
            writer.committer()
        self._assemble(EpisodeStorage(folder), writer, options, _seeding(options.get("seed")))

    def _assemble(
        self, storage: EpisodeStorage, writer: EpisodeWriter, options: SampleOptions, seeding: Seeding
    ) -> Self:
        self._options, self._seeding, seed = options, seeding, seeding.seed
        self._steps, self._episode_writer = storage, writer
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
        if not writer.refusal:
            self._close_when_dropped()
        return self

    @property
    def sampling(self) -> SampleOptions:
        """The sampling options that it was given."""
        return self._options.copy()

    @property
    def tasks(self) -> list[Task]:
        """The list that a batch's `task_index` points into: `task_order`, or else every task in order of first use."""
        return list(self._options.get("task_order") or super().tasks)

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
            raise self._with_advice(error) from None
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
        storage = StorageRecipe.of(self._steps)._replace(layers=[], unsampled=set()).open()
        return _blank()._assemble(storage, EpisodeWriter(storage.folder, is_client=True), options, _seeding(0))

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

    def view(
        self,
        where: str | Filter | None = None,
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
        episodes of one task, or of any in a list.

        With `resize=[height, width]` or `crop=[top, left, height, width]`, which may be a dict by camera, frames come
        from a raw copy at that size. The copy is built now, kept on disk, and extended as episodes arrive.
        """
        filters = [] if where is None else [filter_of(where)]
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
        seeding = (
            _seeding(options["seed"]) if "seed" in options else Seeding(drawn, is_given=self._seeding.is_given)
        )
        served = ServedColumns(self._steps.folder, self._steps.derived, crop_resize)
        storage = EpisodeStorage(self._steps.folder, (*self._steps.filters, *filters), served)
        if crop_resize:
            storage.refresh()
        writer = EpisodeWriter(storage.folder, refusal="this is a view of it")
        view = _blank()._assemble(storage, writer, self._current_options() | options, seeding)
        if isinstance(self.sampler, PrioritizedSampler) and "sampler" not in options:
            with storage.folder.lock:
                view.sampler.take_priorities(self.sampler)
        return view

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
        return self._deliver(batch)

    def _deliver(self, batch: Any) -> Any:
        if self._pin:
            batch = batch.pin_memory()
        return batch if self._device is None else to_device(batch, self._device, pinned=self._pin)


def _blank() -> ExperienceReplay:
    return object.__new__(ExperienceReplay)


def _seeding(seed: int | None) -> Seeding:
    return Seeding(fresh_seed() if seed is None else int(seed), is_given=seed is not None)


def _unpickle(recipe: bytes, seeding: Seeding, refusal: str | None) -> ExperienceReplay:
    storage_recipe, options = cloudpickle.loads(recipe)
    storage = storage_recipe.open()
    writer = EpisodeWriter(storage.folder, refusal=refusal, is_client=not refusal)
    return _blank()._assemble(storage, writer, options, seeding)
