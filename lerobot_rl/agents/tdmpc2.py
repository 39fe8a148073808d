"""TD-MPC2 (Hansen et al. 2023, arXiv:2310.16828): TorchRL's world model, Q ensemble and planner.

It is trained on prioritized windows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import SimplicialNormalization, TdMpc2Planner, WorldModel
from torchrl.modules.models.tdmpc2 import symlog_two_hot_decode
from torchrl.objectives import TdMpc2Loss
from torchrl.objectives.tdmpc2 import symlog_two_hot_cross_entropy

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.contract import must_replan
from lerobot_rl.agents.network_agent import adam, descend
from lerobot_rl.agents.networks.blocks import ActionScale, gaussian_of, mlp, squashed_sample
from lerobot_rl.agents.networks.encoder import Encoder, Features, Projection
from lerobot_rl.agents.networks.q_ensemble import QEnsemble
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.settings import SIMPLEX, TDMPC2Settings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.values import PRIORITY_WEIGHT, CriticAgent, Transitions, report_errors
from lerobot_rl.errors import SchemaError
from lerobot_rl.replay.sampling.gather import MASK
from lerobot_rl.replay.sampling.prioritized import PrioritizedSampler

_BINS = -10.0, 10.0, 101  # rewards and values are classified over these, in symlog space
_MAX_GRADIENT = 20.0


class _Joined(nn.Sequential):
    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(torch.cat(inputs, -1))


class _Prior(nn.Sequential):
    """The policy that seeds the planner, with the outputs that TorchRL's parts expect of it."""

    OUTPUTS = ("action", "mean", "log_std", "entropy", "scaled_entropy")

    def forward(self, latent: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = super().forward(latent)
        mean, log_std = gaussian_of(outputs)
        action, log_prob = squashed_sample(outputs)
        entropy = -log_prob
        return action, mean.tanh(), log_std, entropy, entropy * action.shape[-1]


class Model(nn.Module):
    def __init__(self, encoder: Encoder, spaces: Spaces, settings: TDMPC2Settings) -> None:
        super().__init__()
        self.perception = encoder
        self.projection = Projection(encoder)
        self.actions = ActionScale(spaces)
        hidden = settings.hidden
        latent = settings.latent
        both = latent + self.actions.size
        low, high, bins = _BINS
        world = WorldModel(
            TensorDictModule(_to_latent(self.projection.size, hidden[:1], latent), ["observation"], ["latent"]),
            TensorDictModule(_to_latent(both, hidden, latent), ["latent", "action"], [("next", "latent")]),
            TensorDictModule(_to_bins(both, hidden), ["latent", "action"], [("next", "reward_logits")]),
        )
        prior = _Prior(*mlp(latent, hidden, 2 * self.actions.size, layer_norm=True))
        critics = [_to_bins(both, hidden) for _ in range(settings.critics)]
        self.planner = TdMpc2Planner(
            world,
            TensorDictModule(prior, ["latent"], list(_Prior.OUTPUTS)),
            QEnsemble(critics, num_bins=bins, vmin=low, vmax=high),
            horizon=settings.horizon,
            discount=settings.discount,
            num_samples=settings.samples,
            num_elites=settings.samples // 8,
            num_pi_trajs=settings.samples // 16,
            iterations=settings.iterations,
            action_dim=self.actions.size,
        )


class PlanningPolicy(NetworkPolicy):
    """Each plan starts from the rest of the last one, unless an episode starts or an operator hands back."""

    is_same_in_batches = False  # the planner draws its candidates at random
    _plans: torch.Tensor | None = None

    def act(self, steps: TensorDictBase, explore: bool) -> torch.Tensor:
        model = self.module
        planner = model.planner
        query = TensorDict(observation=model.projection(model.perception(steps, acting=True)), batch_size=[len(steps)])
        stale = must_replan(steps)
        if stale is not None and self._plans is not None and len(self._plans) == len(steps):
            query[planner.prev_mean_key] = self._plans
            query[planner.is_init_key] = stale[:, None].to(self._plans.device)
        with set_exploration_type(ExplorationType.RANDOM if explore else ExplorationType.DETERMINISTIC):
            planner(query)
        self._plans = query[planner.next_prev_mean_key]
        return model.actions.inverse(query["action"])


class TDMPC2(CriticAgent):
    """The prior's loss is TorchRL's. The model's is ours, since TorchRL's neither takes nor gives priorities."""

    SETTINGS = TDMPC2Settings
    _LOSSES = ("_imagine",)

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = TDMPC2Settings(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        model = Model(self._encoder, spaces, settings).to(device)
        self._model = model
        self.policy = PlanningPolicy(model)
        self._world = model.planner.world_model
        self._prior = model.planner.policy_prior
        self._critics = model.planner.q_ensemble
        self._stock = TdMpc2Loss(
            self._world, self._prior, self._critics, horizon=settings.horizon, discount=settings.discount
        ).to(device)
        self._model_optimiser = adam(settings.lr, model.perception, model.projection, self._world, self._critics)
        self._prior_optimiser = adam(settings.lr, self._prior)
        self._parts = {
            "value_scale": self._stock.scale,
            "model_optimiser": self._model_optimiser,
            "prior_optimiser": self._prior_optimiser,
        }
        self.sampling["sampler"] = PrioritizedSampler(settings.alpha, settings.beta, length=settings.horizon, pad=True)

    def _update(self, batch: TensorDictBase) -> Metrics:
        if batch.shape[1:] != (self._settings.horizon,):
            raise SchemaError(f"This agent needs windows of {self._settings.horizon}: sample from agent.view(replay).")
        losses, latents = self._model_losses(batch)
        stock = self._stock
        terms = [
            stock.consistency_coef * losses["consistency_loss"],
            stock.reward_coef * losses["reward_loss"],
            stock.value_coef * losses["value_loss"],
        ]
        descend(self._model_optimiser, torch.stack(terms).sum(), _MAX_GRADIENT)
        prior_loss, _ = stock.actor_loss_from_latents(latents)
        descend(self._prior_optimiser, prior_loss, _MAX_GRADIENT)
        self._critics.soft_update_target(self._settings.tau)
        return losses | {"actor_loss": prior_loss}

    def _model_losses(self, batch: TensorDictBase) -> tuple[Metrics, torch.Tensor]:
        """Also the `[B, horizon + 1, latent]` imagined latents."""
        transitions = Transitions.of(batch, self._model.actions, self._settings.discount)
        action = transitions.action.unflatten(0, batch.shape)
        reward = transitions.reward.unflatten(0, batch.shape)
        discount = transitions.discount.unflatten(0, batch.shape)
        with torch.no_grad():
            next_z = self._encode(batch["next"]).unflatten(0, batch.shape)
            next_step = self._prior(TensorDict(latent=next_z, batch_size=batch.shape))
            self._critics.reduce(next_step, reduction="min", source="target")
            td_target = reward + discount * next_step["q_value"]

        z, reward_logits = self._imagine(self._encode(batch[:, 0]), action)
        q_logits = self._critics(TensorDict(latent=z[:, :-1], action=action, batch_size=batch.shape))["q_logits"]
        step_losses = {
            "consistency_loss": (z[:, 1:] - next_z).square().mean(-1, keepdim=True),
            "reward_loss": symlog_two_hot_cross_entropy(reward_logits, reward, *_BINS),
            "value_loss": symlog_two_hot_cross_entropy(q_logits, td_target[:, :, None], *_BINS).mean(2),
        }

        # A window's priority is that of its first step, whose latent is not imagined.
        first_q = symlog_two_hot_decode(q_logits[:, :1].detach(), *_BINS)
        td_error = first_q - td_target[:, :1, None]
        report_errors(batch, td_error.movedim(2, 0).expand(-1, *batch.shape, 1))

        weights = self._step_weights(batch)
        return {name: (losses * weights).sum() for name, losses in step_losses.items()}, z

    def _step_weights(self, batch: TensorDictBase) -> torch.Tensor:
        """`[B, horizon, 1]`: the importance weight, times rho to the power of the step, and zero for padding."""
        horizon = batch.shape[1]
        ones = torch.ones(batch.shape, device=self.device)
        mask = batch.get(MASK, ones).reshape(batch.shape).to(ones)
        importance = batch.get(PRIORITY_WEIGHT, ones).reshape(batch.shape).to(ones)
        rho = self._stock.rho ** torch.arange(horizon, device=self.device) / horizon
        return (importance * mask / mask.sum(0).clamp_min(1) * rho)[..., None]

    def _encode(self, steps: TensorDictBase) -> torch.Tensor:
        return self._latent(self._encoder(steps))

    def _latent(self, features: Features) -> torch.Tensor:
        return self._world.encoder.module(self._model.projection(features))

    def _q(self, features: Features, action: torch.Tensor) -> torch.Tensor:
        steps = TensorDict(latent=self._latent(features), action=action, batch_size=[len(action)])
        return symlog_two_hot_decode(self._critics(steps)["q_logits"], *_BINS).mean(1)

    def _v(self, features: Features) -> torch.Tensor:
        """At the mean action of the prior, since the planner's is random."""
        mean, _ = gaussian_of(nn.Sequential.forward(self._prior.module, self._latent(features)))
        return self._q(features, mean.tanh())

    def _imagine(self, latent: torch.Tensor, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        latents = [latent]
        for action in actions.unbind(1):
            latents.append(self._world.dynamics.module(latents[-1], action))
        path = torch.stack(latents, 1)
        return path, self._world.reward_head.module(path[:, :-1], actions)


def _to_latent(inputs: int, hidden: Sequence[int], latent: int) -> nn.Module:
    return _Joined(
        *mlp(inputs, hidden, latent, layer_norm=True), nn.LayerNorm(latent), SimplicialNormalization(SIMPLEX)
    )


def _to_bins(inputs: int, hidden: Sequence[int]) -> nn.Module:
    """A network that starts by predicting zero."""
    network = _Joined(*mlp(inputs, hidden, _BINS[2], layer_norm=True))
    for weights in network[-1].parameters():
        nn.init.zeros_(weights)
    return network
