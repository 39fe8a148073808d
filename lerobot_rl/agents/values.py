"""What agents that learn action values share: their view of a batch, their critics, and the reading of those."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.crop_resize import framed
from lerobot_rl.agents.network_agent import NetworkAgent
from lerobot_rl.agents.networks.blocks import ActionScale
from lerobot_rl.agents.networks.encoder import Encoder, Features, Projection
from lerobot_rl.agents.networks.ensemble import Ensemble, Members
from lerobot_rl.agents.settings import ValueSettings
from lerobot_rl.errors import TO_GET_REWARDS, SchemaError
from lerobot_rl.replay.sampling.gather import MASK, STEPS_TO_NEXT
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.spec.episode import ACTION, REWARD, TERMINATED, Key

PRIORITY_WEIGHT: Key = ("priority_weight",)
DEMONSTRATION: Key = ("demonstration",)  # which of a batch's steps are worth imitating


class Transitions(NamedTuple):
    """What a batch says besides its observations, as floats on the agent's device, each `[N, ...]`."""

    action: torch.Tensor  # within ±1
    reward: torch.Tensor
    discount: torch.Tensor  # of the next observation's value: zero after a termination, but not after a time limit
    weight: torch.Tensor  # in a mean over the batch: the importance weight, and zero for padding
    demonstration: torch.Tensor | None  # 1 for a demonstration

    @classmethod
    def of(cls, batch: TensorDictBase, actions: ActionScale, discount: float) -> "Transitions":
        count = batch.numel()
        device = actions.low.device

        def column(key: Key) -> torch.Tensor | None:
            values = batch.get(key, None)
            return None if values is None else values.reshape(count, -1).to(device, torch.float32)

        action = column(ACTION)
        reward = column(REWARD)
        terminated = column(TERMINATED)
        if action is None or reward is None or terminated is None:
            raise SchemaError(f"This agent needs data with actions, rewards and terminations. {TO_GET_REWARDS}")
        weight = column(PRIORITY_WEIGHT)
        if weight is None:
            weight = torch.ones_like(reward)
        mask = column(MASK)
        weight = weight / count if mask is None else weight * mask / mask.sum()
        steps = column(STEPS_TO_NEXT)
        discounts = (1 - terminated) * (discount if steps is None else discount**steps)
        return cls(actions(action), reward, discounts, weight, column(DEMONSTRATION))

    def mean(self, losses: torch.Tensor) -> torch.Tensor:
        """Of `[N, 1]` losses. Those of an ensemble, `[members, N, 1]`, are summed over its members."""
        return (losses * self.weight).sum()


def typical_size(q: torch.Tensor, transitions: Transitions) -> torch.Tensor:
    """The mean of |Q|. An actor's loss that is divided by it does not depend on the scale of the rewards."""
    size = transitions.mean(q.detach().abs()) / transitions.weight.sum()
    return size.clamp_min(torch.finfo(size.dtype).eps)


def returns_for(n_step: int, discount: float) -> SampleOptions:
    """An agent that was given no `n_step` of its own takes that of the buffer."""
    return SampleOptions(gamma=discount) if n_step == 1 else SampleOptions(gamma=discount, n_step=n_step)


def report_errors(batch: TensorDictBase, errors: torch.Tensor) -> None:
    """Give a prioritized batch the size of its `[members, N, 1]` errors, as the next priorities."""
    if batch.get(PRIORITY_WEIGHT, None) is not None:
        batch.set("td_error", errors.detach().abs().mean(0).reshape(batch.shape))


class Critics(nn.Module):
    """An ensemble of action values over one projection."""

    def __init__(self, encoder: Encoder, actions: int, settings: ValueSettings, layer_norm: bool) -> None:
        super().__init__()
        self.projection = Projection(encoder)
        inputs = self.projection.size + actions
        self.members = Ensemble(settings.critics, inputs, settings.hidden, 1, layer_norm=layer_norm)

    def forward(self, features: Features, action: torch.Tensor, members: Members = None) -> torch.Tensor:
        """`[members, N, 1]`. Members that are not asked for cost nothing."""
        return self.members(torch.cat([self.projection(features), action], 1), members)

    def of_several(self, features: Features, actions: torch.Tensor, members: Members = None) -> torch.Tensor:
        """`[members, K, N, 1]`, of `[K, N, A]` actions. Each observation is projected once."""
        projected = self.projection(features).expand(len(actions), -1, -1)
        return self.members(torch.cat([projected, actions], 2), members)


class CriticAgent(NetworkAgent):
    """An agent whose critics can be read, on any batch of `view`. The results are on its device."""

    _critics: Any

    @torch.no_grad()
    def q(self, batch: TensorDictBase) -> torch.Tensor:
        features = self._encoder(framed(self.spaces, batch))
        return self._q(features, self._recorded_action(batch, features)).reshape(*batch.shape, 1)

    @torch.no_grad()
    def value(self, batch: TensorDictBase) -> torch.Tensor:
        return self._v(self._encoder(framed(self.spaces, batch))).reshape(*batch.shape, 1)

    def _q(self, features: Features, action: torch.Tensor) -> torch.Tensor:
        return self._critics(features, action).mean(0)

    def _v(self, features: Features) -> torch.Tensor:
        return self._q(features, self.policy.module.act(features, explore=False))

    def _recorded_action(self, batch: TensorDictBase, features: Features) -> torch.Tensor:
        action = batch.get(ACTION, None)
        if action is None:
            raise SchemaError("q scores a batch's 'action', and this one has none. `value` needs only observations.")
        return self.policy.module.actions(action.reshape(batch.numel(), -1).to(self.device))
