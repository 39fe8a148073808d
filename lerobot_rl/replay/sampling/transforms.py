"""Transforms at sample time."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import MultiStep
from torchrl.envs import CatFrames, Compose, MultiStepTransform, RewardScaling, Transform

from lerobot_rl.errors import ConfigError, SchemaError, check_count
from lerobot_rl.spec.episode import REWARD, Key, as_key, is_observation, key_name


def check_transform(transform: Any, n_step: int) -> None:
    """Refuse transforms that would give wrong batches without a word."""
    if not callable(transform):
        raise ConfigError(f"transform must be a Transform or a function, not {transform!r}. Join several with Compose.")
    for part in transform.modules() if isinstance(transform, torch.nn.Module) else ():
        name = type(part).__name__
        if isinstance(part, MultiStepTransform | MultiStep):
            raise ConfigError(f"{name} does not work on this buffer. Use the options n_step and gamma.")
        keys = in_keys(part) if isinstance(part, Transform) else []
        if isinstance(part, CatFrames) and any(is_observation(key) and ("next", *key) not in keys for key in keys):
            raise ConfigError("CatFrames cannot see the frames before a sampled step. Use the option frame_stack.")
        only_scales = isinstance(part, RewardScaling) and not part.loc.any()
        if n_step > 1 and {REWARD, REWARD[1:]} & set(keys) and not only_scales:
            raise ConfigError(
                f"With n_step, {name} would act on the sum of several rewards. Relabel each one with derive instead."
            )


def apply_transforms(transforms: Iterable[Transform], batch: TensorDictBase) -> TensorDictBase:
    """Run transforms so that one written for an env gives a batch what it gives the env.

    In an env a transform sees every observation and the reward, whereas in a stock buffer it sees only the keys it
    names. So each key's twin under `next` is transformed too, unless that has been provided for.
    """
    chain = [(transform, in_keys(transform)) for transform in flatten(transforms)]
    # Stock recipes either give one transform both keys, or give the next key to a second transform of the same class.
    partners = {
        (type(part), key[1:]) for part, keys in chain for key in keys if key[0] == "next" and key[1:] not in keys
    }
    for transform, keys in chain:
        with_next = [key for key in keys if ("next", *key) not in keys and batch.get(("next", *key), None) is not None]
        only_next = [key for key in with_next if batch.get(key, None) is None]  # as the reward is
        with_next = [key for key in with_next if key in only_next or (type(transform), key) not in partners]
        # A transform that merges its keys, as CatTensors does, needs all of them on a side.
        if with_next and (with_next == keys or len(transform.out_keys) == len(keys)):
            batch.set("next", _narrowed(transform, keys, with_next)(batch.get("next")))
            if only_next == keys or (only_next and len(transform.out_keys) != len(keys)):
                continue
            transform = _narrowed(transform, keys, [key for key in keys if key not in only_next])
        batch = transform(batch)
    return batch


def in_keys(transform: Transform) -> list[Key]:
    return [as_key(key) for key in transform.in_keys or ()]


def flatten(transforms: Iterable[Transform]) -> list[Transform]:
    flat = []
    for transform in transforms:
        flat += flatten(transform) if type(transform).forward is Compose.forward else [transform]
    return flat


def _narrowed(transform: Transform, keys: list[Key], kept: list[Key]) -> Transform:
    """A transform of some of its keys, with the same parameters."""
    if kept == keys:
        return transform
    pairs = zip(keys, transform.in_keys, transform.out_keys, strict=True)
    narrow = transform.clone()
    narrow.in_keys, narrow.out_keys = map(list, zip(*(pair for key, *pair in pairs if key in kept), strict=True))
    return narrow


class RandomShift(Transform):
    """A transform that shifts uint8 images at random, repeating their edges. It does nothing in an env.

    Each sample, camera and side (`observation`, `next`) has its own shift, which all frames of its window or stack
    share.

    Args:
        pixels: The largest shift, each way.
        keys: The images to shift, by default all those in the observation.
        seed: Fixes the shifts. By default it comes from torch's global generator.

    Example:
        ```python
        import numpy as np

        log = {"observations": np.zeros((3, 32, 32, 3), np.uint8), "actions": [[0.1], [0.2]]}
        batch = lr.load_dataset(log, transform=lr.RandomShift(4)).sample(4)
        ```
    """

    def __init__(self, pixels: int = 4, *, keys: Sequence[str | Key] | None = None, seed: int | None = None) -> None:
        super().__init__()
        check_count("pixels", pixels)
        self.pixels = pixels
        self._keys = None if keys is None else [as_key(key) for key in keys]
        self._generator = np.random.default_rng(fresh_seed() if seed is None else check_seed(seed))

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
            for side in self._sides(key):
                if (images := tensordict.get(side, None)) is not None:
                    samples = len(images) if tensordict.ndim else 1
                    tensordict.set(side, torch.from_numpy(self._shift(images.cpu().numpy(), samples)).to(images.device))
        return tensordict

    def get_extra_state(self) -> Any:
        return self._generator.bit_generator.state

    def set_extra_state(self, state: Any) -> None:
        self._generator.bit_generator.state = state

    def _sides(self, key: Key) -> list[Key]:
        return [key, ("next", *key)]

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


def check_seed(seed: object) -> int:
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**64:
        raise ConfigError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r}.")
    return int(seed)
