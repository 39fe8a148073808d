"""Building blocks that agents share."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.episode import Field, Schema

_IMAGE_FEATURES = 64


class Normaliser(nn.Module):
    """To zero mean and unit variance. The statistics are buffers, so they travel with the weights."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def fit(self, statistics: TensorDictBase) -> None:
        self.mean.copy_(statistics["mean"])
        self.std.copy_(torch.where(statistics["std"] > 1e-6, statistics["std"], 1))  # a constant is only centred

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return (values.float() - self.mean) / self.std

    def inverse(self, values: torch.Tensor) -> torch.Tensor:
        return values * self.std + self.mean


class Encoder(nn.Module):
    """All observations as one vector: a small CNN for each camera, beside the normalised state."""

    def __init__(self, observations: Schema) -> None:
        super().__init__()
        self.keys = list(observations)
        fields = list(observations.values())
        self.normalisers = nn.ModuleList(Normaliser((3, 1, 1) if _is_frame(f) else f.shape) for f in fields)
        self.networks = nn.ModuleList(_cnn(f.shape) if _is_frame(f) else nn.Identity() for f in fields)
        self.size = sum(_IMAGE_FEATURES if _is_frame(field) else math.prod(field.shape) for field in fields)
        self._shapes = [field.shape for field in fields]
        for normaliser, field in zip(self.normalisers, fields, strict=True):
            if field.is_image:
                normaliser.fit({"mean": torch.tensor(127.5), "std": torch.tensor(64.0)})  # type: ignore[operator]

    def fit(self, statistics: TensorDictBase) -> None:
        for key, normaliser in zip(self.keys, self.normalisers, strict=True):
            if key in statistics.keys(include_nested=True):
                normaliser.fit(statistics[key])  # type: ignore[operator]

    def forward(self, step: TensorDictBase) -> torch.Tensor:
        """`[*step.shape, size]`, on this module's device."""
        device = next(self.buffers()).device
        features = [
            network(normaliser(step[key].to(device).reshape(-1, *shape))).reshape(step.numel(), -1)
            for key, shape, normaliser, network in zip(
                self.keys, self._shapes, self.normalisers, self.networks, strict=True
            )
        ]
        return torch.cat(features, dim=1).reshape(*step.shape, self.size)


def mlp(inputs: int, hidden: Sequence[int], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in hidden:
        layers += [nn.Linear(inputs, size), nn.ReLU()]
        inputs = size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


def _is_frame(field: Field) -> bool:
    """An image, whether or not a transform has turned it into floats."""
    return len(field.shape) == 3 and field.shape[0] == 3


def _cnn(shape: tuple[int, ...]) -> nn.Sequential:
    """Strided throughout, which is what makes it affordable on a CPU. Larger frames get more layers."""
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 5, stride=4, padding=2), nn.ReLU()]
    channels, height, width = 16, math.ceil(shape[1] / 4), math.ceil(shape[2] / 4)
    while max(height, width) > 6:
        layers += [nn.Conv2d(channels, 32, 3, stride=2, padding=1), nn.ReLU()]
        channels, height, width = 32, math.ceil(height / 2), math.ceil(width / 2)
    head = nn.Linear(channels * height * width, _IMAGE_FEATURES)
    return nn.Sequential(*layers, nn.Flatten(), head, nn.LayerNorm(_IMAGE_FEATURES), nn.Tanh())
