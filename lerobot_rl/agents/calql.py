"""Cal-QL (Nakamoto et al. 2023, arXiv:2303.05479), and CQL (Kumar et al. 2020, arXiv:2006.04779), its origin.

CQL is SAC whose critics push down the values of actions that are not in the data. Cal-QL stops pushing at the return
that the data earned, so that the first online steps do not look better than the policy.
"""

import math
from typing import Any, ClassVar, Unpack

import torch
from tensordict import TensorDictBase

from lerobot_rl.agents.base import Metrics
from lerobot_rl.agents.network_agent import adam
from lerobot_rl.agents.networks.blocks import squashed_sample
from lerobot_rl.agents.networks.encoder import Features
from lerobot_rl.agents.sac import SAC
from lerobot_rl.agents.settings import CalQLSettings, CQLSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.values import Transitions
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.replay.sampling.returns import RETURN_TO_GO
from lerobot_rl.replay.transformed import transformed_keys
from lerobot_rl.spec.episode import REWARD


class CalQL(SAC):
    """The tests compare its losses with TorchRL's `CQLLoss`."""

    SETTINGS: ClassVar[type[CalQLSettings]] = CalQLSettings
    _LOSSES = (*SAC._LOSSES, "_cql_loss")
    _settings: CalQLSettings

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        super().__init__(spaces, device, **keywords)
        settings = self._settings
        if settings.target_entropy is None:
            self._target_entropy = -self._actor.size
        self._actor_optimiser = adam(settings.actor_lr, self._actor.head, self._log_alpha)
        self._parts["actor_optimiser"] = self._actor_optimiser
        if settings.calibrate:
            self.sampling["returns_to_go"] = "continued"

    def view(self, replay: ExperienceReplay, **options: Unpack[SampleOptions]) -> ExperienceReplay:
        if self._settings.calibrate and (replay.sampling | options).get("hindsight"):
            raise ConfigError("Cal-QL's returns are for the recorded goals. With hindsight, set agent.calibrate=false.")
        view = super().view(replay, **options)
        if self._settings.calibrate and REWARD in transformed_keys(view):
            raise ConfigError(
                "Cal-QL sums the stored rewards, so no transform may change them. Use train's reward=, or derive."
            )
        return view

    def _target_q(self, next_features: Features, transitions: Transitions) -> torch.Tensor:
        settings = self._settings
        if not settings.max_target_backup:
            return super()._target_q(next_features, transitions)
        next_actions, next_log_probs = self._proposals(next_features)
        target_critics: Any = self._targets.network[0]
        ensemble_q = target_critics.of_several(next_features, next_actions, self._target_subset())
        next_q, best = ensemble_q.amin(0).max(0)
        if settings.entropy_backup:
            next_q = next_q - self._log_alpha[0].exp() * next_log_probs.gather(0, best[None])[0]
        return transitions.reward + transitions.discount * next_q

    def _further_losses(
        self,
        batch: TensorDictBase,
        features: Features,
        next_features: Features,
        transitions: Transitions,
        q: torch.Tensor,
    ) -> Metrics:
        mc_return = None
        if self._settings.calibrate:
            mc_return = batch.get(RETURN_TO_GO, None)
            if mc_return is None:
                raise SchemaError("This agent needs each step's return_to_go: sample from agent.view(replay).")
            mc_return = mc_return.reshape(-1, 1).to(self.device)
        return {"cql_loss": self._cql_loss(features, next_features, transitions, q, mc_return)}

    def _cql_loss(
        self,
        features: Features,
        next_features: Features,
        transitions: Transitions,
        q: torch.Tensor,
        mc_return: torch.Tensor | None,
    ) -> torch.Tensor:
        """CQL(H): the soft maximum of Q over all actions, by importance sampling, less Q of the recorded action."""
        with torch.no_grad():
            actions, log_probs = self._proposals(features)
            next_actions, next_log_probs = self._proposals(next_features)
            random_actions = torch.empty_like(actions).uniform_(-1, 1)
        sampled_q = self._critics.of_several(features, torch.cat([random_actions, actions, next_actions]))
        random_q, policy_q = sampled_q.tensor_split([len(actions)], 1)
        if mc_return is not None:
            policy_q = policy_q.maximum(mc_return)
        random_density = -self._actor.size * math.log(2)
        weighted_q = torch.cat([random_q - random_density, policy_q - torch.cat([log_probs, next_log_probs])], 1)
        return self._settings.min_q_weight * transitions.mean(weighted_q.logsumexp(1) - q)

    def _proposals(self, features: Features) -> tuple[torch.Tensor, torch.Tensor]:
        """`[n_actions, N, A]` samples of the policy, and their log densities."""
        return squashed_sample(self._actor.head(features).expand(self._settings.n_actions, -1, -1))


class CQL(CalQL):
    """Cal-QL with the settings that make it CQL."""

    SETTINGS = CQLSettings
