"""ReBRAC (Tarasov et al. 2023, arXiv:2305.09836), and TD3+BC (Fujimoto and Gu 2021, arXiv:2106.06860), its origin.

Both are TD3 with a penalty for leaving the recorded action. ReBRAC puts one in the critics' target too.
"""

from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.bc import chunks_in
from lerobot_rl.agents.network_agent import adam, descend
from lerobot_rl.agents.networks.blocks import ActionScale, Target
from lerobot_rl.agents.networks.encoder import Encoder, Features, head
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.settings import ReBRACSettings, TD3BCSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.values import CriticAgent, Critics, Transitions, report_errors, returns_for, typical_size
from lerobot_rl.replay.sampling.options import SampleOptions


class DeterministicActor(nn.Module):
    def __init__(self, encoder: Encoder, spaces: Spaces, settings: ReBRACSettings) -> None:
        super().__init__()
        self.perception = encoder
        self.actions = ActionScale(spaces)
        self.head = head(encoder, settings.hidden, self.actions.size).append(nn.Tanh())
        self._noise = settings.exploration_noise

    def act(self, features: Features, explore: bool) -> torch.Tensor:
        action = self.head(features)
        return action + self._noise * torch.randn_like(action) if explore else action


class ReBRAC(CriticAgent):
    """Only the critics train the cameras' trunk. The tests compare its losses with TorchRL's `TD3BCLoss`."""

    SETTINGS: ClassVar[type[ReBRACSettings]] = ReBRACSettings
    _LOSSES = ("_critic_loss", "_actor_loss")

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = self.SETTINGS(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        self._actor = DeterministicActor(self._encoder, spaces, settings).to(device)
        self.policy = NetworkPolicy(self._actor)
        self._critics = Critics(self._encoder, self._actor.actions.size, settings, settings.layer_norm).to(device)
        self._targets = Target(nn.ModuleList([self._critics, self._actor.head]), settings.tau)
        self._critic_optimiser = adam(settings.lr, self._critics, self._encoder)
        self._actor_optimiser = adam(settings.lr, self._actor.head)
        self._parts = {
            "critics": self._critics,
            "targets": self._targets.network,
            "critic_optimiser": self._critic_optimiser,
            "actor_optimiser": self._actor_optimiser,
        }
        self.sampling |= returns_for(settings.n_step, settings.discount)
        if settings.critic_bc_coef:  # the last of the chunk is the action at the next observation
            self.sampling |= SampleOptions(n_step=settings.n_step, action_chunk=settings.n_step + 1)

    def _update(self, batch: TensorDictBase) -> Metrics:
        transitions = Transitions.of(batch, self._actor.actions, self._settings.discount)
        with torch.no_grad():
            target_q = self._target_q(batch, transitions)

        features = self._encoder(batch)
        loss, q = self._critic_loss(features, transitions, target_q)
        report_errors(batch, q - target_q)
        descend(self._critic_optimiser, loss)
        metrics = {"critic_loss": loss, "value": q.mean()}

        if self._updates % self._settings.actor_every == 0:
            actor_loss, bc_penalty = self._actor_loss([part.detach() for part in features], transitions)
            descend(self._actor_optimiser, actor_loss)
            self._targets.follow()
            metrics |= {"actor_loss": actor_loss, "bc_penalty": bc_penalty}
        return metrics

    def _target_q(self, batch: TensorDictBase, transitions: Transitions) -> torch.Tensor:
        """Clipped double Q-learning with target policy smoothing, less the critics' penalty."""
        settings = self._settings
        target_critics, target_actor = self._targets.network
        next_features = self._encoder(batch["next"])
        noise = settings.policy_noise * torch.randn_like(transitions.action)
        noise = noise.clamp(-settings.noise_clip, settings.noise_clip)
        next_action = (target_actor(next_features) + noise).clamp(-1, 1)
        next_q = target_critics(next_features, next_action).amin(0)
        if settings.critic_bc_coef:
            chunk, is_recorded = chunks_in(batch, settings.n_step + 1, self.device)
            bc_penalty = (next_action - self._actor.actions(chunk[:, -1])).square().sum(1, keepdim=True)
            next_q = next_q - settings.critic_bc_coef * bc_penalty * is_recorded[:, -1:]
        return transitions.reward + transitions.discount * next_q

    def _critic_loss(
        self, features: Features, transitions: Transitions, target_q: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        q = self._critics(features, transitions.action)
        return transitions.mean((q - target_q).square()), q

    def _actor_loss(self, features: Features, transitions: Transitions) -> tuple[torch.Tensor, torch.Tensor]:
        """Also the mean squared distance from the recorded actions."""
        settings = self._settings
        action = self._actor.head(features)
        bc_penalty = (action - transitions.action).square().sum(1, keepdim=True)
        if settings.alpha is None:
            q = self._critics(features, action).amin(0)
            losses = settings.actor_bc_coef * bc_penalty - q / typical_size(q, transitions)
        else:
            q = self._critics(features, action, [0])[0]
            losses = bc_penalty / action.shape[1] - settings.alpha * q / typical_size(q, transitions)
        return transitions.mean(losses), bc_penalty.mean()


class TD3BC(ReBRAC):
    """ReBRAC with the settings that make it TD3+BC."""

    SETTINGS = TD3BCSettings
