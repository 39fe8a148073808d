"""Single frames as JPEG, through libjpeg-turbo. Both directions release the GIL."""

import numpy as np
import simplejpeg

from lerobot_rl.errors import VideoError

QUALITY = 90
LARGEST_EXACT_SIDE = 128
"""A policy reads frames up to this size as they are, and JPEG would move its features more than motion does."""


def suits(shape: tuple[int, ...]) -> bool:
    """Whether `[3, H, W]` frames are large enough to be stored as JPEG."""
    return max(shape[1:]) > LARGEST_EXACT_SIDE


def encode(frame: np.ndarray) -> bytes:
    """Of one uint8 `[3, H, W]` frame."""
    pixels = frame.transpose(1, 2, 0)
    if not pixels.flags.c_contiguous:
        pixels = np.stack(list(np.ascontiguousarray(frame)), axis=-1)  # five times as fast as copying the transpose
    return simplejpeg.encode_jpeg(pixels, QUALITY, colorsubsampling="420")


def decode(data: bytes | memoryview, out: np.ndarray) -> None:
    """Into a uint8 `[3, H, W]` array, whose size the JPEG must have."""
    check(data, out.shape[1:])
    try:
        out[...] = simplejpeg.decode_jpeg(data).transpose(2, 0, 1)
    except ValueError as error:
        raise VideoError(f"Cannot decode a JPEG frame: {error}.") from error


def check(data: bytes | memoryview, size: tuple[int, ...]) -> None:
    """Refuse bytes whose header is not that of a JPEG of this height and width."""
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, IndexError, KeyError) as error:
        raise VideoError(f"Cannot decode a JPEG frame: {error}.") from error
    if (height, width) != size:
        raise VideoError(f"A JPEG frame is {height}×{width}, but should be {size[0]}×{size[1]}.")
