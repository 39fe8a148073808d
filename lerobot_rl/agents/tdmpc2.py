"""TD-MPC2: TorchRL's world model, value ensemble and planner, trained on prioritized windows."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import SimplicialNormalization, TdMpc2Planner, TdMpc2QEnsemble, WorldModel
from torchrl.modules.models.tdmpc2 import symlog_two_hot_decode
from torchrl.objectives import TdMpc2Loss
from torchrl.objectives.tdmpc2 import symlog_two_hot_cross_entropy

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.contract import must_replan
from lerobot_rl.agents.network_agent import NetworkAgent, adam, descend
from lerobot_rl.agents.networks.blocks import ActionScale, gaussian_of, mlp, squashed_sample
from lerobot_rl.agents.networks.encoder import Encoder, Projection
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.settings import SIMPLEX, TDMPC2Settings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.values import PRIORITY_WEIGHT, Transitions, report_errors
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
        (mean, log_std), (action, log_density) = gaussian_of(outputs), squashed_sample(outputs)
        return action, mean.tanh(), log_std, -log_density, -log_density * action.shape[-1]


class Model(nn.Module):
    def __init__(self, perception: Encoder, spaces: Spaces, settings: TDMPC2Settings) -> None:
        super().__init__()
        self.perception = perception
        self.projection = Projection(perception)
        self.actions = ActionScale(spaces)
        hidden, latent, both = settings.hidden, settings.latent, settings.latent + self.actions.size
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
            TdMpc2QEnsemble(critics, num_bins=bins, vmin=low, vmax=high),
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

    _plans: torch.Tensor | None = None

    def act(self, steps: TensorDictBase, explore: bool) -> torch.Tensor:
        model, planner = self.module, self.module.planner
        query = TensorDict(observation=model.projection(model.perception(steps, acting=True)), batch_size=[len(steps)])
        stale = must_replan(steps)
        if stale is not None and self._plans is not None and len(self._plans) == len(steps):
            query.update(
                {planner.prev_mean_key: self._plans, planner.is_init_key: stale[:, None].to(self._plans.device)}
            )
        with set_exploration_type(ExplorationType.RANDOM if explore else ExplorationType.DETERMINISTIC):
            planner(query)
        self._plans = query[planner.next_prev_mean_key]
        return model.actions.inverse(query["action"])


class TDMPC2(NetworkAgent):
    """The prior's loss is TorchRL's. The model's is ours, since TorchRL's neither takes nor gives priorities."""

    SETTINGS = TDMPC2Settings
    _LOSSES = ("_imagine",)

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = TDMPC2Settings(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        self._model = model = Model(self._perception, spaces, settings).to(device)
        self.policy = PlanningPolicy(model)
        self._world, self._prior, self._critics = parts = (
            model.planner.world_model,
            model.planner.policy_prior,
            model.planner.q_ensemble,
        )
        self._stock = TdMpc2Loss(*parts, horizon=settings.horizon, discount=settings.discount).to(device)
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
        shares = stock.consistency_coef, stock.reward_coef, stock.value_coef
        total = torch.stack([share * loss for share, loss in zip(shares, losses.values(), strict=True)]).sum()
        descend(self._model_optimiser, total, _MAX_GRADIENT)
        prior_loss, _ = stock.actor_loss_from_latents(latents)
        descend(self._prior_optimiser, prior_loss, _MAX_GRADIENT)
        self._critics.soft_update_target(self._settings.tau)
        return losses | {"actor_loss": prior_loss}

    def _model_losses(self, batch: TensorDictBase) -> tuple[Metrics, torch.Tensor]:
        """Also the `[B, horizon + 1, latent]` imagined latents."""
        outcomes = Transitions.of(batch, self._model.actions, self._settings.discount)
        action, reward, discount = (part.unflatten(0, batch.shape) for part in outcomes[:3])
        with torch.no_grad():
            later = TensorDict(latent=self._encode(batch["next"]).unflatten(0, batch.shape), batch_size=batch.shape)
            self._critics.reduce(self._prior(later), reduction="min", source="target")
            target = reward + discount * later["q_value"]
        latents, reward_logits = self._imagine(self._encode(batch[:, 0]), action)
        logits = self._critics(TensorDict(latent=latents[:, :-1], action=action, batch_size=batch.shape))["q_logits"]
        each = {
            "consistency_loss": (latents[:, 1:] - later["latent"]).square().mean(-1, keepdim=True),
            "reward_loss": symlog_two_hot_cross_entropy(reward_logits, reward, *_BINS),
            "value_loss": symlog_two_hot_cross_entropy(logits, target[:, :, None], *_BINS).mean(2),
        }
        # A window's priority is that of its first step, whose latent is not imagined.
        errors = symlog_two_hot_decode(logits[:, :1].detach(), *_BINS) - target[:, :1, None]
        report_errors(batch, errors.movedim(2, 0).expand(-1, *batch.shape, 1))
        ones = reward.new_ones(batch.shape)
        real, importance = (batch.get(key, ones).reshape(batch.shape).to(ones) for key in (MASK, PRIORITY_WEIGHT))
        fading = self._stock.rho ** torch.arange(batch.shape[1], device=self.device) / batch.shape[1]
        weights = (importance * real / real.sum(0).clamp_min(1) * fading)[..., None]
        return {name: (losses * weights).sum() for name, losses in each.items()}, latents

    def _encode(self, steps: TensorDictBase) -> torch.Tensor:
        return self._world.encoder.module(self._model.projection(self._perception(steps)))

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
