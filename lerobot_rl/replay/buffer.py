"""`ExperienceReplay`: a folder of episodes behind TorchRL's replay buffer interface.

`ExperienceReplay` is the interface to four parts: the `store` has the episodes and their labels, the writer adds to
them, the storage selects steps and serves their columns, and the pipeline samples those.
"""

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
    """A TorchRL replay buffer whose episodes are in a memory-mapped folder that survives crashes.

    One process at a time holds the write lock. Any number may read, and they see each new episode.

    Indexing applies every option but the sampler and `collate_fn`. `replay["action"]` reads one key of every step, and
    `replay[batch["index"]]` reads a batch's steps again: `index` holds step numbers, which are never reused. Where a
    filter or an edit leaves steps out, an int, a slice or a mask means positions, and an array means step numbers.

    Args:
        root: The folder. None makes a temporary one under `TMPDIR`, which is never synced. That is deleted with the
            buffer and its views, but a kill leaves it behind.
        capacity: The most steps that it keeps. With one, the folder is created if need be and the write lock is taken
            at once. Without one, the folder must exist, and the first write takes the lock.
        read_only: Refuses to write steps, and never takes the lock.
        frames: "jpeg" makes a new buffer store images over 128 px on their longer side as JPEG. Without it, pixels stay
            exact. An existing buffer keeps its own setting.
        **options: The sampling options, which `view` and `load_dataset` take too.

    Keyword Args:
        batch_size: The default size of a batch.
        sampler: One of ours or of TorchRL's, by default `UniformSampler()`. TorchRL's `SliceSampler` needs whole
            episodes.
        seed: Fixes the draws. By default it comes from torch's global generator.
        n_step: Puts `next` up to this many steps ahead, with the discounted reward and `steps_to_next_obs`.
        gamma: The discount for `n_step` and `returns_to_go`, by default 0.99.
        offsets: For each key or branch, the relative steps at which to read it: `{"action": range(16)}`. It gains a
            dimension, and a mask `KEY_is_pad` that is true where the episode's edge is repeated. The next observation
            gets the same offsets. With `n_step`, the reward and the flags take none.
        delta_timestamps: As `offsets`, but in seconds. As in LeRobot, a time more than 0.1 ms from a step is refused.
        frame_stack: Stacks this many of each observation, ending with the current one, and without masks.
        action_chunk: Adds this many next actions as `action_chunk`, with the mask `action_is_pad`.
        returns_to_go: True adds the discounted `return_to_go`, which takes 4 to 8 bytes of memory a step. With
            "continued", an episode that did not terminate repeats its last reward for ever.
        unfinished: Also draws from the episodes that this buffer object has under way, with our uniform, window and
            prioritized samplers or TorchRL's `RandomSampler`. `len` counts those steps; indexing, `episodes`,
            `statistics` and DataLoaders' workers do not. They have a provisional `index`, `episode` and, for a new
            task, `task_index`. `prefetch` does nothing while there are any.
        weights: Fixed sampling weights; see `view`.
        hindsight: A `Hindsight`, which relabels goals.
        task_order: Numbers `task_index` by this list, with -1 for any other task.
        exclude: Keys to leave out of batches, under `next` too. They are not read.
        flat: Joins the vector observations, in the order of their names, into one float32 "observation" after any
            transform. Cameras stand beside it, and a lone camera is the "observation".
        transform: A TorchRL transform, which also applies to its keys under `next`; or a function of the batch.
        collate_fn: Is applied to each batch, before the transform.
        prefetch: How many batches to prepare on a thread. They may predate the latest writes.
        pin_memory: Pins batches, for faster copies to a GPU.
        device: Where batches are delivered.

    Example:
        ```python
        episode = next(lr.rollout(lr.make_env("Pendulum-v1"), max_steps=10))
        with lr.ExperienceReplay("replay", capacity=1000, batch_size=4, n_step=3) as replay:
            replay.extend(episode, task="Swing up")
            batch = replay.sample()

        first = replay.episodes()[0]
        spread = replay.statistics()["action", "std"]
        assert replay.labels(0).task == "Swing up" and not replay.verify()
        ```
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
        """The buffer's folder."""
        return self.store.root

    @property
    def capacity(self) -> int:
        """The most steps that it keeps. Beyond that, the oldest are evicted."""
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
        """Whether its steps have rewards, recorded or derived. Without them, it serves only for imitation."""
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
        """How many finished episodes it serves."""
        return len(self.episode_numbers())

    @property
    def episodes_written(self) -> int:
        """How many episodes were ever stored, including evicted ones. So it is the next episode's number."""
        return self._steps.folder.head.episodes

    def episode_numbers(self) -> Sequence[int]:
        """Of the episodes that it holds, oldest first."""
        return self._steps.episode_numbers()

    def episodes(self) -> Sequence[TensorDict]:
        """The episodes, oldest first, untransformed, each read when asked for. The oldest may have lost its start."""
        return EpisodeSequence(self._steps, self.episode_numbers())

    def statistics(self, keys: Sequence[str | Key] | None = None) -> TensorDict:
        """The exact `mean`, `std`, `min` and `max` over the steps, under each key; for images, per channel.

        Args:
            keys: Limits it to these keys.
        """
        return statistics(self._steps, None if keys is None else [as_key(key) for key in keys])

    def table(self, dropped: bool = False, *, frames: bool = True) -> "pd.DataFrame":
        """A pandas DataFrame with a row for each episode, by its number. It is computed once and kept.

        It has these columns:

        - `steps`, `interventions`: the steps that its edit keeps, and how many of them an operator drove.
        - `return` (NaN without rewards), `outcome`, `terminated`, `task`, `edited` and `dropped`.
        - `idle`: the share of its steps in pauses, which last at least 0.3 s and three steps.
        - `jerk`: the size of the action's third differences; 1 is usual.
        - `frozen`: the longest time for which a camera or a key is stuck while the rest moves, as a share.
        - `black`: the share of its steps at which a camera shows nothing.
        - `reach`: how far a value leaves the range that four episodes in five stay in, in widths of that range.
        - `mismatch`: how far the state strays from a linear fit of what the actions do; 1 is usual.
        - `flags`, `why`: a list of flags, and their reasons.
        - `source_episode`: its number in the source, only where that differs.

        Args:
            dropped: Gives dropped episodes rows too.
            frames: False decodes no frame, so cameras count only where an earlier call has looked at them.

        Example:
            ```python
            table = lr.load_dataset("so101_lift", episodes=range(4), cameras=[]).table()
            print(table[["steps", "outcome", "flags"]])
            ```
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

        Until then the step is staged on disk, and a kill costs at most the last second: the next writer keeps the rest
        as truncated. If more steps would be staged than the capacity, the longest episodes are stored as truncated and
        go on as new ones.

        Args:
            data: A step, or `[envs]` steps. Row i continues env i's episode, unless it is false in `("collector",
                "mask")`. A collector's trajectory ids take the place of the rows.
            stream: Any name that keeps this source's episodes apart from others'.
            task: The episode's task, a sentence or an integer. The latest value counts.
            per_episode: Arrays, numbers or texts by name, which are stored once for the episode.

        Returns:
            The numbers of the steps that were committed.

        Example:
            ```python
            episode = next(lr.rollout(lr.make_env("Pendulum-v1"), max_steps=10))
            replay = lr.ExperienceReplay(None, capacity=1000)
            for stream in ("left", "middle", "right"):
                replay.add(episode[0], stream=stream)

            replay.discard("left")
            replay.cut("middle")
            replay.flush()
            assert replay.num_episodes == 2
            replay.close()
            ```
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
        """Write consecutive steps. Episodes that end are durable on return, and the rest is staged as by `add`.

        The first episode fixes the schema. Keys, shapes, dtypes and finiteness are checked before anything changes.
        After a `KeyboardInterrupt` or a disk error the buffer still works, and uncommitted steps stay staged.

        Where a next observation differs from the following step's observation, the episode is cut as truncated, with a
        warning. An env that resets itself may give NaN as the last next observation. A terminated step then gets its
        own observation there; a truncated one is left out, since a loss would bootstrap from it.

        Args:
            tensordicts: `[T]` or `[envs, T]` steps. An episode from `rollout`, even sliced or joined, brings its env's
                data spec, which must fit the buffer's. For a task in each env, set `steps["task"]`.
            stream: Any name that keeps this source's episodes apart from others'.
            origin: `(sender, sequence)`. An episode with an origin is stored only once, even after its eviction.
            task: The task of each of these episodes, a sentence or an integer.
            per_episode: Arrays, numbers or texts by name, which are stored once for each episode.
            update_priority: Is ignored. New steps always get the highest priority.

        Returns:
            The numbers of the steps that were committed: none if this `origin` was stored before.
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
        """Commit a stream's unfinished episode, or that of each env in it, as truncated.

        Args:
            stream: As it was given to `add` or `extend`.
        """
        self._episode_writer.cut(stream)

    def discard(self, stream: Hashable = None) -> None:
        """Drop a stream's unfinished episode, or that of each env in it, so that nothing is left even after a kill.

        Args:
            stream: As it was given to `add` or `extend`.
        """
        self._episode_writer.discard(stream)

    def flush(self) -> None:
        """Commit every unfinished episode as truncated."""
        self._episode_writer.flush()

    def close(self) -> None:
        """Commit unfinished episodes as truncated and give up the write lock, which ends its clients' writing too.

        Reading still works. Leaving a `with` block, dropping the buffer and a normal exit all close it. A signal
        handler may call `close`, `flush` or `discard`; if it interrupts a write, the call runs when that ends.
        """
        self._episode_writer.close()

    def share(self, shared: bool = True) -> Self:
        """Let copies of this buffer in other processes write as its clients. Stock collectors call this themselves.

        Args:
            shared: As in TorchRL. False does not close the clients that exist.

        Example:
            ```python
            replay = lr.ExperienceReplay("replay", capacity=1000).share()
            ```
        """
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
        """An episode's `task` and `per_episode` values, and its edits: `success`, `reward`, `dropped` and `keep`.

        Args:
            episode: Its number. It may be a dropped one.
        """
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
        """Correct episodes, as one atomic edit. It is durable on return, and every process sees it in its next batch.

        No step is rewritten, so it needs no write lock and works on a read-only buffer or a view.

        Rewards are sparse if an episode's ordinary steps all have 0, or all -1, and there is at most one other value. A
        success then pays that value; failing that, what the buffer's successes most often paid; or else 1 more than an
        ordinary step. Dense rewards are left alone, with a warning.

        Args:
            episodes: Episode numbers, of which -1 is the latest; a flag, "flagged" or "unflagged"; or a mask over
                `table`. After a drop or an eviction, the numbers differ from positions in `episodes()`.
            success: True makes the last step a terminal success, with the sparse reward. False clears success and that
                reward on every step, and a successful end becomes truncated.
            success_at: Ends the episode at this recorded `frame_id`, as a success.
            reward: The last step's reward.
            drop: True leaves the episodes out of `len`, batches, statistics and exports. False brings them back.
            keep: The recorded `frame_id`s to keep. A new end is truncated, so add `success=True` if it trims off a
                success.
            task: The new task. "" removes it.
            trim_idle: Trims off the waits at the start and the end.
            reset: First takes back all earlier edits.

        Returns:
            The episodes that changed.

        Example:
            ```python
            replay = lr.ExperienceReplay("replay", capacity=1000)
            replay.extend(next(lr.rollout(lr.make_env("Pendulum-v1"), max_steps=10)))

            replay.edit(0, keep=range(2, 8), task="Swing up")
            replay.undo()
            replay.redo()
            assert len(replay) == 6 and replay.history()[0].in_force
            ```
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
        """Serve a column that is computed once, kept on disk, and extended as episodes arrive or are edited.

        A recorded key of the same name is shadowed, never changed. Views serve their buffer's columns, but one that is
        derived on a view is served only there. A read-only folder's columns go to `~/.cache/lerobot_rl/derived`.

        The column is computed again if the function's code, or a constant or weight that it refers to, has changed;
        installed libraries and files that it reads are not looked at. The function runs on the thread that next reads
        the buffer, and may not read the buffer itself, so fetch things like `statistics()` beforehand.

        Args:
            key: Under "observation", `compute` gets an episode's `[T + 1]` observations, and batches get the result on
                both sides. For any other key it gets the `[T]` episode.
            compute: Returns a row for each step. It sees edits, the view's resized frames and earlier columns, but
                never one of its own key. Only the keys that it uses are read; indexing or copying the episode uses them
                all. Without it, only stored values are served.
            producer: The name under which the column is kept.
            per_step: Promises that each row of the result depends on its own step alone, so that a long episode can be
                given in pieces, and short ones together.
            trust_producer: Promises that `producer` changes whenever the function does, so the function is not looked
                at.

        Example:
            ```python
            replay = lr.ExperienceReplay("replay", capacity=1000)
            replay.extend(next(lr.rollout(lr.make_env("Pendulum-v1"), max_steps=10)))

            replay.derive("effort", lambda episode: episode["action"].square(), producer="squared torque")
            effort = replay.sample(4)["effort"]
            replay.delete_derived("effort", producer="squared torque")
            ```
        """
        self._steps.derive(as_key(key), compute, producer, per_step=per_step, trusted=trust_producer)

    def derivation_of(self, key: Key) -> Derivation | None:
        column = self._steps.derived.get(key)
        return column.arguments if column else None

    def delete_derived(self, key: str | Key, *, producer: str) -> None:
        """Stop serving a derived column, and delete it from the disk. Other processes follow at the next episode.

        Args:
            key: As it was given to `derive`.
            producer: As it was given to `derive`.
        """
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
        """Draw a batch of `[batch_size]` steps, or `[batch_size, length]` with a window sampler.

        The batch is yours to keep. In windows, a camera's `observation` and `next` share their frames, so clone one
        before you change it in place. Batches also have the `is_init`, `step_count` and `("collector", "traj_ids")`
        that TorchRL's transforms and collectors would add.

        Args:
            batch_size: By default, the buffer's.
            return_info: Also returns a dict of `index` and whatever else the sampler added.
            include_info: False leaves those keys out of the batch.
            wait: Waits until there is something to sample, rather than raising an error.
            timeout: The most seconds to wait, after which it raises `TimeoutError`.
            cancel_event: Ends the wait when it is set.
        """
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
        """The sampler's batches as an iterable dataset, for `DataLoader(…, batch_size=None)`.

        Args:
            num_batches: How many, among all its workers. By default one epoch, or batches for ever if there are no
                epochs.

        Example:
            ```python
            demos = lr.load_dataset({"observations": [[0.0], [0.1]], "actions": [[0.1]]}, batch_size=4)
            batches = list(demos.as_dataset(num_batches=2))
            ```
        """
        self._count(None)
        count = None if num_batches is None else check_count("num_batches", num_batches, least=0)
        return BatchDataset(self, count)

    def client(self) -> "ExperienceReplay":
        """A picklable handle through which any process or thread on this machine writes to this buffer.

        Its `add`, `extend`, `discard`, `flush` and `close` make the same promises as this buffer's own, for as long as
        a writer has the folder open. Each copy stages its own unfinished episodes.

        Example:
            ```python
            replay = lr.ExperienceReplay("replay", capacity=1000)
            with replay.client() as client:  # usually in another process
                client.extend(next(lr.rollout(lr.make_env("Pendulum-v1"), max_steps=10)))
            assert len(replay) == 10
            ```
        """
        self._episode_writer.admit_clients()
        inverted = [each.clone() for each in flatten(self.transform) if getattr(each, "in_keys_inv", None)]
        options: SampleOptions = {"transform": Compose(*inverted) if inverted else None}
        return self.of_parts(Parts.of_client(self._steps, options))

    # Priorities

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set priorities, if the sampler takes them. Those of steps that have since been evicted are ignored.

        Args:
            index: A batch's `index`.
            priority: One for each sample. A window takes the highest of its steps'.

        Example:
            ```python
            log = {"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]}
            demos = lr.load_dataset(log, sampler=lr.PrioritizedSampler())
            batch = demos.sample(4)
            batch["td_error"] = batch["action"].abs()

            demos.update_priority(batch["index"], batch["td_error"])
            demos.update_tensordict_priority(batch)  # the same
            ```
        """
        sampler = self.sampler
        if not takes_priorities(sampler):
            return
        if getattr(index, "ndim", 1) == 2 and isinstance(sampler, StepSampler) and sampler.length:
            index = index[:, sampler.burn_in]
        if getattr(priority, "ndim", 1) > 1 and np.ndim(index) == 1 and len(priority) == len(index):
            priority = torch.as_tensor(priority).flatten(1).amax(1)
        self._pipeline.update_priority(sampler, index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Take priorities from the `td_error` that TorchRL's losses write into a batch.

        Args:
            data: The batch, with its `index`.
        """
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
        """A read-only buffer over the same files, which follows later writes.

        It starts with this buffer's options and priorities. Windows, later offsets and n-step returns stay within
        consecutive selected steps. Earlier offsets, burn-in, returns-to-go and goals use the whole episode.

        Args:
            where: "intervention", "success", or a function from an episode without its frames to one bool, or one per
                step. The names are far quicker. A flag, "flagged", "unflagged", episode numbers or a mask over `table`
                keeps the episodes that it selects now.
            task: Keeps the episodes of one task, or of any in a list.
            resize: `[height, width]`, or one number for a square. Frames then come from a raw copy at that size, which
                is built now, kept on disk, and extended as episodes arrive.
            crop: `[top, left, height, width]`, or a dict of those by camera, which is applied before `resize`.
            **options: The sampling options of `ExperienceReplay`.

        Keyword Args:
            weights: Draws each step in proportion to its weight: a Series by episode number, or an array with an entry
                for each row of `table()` or for each step. Steps that are written later are never drawn. It needs the
                uniform or the window sampler, and does not affect `statistics`. Further views inherit it, unless they
                are given None.

        Example:
            ```python
            demos = lr.load_dataset("so101_lift", episodes=range(4), cameras=[])
            batch = demos.view("success", action_chunk=8).sample(16)
            training, validation = demos.split(0.25)
            ```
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
        """Training and validation views that share no episode. An episode stays on its side as the buffer grows.

        Args:
            validation: The share of episodes to hold out. They are evenly spaced.
            seed: Chooses which.
        """
        if not (isinstance(validation, numbers.Real) and 0 < validation < 1):
            raise ConfigError(f"validation must be a share between 0 and 1, not {validation!r}.")
        phase = np.random.default_rng(check_seed(seed)).random()
        training, held_out = (self._view([BySplit(float(validation), phase, side)], None, {}) for side in (False, True))
        return training, held_out

    # State, and other processes

    def state_dict(self) -> dict[str, Any]:
        """The sampling state and a reference to the folder. No step is copied: the folder is already durable.

        Example:
            ```python
            demos = lr.load_dataset({"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]})
            state = demos.state_dict()
            demos.dumps("sampling")
            drawn = demos.sample(8)["index"]

            demos.load_state_dict(state)
            assert demos.sample(8)["index"].equal(drawn)
            demos.loads("sampling")
            assert demos.sample(8)["index"].equal(drawn)
            ```
        """
        return sampler_state.capture(self, self._pipeline, self._stock_generator)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore sampling, keeping any later episodes.

        A new, empty buffer of the same capacity first copies the steps referred to, if none has been evicted. With
        `prefetch`, the sampled steps are restored exactly, but a random transform's draws are not.

        Args:
            state_dict: From a buffer with the same kind of sampler, filter and transform.
        """
        sampler_state.restore(self, self._pipeline, self._stock_generator, state_dict)

    def dumps(self, path: PathLike) -> None:
        """Save `state_dict`. A temporary buffer's steps would not outlast it, so those are copied too.

        Args:
            path: The folder to save it in.
        """
        sampler_state.write(Path(path), self.state_dict(), self._steps.folder)

    def loads(self, path: PathLike) -> None:
        """Restore what `dumps` saved, as `load_state_dict` does.

        Args:
            path: The folder that it was saved in.
        """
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
