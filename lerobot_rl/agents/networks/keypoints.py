"""A camera's trunk that says where things are, which few demonstrations suffice to learn."""

import math

import torch
from torch import nn

from lerobot_rl.agents.networks.convolution import HiddenConv2d, MapReLU

_LARGEST_MAP = 24  # cells a side


class Keypoints(nn.Module):
    """From `[N, C, H, W]` frames to `[N, 2 * count]` coordinates within ±1: a spatial softmax of each of `count` maps.

    The convolutions widen with `count`, and larger frames get more of them.
    """

    grid: torch.Tensor

    def __init__(self, shape: tuple[int, ...], count: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [HiddenConv2d(shape[0], count, 5, stride=2, padding=2), MapReLU()]
        channels, height, width = count, math.ceil(shape[1] / 2), math.ceil(shape[2] / 2)
        while channels == count or max(height, width) > _LARGEST_MAP:
            layers += [HiddenConv2d(channels, 2 * count, 3, 2, 1), nn.GroupNorm(2, 2 * count), MapReLU()]
            channels, height, width = 2 * count, math.ceil(height / 2), math.ceil(width / 2)
        self.maps = nn.Sequential(*layers, HiddenConv2d(channels, count, 3, padding=2, dilation=2))
        grid = torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width))
        self.register_buffer("grid", grid.T.contiguous(), persistent=False)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        maps = self.maps(frames)
        weights = maps.flatten(2).float().softmax(-1).flatten(0, 1)
        coordinates = [weights @ axis for axis in self.grid]  # BLAS is slow with a matrix of two columns
        return torch.stack(coordinates, 1).reshape(len(frames), -1)
