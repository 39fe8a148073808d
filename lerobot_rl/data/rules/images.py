"""Frames at import: their scale, crop and size."""

from collections.abc import Mapping

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.rules.keys import camera_name
from lerobot_rl.errors import DatasetError
from lerobot_rl.frames.resize import resize_frames
from lerobot_rl.observations import standardise


class FrameImport:
    """Turns frames as a file holds them into uint8 `[T, 3, H, W]`, with one scale per camera for the whole import."""

    def __init__(self, options: ImportOptions) -> None:
        self._options = options
        crop = options.crop
        self._crop = {camera_name(name): box for name, box in crop.items()} if isinstance(crop, Mapping) else crop
        self.white: dict[str, float] = {}

    def __call__(self, camera: str, name: str, frames: np.ndarray) -> np.ndarray:
        frames = standardise(camera, frames, 255 if frames.dtype == np.uint8 else self._white(camera, name, frames))
        crop, size = self._crop, self._options.resize
        if box := crop.get(camera) if isinstance(crop, Mapping) else crop:
            top, left, height, width = box
            if not (0 < height <= frames.shape[2] - top and 0 < width <= frames.shape[3] - left):
                raise DatasetError(
                    f"crop={box} does not fit in '{name}', which is {frames.shape[2]}×{frames.shape[3]}."
                )
        return resize_frames(frames, size, box)

    def _white(self, camera: str, name: str, frames: np.ndarray) -> float:
        low, high = frames.min(), frames.max()
        if low < -0.01 or high > 255.5:
            raise DatasetError(f"'{name}' runs from {low:g} to {high:g}, but an image must be 0 to 1 or 0 to 255.")
        if self._options.image_max or frames.dtype.kind != "f":
            return self._options.image_max or 255
        if high == 0:
            return 255
        white = self.white.setdefault(camera, 255 if high > 1.01 else 1)
        dim_but_whole = white == 255 and np.array_equal(frames, np.rint(frames))
        if (high > 1.01) != (white == 255) and not dim_but_whole:
            raise DatasetError(f"'{name}' seems to run to 1 in places and to 255 in others. Pass image_max=1 or 255.")
        return white
