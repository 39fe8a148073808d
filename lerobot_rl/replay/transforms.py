"""Transforms at sample time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, Transform

from lerobot_rl.episode import Key, as_key, is_observation, key_name
from lerobot_rl.errors import SchemaError, check_count


def apply_transforms(transforms: Compose, batch: TensorDictBase) -> TensorDictBase:
    """Run transforms so that one written for an env gives a batch what it gives the env.

    In an env a transform sees every observation and the reward, whereas in a stock buffer it sees only the keys it
    names. So unless a transform names a key's twin under `next`, the key's transforms are run on `next` as well.
    """
    named = {as_key(key) for transform in transforms for key in transform.in_keys or ()}
    for transform in transforms:
        keys = [as_key(key) for key in transform.in_keys or ()]
        twins = [("next", *key) for key in keys]
        if keys and all(twin not in named and batch.get(twin, None) is not None for twin in twins):
            batch.set("next", transform(batch.get("next")))
            if any(batch.get(key, None) is None for key in keys):
                continue
        batch = transform(batch)
    return batch


class RandomShift(Transform):
    """Shift uint8 images by up to `pixels` each way, repeating their edges. It does nothing in an env.

    Each sample, camera and side (`observation`, `next`) has its own shift, which all frames of its window or stack
    share. `keys` defaults to every image in the observation.
    """

    def __init__(self, pixels: int = 4, *, keys: Sequence[str | Key] | None = None, seed: int | None = None) -> None:
        super().__init__()
        check_count("pixels", pixels)
        self.pixels = pixels
        self._keys = None if keys is None else [as_key(key) for key in keys]
        self._generator = np.random.default_rng(fresh_seed() if seed is None else seed)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self._keys or [
            key
            for key, value in ((as_key(key), value) for key, value in tensordict.items(True, True))
            if is_observation(key) and value.dtype == torch.uint8 and value.shape[tensordict.ndim :][-3:-2] == (3,)
        ]
        if not keys:
            raise SchemaError("RandomShift found no uint8 [3, H, W] image. Put it before any conversion to float.")
        for key in keys:
            if tensordict.get(key, None) is None:
                raise SchemaError(f"RandomShift did not find '{key_name(key)}'.")
            for side in (key, ("next", *key)):
                if (images := tensordict.get(side, None)) is not None:
                    samples = len(images) if tensordict.ndim else 1
                    tensordict.set(side, torch.from_numpy(self._shift(images.cpu().numpy(), samples)).to(images.device))
        return tensordict

    def get_extra_state(self) -> Any:
        return self._generator.bit_generator.state

    def set_extra_state(self, state: Any) -> None:
        self._generator.bit_generator.state = state

    def _shift(self, images: np.ndarray, samples: int) -> np.ndarray:
        # Picking one crop per sample from a view of all crops copies whole rows of bytes, with no interpolation.
        size = images.shape[-2:]
        planes = torch.from_numpy(images.reshape(samples, -1, *size))
        padded = torch.nn.functional.pad(planes, [self.pixels] * 4, mode="replicate").numpy()
        crops = np.lib.stride_tricks.sliding_window_view(padded, size, axis=(2, 3))
        down, right = self._generator.integers(2 * self.pixels + 1, size=(2, samples))
        return crops[np.arange(samples), :, down, right].reshape(images.shape)


def fresh_seed() -> int:
    """A seed from torch's global generator, so that `torch.manual_seed` makes a whole program repeatable."""
    return int(torch.randint(2**62, ()))
