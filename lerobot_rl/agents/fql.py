"""Flow Q-learning (Park et al. 2025, arXiv:2502.02538) with action chunks (Li et al. 2025, arXiv:2507.07969).

A flow imitates the data. A one-step policy maximises Q while it stays near what the flow makes of the same noise.
The critics score a whole chunk, so their return over its steps has no off-policy bias.
"""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.modules.models.flow import FlowMatchingModel

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.bc import chunks_in
from lerobot_rl.agents.chunks import QueuedPolicy
from lerobot_rl.agents.contract import Proposal
from lerobot_rl.agents.network_agent import adam, descend
from lerobot_rl.agents.networks.blocks import ActionScale, Target, mlp
from lerobot_rl.agents.networks.encoder import Encoder, Features, Projection
from lerobot_rl.agents.settings import FQLSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.values import CriticAgent, Critics, Transitions, report_errors, typical_size
from lerobot_rl.replay.sampling.options import SampleOptions


class OneStepActor(nn.Module):
    """From features and noise to a chunk as one `[N, chunk * A]` vector. Unless it explores, the noise is zero."""

    def __init__(self, encoder: Encoder, spaces: Spaces, settings: FQLSettings) -> None:
        super().__init__()
        self.perception = encoder
        self.actions = ActionScale(spaces)
        self.chunk = self.play = settings.chunk
        self.size = settings.chunk * self.actions.size
        self.projection = Projection(encoder)
        self.network = mlp(self.projection.size + self.size, settings.hidden, self.size)

    def forward(self, features: Features, noise: torch.Tensor) -> torch.Tensor:
        return self.network(torch.cat([self.projection(features), noise], 1))

    def act(self, features: Features, explore: bool) -> torch.Tensor:
        zeros = features[0].new_zeros(len(features[0]), self.size)
        return self(features, torch.randn_like(zeros) if explore else zeros).clamp(-1, 1)

    def plan(self, steps: TensorDictBase, explore: bool) -> Proposal:
        features = self.perception(steps, acting=True)
        chunks = self.act(features, explore).unflatten(1, (self.chunk, -1))
        return Proposal(self.projection(features), self.actions.inverse(chunks))


class FQL(CriticAgent):
    """The critics and the flow train the cameras' trunk. The tests compare its losses with TorchRL's `FQLLoss`.

    Where a chunk runs past its episode's end, the critics are shown the policy's own actions for the rest. Padding
    would tell them that the end is near, and leaving those chunks out would leave the last steps without values.
    """

    SETTINGS = FQLSettings
    _LOSSES = ("_losses", "_actor_loss")

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = FQLSettings(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        actor = OneStepActor(self._encoder, spaces, settings).to(device)
        self._actor = actor
        self.policy = QueuedPolicy(actor)
        self._flow_projection = Projection(self._encoder).to(device)
        velocity = mlp(self._flow_projection.size + actor.size + 1, settings.hidden, actor.size)
        self._flow = FlowMatchingModel(velocity, actor.size, settings.flow_steps).to(device)
        self._critics = Critics(self._encoder, actor.size, settings, layer_norm=True).to(device)
        self._targets = Target(self._critics, settings.tau)
        self._optimiser = adam(settings.lr, self._encoder, self._critics, self._flow_projection, self._flow)
        self._actor_optimiser = adam(settings.lr, actor.projection, actor.network)
        self._parts = {
            "flow_projection": self._flow_projection,
            "flow": self._flow,
            "critics": self._critics,
            "targets": self._targets.network,
            "optimiser": self._optimiser,
            "actor_optimiser": self._actor_optimiser,
        }
        self.sampling |= SampleOptions(gamma=settings.discount, n_step=settings.chunk)
        if settings.chunk > 1:
            self.sampling["action_chunk"] = settings.chunk

    def _update(self, batch: TensorDictBase) -> Metrics:
        transitions = Transitions.of(batch, self._actor.actions, self._settings.discount)
        features = self._encoder(batch)
        with torch.no_grad():
            chunk, is_recorded = self._chunk(batch, features, explore=True)
            transitions = transitions._replace(action=chunk)
            target_q = self._target_q(self._encoder(batch["next"]), transitions)

        critic_loss, bc_flow_loss, q = self._losses(features, transitions, is_recorded, target_q)
        report_errors(batch, q - target_q)
        descend(self._optimiser, critic_loss + bc_flow_loss)
        self._targets.follow()

        actor_loss, distill_loss = self._actor_loss([part.detach() for part in features], transitions)
        descend(self._actor_optimiser, actor_loss)
        metrics = {"critic_loss": critic_loss, "bc_flow_loss": bc_flow_loss, "value": q.mean()}
        return metrics | {"actor_loss": actor_loss, "distill_loss": distill_loss}

    def _chunk(self, batch: TensorDictBase, features: Features, explore: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Each step's chunk as one vector within ±1, and which of its entries were recorded."""
        actions, is_recorded = chunks_in(batch, self._settings.chunk, self.device)
        is_recorded = is_recorded[..., None].expand_as(actions).flatten(1)
        chunk = self._actor.actions(actions).flatten(1)
        if self._settings.chunk > 1:
            chunk = torch.where(is_recorded, chunk, self._actor.act(features, explore))
        return chunk, is_recorded

    def _recorded_action(self, batch: TensorDictBase, features: Features) -> torch.Tensor:
        return self._chunk(batch, features, explore=False)[0]

    def _target_q(self, next_features: Features, transitions: Transitions) -> torch.Tensor:
        next_qs = self._targets.network(next_features, self._actor.act(next_features, explore=True))
        next_q = next_qs.amin(0) if self._settings.q_agg == "min" else next_qs.mean(0)
        return transitions.reward + transitions.discount * next_q

    def _losses(
        self, features: Features, transitions: Transitions, is_recorded: torch.Tensor, target_q: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The critics' loss, the flow's, and Q. The flow regresses the velocity of the line from noise to the chunk."""
        x_1 = transitions.action
        q = self._critics(features, x_1)
        critic_loss = transitions.mean((q - target_q).square().mean(0))
        x_0 = torch.randn_like(x_1)
        t = torch.rand_like(x_1[:, :1])
        velocity = self._flow.velocity(self._flow_projection(features), torch.lerp(x_0, x_1, t), t)
        errors = (velocity - (x_1 - x_0)).square() * is_recorded
        return critic_loss, transitions.mean(errors.mean(1, keepdim=True)), q

    def _actor_loss(self, features: Features, transitions: Transitions) -> tuple[torch.Tensor, torch.Tensor]:
        """Also its distillation term."""
        noise = torch.randn_like(transitions.action)
        with torch.no_grad():
            flow_action = self._flow(self._flow_projection(features), noise)
        action = self._actor(features, noise)
        distill_loss = transitions.mean((action - flow_action).square().mean(1, keepdim=True))
        q = self._q(features, action.clamp(-1, 1))
        q_loss = -transitions.mean(q)
        if self._settings.normalize_q_loss:
            q_loss = q_loss / typical_size(q, transitions)
        return self._settings.alpha * distill_loss + q_loss, distill_loss
