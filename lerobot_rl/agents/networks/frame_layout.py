"""Frames that are not one RGB image: stacks of frames, grey ones, depth, and RGB-D."""

import math
from typing import Self

import numpy as np
import torch
from torch import nn

from lerobot_rl.spec.episode import Field

_LEAST_SIDE, _LEAST_FLOAT_SIDE = 16, 32  # a smaller table of numbers is taken for state


class FrameLayout(nn.Module):
    """Brings `[N, ...]` frames to `[N, channels, H, W]`. Each dimension but the height and the width makes channels.

    Attributes:
        shape: The channels, height and width.
        pixel_dims: Where one step's value has its height and width.
    """

    def __init__(self, shape: tuple[int, ...], height_dim: int) -> None:
        super().__init__()
        self.pixel_dims = height_dim, height_dim + 1
        height, width = shape[height_dim : height_dim + 2]
        self.shape = math.prod(shape) // (height * width), height, width

    @classmethod
    def of(cls, field: Field) -> Self | None:
        """None unless two neighbouring dimensions are large enough for a picture. The largest pair is the picture."""
        least = _LEAST_SIDE if field.dtype == np.uint8 else _LEAST_FLOAT_SIDE
        shape = field.shape
        pairs = [dim for dim in range(len(shape) - 1) if min(shape[dim : dim + 2]) >= least]
        return cls(shape, max(reversed(pairs), key=lambda dim: shape[dim] * shape[dim + 1])) if pairs else None

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return frames.movedim([dim + 1 for dim in self.pixel_dims], [-2, -1]).reshape(-1, *self.shape)

    def per_channel(self, mean: torch.Tensor, std: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each channel's mean and deviation, from each pixel's."""
        overall = mean.mean(self.pixel_dims, keepdim=True)
        variance = (std.square() + (mean - overall).square()).mean(self.pixel_dims, keepdim=True)
        return overall, variance.sqrt()
