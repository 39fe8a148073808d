"""How far a picture is shifted, turned and zoomed against another, going by their edges.

Edges are kept for their direction and hardly for their strength, so that the light may change, and so that a long faint
edge of a table outweighs a small bright object that has moved.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

SIDE = 96  # the longer one, in pixels, at which pictures are compared

_BLUR = 1.3  # pixels
_FAINT = 0.05  # of a picture's contrast, per pixel: an edge as steep as this has 0.7 of the full weight
_TURNS = (-12, -8, -6, -4.5, -3, -1.5, 0, 1.5, 3, 4.5, 6, 8, 12)  # degrees
_ZOOMS = (0.92, 0.96, 1, 1.04, 1.08)
_REACH = SIDE // 3  # the largest shift that is looked for


class Motion(NamedTuple):
    """Of the picture's content. Shifts are shares of its longer side, and `turn` is in degrees clockwise."""

    right: float
    down: float
    turn: float
    zoom: float


def edges(frames: np.ndarray) -> torch.Tensor:
    """From uint8 `[N, 3, H, W]` to `[N, 6, H, W]`: each colour's slope across and down, together at most 1 long."""
    images = torch.tensor(frames, dtype=torch.float32)
    images = images / images.std((2, 3)).mean(1).clamp(min=4)[:, None, None, None]
    offsets = torch.arange(-4.0, 5.0)
    bell = torch.softmax(-0.5 * (offsets / _BLUR) ** 2, 0)
    slope = bell * offsets / _BLUR**2
    kernels = torch.stack([torch.outer(bell, slope), torch.outer(slope, bell)]).repeat(3, 1, 1)[:, None]
    slopes = functional.conv2d(functional.pad(images, (4, 4, 4, 4), "replicate"), kernels, groups=3)
    return slopes / (slopes.square().sum(1, keepdim=True) + _FAINT**2).sqrt()


def likeness(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """`[N, M]` correlations between two batches of edges as they lie. It is 0 where either has none."""
    first, second = (functional.normalize(each.flatten(1), eps=1.0) for each in (first, second))
    return first @ second.T


class Aligner:
    """Tries every shift of a few turns and zooms of `reference`, `[6, H, W]` edges, in one batch of FFTs.

    Attributes:
        motions: Each that is tried, as arrays of the shape that `scores` gives.
    """

    def __init__(self, reference: torch.Tensor) -> None:
        height, width = reference.shape[1:]
        self._padded = height + _REACH, width + _REACH
        poses = list(itertools.product(_TURNS, _ZOOMS))
        maps = torch.tensor([_sampling_map(turn, zoom, height / width) for turn, zoom in poses])
        grids = functional.affine_grid(maps, [len(poses), 1, height, width], align_corners=False)
        moved = functional.grid_sample(reference.expand(len(poses), -1, -1, -1), grids, "bicubic", align_corners=False)
        moved = functional.normalize(moved.flatten(1), eps=1.0).view_as(moved)
        self._spectra = torch.fft.rfft2(moved, self._padded).conj().resolve_conj()
        self._shifts = torch.arange(-_REACH, _REACH + 1)
        turns, zooms = np.array(poses).T[..., None, None]
        shares = self._shifts.numpy() / max(height, width)
        self.motions = Motion(*np.broadcast_arrays(shares, shares[:, None], turns, zooms))  # type: ignore[arg-type]

    def scores(self, picture: torch.Tensor) -> np.ndarray:
        """The `likeness` of `[6, H, W]` edges to the reference after each of the `motions`."""
        spectrum = torch.fft.rfft2(picture / picture.norm().clamp(min=1.0), self._padded)
        scores = torch.fft.irfft2((self._spectra * spectrum).sum(1), self._padded)
        return scores[:, self._shifts][:, :, self._shifts].numpy()


def _sampling_map(turn: float, zoom: float, aspect: float) -> list[list[float]]:
    """From a place in the moved picture to where it was, both from -1 to 1 along each side."""
    cos = math.cos(math.radians(turn)) / zoom
    sin = math.sin(math.radians(turn)) / zoom
    return [[cos, sin * aspect, 0.0], [-sin / aspect, cos, 0.0]]
