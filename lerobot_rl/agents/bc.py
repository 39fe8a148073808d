"""Behaviour cloning, with optional action chunks as in ACT (Zhao et al. 2023, arXiv:2304.13705)."""

import logging
import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.chunks import QueuedPolicy
from lerobot_rl.agents.contract import Proposal
from lerobot_rl.agents.network_agent import NetworkAgent, adam, descend
from lerobot_rl.agents.networks.augmentation import Augmentation
from lerobot_rl.agents.networks.blocks import Normaliser
from lerobot_rl.agents.networks.encoder import Encoder, Features, head
from lerobot_rl.agents.settings import CloningSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.replay.sampling.gather import MASK
from lerobot_rl.replay.sampling.offsets import ACTION_CHUNK, ACTION_IS_PAD
from lerobot_rl.spec.episode import ACTION

log = logging.getLogger(__name__)


class ChunkNetwork(nn.Module):
    """From the features to the next `chunk` actions: normalised if continuous, as logits if discrete."""

    def __init__(self, encoder: Encoder, spaces: Spaces, settings: CloningSettings) -> None:
        super().__init__()
        if not spaces.choices and (spaces.action.dtype.kind != "f" or len(spaces.action.shape) != 1):
            raise ConfigError(f"'bc' acts with a vector of floats or with one int64 choice, not with {spaces.action}.")
        self.spaces = spaces
        self.shape = settings.chunk, spaces.choices or spaces.schema[ACTION].shape[0]
        self.chunk = self.play = settings.chunk
        self.perception = encoder
        self.head = head(encoder, settings.hidden, math.prod(self.shape))
        self.actions = Normaliser(self.shape[1:])

    def forward(self, features: Features) -> torch.Tensor:
        return self.head(features).unflatten(-1, self.shape)

    def plan(self, steps: TensorDictBase, explore: bool) -> Proposal:
        features = self.head[0](self.perception(steps, acting=True))
        outputs = self.head[1:](features).unflatten(-1, self.shape)
        if self.spaces.choices:
            return Proposal(features, outputs.argmax(-1))
        actions = self.actions.inverse(outputs)
        if self.spaces.bounds:
            low, high = map(actions.new_tensor, self.spaces.bounds)
            actions = actions.clamp(low, high)
        return Proposal(features, actions)


class BehaviourCloning(NetworkAgent):
    """Regresses the recorded actions, or classifies them if they are discrete."""

    SETTINGS = CloningSettings
    needs_rewards = False
    follows_schedule = ("decay_steps",)
    _LOSSES = ("_loss",)

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = CloningSettings(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        self._network = ChunkNetwork(self._encoder, spaces, settings).to(device)
        self.policy = QueuedPolicy(self._network)
        self._optimiser = adam(settings.lr, self._network)
        self._parts["optimiser"] = self._optimiser
        if settings.chunk > 1:
            self.sampling["action_chunk"] = settings.chunk

    @classmethod
    def defaults(cls, spaces: Spaces, schedule: Any) -> dict[str, Any]:
        return {"agent.decay_steps": schedule.offline_steps}

    def loss_on(self, batch: TensorDictBase) -> torch.Tensor:
        features = self._encoder(batch, vary=Augmentation(self._settings.recolour, self._settings.state_noise))
        actions, mask = chunks_in(batch, self._settings.chunk, self.device)
        return self._loss(features, actions, mask)

    def _update(self, batch: TensorDictBase) -> Metrics:
        loss = self.loss_on(batch)
        self._optimiser.param_groups[0]["lr"] = decayed(self._settings.lr, self._updates, self._settings.decay_steps)
        descend(self._optimiser, loss)
        return {"loss": loss}

    def _loss(self, features: Features, targets: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        predicted = self._network(features)
        if self.spaces.choices:
            errors = -predicted.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        else:
            errors = (predicted - self._network.actions(targets)).square().mean(-1)
        return (errors * mask).sum() / mask.sum()

    def _fit_actions(self, statistics: TensorDictBase) -> None:
        self._network.actions.fit(statistics["mean"], statistics["std"])


def chunks_in(batch: TensorDictBase, chunk: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch's `[N, chunk, ...]` actions, and which of them are not padding."""
    mask = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool)).reshape(-1, 1).to(device)
    if chunk == 1:
        return batch[ACTION].flatten(0, batch.ndim - 1).unsqueeze(1).to(device), mask
    padding = batch.get(ACTION_IS_PAD, None)
    if padding is None or padding.shape[-1] != chunk:
        raise SchemaError(f"This agent needs chunks of {chunk} actions: sample from agent.view(replay).")
    actions = batch[ACTION_CHUNK].flatten(0, batch.ndim - 1).to(device)
    return actions, mask & ~padding.reshape(-1, chunk).to(device)


def decayed(lr: float, updates: int, decay_steps: int | None) -> float:
    """The learning rate after `updates`, on a cosine that reaches 0 at `decay_steps`."""
    if not decay_steps:
        return lr
    if updates == decay_steps:
        log.warning(
            "The learning rate has decayed to 0 in decay_steps=%d updates, so the agent learns no more.", updates
        )
    return lr * (1 + math.cos(math.pi * min(updates / decay_steps, 1))) / 2
