"""Whether the cameras see what they saw at the start of the demonstrations. Things in the scene may lie elsewhere.

Where the demonstrations share too few edges, as when each is of another room, only a swap is caught.
"""

import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from lerobot_rl.media.alignment import SIDE, Aligner, Motion, edges, likeness
from lerobot_rl.media.resize import resize_frames

FirstFrames = Mapping[str, np.ndarray]
"""By camera, uint8 `[N, 3, H, W]` from `N` demonstrations, of any size."""

# A camera has not moved within these.
_SHIFT = 0.03  # of the picture's longer side: 1.3 degrees through a 42-degree lens, and 3.4 through a 90-degree one
_TURN = 2.0  # degrees
_ZOOM = 0.05
_STILL = _SHIFT, _TURN, _ZOOM
_UNMOVED = Motion(0, 0, 0, 1)
_SPREAD = 1.6  # times the motion that 85% of the demonstrations stay within

_CLEARLY = 1.015  # times as alike, for one fit to beat another
_NO_PATTERN = 0.35  # the likeness among demonstrations below which their pictures share nothing to go by
_LIKE_ITSELF = 0.7  # that likeness, where there is only one
_UNLIKE = 0.45  # of that likeness, below which a picture is of something else
_OVERLAY = 384  # pixels


class Mismatch(NamedTuple):
    camera: str
    kind: str  # swapped, moved or different
    text: str


def shrunk(frames: np.ndarray) -> np.ndarray:
    """uint8 `[..., 3, H, W]`, no larger than they are compared."""
    return np.ascontiguousarray(_scaled(frames, min(SIDE, max(frames.shape[-2:]))))


def _scaled(frames: np.ndarray, longer_side: int) -> np.ndarray:
    size = frames.shape[-2:]
    return resize_frames(frames, [max(round(side * longer_side / max(size)), 1) for side in size])


class _View:
    """What one camera saw. The median of the demonstrations' edges keeps only what stood still in its picture.

    For a fixed camera that is the room, the table and the robot's base. For one on a wrist it is the gripper, and the
    table too if each demonstration began in the same pose.
    """

    def __init__(self, frames: np.ndarray) -> None:
        self.typical = np.median(frames, 0).astype(np.uint8)
        each = edges(frames)
        self._steady = each.quantile(0.5, 0, keepdim=True)
        self._aligner = Aligner(self._steady[0])
        self._usual = _LIKE_ITSELF
        if len(frames) > 1:
            halves = each[::2], each[1::2].quantile(0.5, 0, keepdim=True)  # so that none is its own match
            self._usual = likeness(*halves).median().item()
        self.has_pattern = self._usual > _NO_PATTERN and self._steady.norm().item() > 1

        # A camera may be as far off as it was from one demonstration to the next.
        self._is_still = self._within(_STILL)
        slips = [_sizes(self._motion(self._aligner.scores(picture)) or _UNMOVED) for picture in each]
        self._is_still = self._within(np.maximum(_STILL, _SPREAD * np.quantile(slips, 0.85, 0)))

    def fitted(self, frame: np.ndarray) -> np.ndarray:
        return resize_frames(frame, self.typical.shape[1:])

    def resemblance(self, frame: np.ndarray) -> float:
        """As it lies. Colours count too, and tell cameras apart where edges do not."""
        frame = self.fitted(frame)
        colour_gap = np.abs(frame.astype(float) - self.typical).mean() / 255
        return likeness(edges(frame[None]), self._steady).item() - colour_gap

    def mismatch(self, camera: str, frame: np.ndarray) -> Mismatch | None:
        if not self.has_pattern:
            return None
        scores = self._aligner.scores(edges(self.fitted(frame)[None])[0])
        if scores.max() < _UNLIKE * self._usual:
            return Mismatch(camera, "different", f"The camera '{camera}' does not show what it did.")
        motion = self._motion(scores)
        return motion and Mismatch(
            camera, "moved", f"The camera '{camera}' has moved: its picture is {_in_words(motion)}."
        )

    def _motion(self, scores: np.ndarray) -> Motion | None:
        """None unless it fits clearly better than any that counts as still."""
        if scores.max() <= _CLEARLY * scores[self._is_still].max():
            return None
        best = np.unravel_index(scores.argmax(), scores.shape)
        return Motion(*(float(np.asarray(each)[best]) for each in self._aligner.motions))

    def _within(self, sizes: npt.ArrayLike) -> np.ndarray:
        return np.asarray((_sizes(self._aligner.motions) <= sizes).all(-1))


class Scene:
    """The demonstrations' first frames. Live `frames` are uint8 `[3, H, W]` by camera, of any size."""

    def __init__(self, first_frames: FirstFrames) -> None:
        self._first_frames = first_frames

    @functools.cached_property
    def _views(self) -> dict[str, _View]:
        return {name: _View(_scaled(frames, SIDE)) for name, frames in self._first_frames.items()}

    @property
    def without_pattern(self) -> list[str]:
        """The cameras whose motion cannot be told."""
        return [name for name, view in self._views.items() if not view.has_pattern]

    @torch.no_grad()
    def mismatches(self, frames: Mapping[str, np.ndarray], ignored: Collection[str] = ()) -> list[Mismatch]:
        """At most one for each camera that is known both here and in `frames`."""
        names = [name for name in self._views if name in frames]
        small = {name: _scaled(frames[name], SIDE) for name in names}
        fits = {(live, then): self._views[then].resemblance(small[live]) for live in names for then in names}
        found = []
        for name in names:
            if name in ignored:
                continue
            other = max(names, key=lambda then: fits[name, then])
            if fits[name, other] > max(fits[name, name], fits[other, other]) + 0.05 and self._is_view(
                other, small[name]
            ):
                text = f"The cameras are swapped: '{name}' shows what '{other}' did."
                found.append(Mismatch(name, "swapped", text))
            elif mismatch := self._views[name].mismatch(name, small[name]):
                found.append(mismatch)
        return found

    def pictures(self, camera: str, frame: np.ndarray) -> list[np.ndarray]:
        """The demonstrations' typical frame, the live one, and their `overlay`; each uint8 `[H, W, 3]`."""
        then = self._views[camera].typical
        now = _scaled(frame, _OVERLAY)
        alone = [np.ascontiguousarray(each.transpose(1, 2, 0)) for each in (resize_frames(then, now.shape[1:]), now)]
        return [*alone, overlay(then, now)]

    def _is_view(self, camera: str, frame: np.ndarray) -> bool:
        mismatch = self._views[camera].mismatch(camera, frame)
        return mismatch is None or mismatch.kind == "moved"


def overlay(then: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Two uint8 `[3, H, W]` frames, half and half, as `[H, W, 3]`. What has moved shows twice."""
    now = _scaled(now, _OVERLAY)
    blend = resize_frames(then, now.shape[1:]) // 2 + now // 2
    return np.ascontiguousarray(blend.transpose(1, 2, 0))


def _sizes(motion: Motion) -> np.ndarray:
    """`[..., 3]`: of the shift, the turn and the zoom."""
    return np.stack([np.hypot(motion.right, motion.down), np.abs(motion.turn), np.abs(motion.zoom - 1)], -1)


def _in_words(motion: Motion) -> str:
    parts = []
    is_shifted = math.hypot(motion.right, motion.down) > _SHIFT
    for share, names in ((motion.right, ("to the left", "to the right")), (motion.down, ("higher", "lower"))):
        if is_shifted and abs(share) > _SHIFT / 2:
            parts.append(f"{abs(share):.0%} {names[share > 0]}")
    if abs(motion.turn) > _TURN:
        parts.append(f"turned {abs(motion.turn):.0f}° {'clockwise' if motion.turn > 0 else 'anticlockwise'}")
    if abs(motion.zoom - 1) > _ZOOM:
        parts.append("larger" if motion.zoom > 1 else "smaller")
    return " and ".join(parts)
