"""How a colour or depth camera is stored in a LeRobotDataset: as video or as images, and in which unit.

Depth from LeRobot's depth video becomes lossless 12-bit video with the source's range, or with `video=False` images in
metres. Any other depth, which is an `[H, W]` observation with "depth" in its name, becomes lossless images.
"""

import dataclasses
import io
import math
from typing import Any

import numpy as np
import PIL.Image

from lerobot_rl.data.exporters.lerobot_stats import DepthStats, Stats
from lerobot_rl.data.readers.lerobot_depth import distances, is_depth, video_info
from lerobot_rl.errors import DatasetError
from lerobot_rl.media.av_writer import DEPTH, Encoding
from lerobot_rl.spec.episode import Field, Key, is_observation

_FARTHEST_METRES = 100  # that a depth camera typically sees
_AXES = ["height", "width", "channels"]


@dataclasses.dataclass(frozen=True)
class Camera:
    """`source` is its feature in the dataset that it came from, if it has that size and rate still."""

    name: str
    field: Field
    is_video: bool
    source: dict[str, Any] | None
    encoding: Encoding | None = None  # or else imported video is copied, and other frames become H.264
    depth_info: dict[str, Any] | None = None  # LeRobot's entries on a depth camera's unit and range
    metres: np.ndarray | None = None  # that each code of depth video stands for

    @property
    def size(self) -> tuple[int, ...]:
        return _size_of(self.field)

    def new_stats(self) -> Stats:
        """LeRobot takes a depth camera's to be in its `depth_unit`, and its video in millimetres if it has none."""
        if self.depth_info is None:
            return Stats(self.field)
        return DepthStats(1000 if self.is_video and self.depth_info.get("depth_unit") != "m" else 1)

    def for_video(self, frame: np.ndarray) -> np.ndarray:
        if self.metres is None:
            return frame.transpose(1, 2, 0)
        if frame.max() > self.metres[-1] * 1.001:
            raise DatasetError(
                f"'{self.name}' reaches {frame.max():g}, but its video ends at {self.metres[-1]:g} metres. "
                "video=false keeps its values as they are."
            )
        return np.searchsorted((self.metres[:-1] + self.metres[1:]) / 2, frame.reshape(self.size)).astype(np.uint16)

    def image_file(self, frame: np.ndarray) -> bytes:
        """PNG, or TIFF for floats."""
        file = io.BytesIO()
        if self.depth_info is None:
            PIL.Image.fromarray(frame.transpose(1, 2, 0)).save(file, "PNG", compress_level=3)
        elif frame.dtype == np.uint16:
            PIL.Image.fromarray(frame.reshape(self.size)).save(file, "PNG", compress_level=3)
        else:
            PIL.Image.fromarray(frame.reshape(self.size)).save(file, "TIFF", compression="tiff_adobe_deflate")
        return file.getvalue()

    def feature(self, fps: float, codec: str) -> dict[str, Any]:
        if self.source and (not self.is_video or video_info(self.source).get("video.codec", codec) == codec):
            return self.source
        height, width = self.size
        channels = 3 if self.depth_info is None else 1
        feature = {"dtype": "video" if self.is_video else "image", "shape": [height, width, channels], "names": _AXES}
        info = {"is_depth_map": self.depth_info is not None} | (self.depth_info or {})
        if not self.is_video:
            return feature if self.depth_info is None else feature | {"info": info}
        pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        about = {"height": height, "width": width, "codec": codec, "fps": fps, "channels": channels}
        about["pix_fmt"] = self.encoding.pixel_format if self.encoding else pixel_format
        info |= {f"video.{name}": value for name, value in about.items()}
        return feature | {"info": info | {"has_audio": False}}


def is_camera(key: Key, field: Field, source: dict[str, Any] | None) -> bool:
    """Depth is what its source declares to be; or, from any other source, a map of distances that is named so."""
    if field.is_image:
        return True
    is_map = len(field.shape) == 2 or field.shape[2:] == (1,)
    if not (is_map and is_observation(key) and field.dtype in (np.float32, np.uint16)):
        return False
    return is_depth(source) if source else "depth" in key[-1].lower()


def camera_for(
    name: str, frames: np.ndarray, source: dict[str, Any] | None, video: bool | None, *, has_its_rate: bool
) -> Camera:
    """`frames` are the first episode's. Unless `video` says otherwise, it is stored as its `source` was."""
    field = Field.of(frames)
    was_video = bool(source and source.get("dtype") == "video")
    about = video_info(source or {})
    encoding = Encoding(about.get("video.codec", ""), about.get("video.pix_fmt", ""))
    if field.is_image:
        is_video = (was_video or not source) if video is None else video
    else:  # video of fewer bits was imported as levels, whose scale is not known
        has_metres = was_video and (not encoding.pixel_format or "12" in encoding.pixel_format)
        is_video = has_metres and video is not False
    is_as_source = has_its_rate and is_video == was_video and _has_size(source, field)
    camera = Camera(name, field, is_video, source if is_as_source else None)
    if field.is_image:
        return dataclasses.replace(camera, encoding=encoding if is_as_source and encoding.is_written else None)

    depth_info = {"depth_unit": about.get("depth_unit") if source else _unit_of(frames)}
    if is_video:
        names = [f"video.{name}" for name in ("depth_min", "depth_max", "shift", "use_log")]
        depth_info |= {name: about[name] for name in names if name in about}
        return dataclasses.replace(camera, encoding=DEPTH, depth_info=depth_info, metres=distances(name, source or {}))
    if was_video:
        depth_info["depth_unit"] = "m" if has_metres else None
    return dataclasses.replace(camera, depth_info=depth_info)


def _size_of(field: Field) -> tuple[int, ...]:
    return field.shape[1:] if field.is_image else field.shape[:2]


def _has_size(source: dict[str, Any] | None, field: Field) -> bool:
    """With its channels last or first."""
    shape = (source or {}).get("shape")
    if not isinstance(shape, list) or list(_size_of(field)) not in (shape[:2], shape[1:]):
        return False
    return math.prod(shape) == math.prod(field.shape)


def _unit_of(frames: np.ndarray) -> str | None:
    """As LeRobot records them, whole numbers are millimetres and floats are metres; but no floats that cannot be."""
    if frames.dtype == np.uint16:
        return "mm"
    return "m" if np.median(frames[0]) < _FARTHEST_METRES else None
