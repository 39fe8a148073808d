"""Building blocks that agents share."""

import copy
import math
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.networks.precision import HiddenLinear, Linear
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.episode import ACTION

Module = TypeVar("Module", bound=nn.Module)

_LOG_2, _LOG_SQRT_2_PI = math.log(2), math.log(2 * math.pi) / 2


class Normaliser(nn.Module):
    """To zero mean and unit variance. The statistics are buffers, so they travel with the weights."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, shape: Sequence[int], mean: float = 0.0, std: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("mean", torch.full(shape, mean))
        self.register_buffer("std", torch.full(shape, std))

    def fit(self, mean: torch.Tensor, std: torch.Tensor) -> None:
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 1e-6, std, 1))  # a constant is only centred

    def fit_to(self, rows: torch.Tensor) -> None:
        self.fit(rows.mean(0), rows.std(0))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return (values.float() - self.mean).div_(self.std)

    def in_place(self, values: torch.Tensor) -> torch.Tensor:
        """For frames, of which a further copy would not fit in the processor's cache."""
        return values.sub_(self.mean).div_(self.std)

    def inverse(self, values: torch.Tensor) -> torch.Tensor:
        return values * self.std + self.mean

    def typical(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The mean and the deviation that it was fitted to, if it was."""
        std = torch.where(self.std == 1, 0, self.std)
        return (self.mean, std) if self.mean.any() or std.any() else None


class ActionScale(nn.Module):
    """Between the env's actions and ±1. The range is the env's bounds or, where it has none, the dataset's."""

    low: torch.Tensor
    high: torch.Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        field = spaces.schema[ACTION]
        if field.dtype.kind != "f" or len(field.shape) != 1:
            raise ConfigError(f"This agent acts with a vector of floats, not with {field}. 'bc' can make a choice.")
        (self.size,) = field.shape
        self._bounded = spaces.bounds is not None
        low, high = spaces.bounds or ([-1.0] * self.size, [1.0] * self.size)
        self.register_buffer("low", torch.tensor(low, dtype=torch.float32))
        self.register_buffer("high", torch.tensor(high, dtype=torch.float32))

    def fit(self, statistics: TensorDictBase) -> None:
        if not self._bounded:
            self.low.copy_(statistics["min"])
            self.high.copy_(statistics["max"])

    def forward(self, actions: torch.Tensor) -> torch.Tensor:
        """Recorded actions beyond the bounds are clipped, as the env clipped them."""
        return (2 * (actions.float() - self.low) / (self.high - self.low).clamp_min(1e-12) - 1).clamp(-1, 1)

    def inverse(self, actions: torch.Tensor) -> torch.Tensor:
        return torch.lerp(self.low, self.high, (actions + 1) / 2).clamp(self.low, self.high)

    def typical(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the deviation of actions that reach the range's ends only rarely."""
        return (self.low + self.high) / 2, (self.high - self.low) / 6


def mlp(inputs: int, hidden: Sequence[int], outputs: int, *, layer_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in hidden:
        layers.append(HiddenLinear(inputs, size))
        if layer_norm:
            layers.append(nn.LayerNorm(size))
        layers.append(nn.ReLU(inplace=True))
        inputs = size
    return nn.Sequential(*layers, Linear(inputs, outputs))


def squashed_sample(outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From `[..., 2A]` means and raw scales, a differentiable sample within ±1 and its `[..., 1]` log density."""
    mean, log_std = gaussian_of(outputs)
    noise = torch.randn_like(mean)
    sample = mean + noise * log_std.exp()
    log_slope = 2 * (_LOG_2 - sample - nn.functional.softplus(-2 * sample))  # of tanh, exact also where it saturates
    return sample.tanh(), (log_density(noise, log_std) - log_slope).sum(-1, keepdim=True)


def gaussian_of(outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean, log_std = outputs.chunk(2, -1)
    return mean, log_std.clamp(-10, 2)


def log_density(noise: torch.Tensor, log_std: torch.Tensor) -> torch.Tensor:
    """Of a normal distribution, at `noise` standard deviations from its mean."""
    return torch.addcmul(-_LOG_SQRT_2_PI - log_std, noise, noise, value=-0.5)


class Target(Generic[Module]):
    """A copy of a network that follows it slowly."""

    def __init__(self, network: Module, tau: float) -> None:
        self.network = copy.deepcopy(network).requires_grad_(False)
        self._weights = list(self.network.parameters()), list(network.parameters())
        self._average = torch.optim.swa_utils.get_ema_multi_avg_fn(1 - tau)

    def follow(self) -> None:
        self._average(*self._weights, None)
