"""Implicit Q-learning (Kostrikov et al. 2021, arXiv:2110.06169), which values only the actions in the data."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.network_agent import adam, descend
from lerobot_rl.agents.networks.blocks import ActionScale, Target, log_density
from lerobot_rl.agents.networks.encoder import Encoder, Features, head
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.settings import IQLSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.values import CriticAgent, Critics, Transitions, report_errors, returns_for

_MAX_WEIGHT = 100.0


class GaussianActor(nn.Module):
    """Only the mean is squashed, so that a recorded action on a bound has a finite density."""

    def __init__(self, encoder: Encoder, spaces: Spaces, settings: IQLSettings) -> None:
        super().__init__()
        self.perception = encoder
        self.actions = ActionScale(spaces)
        self.head = head(encoder, settings.hidden, self.actions.size)
        self.log_std = nn.Parameter(torch.full([self.actions.size], -1.0))

    def forward(self, features: Features) -> tuple[torch.Tensor, torch.Tensor]:
        return self.head(features).tanh(), self.log_std.clamp(-5, 2)

    def act(self, features: Features, explore: bool) -> torch.Tensor:
        mean, log_std = self(features)
        return mean + torch.randn_like(mean) * log_std.exp() if explore else mean


class IQL(CriticAgent):
    """The three losses share one pass through the cameras. The tests compare them with TorchRL's `IQLLoss`."""

    SETTINGS = IQLSettings
    _LOSSES = ("_losses",)

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = IQLSettings(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        self._actor = GaussianActor(self._encoder, spaces, settings).to(device)
        self.policy = NetworkPolicy(self._actor)
        self._critics = Critics(self._encoder, self._actor.actions.size, settings, layer_norm=True).to(device)
        self._targets = Target(self._critics, settings.tau)
        self._value = head(self._encoder, settings.hidden, 1, layer_norm=True).to(device)
        self._optimiser = adam(settings.lr, self._actor, self._critics, self._value)
        self._parts = {
            "critics": self._critics,
            "targets": self._targets.network,
            "value": self._value,
            "optimiser": self._optimiser,
        }
        self.sampling |= returns_for(settings.n_step, settings.discount)

    def _update(self, batch: TensorDictBase) -> Metrics:
        transitions = Transitions.of(batch, self._actor.actions, self._settings.discount)
        with torch.no_grad():
            next_v = self._value(self._encoder(batch["next"]))
            target_q = transitions.reward + transitions.discount * next_v
        losses, q = self._losses(self._encoder(batch), transitions, target_q)
        report_errors(batch, q - target_q)
        descend(self._optimiser, torch.stack(list(losses.values())).sum())
        self._targets.follow()
        return losses | {"value": q.mean()}

    def _losses(
        self, features: Features, transitions: Transitions, target_q: torch.Tensor
    ) -> tuple[Metrics, torch.Tensor]:
        """Q by temporal differences, V by expectile regression, and the actor by advantage-weighted regression."""
        expectile = self._settings.expectile
        with torch.no_grad():
            data_q = self._targets.network(features, transitions.action).amin(0)
        advantage = data_q - self._value(features)
        expectile_weight = torch.where(advantage > 0, expectile, 1 - expectile)
        exp_advantage = (self._settings.beta * advantage.detach()).exp().clamp_max(_MAX_WEIGHT)
        mean, log_std = self._actor(features)
        log_prob = log_density((transitions.action - mean) / log_std.exp(), log_std).sum(1, keepdim=True)
        q = self._critics(features, transitions.action)
        losses = {
            "critic_loss": transitions.mean((q - target_q).square()),
            "value_loss": transitions.mean(expectile_weight * advantage.square()),
            "actor_loss": transitions.mean(-exp_advantage * log_prob),
        }
        return losses, q

    def _v(self, features: Features) -> torch.Tensor:
        return self._value(features)
