"""`load_dataset`: any dataset as a read-only buffer."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDictBase

from lerobot_rl.config.plain import plain
from lerobot_rl.data.cache import cached_buffer
from lerobot_rl.data.locate import Source, cache_root, locate, name_of
from lerobot_rl.data.options import IMPORT_OPTIONS, ImportOptions
from lerobot_rl.data.readers.registry import is_buffer
from lerobot_rl.data.rules.non_finite import refuse_non_finite, zeroed_episodes
from lerobot_rl.durable import PathLike
from lerobot_rl.errors import TO_GET_REWARDS, check_known, number_ranges
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.outcomes import AS_JUDGED
from lerobot_rl.replay.runs import RunFilter, Runs
from lerobot_rl.replay.sampling.options import SampleOptions, check_options
from lerobot_rl.spec.episode import DONE, REWARD, SUCCESS

log = logging.getLogger(__name__)


def load_dataset(
    path: Source, root: PathLike | None = None, *, sha256: str | None = None, **options: Any
) -> ExperienceReplay:
    """Open a file, folder, glob, URL (with `sha256`), Hub id or "so101_lift", in a format of docs/datasets.md.

    It is converted once, into a cache under `root`; one of our own buffers is opened where it is. A list is merged.
    Whatever a file could hold, or a DataFrame, may be given in memory instead.
    `options` are those of the import (`keys`, `cameras`, `episodes`, …) and of sampling (`batch_size`, `sampler`, …).
    """
    dataset = open_dataset(path, root, sha256, **plain(options))
    refuse_non_finite(dataset.store)
    if zeroed := zeroed_episodes(dataset.store):
        dataset = dataset.narrowed(_WithoutNonFinite(zeroed))
    if dataset.has_rewards or not len(dataset):
        return dataset
    if any(edit.success for edit in dataset.store.edits.values()):
        dataset.derive(
            REWARD, _sparse_reward, producer=f"{AS_JUDGED}: 1 at a success", per_step=True, trust_producer=True
        )
    else:
        log.warning("%s has no rewards, so it serves imitation only. %s", name_of(path), TO_GET_REWARDS)
    return dataset


@dataclasses.dataclass(frozen=True)
class _WithoutNonFinite(RunFilter):
    """These were dropped when the dataset was loaded. Any process may bring them back, with zeros for their NaNs."""

    numbers: tuple[int, ...]

    def narrow(self, folder: object, runs: Runs) -> Runs:
        is_zeroed = np.isin(runs.numbers, self.numbers)
        if is_zeroed.any():
            restored = number_ranges(runs.numbers[is_zeroed].tolist())
            log.warning("Episodes %s have a NaN or an infinity, so they stay left out. Drop them again.", restored)
        return runs.where(~is_zeroed)


def _sparse_reward(steps: TensorDictBase) -> torch.Tensor:
    return (steps[SUCCESS] & steps[DONE]).float()


def open_dataset(
    path: Source, root: PathLike | None = None, sha256: str | None = None, **options: Any
) -> ExperienceReplay:
    check_known(options, IMPORT_OPTIONS | SampleOptions.__annotations__.keys())
    sampling = cast(SampleOptions, {name: value for name, value in options.items() if name not in IMPORT_OPTIONS})
    check_options(sampling)
    importing = ImportOptions.of(**{name: value for name, value in options.items() if name in IMPORT_OPTIONS})
    parts = locate(path, root, sha256, importing)
    in_place = len(parts) == 1 and is_buffer(parts[0]) and importing == ImportOptions()
    folder: Path = parts[0] if in_place else cached_buffer(parts, importing, cache_root(root), _named_in(path))
    dataset = ExperienceReplay(folder, read_only=True, **sampling)
    if in_place:
        dataset.store.gather_labels()
    return dataset


def _named_in(path: Source) -> set[Path]:
    """The paths that were given as they are, unlike those that a folder or a glob stands for."""
    given = path if isinstance(path, Sequence) and not isinstance(path, str) else [path]
    return {Path(each).expanduser().absolute() for each in given if isinstance(each, str | os.PathLike)}
