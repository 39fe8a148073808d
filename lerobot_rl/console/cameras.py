"""The pictures on the live page. The control loop only leaves a reference; the server's threads encode it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import simplejpeg

from lerobot_rl.envs.real.rig import Rig
from lerobot_rl.media.resize import CropResize

_QUALITY, _QUALITY_IF_SMALL = 75, 95
_SMALL, _WIDEST = 160, 960  # pixels


class Picture(NamedTuple):
    name: str
    source: Any  # a PIL image or `[H, W, 3]` pixels, which nobody changes
    crop: list[float] | None  # left, top, width and height of what the policy sees, as shares of the picture


class CameraFeeds:
    """An arm's whole frames as they come, or else the frames that were last `shown`.

    Attributes:
        is_wanted: Whether a page has asked for pictures since `shown` was set.
        overlays: By camera, the pictures that take the place of its frames for now.
        crop_resize: An agent's own crop of the env's frames.
    """

    def __init__(self) -> None:
        self.rig: Rig | None = None
        self.shown: Mapping[str, np.ndarray] = {}
        self.overlays: Mapping[str, np.ndarray] = {}
        self.is_wanted = False
        self.shows_agents_crop = True
        self.crop_resize: CropResize | None = None
        self._encoded: dict[str, tuple[Any, bytes]] = {}

    def pictures(self) -> list[Picture]:
        """Without waiting for any camera."""
        pictures = {picture.name: picture for picture in self._frames()}
        pictures |= {name: Picture(name, overlay, None) for name, overlay in self.overlays.items()}
        return list(pictures.values())

    def _frames(self) -> list[Picture]:
        if not self.rig:
            shown = self.shown
            return [
                Picture(name, frame, self._crop(name, list(shown), np.array([0.0, 0, 1, 1]), frame.shape[1::-1]))
                for name, frame in shown.items()
            ]
        cameras, pictures = self.rig.cameras, []
        for name, camera in cameras.running.copy().items():
            if (whole := camera.peek()) is not None:
                left, top, right, bottom = camera.box(whole)
                box = np.array([left, top, right - left, bottom - top])
                observed = cameras.size[::-1] if cameras.size else box[2:]
                crop = self._crop(name, list(cameras.sources), box / np.tile(whole.size, 2), observed)
                pictures.append(Picture(name, whole, crop))
        return pictures

    def jpeg(self, picture: Picture) -> bytes:
        """Encoded once, however many pages want it."""
        source, content = self._encoded.get(picture.name, (None, b""))
        if source is not picture.source:
            image = picture.source
            if isinstance(image, PIL.Image.Image) and image.width > _WIDEST:
                image = image.reduce(-(-image.width // _WIDEST))
            pixels = np.ascontiguousarray(image)
            if pixels.shape[1] <= _SMALL:  # it is shown enlarged
                content = simplejpeg.encode_jpeg(pixels, _QUALITY_IF_SMALL, colorsubsampling="444")
            else:
                content = simplejpeg.encode_jpeg(pixels, _QUALITY, colorsubsampling="420", fastdct=True)
            self._encoded[picture.name] = picture.source, content
        return content

    def _crop(self, name: str, names: list[str], box: np.ndarray, observed: Any) -> list[float] | None:
        """`box` is the env's share of the picture, which it gives as a frame of the `observed` width and height."""
        boxes = {}
        if self.crop_resize and self.shows_agents_crop:
            boxes = self.crop_resize.boxes([("observation", each) for each in names])
        if inner := boxes.get(("observation", name)):
            top, left, height, width = inner
            scale = box[2:] / observed
            box = np.concatenate([box[:2] + scale * (left, top), scale * (width, height)])
        return None if np.allclose(box, (0, 0, 1, 1)) else box.round(4).tolist()
