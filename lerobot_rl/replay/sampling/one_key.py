"""`replay["action"]`: one key of every step, read without the frames that it does not depend on."""

from collections.abc import Iterable

from tensordict import TensorDictBase
from torchrl.envs import Compose, Transform

from lerobot_rl.episode import Key, as_key
from lerobot_rl.replay.sampling.gather import SEQUENCE_KEYS
from lerobot_rl.replay.sampling.transforms import RandomShift, apply_transforms, flatten, in_keys
from lerobot_rl.replay.storage import EpisodeStorage


def steps_with_key(storage: EpisodeStorage, transforms: Compose, key: Key) -> TensorDictBase:
    """Every step, with at least `key`, which may be a branch, as the transforms leave it."""
    with storage.folder.lock:
        storage.refresh()
        columns = storage.columns()
    images = [name for name, column in columns.items() if column.field.is_image]
    chain = flatten(transforms)
    keys = None
    if not chain:
        keys = [name for name in (*columns, *SEQUENCE_KEYS) if _overlap([name], [key])]
    elif (others := _apart_from_images(chain, images, key)) is not None:
        chain, keys = others, [name for name in (*columns, *SEQUENCE_KEYS) if name not in images]
    return apply_transforms(chain, storage.read_at(slice(None), keys))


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
