"""A LeRobotDataset's depth video, whose frames are 12-bit codes of distance that decoding as colour would ruin."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers.picture_columns import depth_pixels
from lerobot_rl.errors import DatasetError
from lerobot_rl.media.clips import Clip

_BITS = 12
_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


def video_info(feature: dict[str, Any]) -> dict[str, Any]:
    """Older datasets have it under another name."""
    entries = [feature.get(name) for name in ("video_info", "info")]
    return {name: value for entry in entries if isinstance(entry, dict) for name, value in entry.items()}


def is_depth(feature: dict[str, Any]) -> bool:
    about = video_info(feature)
    return bool(about.get("is_depth_map") or about.get("video.is_depth_map"))


def distances(key: str, feature: dict[str, Any]) -> np.ndarray | None:
    """The metres that each code stands for, if this feature is depth."""
    if not is_depth(feature):
        return None
    about = video_info(feature)
    given = {name: about.get(f"video.{name}") for name in _DEFAULTS}
    nearest, farthest, shift, is_log = (float(_DEFAULTS[name] if v is None else v) for name, v in given.items())
    if not (math.isfinite(nearest + farthest + shift) and (not is_log or min(nearest, farthest) + shift > 0)):
        raise DatasetError(f"'{key}' in meta/info.json has an impossible range of depth.")
    if is_log:
        return (np.geomspace(nearest + shift, farthest + shift, 1 << _BITS) - shift).astype(np.float32)
    return np.linspace(nearest, farthest, 1 << _BITS, dtype=np.float32)


class DepthFrames:
    """float32 `[T, H, W]`, decoded as rows are read. A resize takes the nearest pixel, since a blend is no distance."""

    dtype = np.dtype(np.float32)
    is_reframed = True  # by crop= and resize=

    def __init__(
        self,
        key: str,
        size: tuple[int, int],
        length: int,
        clip: Callable[[], Clip],
        metres: np.ndarray,
        options: ImportOptions,
        report: Report,
    ) -> None:
        self._pixels = depth_pixels(key, size, options)
        self.shape: tuple[int, ...] = (length, *(index.size for index in self._pixels))
        self._key, self._clip, self._metres, self._report = key, clip, metres, report

    def __getitem__(self, rows: slice) -> np.ndarray:
        frames = np.empty((len(range(self.shape[0])[rows]), *self.shape[1:]), self.dtype)
        for frame, (codes, bits) in zip(frames, self._clip().levels(rows), strict=True):
            frame[:] = self._metres.take(codes[self._pixels], mode="clip") if bits == _BITS else codes[self._pixels]
            self._report.count(
                f"frames of '{self._key}' kept as {bits}-bit levels, whose scale is not known", bits != _BITS
            )
        return frames
