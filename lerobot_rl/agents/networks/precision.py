"""Layers whose large products are in bfloat16 within `reduced_precision`, and are torch's own float32 outside it.

On a processor with AVX512-BF16 or AMX such a product is several times as fast. Weights, gradients, optimisers and
losses stay float32. So do narrow layers, which are cheap and are where precision matters: bfloat16 has 8 bits, so a
value of 100 would move in steps of 0.5, whereas the roundings of a wide layer's many units average out. `autocast`
cannot tell the two apart.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from torch import nn

_LEAST_WIDTH = 64  # of a layer's inputs and of its outputs
_LEAST_MULTIPLICATIONS = 2**21  # in a smaller product, the conversions cost more than is saved


class _Mode(threading.local):
    """Each thread has its own, so a policy that acts beside a learner stays in float32."""

    def __init__(self) -> None:
        self.is_reduced = False


_mode = _Mode()


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Other processors emulate it, which is slower. On a GPU, networks this small wait for launches, not products."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch cannot say
        return False
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@contextlib.contextmanager
def reduced_precision(enabled: bool = True) -> Iterator[None]:
    """Wrap an update in this, if `has_fast_bfloat16`. A backward pass follows its forward pass, wherever it runs."""
    before = _mode.is_reduced
    _mode.is_reduced = enabled
    try:
        yield
    finally:
        _mode.is_reduced = before


def is_reduced() -> bool:
    return _mode.is_reduced


def is_worth_reducing(rows: int, inputs: int, outputs: int) -> bool:
    """Whether the product of `[rows, inputs]` and `[inputs, outputs]` is now to be in bfloat16."""
    if not _mode.is_reduced:
        return False
    return min(inputs, outputs) >= _LEAST_WIDTH and rows * inputs * outputs >= _LEAST_MULTIPLICATIONS


class HiddenLinear(nn.Linear):
    """Its result may be bfloat16, which suits an activation, a layer norm and another of these layers."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not _mode.is_reduced:
            return nn.functional.linear(inputs, self.weight, self.bias)
        if is_worth_reducing(inputs.numel() // self.in_features, self.in_features, self.out_features):
            return nn.functional.linear(inputs.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16())
        return nn.functional.linear(inputs.float(), self.weight, self.bias)


class Linear(HiddenLinear):
    """Its result is always float32."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = super().forward(inputs)
        return outputs.float() if _mode.is_reduced else outputs
