"""What a buffer's transforms make of its steps: which keys they change, and the statistics of the result.

`mix` registers the same for a `Mix`.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Compose

from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.sampling.one_key import steps_with_key
from lerobot_rl.replay.sampling.transforms import RandomShift, apply_transforms, flatten
from lerobot_rl.replay.statistics import Moments
from lerobot_rl.spec.episode import REWARD, Key, as_key

if TYPE_CHECKING:
    from lerobot_rl.replay.mix import Dataset

_TRIED_STEPS = 64  # on which a function shows what it changes
_CHUNK_BYTES = 1 << 25
_MOST_BYTES = 1 << 30  # that are transformed for statistics; of more, evenly spaced steps stand for all


def declared_keys(replay: ExperienceReplay) -> set[Key]:
    """The keys that a buffer's transforms say they write."""
    keys = {as_key(key) for transform in replay.transform for key in transform.out_keys or ()}
    return {REWARD if key == ("reward",) else key for key in keys}  # as TorchRL's reward transforms name it


@functools.singledispatch
def transformed_keys(replay: "Dataset") -> set[Key]:
    """Those, and any that a function is seen to change. Statistics and features of what is stored do not apply."""
    assert isinstance(replay, ExperienceReplay)
    undeclared = [each for each in flatten(replay.transform) if not (each.out_keys or isinstance(each, RandomShift))]
    if not (undeclared and len(replay)):
        return declared_keys(replay)
    positions = _evenly_spaced(replay, _TRIED_STEPS)
    before = replay.storage.read_at(positions)
    changed = {
        as_key(key)
        for key, after in _transformed_steps(replay, positions).items(True, True)
        if not _is_unchanged(before.get(key, None), after)
    }
    return declared_keys(replay) | changed


@functools.singledispatch
def sampled_statistics(replay: "Dataset", keys: Sequence[Key]) -> TensorDict:
    """As `replay.statistics(keys)`, but of the values that its batches have."""
    assert isinstance(replay, ExperienceReplay)
    changed = transformed_keys(replay)
    stored = [key for key in keys if key not in changed]
    result = replay.statistics(stored) if stored else TensorDict()
    moments = {key: Moments() for key in keys if key in changed}
    if not moments:
        return result
    for steps in _transformed_chunks(replay):
        for key, of_key in moments.items():
            of_key.add(steps[key].numpy(force=True))
    for key, of_key in moments.items():
        result[key] = {name: torch.as_tensor(value, dtype=torch.float32) for name, value in of_key.result().items()}
    return result


@functools.singledispatch
def sampled_values(replay: "Dataset", key: Key, *, most: int) -> np.ndarray | None:
    """The different values that its batches have under a small key, in order; or None if there are more than `most`."""
    assert isinstance(replay, ExperienceReplay)
    if key in transformed_keys(replay):
        values = torch.cat([steps[key].cpu().unique() for steps in _transformed_chunks(replay)])
    else:
        values = steps_with_key(replay.storage, Compose(), key)[key]
    if len(values[:_TRIED_STEPS].unique()) > most:  # which spares sorting them all
        return None
    distinct = values.unique().numpy()
    return distinct if len(distinct) <= most else None


def _transformed_chunks(replay: ExperienceReplay) -> Iterator[TensorDictBase]:
    step_bytes = 2 * sum(field.nbytes for field in replay.schema.values())
    positions = _evenly_spaced(replay, max(_MOST_BYTES // step_bytes, 1))
    for chunk in np.array_split(positions, min(len(positions) * step_bytes // _CHUNK_BYTES + 1, len(positions))):
        yield _transformed_steps(replay, chunk)


def _transformed_steps(replay: ExperienceReplay, positions: np.ndarray) -> TensorDictBase:
    """Without random shifts, and with any other random draws the same each time."""
    transforms = [each for each in flatten(replay.transform) if not isinstance(each, RandomShift)]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(int(positions[0]))
        return apply_transforms(transforms, replay.storage.read_at(positions))


def _evenly_spaced(replay: ExperienceReplay, most: int) -> np.ndarray:
    return np.linspace(0, len(replay) - 1, min(most, len(replay))).round().astype(np.int64)


def _is_unchanged(before: torch.Tensor | None, after: torch.Tensor) -> bool:
    return before is not None and before.dtype == after.dtype and torch.equal(before, after.cpu())
