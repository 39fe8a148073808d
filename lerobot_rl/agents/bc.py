"""Behaviour cloning, with optional action chunks."""

import logging
import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.contract import must_replan
from lerobot_rl.agents.network_agent import NetworkAgent, adam, descend
from lerobot_rl.agents.networks import Normaliser
from lerobot_rl.agents.perception import Features, Perception, head
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.settings import CloningSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.episode import ACTION
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.replay.sampling.gather import MASK
from lerobot_rl.replay.sampling.offsets import ACTION_CHUNK, ACTION_IS_PAD

log = logging.getLogger(__name__)


class ChunkNetwork(nn.Module):
    """From the features to the next `chunk` actions: normalised if continuous, as logits if discrete."""

    def __init__(self, perception: Perception, spaces: Spaces, settings: CloningSettings) -> None:
        super().__init__()
        if not spaces.choices and (spaces.action.dtype.kind != "f" or len(spaces.action.shape) != 1):
            raise ConfigError(f"'bc' acts with a vector of floats or with one int64 choice, not with {spaces.action}.")
        self.spaces = spaces
        self.shape = settings.chunk, spaces.choices or spaces.schema[ACTION].shape[0]
        self.perception = perception
        self.head = head(perception, settings.hidden, math.prod(self.shape))
        self.actions = Normaliser(self.shape[1:])

    def forward(self, features: Features) -> torch.Tensor:
        return self.head(features).unflatten(-1, self.shape)

    def plan(self, steps: TensorDictBase) -> torch.Tensor:
        """`[N, chunk, ...]` actions that the env accepts."""
        outputs = self(self.perception(steps, acting=True))
        if self.spaces.choices:
            return outputs.argmax(-1)
        actions = self.actions.inverse(outputs)
        return actions.clamp(*map(actions.new_tensor, self.spaces.bounds)) if self.spaces.bounds else actions


class QueuedPolicy(NetworkPolicy):
    """Plays a chunk of actions before planning again, unless an episode starts or an operator hands back.

    Where nothing says when episodes start, it plans at every step.
    """

    def __init__(self, network: ChunkNetwork) -> None:
        super().__init__(network)
        self._queue: torch.Tensor | None = None  # [envs, chunk, ...]
        self._played = torch.zeros(0, dtype=torch.int64)

    def act(self, steps: TensorDictBase, explore: bool) -> torch.Tensor:
        stale = must_replan(steps)
        if stale is None or self.module.shape[0] == 1:
            return self.module.plan(steps)[:, 0]
        if self._queue is None or len(self._queue) != len(steps):
            self._queue, self._played = self.module.plan(steps), torch.zeros(len(steps), dtype=torch.int64)
        elif (spent := stale | (self._played == self._queue.shape[1])).any():
            self._queue[spent], self._played[spent] = self.module.plan(steps[spent]), 0
        actions = self._queue[torch.arange(len(steps)), self._played]
        self._played += 1
        return actions


class BehaviourCloning(NetworkAgent):
    """Regresses the recorded actions, or classifies them if they are discrete."""

    SETTINGS = CloningSettings
    needs_rewards = False
    _LOSSES = ("_loss",)

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = CloningSettings(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        self._network = ChunkNetwork(self._perception, spaces, settings).to(device)
        self.policy = QueuedPolicy(self._network)
        self._parts["optimiser"] = self._optimiser = adam(settings.lr, self._network)
        if settings.chunk > 1:
            self.sampling["action_chunk"] = settings.chunk

    def _update(self, batch: TensorDictBase) -> Metrics:
        targets, real = (value.flatten(0, batch.ndim - 1).to(self.device) for value in self._targets(batch))
        loss = self._loss(self._perception(batch), targets, real)
        decay = self._settings.decay_steps
        if decay and self._updates == decay:
            log.warning(
                "The learning rate has decayed to 0 in decay_steps=%d updates, so the agent learns no more.", decay
            )
        progress = min(self._updates / decay, 1) if decay else 0
        self._optimiser.param_groups[0]["lr"] = self._settings.lr * (1 + math.cos(math.pi * progress)) / 2
        descend(self._optimiser, loss)
        return {"loss": loss}

    def _loss(self, features: Features, targets: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        predicted = self._network(features)
        if self.spaces.choices:
            errors = -predicted.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        else:
            errors = (predicted - self._network.actions(targets)).square().mean(-1)
        return (errors * real).sum() / real.sum()

    def _fit_actions(self, statistics: TensorDictBase) -> None:
        self._network.actions.fit(statistics["mean"], statistics["std"])

    def _targets(self, batch: TensorDictBase) -> tuple[torch.Tensor, torch.Tensor]:
        """`[*batch.shape, chunk, ...]` actions, and which of them are not padding."""
        chunk = self._settings.chunk
        real = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool)).reshape(*batch.shape, 1)
        if chunk == 1:
            return batch[ACTION].unsqueeze(batch.ndim), real
        padding = batch.get(ACTION_IS_PAD, None)
        if padding is None or padding.shape[-1] != chunk:
            raise SchemaError(f"This agent needs chunks of {chunk} actions: sample from agent.view(replay).")
        return batch[ACTION_CHUNK], real.to(padding.device) & ~padding
