"""What an observation is called and how it is laid out. Datasets and envs share these rules, so that they agree."""

import re
from collections.abc import Sequence

import numpy as np

from lerobot_rl.errors import spelled
from lerobot_rl.spec.episode import Field

_STATE_NAMES = {"", "state", "states", "agent_pos", "observation", "observations", "obs", "proprio"}
_ENVIRONMENT_NAMES = {"env_state", "environment_state"}
_IMAGE_NAMES = {"", "image", "images", "img", "pixels", "rgb"}


def spell(name: object) -> tuple[str, ...]:
    """The parts of a key in one spelling: "nextObservations.Front-Cam" is ("next_observations", "front_cam")."""
    text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    return tuple(part for part in re.split(r"[./]", spelled(text)) if part)


def observation_name(path: Sequence[str], shape: tuple[int, ...]) -> str:
    """The key under "observation" for the entry at `path` within a source's observation."""
    if len(_squeezed(shape)) >= 2:
        parts = [part for part in path if part not in _IMAGE_NAMES]
        name = "_".join(parts) or "image"
        return "image" if is_rgb(shape) and name in _STATE_NAMES else name
    name = "_".join(path)
    return "state" if name in _STATE_NAMES else "environment_state" if name in _ENVIRONMENT_NAMES else name


def is_rgb(shape: tuple[int, ...]) -> bool:
    """Whether one step's value is a colour image, with its channels first or last."""
    shape = _squeezed(shape)
    return len(shape) == 3 and 3 in (shape[0], shape[2])


def standard_field(name: str, source: Field) -> Field:
    """Images are uint8 `[3, H, W]`; vectors are float32 `[D]`; anything else, such as depth, keeps its shape."""
    shape = _squeezed(source.shape)
    if is_rgb(shape):
        return Field(shape if shape[0] == 3 else (3, *shape[:2]), np.dtype(np.uint8))
    if len(shape) < 2 or name in ("state", "environment_state"):
        return Field((int(np.prod(shape)),), np.dtype(np.float32))
    return Field(shape, np.dtype(np.float32) if source.dtype.kind == "f" else source.dtype.newbyteorder("="))


def standardise(name: str, values: np.ndarray, white: float = 255) -> np.ndarray:
    """Bring `[T, ...]` values to their `standard_field`, copying only if need be. `white` is an image's top value."""
    field = standard_field(name, Field.of(values))
    if field.is_image:
        values = values.reshape(len(values), *_squeezed(values.shape[1:]))
        if values.dtype != np.uint8:
            scaled = np.multiply(values, 255 / white, dtype=np.float32)
            values = np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
        return values if values.shape[1] == 3 else values.transpose(0, 3, 1, 2)
    with np.errstate(over="ignore"):  # too large for float32 becomes infinite, which is refused by name later
        return values.reshape(len(values), *field.shape).astype(field.dtype, copy=False)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the leading ones of a frame stack of depth one."""
    return _squeezed(shape[1:]) if shape[:1] == (1,) else shape
