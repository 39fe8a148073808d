"""The four xArm datasets of "Finetuning Offline World Models in the Real World" (FOWM)."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from torchrl.data import ImmutableDatasetWriter, RoundRobinWriter
from torchrl.data.replay_buffers import Sampler, Writer
from torchrl.envs import Transform

from lerobot_rl import durable
from lerobot_rl.data.cache import cached_buffer, is_made_from
from lerobot_rl.data.locate import cache_root
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.rules.non_finite import refuse_non_finite
from lerobot_rl.errors import ConfigError, DatasetError, StorageError, suggestion
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.sampling.options import SampleOptions, check_options
from lerobot_rl.replay.sampling.samplers import EpochSampler
from lerobot_rl.store.episode_store import EpisodeStore

_OPTIONS = ImportOptions(ends="truncated")  # these envs never terminate, which matters where `masks` is absent


class SimxarmExperienceReplay(ExperienceReplay):
    """One of the [FOWM project](https://github.com/fyhMer/fowm)'s four xArm datasets, as a buffer.

    It reads `root/dataset_id/buffer.pkl`, which you download yourself, and caches it beside that file unless the folder
    is read-only.

    Args:
        dataset_id: One of `available_datasets`, such as "xarm_lift_medium".
        batch_size: The default size of a batch.
        shuffle: True samples uniformly, and False goes through the steps in order.
        root: The folder of the datasets, by default "data".
        pin_memory: Pins batches, for faster copies to a GPU.
        prefetch: How many batches to prepare on a thread.
        sampler: A sampler, in place of the one that `shuffle` chooses.
        collate_fn: Is applied to each batch, before the transform.
        writer: A TorchRL `RoundRobinWriter` makes it writable. Episodes are then added to a copy beside the cache,
            which is kept and reopened.
        transform: Is applied to each batch.

    Example:
        ```python
        from pathlib import Path

        file = Path("data/xarm_lift_medium/buffer.pkl")  # a tiny file in place of the download
        file.parent.mkdir(parents=True)
        lr.convert({"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]}, file, success=True)

        batch = lr.SimxarmExperienceReplay("xarm_lift_medium", batch_size=4).sample()
        ```
    """

    available_datasets: ClassVar[list[str]] = [
        "xarm_lift_medium",
        "xarm_lift_medium_replay",
        "xarm_push_medium",
        "xarm_push_medium_replay",
    ]

    def __init__(
        self,
        dataset_id: str,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        root: durable.PathLike | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        sampler: Sampler | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        writer: Writer | None = None,
        transform: Transform | None = None,
    ) -> None:
        if dataset_id not in self.available_datasets:
            raise ConfigError(f"There is no dataset '{dataset_id}'. {suggestion(dataset_id, self.available_datasets)}")
        if sampler is not None and not shuffle:
            raise ConfigError("shuffle=False chooses a sampler, so it cannot be combined with one.")
        if not isinstance(writer, RoundRobinWriter | ImmutableDatasetWriter | None):
            raise ConfigError(
                f"Episodes are stored in order, so pass a RoundRobinWriter, not a {type(writer).__name__}."
            )
        if sampler is None and not shuffle:
            sampler = EpochSampler(shuffle=False)
        options = SampleOptions(
            batch_size=batch_size,
            sampler=sampler,
            pin_memory=pin_memory,
            prefetch=prefetch,
            collate_fn=collate_fn,
            transform=transform,
        )
        check_options(options)
        source = Path("data" if root is None else root, dataset_id, "buffer.pkl").expanduser().absolute()
        if not source.is_file():
            raise DatasetError(
                f"Expected {source}. The xArm datasets are published by the FOWM project "
                "(https://github.com/fyhMer/fowm); download them and put buffer.pkl there."
            )
        self.dataset_id = dataset_id
        folder = cached_buffer([source], _OPTIONS, _cache_for(source))
        refuse_non_finite(EpisodeStore(folder))
        writable = isinstance(writer, RoundRobinWriter)
        super().__init__(_writable_copy(folder, source) if writable else folder, read_only=not writable, **options)


def _cache_for(source: Path) -> Path:
    """Beside the file, unless its folder is read-only."""
    folder = source.parent
    return folder / "cache" if os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222 else cache_root(None)


def _writable_copy(cache: Path, source: Path) -> Path:
    folder = cache.with_name(f"{cache.name}-writable")
    if not folder.exists():
        with durable.atomic_path(folder) as draft:
            EpisodeStore(cache).copy_to(draft, folder.name)
    if not is_made_from(folder, [source], cache.parent):
        raise StorageError(f"buffer.pkl has changed since {folder} was made from it. Move that folder away first.")
    return folder
