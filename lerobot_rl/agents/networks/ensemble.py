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
        weight = _chosen(self.weight, members)
        bias = _chosen(self.bias, members)
        count, width, outputs = weight.shape
        if is_worth_reducing(count * inputs.shape[1], width, outputs):
            return torch.baddbmm(bias.bfloat16(), inputs.bfloat16(), weight.bfloat16())
        if outputs == 1:  # BLAS is several times as fast with one row as with one column
            return torch.baddbmm(bias, weight.mT, inputs.float().mT).mT
        return torch.baddbmm(bias, inputs.float(), weight)


class StackedLayerNorm(nn.Module):
    def __init__(self, members: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, size))
        self.bias = nn.Parameter(torch.zeros(members, 1, size))

    def forward(self, inputs: torch.Tensor, members: Members) -> torch.Tensor:
        normalised = nn.functional.layer_norm(inputs, inputs.shape[-1:])
        weight = _chosen(self.weight, members).to(inputs.dtype)
        bias = _chosen(self.bias, members).to(inputs.dtype)
        return torch.addcmul(bias, normalised, weight)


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


def _chosen(weights: torch.Tensor, members: Members) -> torch.Tensor:
    return weights if members is None else weights[list(members)]
