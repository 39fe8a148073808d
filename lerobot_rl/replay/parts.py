"""The parts of an `ExperienceReplay`, and how they are put together for a folder, a view or a client."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from torchrl.data import replay_buffers as stock

from lerobot_rl.durable import PathLike
from lerobot_rl.errors import ConfigError, EmptyBufferError, StorageError, check_count
from lerobot_rl.media.resize import CropResize
from lerobot_rl.replay.filters import AnyFilter
from lerobot_rl.replay.sampling.options import SampleOptions, gather_options
from lerobot_rl.replay.sampling.prioritized import PrioritizedSampler
from lerobot_rl.replay.sampling.samplers import UniformSampler, WindowSampler
from lerobot_rl.replay.sampling.weighted import WeightedSampler, without_weights
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.replay.unfinished import UnfinishedSteps
from lerobot_rl.replay.weights import with_step_weights
from lerobot_rl.replay.workers import Seeding, StorageRecipe
from lerobot_rl.store import commit, temporary
from lerobot_rl.store.derived.served import ServedColumns
from lerobot_rl.store.folder import MANIFEST, BufferFolder
from lerobot_rl.store.writer import EpisodeWriter

log = logging.getLogger(__name__)


class Parts(NamedTuple):
    storage: EpisodeStorage
    writer: EpisodeWriter
    options: SampleOptions
    seeding: Seeding
    source: EpisodeWriter | None = None  # for a view, the writer of the buffer that it is a view of

    @classmethod
    def open(
        cls, root: PathLike | None, capacity: int | None, read_only: bool, frames: str | None, options: SampleOptions
    ) -> Self:
        commit.check_frames(frames)
        if capacity is not None:
            check_count("capacity", capacity)
        if root is None and (capacity is None or read_only):
            raise ConfigError("A temporary buffer starts empty, so it needs a capacity and cannot be read-only.")
        path = temporary.new_root() if root is None else Path(root).expanduser().absolute()

        lock = None  # held until the writer has it too
        if capacity is not None and not read_only:
            lock = commit.create(path, int(capacity), frames)
        if not (path / MANIFEST).exists():
            raise StorageError(f"{path} has no {MANIFEST}, so it is not a buffer. Pass a capacity to create one.")
        folder = BufferFolder(path)
        if root is None:
            temporary.delete_with(folder, path)

        if capacity not in (None, folder.capacity):
            raise ConfigError(
                f"{path} has a capacity of {folder.capacity:,}, not {capacity:,}. Leave the capacity out."
            )
        if frames not in (None, folder.frames):
            log.warning("%s was made to keep exact pixels, and goes on doing so. JPEG needs a new folder.", path)

        writer = EpisodeWriter(folder, refusal="it was opened read-only" if read_only else None)
        if lock:
            writer.committer()
        storage = EpisodeStorage(folder)
        return cls(storage, writer, with_step_weights(options, storage, storage), Seeding.of(options.get("seed")))

    @classmethod
    def of_view(
        cls,
        parent: EpisodeStorage,
        filters: Sequence[AnyFilter],
        crop_resize: CropResize | None,
        options: SampleOptions,
        seeding: Seeding,
        source: EpisodeWriter,
    ) -> Self:
        served = ServedColumns(parent.folder, parent.derived, crop_resize)
        storage = EpisodeStorage(parent.folder, (*parent.filters, *filters), served)
        if crop_resize:
            storage.refresh()
        writer = EpisodeWriter(storage.folder, refusal="this is a view of it")
        return cls(storage, writer, with_step_weights(options, parent, storage), seeding, source)

    @classmethod
    def of_client(cls, parent: EpisodeStorage, options: SampleOptions) -> Self:
        storage = StorageRecipe.of(parent)._replace(layers=[]).open()
        writer = EpisodeWriter(storage.folder, is_client=True)
        return cls(storage, writer, options, Seeding.of(0))


def sampler_for(options: SampleOptions) -> stock.Sampler:
    sampler = without_weights(options.get("sampler") or UniformSampler())
    if options.get("weights") is not None:
        return WeightedSampler(options["weights"], sampler)
    if options.get("unfinished") and type(sampler) is stock.RandomSampler:
        return UniformSampler()  # which draws alike, but not by position
    return sampler


def unfinished_steps(
    storage: EpisodeStorage, source: EpisodeWriter, sampler: stock.Sampler, options: SampleOptions
) -> UnfinishedSteps | None:
    """Those of `source` that may be drawn. Other samplers need a fixed list of steps, or know only stored ones."""
    can_draw = type(sampler) in (UniformSampler, WindowSampler, PrioritizedSampler)
    if options.get("unfinished") and can_draw and not gather_options(options).needs_ends:
        return UnfinishedSteps(source, storage.folder, storage.filters, storage.derived)
    return None


def with_advice(
    error: EmptyBufferError, writer: EpisodeWriter, storage: EpisodeStorage, options: SampleOptions
) -> EmptyBufferError:
    """The error, with what to do if steps have been written but their episodes have not ended."""
    staged = writer.steps_written() - storage.folder.head.stop
    if staged and options.get("unfinished"):
        advice = (
            f"{staged:,} steps are of episodes under way, which this sampler, filter, option or derived column cannot "
            "serve yet. Skip updates until replay.can_sample(batch_size)."
        )
    elif staged:
        advice = (
            f"{staged:,} steps are waiting for their episodes to end. Open the buffer with unfinished=True to sample "
            "them too; or call replay.flush(), which stores them as truncated."
        )
    elif writer.is_shared:
        advice = "Its clients' steps come when their episodes end. Skip updates until replay.can_sample(batch_size)."
    else:
        return error
    return EmptyBufferError(f"{error} {advice}")
