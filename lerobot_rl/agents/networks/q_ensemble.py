"""TD-MPC2's critics."""

from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torchrl.modules import TdMpc2QEnsemble
from torchrl.modules.models.tdmpc2 import symlog_two_hot_decode

from lerobot_rl.agents.networks.ensemble import stacked_layer_norm, stacked_linear

Source = Literal["online", "detached", "target"]


class QEnsemble(TdMpc2QEnsemble):
    """TorchRL's, for members that are an `mlp` with layer norm.

    It multiplies the stacked weights without `vmap`, and `reduce` runs only the two members that it draws.
    """

    def forward(self, tensordict: TensorDictBase, *, source: Source = "online") -> TensorDictBase:
        return tensordict.set(self.out_keys[0], self._logits(tensordict, source).movedim(0, -2))

    def reduce(
        self, tensordict: TensorDictBase, *, reduction: Literal["min", "avg"], source: Source = "online"
    ) -> TensorDictBase:
        pair = torch.randperm(self.num_q, device=tensordict[self.in_keys[0]].device)[:2]
        values = symlog_two_hot_decode(self._logits(tensordict, source, pair), self.vmin, self.vmax, self.num_bins)
        return tensordict.set(self.q_value_key, values.amin(0) if reduction == "min" else values.mean(0))

    def _logits(self, steps: TensorDictBase, source: Source, members: torch.Tensor | None = None) -> torch.Tensor:
        """`[members, ..., bins]`."""
        inputs = torch.cat([steps[key] for key in self.in_keys], -1)
        count = self.num_q if members is None else len(members)
        values = inputs.reshape(-1, inputs.shape[-1]).expand(count, -1, -1)
        layers: Any = self.target_q_params if source == "target" else self.q_params
        for name in sorted(layers.keys(), key=int):
            weight, bias = (layers[name, part] for part in ("weight", "bias"))
            if source != "online":
                weight, bias = weight.detach(), bias.detach()
            if members is not None:
                weight, bias = weight.index_select(0, members), bias.index_select(0, members)
            if weight.ndim == 3:
                values = stacked_linear(values, weight.mT, bias[:, None])
            else:
                values = stacked_layer_norm(values, weight[:, None], bias[:, None]).relu_()
        return values.float().reshape(count, *inputs.shape[:-1], -1)
