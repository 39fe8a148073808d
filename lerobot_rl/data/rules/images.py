"""Frames at import: their scale, crop and size."""

from collections.abc import Mapping, Sequence

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import FileColumn
from lerobot_rl.data.rules.keys import camera_name
from lerobot_rl.data.rules.pictures import are_shades, not_a_picture
from lerobot_rl.errors import DatasetError
from lerobot_rl.media.resize import resize_frames
from lerobot_rl.spec.observations import as_bytes, standardise


def crop_of(options: ImportOptions, camera: str) -> Sequence[int] | None:
    if not isinstance(options.crop, Mapping):
        return options.crop
    return next((box for name, box in options.crop.items() if camera_name(name) == camera), None)


class FrameImport:
    """Turns frames as a file holds them into uint8 `[T, 3, H, W]`, with one scale per camera for the whole import."""

    def __init__(self, options: ImportOptions) -> None:
        self._options = options
        self.white: dict[str, float] = {}

    def reframes(self, camera: str) -> bool:
        """Whether this camera is cropped or resized, or has its colours put in order."""
        return bool(crop_of(self._options, camera) or self._options.resize or self._options.bgr)

    def size(self, camera: str, source: FileColumn) -> tuple[int, ...]:
        """The height and width that a column's frames will have."""
        own = source.standard_field(camera).shape[1:]
        if box := crop_of(self._options, camera):
            top, left, height, width = box
            if not (0 < height <= own[0] - top and 0 < width <= own[1] - left):
                raise DatasetError(f"crop={box} does not fit in '{source.name}', which is {own[0]}×{own[1]}.")
            own = height, width
        return tuple(self._options.resize or own)

    def __call__(self, camera: str, source: FileColumn, frames: np.ndarray) -> np.ndarray:
        if frames.dtype != np.uint8:
            if source.must_be_exact and not are_shades(frames):
                raise DatasetError(
                    f"'{source.name}' holds a picture's 256 shades in places, and finer values in others. Pass "
                    f"image_max=1 or 255 to round it, or keys={{'{source.name}': 'observation.points'}} to keep them."
                )
            frames = as_bytes(frames, self._white(camera, source.name, frames))
        frames = standardise(camera, frames)
        if self._options.bgr:
            frames = np.ascontiguousarray(frames[:, ::-1])
        return resize_frames(frames, self._options.resize, crop_of(self._options, camera))

    def _white(self, camera: str, name: str, frames: np.ndarray) -> float:
        low, high = frames.min(), frames.max()
        if low < -0.01 or high > 255.5:
            raise not_a_picture(name, low, high)
        if self._options.image_max or frames.dtype.kind != "f":
            return self._options.image_max or 255
        if high == 0:
            return 255
        white = self.white.setdefault(camera, 255 if high > 1.01 else 1)
        if (high > 1.01) == (white == 255):
            return white
        is_dim_but_whole = white == 255 and np.array_equal(frames, np.rint(frames))
        if not is_dim_but_whole:
            raise DatasetError(f"'{name}' seems to run to 1 in places and to 255 in others. Pass image_max=1 or 255.")
        return white
