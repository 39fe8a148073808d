"""Several MLPs of one shape, which run as one batched product a layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lerobot_rl.agents.networks.precision import is_worth_reducing
from lerobot_rl.migrations.ensembles import stack_members

Members = Sequence[int] | None


class StackedLinear(nn.Module):
    """From `[members, N, inputs]` to `[members, N, outputs]`. Each member starts as an `nn.Linear` does."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, inputs: torch.Tensor, members: Members) -> torch.Tensor:
        return stacked_linear(inputs, chosen(self.weight, members), chosen(self.bias, members))


class StackedLayerNorm(nn.Module):
    def __init__(self, members: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, size))
        self.bias = nn.Parameter(torch.zeros(members, 1, size))

    def forward(self, inputs: torch.Tensor, members: Members) -> torch.Tensor:
        return stacked_layer_norm(inputs, chosen(self.weight, members), chosen(self.bias, members))


class StackedReLU(nn.Module):
    def forward(self, inputs: torch.Tensor, members: Members) -> torch.Tensor:
        return inputs.relu_()


class Ensemble(nn.Module):
    """`size` independent networks like `mlp`'s, each of whose weights is one tensor with the members first.

    It also loads the state of an `nn.ModuleList` of such networks.
    """

    def __init__(
        self, size: int, inputs: int, hidden: Sequence[int], outputs: int, *, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.size = size
        self.layers = nn.ModuleList()
        for width in hidden:
            self.layers.append(StackedLinear(size, inputs, width))
            if layer_norm:
                self.layers.append(StackedLayerNorm(size, width))
            self.layers.append(StackedReLU())
            inputs = width
        self.layers.append(StackedLinear(size, inputs, outputs))

    def forward(self, inputs: torch.Tensor, members: Members = None) -> torch.Tensor:
        """From `[..., inputs]` to float32 `[members, ..., outputs]`. Members that are not asked for cost nothing."""
        count = self.size if members is None else len(members)
        values = inputs.reshape(-1, inputs.shape[-1]).expand(count, -1, -1)
        for layer in self.layers:
            values = layer.forward(values, members)
        return values.float().reshape(count, *inputs.shape[:-1], -1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        stack_members(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def stacked_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Of `[members, N, inputs]`, `[members, inputs, outputs]` and `[members, 1, outputs]`. It may be bfloat16."""
    count, width, outputs = weight.shape
    if is_worth_reducing(count * inputs.shape[1], width, outputs):
        return torch.baddbmm(bias.bfloat16(), inputs.bfloat16(), weight.bfloat16())
    if outputs == 1:  # for which BLAS is several times as slow
        return (inputs.float() * weight.mT).sum(-1, keepdim=True) + bias
    return torch.baddbmm(bias, inputs.float(), weight)


def stacked_layer_norm(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Of `[members, N, size]` inputs, with a `[members, 1, size]` weight and bias."""
    size = inputs.shape[-1:]
    if not inputs.is_cpu:
        return torch.addcmul(bias, nn.functional.layer_norm(inputs, size), weight)
    # A CPU is limited by its passes over memory, not by launches, and this kernel scales and shifts in the same pass.
    members = zip(inputs.unbind(), weight.squeeze(1).unbind(), bias.squeeze(1).unbind(), strict=True)
    return torch.stack([nn.functional.layer_norm(values, size, scale, shift) for values, scale, shift in members])


def chosen(weights: torch.Tensor, members: Members) -> torch.Tensor:
    return weights if members is None else weights[list(members)]
