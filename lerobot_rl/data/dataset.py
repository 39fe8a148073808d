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
    """Open a dataset, in almost any format, as a read-only `ExperienceReplay`.

    It is converted once into a cache, and the import prints what it found and decided. One of our own buffers is opened
    where it is, unless an import option is given.

    Args:
        path: A file, folder, glob or URL; a Hub or Minari id; "so101_lift", for the bundled demonstrations; or a list
            of sources to merge. It may also be data in memory, such as a dict of arrays or a DataFrame, which is
            copied.
        root: The folder of the cache, by default `~/.cache/lerobot_rl`.
        sha256: The checksum of a download, which a URL needs.
        **options: The sampling options of `ExperienceReplay`, and the import's options.

    Keyword Args:
        keys: Gives a key a role, keeps it under a new name, or drops it: `{"u": "action", "obs.depth": None}`. Keys
            that are given one role are joined in the order written. `{"attrs.x": "per_episode.x"}` keeps a per-episode
            value.
        cameras: Keeps only these cameras. With `[]`, no video is needed.
        episodes: Keeps only these episodes, by the numbers that `inspect` shows. A merge counts from 0 through all its
            sources.
        drop: Leaves these episodes out.
        split: The split of an RLDS dataset, by default "train".
        partial: Loads the complete episodes of an interrupted LeRobotDataset, or the RLDS shards that are there.
        crop: `[top, left, height, width]` for all cameras, or a dict of those by camera.
        resize: `[height, width]`, after the crop. With either, video is decoded and only the raw result is stored.
        image_max: 1 or 255. Says that numbers in a picture's shape are a picture, on this scale.
        bgr: Whether the frames are stored with red and blue swapped.
        episode_length: Ends an episode after this many rows, counted from the start or from a flagged end, and turns
            off the search for resets. If each episode has a final observation, it is the number of actions.
        late: Which of "action" and "reward" are stored a row after their observation.
        early: Which of them are stored a row before it.
        action_from: For a file without actions, the keys whose next values are the action, such as "state".
        chunks: Whether several vectors at a step are a chunk of actions, of which the first is taken, or one action.
        ends: "terminated" or "truncated", for the episode ends that the file does not explain.
        success: Makes each episode's last step a terminal success, with a reward of 1 if the episode has none.
        autoreset: Whether the row after each end is only the env's reset.
        final_reward: The reward of each last step, in a dataset without rewards. RL usually needs `ends="terminated"`
            too.
        units: "degrees" or "percent", for an arm's joints where the data does not show which. Our own recordings by
            joints are converted to it.
        fps: Resamples to this lower rate, gives a rate to data that has none, or accepts the one that timestamps show.
        relative: For `fps`, the action's dimensions that add up, or `[]` for none.

    Example:
        ```python
        log = {"observations": [[0.0], [0.1], [0.3]], "u": [[0.1], [0.2]]}
        demos = lr.load_dataset(log, keys={"u": "action"}, success=True, batch_size=4)
        batch = demos.sample()
        ```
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
