"""Whether a column is a picture. The user's option decides, then what the file declares, then what the values prove.

For values in a picture's shape, the first of these that applies decides:

1. uint8 or an encoded image is a picture.
2. What is named as a measurement, such as `points` or `tactile`, stays numbers.
3. With `image_max=`, it is a picture.
4. What the file declares with another dtype than `image` or `video`, or one of our buffers holds, stays numbers.
5. What is named as a picture is one, and is refused unless it runs from 0 to 1 or to 255.
6. What is named as a viewpoint, such as `wrist`, is a picture if it runs from 0 to 1 or to 255.
7. Anything else is a picture if each value is one of a byte's 256 shades, so that nothing is rounded.
"""

import numpy as np

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import FileColumn, Recording
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.episode import Field
from lerobot_rl.spec.observations import LEAST_SIDE, Named, are_pixels, is_rgb, least_side, named_as

_SAMPLED_ROWS = 3
_LEAST_BRIGHT = 32  # of 255; whole numbers that stay below are more likely counts or labels
_ROUNDING = 0.07  # of a shade; float16 holds k / 255 to 0.063


class Pictures:
    """Judges each key once, by its first recording, so that a dark episode is read as the others are."""

    def __init__(self, options: ImportOptions) -> None:
        self._options = options
        self._judged: dict[tuple[str, tuple[int, ...]], tuple[bool, bool]] = {}

    def mark(self, source: FileColumn, path: tuple[str, ...], recording: Recording) -> bool:
        """Whether it is one, in colour or not. A colour one is marked `is_camera`."""
        field = Field(source.values.shape[1:], source.values.dtype)
        if len(field.shape) < 2 or field.dtype == np.uint8:
            is_picture = are_pixels(field)
        elif recording.pictures is not None and not self._options.image_max:
            is_picture = source.name in recording.pictures
        else:
            key = "/".join(path), field.shape
            if key not in self._judged and source.values.shape[0]:
                self._judged[key] = self._judge(source, named_as(path))
            is_picture, source.must_be_exact = self._judged.get(key, (False, False))
        source.is_camera = is_picture and is_rgb(field.shape)
        return is_picture

    def _judge(self, source: FileColumn, named: Named) -> tuple[bool, bool]:
        """Whether it is a picture, and whether only its values say so."""
        if named is Named.MEASUREMENT:
            return False, False
        if self._options.image_max:
            return is_rgb(source.values.shape[1:]), False
        sample = _sample(source)
        brightest = sample.max(initial=0)
        is_dim = 1.01 < brightest < _LEAST_BRIGHT
        if named is Named.PICTURE:
            if is_dim and is_rgb(source.values.shape[1:]) and not are_shades(sample):
                raise not_a_picture(source.name, sample.min(), brightest)
            return True, False
        if sample.min(initial=0) < -0.01 or brightest > 255.5 or is_dim:
            return False, False
        if named is Named.VIEWPOINT:
            return least_side(source.values.shape[1:]) >= LEAST_SIDE, False
        has_greys = bool(((sample != 0) & (sample != 1)).any())
        return least_side(source.values.shape[1:]) >= LEAST_SIDE and has_greys and are_shades(sample), True


def are_shades(values: np.ndarray) -> bool:
    """Whether each is one of a byte's 256 values, on a scale to 1 or to 255, so that a byte loses nothing."""
    if values.dtype.kind != "f":
        return True
    shades = values if values.max(initial=0) > 1.01 else np.multiply(values, 255, dtype=np.float32)
    tolerance = _ROUNDING if values.dtype == np.float16 else 1e-3
    return bool((np.abs(shades - np.rint(shades)) <= tolerance).all())


def not_a_picture(name: str, low: float, high: float) -> DatasetError:
    return DatasetError(
        f"'{name}' runs from {low:g} to {high:g}, but an image must be 0 to 1 or 0 to 255. If it is a dark one, pass "
        f"image_max=255. To keep its numbers, name it as a measurement: keys={{'{name}': 'observation.points'}}."
    )


def _sample(source: FileColumn) -> np.ndarray:
    """The finite values of a few rows. What is not finite is refused later, by name."""
    rows = np.unique(np.linspace(0, source.values.shape[0] - 1, _SAMPLED_ROWS).astype(int)).tolist()
    values = np.concatenate([np.asarray(source.values[row : row + 1]).ravel() for row in rows])
    return values[np.isfinite(values)]
