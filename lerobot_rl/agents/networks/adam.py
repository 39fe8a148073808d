"""The optimiser of our own agents."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lerobot_rl.agents.networks.ensemble import Ensemble
from lerobot_rl.migrations.ensembles import stack_moments


class Adam(torch.optim.AdamW):
    """torch's fused Adam, or AdamW with a `weight_decay`, for the weights of some modules."""

    def __init__(
        self,
        parts: Sequence[nn.Module],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        weights = [weight for part in parts for weight in part.parameters()]
        super().__init__(weights, lr, betas, weight_decay=weight_decay, fused=True)
        self._blocks = [block for part in parts for block in _blocks_of(part)]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_blocks": self._blocks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(stack_moments(state_dict, self._blocks))

    def step_directly(self) -> None:
        """`step`, without the hooks and the sorting of tensors, which take longer than the step of a small network."""
        (group,) = self.param_groups
        weights = group["params"]
        gradients = [weight.grad for weight in weights]
        if len(self.state) < len(weights) or any(gradient is None for gradient in gradients):
            self.step()
            return
        states = [self.state[weight] for weight in weights]
        steps = [state["step"] for state in states]
        with torch.no_grad():
            torch._foreach_add_(steps, [torch.ones_like(steps[0])] * len(steps))
            torch._fused_adamw_(
                weights,
                gradients,
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )


def _blocks_of(module: nn.Module) -> Iterator[tuple[int, int]]:
    """For each run of its weights in order, the size of their ensemble or 0, and their number."""
    if isinstance(module, Ensemble):
        yield module.size, len(list(module.parameters()))
        return
    yield 0, len(list(module.parameters(recurse=False)))
    for child in module.children():
        yield from _blocks_of(child)
