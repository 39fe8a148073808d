"""The layers of our CNNs: in bfloat16 within `reduced_precision`, and torch's own float32 outside it."""

from typing import Any

import torch
from torch import nn

from lerobot_rl.agents.networks.precision import is_reduced


class HiddenConv2d(nn.Conv2d):
    """Its result has its channels last in memory, which is the faster layout, and may be bfloat16."""

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        if not is_reduced():
            return super().forward(frames.contiguous(memory_format=torch.channels_last))
        assert self.bias is not None
        frames = _channels_last(frames.bfloat16())
        weight = self.weight.bfloat16()
        bias = self.bias.bfloat16()
        return nn.functional.conv2d(frames, weight, bias, self.stride, self.padding, self.dilation)


class MapReLU(nn.Module):
    """A ReLU in place, for the large result of a convolution."""

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return _IntegerReLU.apply(maps) if maps.dtype == torch.bfloat16 else maps.relu_()


class _IntegerReLU(torch.autograd.Function):
    """torch widens bfloat16 to compare it. Its bits as an int16 have the same sign, and are compared as they are."""

    @staticmethod
    def forward(context: Any, maps: torch.Tensor) -> torch.Tensor:
        maps.view(torch.int16).relu_()
        context.mark_dirty(maps)
        context.save_for_backward(maps)
        return maps

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        (maps,) = context.saved_tensors
        return torch.ops.aten.threshold_backward(gradient.view(torch.int16), maps.view(torch.int16), 0).view(maps.dtype)


def _channels_last(frames: torch.Tensor) -> torch.Tensor:
    if frames.shape[1] > 3 or frames.is_contiguous(memory_format=torch.channels_last):
        return frames.contiguous(memory_format=torch.channels_last)
    return torch.stack(frames.unbind(1), -1).permute(0, 3, 1, 2)  # which is faster for a few channels
