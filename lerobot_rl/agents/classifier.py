"""Learns to tell success from camera frames. It is an agent so that the one learner loop can train it."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.network_agent import NetworkAgent, adam, descend
from lerobot_rl.agents.networks.encoder import Encoder, Features, head
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.settings import Settings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.replay.sampling.prioritized import PrioritizedSampler
from lerobot_rl.spec.episode import SUCCESS

_LEAST_PRIORITY = 0.01


class SuccessNetwork(nn.Module):
    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        super().__init__()
        self.perception = encoder
        self.head = head(encoder, settings.hidden, 1, layer_norm=True)

    @torch.no_grad()
    def forward(self, steps: TensorDictBase) -> torch.Tensor:
        """The `[N]` log odds that each step's observation shows success."""
        return self.head(self.perception(steps, acting=True))[:, 0].cpu()


class Classifier(NetworkAgent):
    """Successes are rare and near misses rarer, so steps are drawn in proportion to how wrong it was about them."""

    SETTINGS = Settings
    needs_rewards = False
    _LOSSES = ("_logits",)

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = Settings(**keywords)
        super().__init__(spaces, device, settings)
        self._network = SuccessNetwork(self._encoder, settings).to(device)
        self.policy = NetworkPolicy(self._network)
        self._parts["optimiser"] = self._optimiser = adam(settings.lr, self._network)
        self.sampling["sampler"] = PrioritizedSampler(alpha=1, beta=0, eps=_LEAST_PRIORITY)

    def _update(self, batch: TensorDictBase) -> Metrics:
        logits, labels = self._logits(self._encoder(batch["next"])), batch[SUCCESS].to(self.device).float()
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        batch.set("td_error", (logits.detach().sigmoid() - labels).abs())
        descend(self._optimiser, loss)
        return {"loss": loss}

    def _logits(self, features: Features) -> torch.Tensor:
        return self._network.head(features)

    def _fit_actions(self, statistics: TensorDictBase) -> None:
        """A classifier takes no actions."""
