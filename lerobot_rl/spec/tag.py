"""An episode carries its data spec, as two numbers on each step. So it lasts through a slice, a `clone` and a `cat`.

They are a digest of the spec, and a checksum of the step's action and observations. Steps whose values have been
changed since may be in other units, and so keep only the rate. A tensor is used because a text would make every stock
TorchRL buffer that is given the episode a thousand times slower. The digests are known only within this process.
"""

import json

import numpy as np
import torch
import xxhash
from tensordict import TensorDictBase

from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import ACTION, Key, as_key, is_next_observation, is_observation

TAG: Key = ("info", "data_spec")

_LARGEST_READ = 256  # values at a step; of a frame, only the shape counts

_by_digest: dict[int, DataSpec] = {}


def tag(episode: TensorDictBase, spec: DataSpec) -> None:
    digest = xxhash.xxh3_64_intdigest(json.dumps(spec.to_json(), sort_keys=True).encode()) >> 1
    _by_digest[digest] = spec
    checksums = _checksums(episode)
    tags = np.stack([np.full_like(checksums, digest), checksums], -1)
    episode.set(TAG, torch.from_numpy(tags).reshape(*episode.shape, 2))


def tagged_specs(steps: TensorDictBase) -> list[DataSpec]:
    """The different specs that steps have, leaving out an empty one."""
    tags = steps.get(TAG, None)
    if not isinstance(tags, torch.Tensor) or tags.shape != (*steps.shape, 2) or not tags.numel():
        return []
    digests, checksums = tags.numpy(force=True).reshape(-1, 2).T
    is_unchanged = checksums == _checksums(steps)
    specs = []
    for digest in np.unique(digests).tolist():
        spec = _by_digest.get(digest, DataSpec())
        if not is_unchanged[digests == digest].all():
            spec = DataSpec(spec.fps, render_fps=spec.render_fps)
        if spec != DataSpec():
            specs.append(spec)
    return specs


def _checksums(steps: TensorDictBase) -> np.ndarray:
    """For each step, in int64 that wraps around. It does not depend on the order of the keys."""
    total = np.zeros(steps.numel(), np.int64)
    for name, values in steps.items(True, True):
        key = as_key(name)
        if not (key == ACTION or is_observation(key) or is_next_observation(key)):
            continue
        seed = xxhash.xxh3_64_intdigest(repr((key, tuple(values.shape[steps.ndim :]))).encode()) >> 1
        total += seed
        size = values.numel() // len(total)
        if size <= _LARGEST_READ:
            bits = np.ascontiguousarray(values.float().numpy(force=True)).reshape(len(total), size).view(np.int32)
            total += bits.astype(np.int64) @ (seed * np.arange(1, 2 * size, 2) | 1)
    return total
