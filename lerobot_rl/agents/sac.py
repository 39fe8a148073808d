"""Soft actor-critic (Haarnoja et al. 2018, arXiv:1812.05905), with what later work adds to learn from prior data.

The ensemble and its layer norm are RLPD's (Ball et al. 2023, arXiv:2302.02948), and the discrete gripper is
HIL-SERL's (Luo et al. 2024, arXiv:2410.21845).
"""

import math
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.network_agent import adam, descend
from lerobot_rl.agents.networks.blocks import ActionScale, Target, gaussian_of, squashed_sample
from lerobot_rl.agents.networks.encoder import Encoder, Features, head
from lerobot_rl.agents.networks.ensemble import Members
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.settings import SACSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.values import CriticAgent, Critics, Transitions, report_errors, returns_for
from lerobot_rl.errors import ConfigError

_GRIPPER_EXPLORATION = 0.05  # the share of random gripper commands


class SoftActor(nn.Module):
    """A squashed Gaussian. With a discrete gripper, the last action is instead the best of -1, 0 and 1 by `gripper`."""

    def __init__(self, encoder: Encoder, spaces: Spaces, settings: SACSettings) -> None:
        super().__init__()
        self.perception = encoder
        self.actions = ActionScale(spaces)
        self.size = self.actions.size - 1 if settings.discrete_gripper else self.actions.size
        if not self.size:
            raise ConfigError("discrete_gripper takes the last action for the gripper, and there is no other.")
        self.head = head(encoder, settings.hidden, 2 * self.size)
        self.gripper = head(encoder, settings.hidden, 3, layer_norm=True) if settings.discrete_gripper else None

    def act(self, features: Features, explore: bool) -> torch.Tensor:
        mean, log_std = gaussian_of(self.head(features))
        unsquashed = mean + torch.randn_like(mean) * log_std.exp() if explore else mean
        action = unsquashed.tanh()
        if self.gripper is None:
            return action
        command = self.gripper(features).argmax(1, keepdim=True)
        if explore:
            at_random = torch.rand_like(mean[:, :1]) < _GRIPPER_EXPLORATION
            command = torch.where(at_random, torch.randint_like(command, 3), command)
        return torch.cat([action, command - 1], 1)


class SAC(CriticAgent):
    """Written directly, because that is faster than TorchRL's `SACLoss`, with which the tests compare it.

    Only the critics train the cameras' trunk: an actor's gradients would unsettle what the critics rely on.
    """

    SETTINGS: ClassVar[type[SACSettings]] = SACSettings
    _LOSSES: ClassVar[tuple[str, ...]] = ("_critic_loss", "_actor_losses")

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = self.SETTINGS(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        actor = SoftActor(self._encoder, spaces, settings).to(device)
        self._actor = actor
        self.policy = NetworkPolicy(actor)
        self._critics = Critics(self._encoder, actor.size, settings, settings.layer_norm).to(device)
        self._values = nn.ModuleList([self._critics, *filter(None, [actor.gripper])])
        self._targets = Target(self._values, settings.tau)
        self._log_alpha = nn.ParameterList([torch.tensor(math.log(settings.temperature), device=device)])
        self._target_entropy = -actor.size / 2 if settings.target_entropy is None else settings.target_entropy
        self._critic_optimiser = adam(settings.lr, self._values, self._encoder)
        self._actor_optimiser = adam(settings.lr, actor.head, self._log_alpha)
        self._parts = {
            "critics": self._critics,
            "targets": self._targets.network,
            "log_temperature": self._log_alpha,
            "critic_optimiser": self._critic_optimiser,
            "actor_optimiser": self._actor_optimiser,
        }
        self.sampling |= returns_for(settings.n_step, settings.discount)

    def _update(self, batch: TensorDictBase) -> Metrics:
        transitions = Transitions.of(batch, self._actor.actions, self._settings.discount)
        with torch.no_grad():
            next_features = self._encoder(batch["next"])
            target_q = self._target_q(next_features, transitions)

        features = self._encoder(batch)
        loss, q = self._critic_loss(features, transitions, target_q)
        metrics = {"critic_loss": loss, "value": q.detach().mean()}
        for name, term in self._further_losses(batch, features, next_features, transitions, q).items():
            metrics[name] = term
            loss = loss + term
        report_errors(batch, q - target_q)
        descend(self._critic_optimiser, loss)
        self._targets.follow()

        if self._updates % self._settings.actor_every == 0:
            detached = [part.detach() for part in features]
            actor_loss, alpha_loss, entropy = self._actor_losses(detached, transitions)
            descend(self._actor_optimiser, actor_loss + alpha_loss)
            metrics |= {"actor_loss": actor_loss, "entropy": entropy, "temperature": self._log_alpha[0].exp()}
        return metrics

    def _target_q(self, next_features: Features, transitions: Transitions) -> torch.Tensor:
        """The soft Bellman backup, from the minimum of a random subset of the target critics."""
        settings = self._settings
        target_critics = self._targets.network[0]
        next_action, next_log_prob = squashed_sample(self._actor.head(next_features))
        next_q = target_critics(next_features, next_action, self._target_subset()).amin(0)
        if settings.entropy_backup:
            next_q = next_q - self._log_alpha[0].exp() * next_log_prob
        return transitions.reward + transitions.discount * next_q

    def _target_subset(self) -> Members:
        settings = self._settings
        if settings.target_critics == settings.critics:
            return None
        return torch.randperm(settings.critics)[: settings.target_critics].tolist()

    def _critic_loss(
        self, features: Features, transitions: Transitions, target_q: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        q = self._critics(features, transitions.action[:, : self._actor.size])
        return transitions.mean((q - target_q).square()), q

    def _further_losses(
        self,
        batch: TensorDictBase,
        features: Features,
        next_features: Features,
        transitions: Transitions,
        q: torch.Tensor,
    ) -> Metrics:
        """Those that are minimised together with the critics' temporal differences."""
        if self._actor.gripper:
            return {"gripper_loss": self._gripper_loss(features, next_features, transitions)}
        return {}

    def _q(self, features: Features, action: torch.Tensor) -> torch.Tensor:
        return super()._q(features, action[:, : self._actor.size])

    def _actor_losses(
        self, features: Features, transitions: Transitions
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The actor's, the temperature's, and the entropy."""
        outputs = self._actor.head(features)
        action, log_prob = squashed_sample(outputs)
        log_alpha = self._log_alpha[0]
        ensemble_q = self._critics(features, action)
        # The minimum of a large ensemble would underestimate by far.
        q = ensemble_q.amin(0) if len(ensemble_q) == self._settings.target_critics else ensemble_q.mean(0)
        actor_loss = transitions.mean(log_alpha.detach().exp() * log_prob - q)
        if self._settings.imitation and transitions.demonstration is not None:
            mean, _ = gaussian_of(outputs)
            squared_error = (mean.tanh() - transitions.action[:, : self._actor.size]).square()
            bc_loss = transitions.mean(squared_error * transitions.demonstration)
            actor_loss = actor_loss + self._settings.imitation * bc_loss
        entropy = -log_prob.detach()
        alpha_loss = log_alpha * transitions.mean(entropy - self._target_entropy)
        return actor_loss, alpha_loss, entropy.mean()

    def _gripper_loss(self, features: Features, next_features: Features, transitions: Transitions) -> torch.Tensor:
        """Double DQN. The penalty follows from the action alone, so it holds for every source of data."""
        assert self._actor.gripper
        target_gripper = self._targets.network[1]
        command = transitions.action[:, -1:].round()
        with torch.no_grad():
            next_command = self._actor.gripper(next_features).argmax(1, keepdim=True)
            next_q = target_gripper(next_features).gather(1, next_command)
            reward = transitions.reward + self._settings.gripper_penalty * command.abs()
            target_q = reward + transitions.discount * next_q
        q = self._actor.gripper(features).gather(1, command.long() + 1)
        return transitions.mean((q - target_q).square())
