"""Soft actor-critic, with what RLPD and HIL-SERL add to learn from prior data."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.network_agent import NetworkAgent, adam, descend
from lerobot_rl.agents.networks.blocks import ActionScale, Target, gaussian_of, squashed_sample
from lerobot_rl.agents.networks.encoder import Encoder, Features, head
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.settings import SACSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.values import Critics, Transitions, report_errors, returns_for
from lerobot_rl.errors import ConfigError

_GRIPPER_EXPLORATION = 0.05  # the share of random gripper commands


class SoftActor(nn.Module):
    """A squashed Gaussian. With a discrete gripper, the last action is instead the best of -1, 0 and 1 by `gripper`."""

    def __init__(self, perception: Encoder, spaces: Spaces, settings: SACSettings) -> None:
        super().__init__()
        self.perception = perception
        self.actions = ActionScale(spaces)
        self.size = self.actions.size - 1 if settings.discrete_gripper else self.actions.size
        if not self.size:
            raise ConfigError("discrete_gripper takes the last action for the gripper, and there is no other.")
        self.head = head(perception, settings.hidden, 2 * self.size)
        self.gripper = head(perception, settings.hidden, 3, layer_norm=True) if settings.discrete_gripper else None

    def act(self, features: Features, explore: bool) -> torch.Tensor:
        mean, log_std = gaussian_of(self.head(features))
        action = (mean + torch.randn_like(mean) * log_std.exp() if explore else mean).tanh()
        if self.gripper is None:
            return action
        command = self.gripper(features).argmax(1, keepdim=True)
        if explore:
            at_random = torch.rand_like(mean[:, :1]) < _GRIPPER_EXPLORATION
            command = torch.where(at_random, torch.randint_like(command, 3), command)
        return torch.cat([action, command - 1], 1)


class SAC(NetworkAgent):
    """Written directly, because that is faster than TorchRL's `SACLoss`, with which the tests compare it.

    Only the critics train the cameras' trunk: an actor's gradients would unsettle what the critics rely on.
    """

    SETTINGS = SACSettings
    _LOSSES = ("_critic_loss", "_actor_losses")

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = SACSettings(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        self._actor = actor = SoftActor(self._perception, spaces, settings).to(device)
        self.policy = NetworkPolicy(actor)
        self._critics = Critics(self._perception, actor.size, settings, settings.layer_norm).to(device)
        self._values = nn.ModuleList([self._critics, *filter(None, [actor.gripper])])
        self._targets = Target(self._values, settings.tau)
        self._log_temperature = nn.ParameterList([torch.tensor(math.log(settings.temperature), device=device)])
        self._target_entropy = -actor.size / 2 if settings.target_entropy is None else settings.target_entropy
        self._critic_optimiser = adam(settings.lr, self._values, self._perception)
        self._actor_optimiser = adam(settings.lr, actor.head, self._log_temperature)
        self._parts = {
            "critics": self._critics,
            "targets": self._targets.network,
            "log_temperature": self._log_temperature,
            "critic_optimiser": self._critic_optimiser,
            "actor_optimiser": self._actor_optimiser,
        }
        self.sampling |= returns_for(settings.n_step, settings.discount)

    def _update(self, batch: TensorDictBase) -> Metrics:
        outcomes = Transitions.of(batch, self._actor.actions, self._settings.discount)
        with torch.no_grad():
            later = self._perception(batch["next"])
            target = self._target(later, outcomes)
        features = self._perception(batch)
        loss, values = self._critic_loss(features, outcomes, target)
        metrics = {"critic_loss": loss, "value": values.mean()}
        if self._actor.gripper:
            metrics["gripper_loss"] = self._gripper_loss(features, later, outcomes)
            loss = loss + metrics["gripper_loss"]
        report_errors(batch, values - target)
        descend(self._critic_optimiser, loss)
        self._targets.follow()
        if self._updates % self._settings.actor_every == 0:
            actor_loss, temperature_loss, entropy = self._actor_losses([part.detach() for part in features], outcomes)
            descend(self._actor_optimiser, actor_loss + temperature_loss)
            metrics |= {"actor_loss": actor_loss, "entropy": entropy, "temperature": self._log_temperature[0].exp()}
        return metrics

    def _target(self, later: Features, outcomes: Transitions) -> torch.Tensor:
        settings = self._settings
        action, log_density = squashed_sample(self._actor.head(later))
        subset = torch.randperm(settings.critics)[: settings.target_critics].tolist()
        value = self._targets.network[0](later, action, subset).amin(0)
        if settings.entropy_backup:
            value = value - self._log_temperature[0].exp() * log_density
        return outcomes.reward + outcomes.discount * value

    def _critic_loss(
        self, features: Features, outcomes: Transitions, target: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        values = self._critics(features, outcomes.action[:, : self._actor.size])
        return outcomes.mean((values - target).square()), values

    def _actor_losses(
        self, features: Features, outcomes: Transitions
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        outputs = self._actor.head(features)
        action, log_density = squashed_sample(outputs)
        values, log_temperature = self._critics(features, action), self._log_temperature[0]
        # The minimum of a large ensemble would be far too gloomy.
        value = values.amin(0) if len(values) == self._settings.target_critics else values.mean(0)
        actor_loss = outcomes.mean(log_temperature.detach().exp() * log_density - value)
        if self._settings.imitation and outcomes.demonstration is not None:
            misses = (gaussian_of(outputs)[0].tanh() - outcomes.action[:, : self._actor.size]).square()
            actor_loss = actor_loss + self._settings.imitation * outcomes.mean(misses * outcomes.demonstration)
        temperature_loss = outcomes.mean(-log_temperature * (log_density.detach() + self._target_entropy))
        return actor_loss, temperature_loss, -log_density.mean()

    def _gripper_loss(self, features: Features, later: Features, outcomes: Transitions) -> torch.Tensor:
        """Double DQN. The penalty follows from the action alone, so it holds for every source of data."""
        assert self._actor.gripper
        command = outcomes.action[:, -1:].round()
        with torch.no_grad():
            best = self._actor.gripper(later).argmax(1, keepdim=True)
            reward = outcomes.reward + self._settings.gripper_penalty * command.abs()
            target = reward + outcomes.discount * self._targets.network[1](later).gather(1, best)
        return outcomes.mean((self._actor.gripper(features).gather(1, command.long() + 1) - target).square())
