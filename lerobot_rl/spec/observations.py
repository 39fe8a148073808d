"""What an observation is called and how it is laid out. Datasets and envs share these rules, so that they agree.

A shape never makes a picture: point maps, tactile fields and hand poses are `[H, W, 3]` too. Bytes in that shape
are one. Other numbers become pixels only where the caller has evidence, and says so with `is_picture`.
"""

import enum
import itertools
import re
from collections.abc import Sequence

import numpy as np

from lerobot_rl.errors import spelled
from lerobot_rl.spec.episode import Field

LEAST_SIDE = 4
"""Of what values or bounds can show to be a picture, without a name that says so."""

_STATE_NAMES = {"", "state", "states", "agent_pos", "observation", "observations", "obs", "proprio"}
_ENVIRONMENT_NAMES = {"env_state", "environment_state"}
_IMAGE_NAMES = {"", "image", "images", "img", "pixels", "rgb"}
_MEASUREMENT = re.compile(
    "depth|point|xyz|pcd|cloud|normals?(_|$)|flow|tactile|taxel|force|pose|pos(ition)?s?(_|$)|coord|landmark|heat"
    "|occupan|feature|embed|[ei][xn]trinsic|matri|_map$"
)
_PICTURE = re.compile("image|img|pixel|rgb|photo|picture")
_VIEWPOINT = re.compile("cam|view|(^|_)(frames?|front|wrist|top|side|overhead|head|eye|colou?r)([_0-9]|$)")
_LEAST_MAP_SIDE = 16  # a smaller table of numbers is a state


class Named(enum.Enum):
    """What a key's name says that it holds."""

    PICTURE = enum.auto()
    VIEWPOINT = enum.auto()  # such as "wrist", which a camera has, but so may another sensor
    MEASUREMENT = enum.auto()
    NOTHING = enum.auto()


def spell(name: object) -> tuple[str, ...]:
    """The parts of a key in one spelling: "nextObservations.Front-Cam" is ("next_observations", "front_cam")."""
    text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name)
    return tuple(part for part in re.split(r"[./]", spelled(text)) if part)


def named_as(path: Sequence[str]) -> Named:
    name = "_".join(path)
    if _MEASUREMENT.search(name):
        return Named.MEASUREMENT
    if _PICTURE.search(name):
        return Named.PICTURE
    return Named.VIEWPOINT if _VIEWPOINT.search(name) else Named.NOTHING


def observation_name(path: Sequence[str], shape: tuple[int, ...], *, is_picture: bool = True) -> str:
    """The key under "observation" for the entry at `path` within a source's observation.

    `is_picture` matters only for a shape of several dimensions. It may be grey, or a stack of frames.
    """
    if len(_squeezed(shape)) < 2:
        name = "_".join(path)
        if name in _STATE_NAMES:
            return "state"
        return "environment_state" if name in _ENVIRONMENT_NAMES else name
    name = "_".join(part for part in path if part not in _IMAGE_NAMES)
    if (not name and (path or is_picture)) or (name in _STATE_NAMES and is_picture and is_rgb(shape)):
        name = "image"
    if is_rgb(shape) and not is_picture and named_as([name]) is Named.PICTURE:  # its file declares that it is none
        return f"{name}_map"
    return name or ("map" if least_side(shape) >= _LEAST_MAP_SIDE else "state")


def is_rgb(shape: tuple[int, ...]) -> bool:
    """Whether one step's value has the shape of a colour image, with its channels first or last."""
    shape = _squeezed(shape)
    return len(shape) == 3 and 3 in (shape[0], shape[2])


def least_side(shape: tuple[int, ...]) -> int:
    """Of the two neighbouring dimensions that are most like a picture's. 0 for a vector."""
    return max(map(min, itertools.pairwise(shape)), default=0)


def are_pixels(source: Field) -> bool:
    """Whether bytes are laid out as a picture, in colour or not."""
    return source.dtype == np.uint8 and (is_rgb(source.shape) or least_side(source.shape) >= _LEAST_MAP_SIDE)


def standard_field(name: str, source: Field, *, is_picture: bool = False) -> Field:
    """Colour pictures are uint8 `[3, H, W]`; vectors are float32 `[D]`; anything else keeps its shape."""
    shape = _squeezed(source.shape)
    if is_rgb(shape) and (is_picture or source.dtype == np.uint8):
        return Field(shape if shape[0] == 3 else (3, *shape[:2]), np.dtype(np.uint8))
    if len(shape) < 2 or name in ("state", "environment_state"):
        return Field((int(np.prod(shape)),), np.dtype(np.float32))
    return Field(shape, np.dtype(np.float32) if source.dtype.kind == "f" else source.dtype.newbyteorder("="))


def standardise(name: str, values: np.ndarray) -> np.ndarray:
    """Bring `[T, ...]` values to their `standard_field`, copying only if need be."""
    field = standard_field(name, Field.of(values))
    if field.is_image:
        values = values.reshape(len(values), *_squeezed(values.shape[1:]))
        return values if values.shape[1] == 3 else values.transpose(0, 3, 1, 2)
    with np.errstate(over="ignore"):  # too large for float32 becomes infinite, which is refused by name later
        return values.reshape(len(values), *field.shape).astype(field.dtype, copy=False)


def as_bytes(picture: np.ndarray, white: float) -> np.ndarray:
    """Rounded to uint8, in the same shape. `white` is the value that becomes 255."""
    if picture.dtype == np.uint8:
        return picture
    scaled = np.multiply(picture, 255 / white, dtype=np.float32)
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the leading ones of a frame stack of depth one."""
    return _squeezed(shape[1:]) if shape[:1] == (1,) else shape
