"""Columns of single pictures: JPEG stays encoded, and anything else is decoded when its rows are read."""

import io
from collections.abc import Callable, Sequence

import numpy as np
import PIL.Image

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.rules.images import crop_of
from lerobot_rl.data.rules.keys import camera_name
from lerobot_rl.errors import DatasetError
from lerobot_rl.media import jpeg
from lerobot_rl.media.encoded import Chunk, Codec, EncodedFrames

JPEG = b"\xff\xd8"
LARGEST_SIDE = 8192


class DecodedRows:
    """An `Array` whose rows are made one by one. The first sets their shape."""

    is_reframed = False  # whether it is depth that crop= and resize= have been applied to

    def __init__(self, name: str, length: int, picture: Callable[[int], np.ndarray]) -> None:
        self._name = name
        self._picture = picture
        first = picture(0)
        self.shape: tuple[int, ...] = (length, *first.shape)
        self.dtype = first.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        steps = range(self.shape[0])[rows]
        pictures = np.empty((len(steps), *self.shape[1:]), self.dtype)
        for place, step in enumerate(steps):
            picture = self._picture(step)
            if picture.shape != self.shape[1:]:
                raise DatasetError(
                    f"'{self._name}' has shape {list(picture.shape)} at step {step} but {list(self.shape[1:])} first."
                )
            pictures[place] = picture
        return pictures


def size_of(name: str, data: bytes | memoryview) -> tuple[int, int]:
    """The height and width of a JPEG or PNG."""
    with _opened(name, data) as image:
        return image.height, image.width


def decoded(name: str, data: bytes | memoryview) -> np.ndarray:
    """`[H, W]` or `[H, W, channels]`, as the JPEG or PNG has it."""
    with _opened(name, data) as image:
        try:
            return np.asarray(image.convert("RGB") if image.mode == "P" else image)
        except (OSError, SyntaxError, ValueError) as error:
            raise DatasetError(f"'{name}' has a damaged picture ({error!s:.80}).") from error


def in_colour(pixels: np.ndarray) -> np.ndarray:
    """`[H, W, 3]`, from grey or from a picture with an alpha channel."""
    pixels = np.atleast_3d(pixels)
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)


def still_encoded(files: Sequence[bytes | memoryview], size: tuple[int, int], rows: np.ndarray) -> EncodedFrames:
    """JPEG files of one size, as a column with `files[rows[i]]` in row `i`."""
    for data in files:
        jpeg.check(data, size)
    return EncodedFrames(size, [Chunk(Codec.JPEG, data) for data in files], rows, np.zeros(len(rows), np.int64))


def reframed_depth(depth: DecodedRows, key: str, options: ImportOptions) -> DecodedRows:
    """After `crop=` and `resize=`."""
    pixels = depth_pixels(key, depth.shape[1:], options)
    reframed = depth
    if options.resize or options.crop:
        reframed = DecodedRows(key, depth.shape[0], lambda row: depth[row : row + 1][0][pixels])
    reframed.is_reframed = True
    return reframed


def depth_pixels(key: str, size: tuple[int, ...], options: ImportOptions) -> tuple[np.ndarray, ...]:
    """The index that crops and resizes a depth map. It takes the nearest pixel, since a blend is no distance."""
    top, left, height, width = box = crop_of(options, camera_name(key)) or (0, 0, *size)
    if not (0 < height <= size[0] - top and 0 < width <= size[1] - left):
        raise DatasetError(f"crop={box} does not fit in '{key}', which is {size[0]}×{size[1]}.")
    rows, columns = options.resize or (height, width)
    return np.ix_(_centres(top, height, rows), _centres(left, width, columns))


def _centres(start: int, length: int, count: int) -> np.ndarray:
    """The pixel in the middle of each of `count` equal parts."""
    return start + ((np.arange(count) + 0.5) * length / count).astype(np.int64)


def check_side(name: str, *sides: int) -> None:
    if not 0 < min(sides) <= max(sides) <= LARGEST_SIDE:
        raise DatasetError(
            f"'{name}' has a picture of {sides[0]}×{sides[1]}; a side may have 1 to {LARGEST_SIDE} pixels."
        )


def _opened(name: str, data: bytes | memoryview) -> PIL.Image.Image:
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
    except (OSError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise DatasetError(f"'{name}' has a picture that is damaged, or is neither JPEG nor PNG.") from error
    check_side(name, image.height, image.width)
    return image
