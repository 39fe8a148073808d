"""Any TorchRL loss as an agent."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule

from lerobot_rl.agents.base import Agent, Metrics
from lerobot_rl.agents.n_step import discounting_by_steps, one_discount
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError, check_number
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.sampling.options import SampleOptions, check_options
from lerobot_rl.spec.episode import as_key

_ANNEALED = AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule


class LossAgent(Agent):
    """Minimises the sum of a TorchRL loss's `loss*` outputs.

    Args:
        policy: What acts, with any exploration module. That is annealed by one step for each update.
        loss: A `LossModule`, or any module from a batch to a TensorDict of losses.
        optimiser: One, or several that share the loss's parameters between them.
        updater: What moves the target networks after each update, such as `SoftUpdate`.
        max_grad_norm: Clip the gradients to this norm.
        sampling: Options of `ExperienceReplay.view`, such as `n_step` or `sampler`. Their `gamma` is the loss's.
    """

    def __init__(
        self,
        policy: nn.Module,
        loss: nn.Module,
        optimiser: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        updater: Any = None,
        *,
        max_grad_norm: float | None = None,
        **sampling: Unpack[SampleOptions],
    ) -> None:
        self.optimisers = list(optimiser) if isinstance(optimiser, Sequence) else [optimiser]
        modules = isinstance(policy, nn.Module) and isinstance(loss, nn.Module)
        if not (modules and all(isinstance(each, torch.optim.Optimizer) for each in self.optimisers)):
            raise ConfigError("LossAgent takes a policy module, a loss module and an optimiser, in that order.")
        check_options(sampling)
        super().__init__(Spaces({}), next(loss.parameters()).device)  # `train` fills in the spaces
        self.policy, self.loss, self.updater, self.sampling = policy, loss, updater, sampling
        self.max_grad_norm = max_grad_norm and check_number("max_grad_norm", max_grad_norm, above=0)
        self.updates = 0
        inputs = [as_key(key)[-1] for key in getattr(loss, "in_keys", ())]
        self.needs_rewards = not inputs or "reward" in inputs
        if sampling.get("n_step", 1) > 1:
            self.sampling |= one_discount(loss, sampling)

    def view(self, replay: ExperienceReplay, **options: Unpack[SampleOptions]) -> ExperienceReplay:
        asked = replay.sampling | self.sampling | options
        return super().view(replay, **options | (one_discount(self.loss, asked) if asked.get("n_step", 1) > 1 else {}))

    def update(self, batch: TensorDictBase) -> Metrics:
        with discounting_by_steps(self.loss, batch):
            outputs = self.loss(batch)
        losses = {name: value.mean() for name, value in outputs.items() if name.startswith("loss")}
        if not losses:
            raise ConfigError(
                f"None of the loss's outputs, {list(outputs.keys())}, has a name that starts with 'loss'."
            )
        for optimiser in self.optimisers:
            optimiser.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(self.loss.parameters(), self.max_grad_norm)
        for optimiser in self.optimisers:
            optimiser.step()
        if self.updater is not None:
            self.updater.step()
        for module in self.policy.modules():
            if isinstance(module, _ANNEALED):
                module.step()
        self.updates += 1
        scalars = {name: value for name, value in outputs.items() if torch.is_tensor(value) and value.numel() == 1}
        return {name: value.detach() for name, value in (scalars | losses).items()}

    def compile(self) -> None:
        self.loss.compile()
