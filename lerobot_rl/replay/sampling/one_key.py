"""`replay["action"]`: one key of every step, read without the frames that it does not depend on."""

import functools
from collections.abc import Iterable

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import Compose, Transform

from lerobot_rl.replay.sampling.gather import SEQUENCE_KEYS, Pick
from lerobot_rl.replay.sampling.transforms import RandomShift, apply_transforms, flatten, in_keys
from lerobot_rl.replay.storage import EpisodeStorage
from lerobot_rl.spec.episode import Columns, Key, as_key

_BLOCK = 4096  # steps whose rows fit in the processor's cache


def steps_with_key(storage: EpisodeStorage, transforms: Compose, key: Key) -> TensorDictBase:
    """Every step, with at least `key`, which may be a branch, as the transforms leave it."""
    with storage.folder.lock:
        storage.refresh()
        columns = storage.columns()
    images = [name for name, column in columns.items() if column.field.is_image]
    chain = flatten(transforms)
    if not chain:
        sources = [name for name in (*columns, *SEQUENCE_KEYS) if _overlap([name], [key])]
        block = None if set(sources) & set(images) else _BLOCK
        return storage.read_at(slice(None), read=functools.partial(_read_branch, storage, sources, key, block))
    keys = None
    if (others := _apart_from_images(chain, images, key)) is not None:
        chain, keys = others, [name for name in (*columns, *SEQUENCE_KEYS) if name not in images]
    return apply_transforms(chain, storage.read_at(slice(None), keys))


def _read_branch(
    storage: EpisodeStorage, sources: list[Key], key: Key, block: int | None, steps: np.ndarray
) -> Columns:
    """What is under `key`, at these steps. Small fields are cut from whole rows, so those are taken in blocks."""

    def read(chosen: np.ndarray) -> Columns:
        columns = storage.read(Pick(chosen), sources, next_keys=key[0] == "next")
        return {name: values for name, values in columns.items() if name[: len(key)] == key}

    if block is None:
        return read(steps)
    branch = {name: np.empty((len(steps), *first.shape[1:]), first.dtype) for name, first in read(steps[:1]).items()}
    for start in range(0, len(steps), block):
        for name, values in read(steps[start : start + block]).items():
            branch[name][start : start + block] = values
    return branch


def _apart_from_images(chain: list[Transform], images: list[Key], key: Key) -> list[Transform] | None:
    """The transforms that no image reaches, or None if one may reach `key`, as through a plain function."""
    reached, others = list(images), []
    for transform in chain:
        if isinstance(transform, RandomShift):
            continue
        if not in_keys(transform):
            return None
        if _overlap(in_keys(transform), reached):
            reached += map(as_key, transform.out_keys)
        else:
            others.append(transform)
    return None if _overlap([key], reached) else others


def _overlap(first: Iterable[Key], second: list[Key]) -> bool:
    """Whether a key of one holds, or is within, a key of the other, on either side of `next`."""
    return any(
        all(ours == theirs for ours, theirs in zip(_sideless(one), _sideless(other), strict=False))
        for one in first
        for other in second
    )


def _sideless(key: Key) -> Key:
    return key[1:] if key[0] == "next" else key
