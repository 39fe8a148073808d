"""The one way to crop and resize frames, so that a policy sees the same pixels in training and on a camera."""

import dataclasses
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lerobot_rl.errors import ConfigError, suggestion
from lerobot_rl.spec.episode import Key, key_name
from lerobot_rl.spec.observations import observation_name, spell

if TYPE_CHECKING:
    import torch

Size = tuple[int, int]
"""Height and width."""

Box = tuple[int, int, int, int]
"""Top, left, height and width."""

_LONGEST_SIDE = 8192


def resize_frames(frames: np.ndarray, size: Sequence[int] | None, box: Sequence[int] | None = None) -> np.ndarray:
    """uint8 `[..., 3, H, W]` cut to `box` and then stretched to `size`. The result may be a view of `frames`.

    The filter is bilinear and antialiased, in integer arithmetic: a frame gives the same bits alone or in a batch,
    and in any memory layout. A transposed view of `[..., H, W, 3]` is the fastest to read.
    """
    frames = _cropped(frames, box)
    if size is None or frames.shape[-2:] == tuple(size):
        return frames
    import torch  # only now, since the command's help reads the options of cameras

    batch = frames.reshape(-1, *frames.shape[-3:])
    if not batch.flags.writeable or min(batch.strides) < 0:  # torch wraps neither
        batch = batch.copy(order="K")
    return resize_tensor(torch.from_numpy(batch), size).numpy().reshape(*frames.shape[:-2], *size)


def resize_tensor(
    frames: "torch.Tensor", size: Sequence[int] | None, box: Sequence[int] | None = None
) -> "torch.Tensor":
    """The same for a tensor on the CPU."""
    import torch

    frames = _cropped(frames, box)
    if size is None or frames.shape[-2:] == tuple(size):
        return frames
    batch = frames.reshape(-1, *frames.shape[-3:])
    resized = torch.nn.functional.interpolate(batch, tuple(size), mode="bilinear", antialias=True)
    return resized.reshape(*frames.shape[:-2], *size)


def _cropped(frames: Any, box: Sequence[int] | None) -> Any:
    if not box:
        return frames
    check_fits(box, frames.shape[-2:], "the frames")
    top, left, height, width = box
    return frames[..., top : top + height, left : left + width]


def check_fits(box: Sequence[int], size: Sequence[int], what: str) -> None:
    top, left, height, width = box
    if not (0 < height <= size[0] - top and 0 < width <= size[1] - left):
        raise ConfigError(
            f"crop={list(box)} (top, left, height, width) does not fit in {what}, {size[0]} high and {size[1]} wide."
        )


@dataclasses.dataclass(frozen=True)
class CropResize:
    """The options `resize` and `crop`, checked. `CropResize.of(**dataclasses.asdict(crop_resize))` survives JSON."""

    resize: Size | None = None
    crop: Box | dict[str, Box] | None = None

    @classmethod
    def of(cls, resize: Any = None, crop: Any = None) -> "CropResize":
        """`resize` is a side or `[height, width]`; `crop` is `[top, left, height, width]`, or a dict of such."""
        size = None if resize is None else check_size(resize)
        if isinstance(crop, Mapping):
            return cls(size, _boxes_by_name(crop) or None)
        return cls(size, None if crop is None else _check_box(crop))

    def __bool__(self) -> bool:
        return bool(self.resize or self.crop)

    def boxes(self, cameras: Collection[Key]) -> dict[Key, Box | None]:
        """Each camera's box. A crop may name it as we do ("front") or as a file does ("observation.images.front")."""
        if not isinstance(self.crop, dict):
            return dict.fromkeys(cameras, self.crop)
        return dict.fromkeys(cameras) | {_camera_named(name, cameras): box for name, box in self.crop.items()}


def check_size(value: Any, name: str = "resize") -> Size:
    """From one side or both."""
    sides = [value, value] if isinstance(value, numbers.Integral) else value
    height, width = _whole_numbers(name, sides, "[height, width]", least=(1, 1))
    if max(height, width) > _LONGEST_SIDE:
        raise ConfigError(f"{name} is limited to {_LONGEST_SIDE} pixels a side, not {value!r}.")
    return height, width


def _check_box(value: Any) -> Box:
    top, left, height, width = _whole_numbers("crop", value, "[top, left, height, width]", least=(0, 0, 1, 1))
    return top, left, height, width


def _whole_numbers(name: str, value: Any, form: str, least: tuple[int, ...]) -> list[int]:
    plain = value.tolist() if hasattr(value, "tolist") else value
    values = list(plain) if isinstance(plain, Iterable) else []
    whole = all(isinstance(number, numbers.Integral) and not isinstance(number, bool) for number in values)
    if not whole or len(values) != len(least) or any(number < low for number, low in zip(values, least, strict=True)):
        raise ConfigError(f"{name} must be {form}, not {value!r}.")
    return [int(number) for number in values]


def _boxes_by_name(crop: Mapping[Any, Any], prefix: str = "") -> dict[str, Box]:
    """By dotted name, since the command line nests a name that has dots."""
    boxes: dict[str, Box] = {}
    for part, value in crop.items():
        name = prefix + (key_name(part) if isinstance(part, tuple) else str(part))
        if isinstance(value, Mapping):
            boxes |= _boxes_by_name(value, f"{name}.")
        elif value is not None:
            boxes[name] = _check_box(value)
    return boxes


def _camera_named(name: str, cameras: Collection[Key]) -> Key:
    exact = [key for key in cameras if name in (key_name(key), key[-1])]
    if found := exact or [key for key in cameras if _usual_name(key_name(key)) == _usual_name(name)]:
        return found[0]
    hint = suggestion(name, [key[-1] for key in cameras]) if cameras else "There are none."
    raise ConfigError(f"There is a crop for '{name}', but no such camera. {hint}")


def _usual_name(name: str) -> str:
    parts = [part for part in spell(name) if part not in ("observation", "observations", "obs")]
    return observation_name(parts, (3, 8, 8))
