"""RL fine-tuning of a base policy, by a bounded correction of its actions.

It is residual policy learning (Silver et al. 2018, arXiv:1812.06298) with TD3 (Fujimoto et al. 2018, arXiv:1802.09477).
"""

import math
from typing import Any, Unpack

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Agent, Metrics
from lerobot_rl.agents.bases import ActingBase, is_retrainable, make_base
from lerobot_rl.agents.crop_resize import resized_view
from lerobot_rl.agents.fine_tuner import FineTuner
from lerobot_rl.agents.make import build_agent
from lerobot_rl.agents.network_agent import adam, descend
from lerobot_rl.agents.networks.blocks import ActionScale, Target
from lerobot_rl.agents.networks.ensemble import Ensemble
from lerobot_rl.agents.residual.columns import BasePolicyColumns, BasePolicySteps
from lerobot_rl.agents.residual.policy import ResidualPolicy
from lerobot_rl.agents.residual.settings import ResidualSettings
from lerobot_rl.agents.residual.stored import StoredColumns, StoredResidualPolicy
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.values import DEMONSTRATION, Transitions, report_errors
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.replay.sampling.offsets import ACTION_CHUNK
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.spec.episode import ACTION, INTERVENTION

_CORRECTIONS_AN_EPISODE = 50  # at most, in a demonstration of the mean length
_BOUND_IN_CHANGES = 3  # times the root mean square of how far the demonstrations' action moves in one hold
_LARGEST_TURN = math.radians(5)  # by which a joint's target is corrected, unless `bound` says otherwise
_WIDE = 0.5  # of an action's deviation in the demonstrations: the least bound that counts as wide
_FEATURE_NOISE_WITH_CAMERAS = 0.2
_SAMPLED_ACTIONS = 4096
_SAMPLED_FEATURES = 256


class ValueRange(nn.Module):
    """What a value can be, judging by the rewards so far. Clipping to that keeps a critic's errors from growing.

    While every reward has been a positive one that ended its episode, no value is above the largest of them.
    """

    lowest: torch.Tensor
    highest: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("lowest", torch.zeros(()))
        self.register_buffer("highest", torch.zeros(()))

    def widen(self, transitions: Transitions) -> None:
        unlimited = torch.finfo(torch.float32).max  # and not infinity, which would be taken for divergence
        may_add_up = (transitions.reward > 0) & (transitions.discount > 0)
        self.highest = torch.where(may_add_up, unlimited, transitions.reward).max().maximum(self.highest)
        self.lowest = torch.where((transitions.reward < 0).any(), -unlimited, self.lowest)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values.clamp(self.lowest, self.highest)


class Residual(FineTuner):
    """The critics score a correction that is held for `hold` steps, so a long episode is as few decisions as a short.

    The actor is regularised toward no correction at all and, during an intervention, toward the operator's.
    """

    SETTINGS = ResidualSettings
    policy: ResidualPolicy | StoredResidualPolicy

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        super().__init__(spaces, device)
        settings = ResidualSettings(**keywords)
        self._settings = settings
        _check_fits(settings, spaces)
        base = make_base(settings.base, spaces, device)
        if isinstance(base, ActingBase):
            self.policy = StoredResidualPolicy(base, spaces, settings).to(device)
        else:
            self.policy = ResidualPolicy(base, spaces, settings).to(device)
        corrector = self.policy.corrector
        inputs = self.policy.base.feature_size + 2 * corrector.size
        self.critics = Ensemble(settings.critics, inputs, settings.hidden, 1, layer_norm=True).to(device)
        self._target = Target(self.critics, settings.tau)
        self.targets = self._target.network
        self.value_range = ValueRange().to(device)
        self.critic_optimiser = adam(settings.lr, self.critics)
        self.actor_optimiser = adam(settings.actor_lr, corrector)
        self.online_updates = 0
        self.is_wide: torch.Tensor | None = None  # for each action; see `_q`
        self._action_scale = ActionScale(spaces).to(device)
        self._columns: BasePolicyColumns | None = None
        self._retrained_columns: BasePolicyColumns | None = None

    @classmethod
    def defaults(cls, spaces: Spaces, schedule: Any) -> dict[str, Any]:
        return {"batch_size": 128}

    @property
    def rounds(self) -> ResidualSettings:
        return self._settings

    @property
    def is_warm(self) -> bool:
        return self.online_updates > self._settings.actor_after

    @property
    def can_retrain(self) -> bool:
        return bool(self._settings.retrain_steps) and is_retrainable(self._settings.base)

    def base_to_retrain(self, noise_scale: float) -> Agent:
        settings = dict(self._settings.base)
        settings["decay_steps"] = self._settings.retrain_steps
        settings["state_noise"] = noise_scale * settings.get("state_noise", 0.0)
        agent = build_agent(settings.pop("name"), self.spaces, self.device, settings)
        agent.policy.load_state_dict(self.policy.base.policy.state_dict())
        agent.leaves_out = self.leaves_out
        return agent

    def take_base(self, retrained: Agent) -> None:
        """It has learned what the corrections did, so they start from zero again. The critics are kept."""
        if self._retrained_columns:  # unlike those of the first base, no other run can be reading them
            self._retrained_columns.delete()
        self.start_from(retrained)
        self.policy.corrector.clear()
        self._retrained_columns = self._base_columns()

    def start_from(self, other: Agent) -> None:
        self.policy.base.take_weights(other)
        self._columns = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_wide = None  # unless the state has it, since the critics were trained with that
        super().load_state_dict(state)
        self.policy.corrector.follow(self._settings)  # which differ if a residual is trained further
        self._columns = None

    def normalise_by(self, dataset: Dataset) -> None:
        """Also takes `hold` and `bound` from the demonstrations, unless they were given."""
        corrector = self.policy.corrector
        base = self.policy.base
        if self._settings.hold is None:
            corrector.hold.fill_(math.ceil(len(dataset) / dataset.num_episodes / _CORRECTIONS_AN_EPISODE))
        if self._settings.bound is None:
            bound = _BOUND_IN_CHANGES * _typical_change(dataset, self.spaces, int(corrector.hold))
            bound = bound.minimum(_joint_bounds(self.spaces)).to(self.device)
            corrector.bound.copy_(bound.minimum((corrector.high - corrector.low) / 2))
        steps = dataset.view(**(self._policy_needs(dataset) | SampleOptions(seed=0))).sample(_SAMPLED_FEATURES)
        features = torch.cat([base.features(part).cpu() for part in steps.split(32)])
        actions = steps[ACTION].cpu().float()
        # Many features hardly vary in a few demonstrations, and would explode on the first new scene.
        spread = features.std(0) + features.std(0).mean().clamp_max(1) / 4
        corrector.normaliser.fit(torch.cat([features, actions], 1).mean(0), torch.cat([spread, actions.std(0)]))
        self.is_wide = corrector.bound >= _WIDE * actions.std(0).to(self.device)
        self._columns = None

    def chosen_settings(self) -> dict[str, Any]:
        corrector = self.policy.corrector
        return {"bound": corrector.bound.tolist(), "hold": int(corrector.hold)}

    def view(self, replay: ExperienceReplay, **options: Unpack[SampleOptions]) -> ExperienceReplay:
        """A view of a buffer whose batches carry what the base sees and proposes, in place of the observations."""
        if not self.policy.corrector.bound.any():
            raise ConfigError(
                "'residual' takes the size of its corrections from demonstrations whose actions vary. Give it the "
                "clone's, as dataset.path=DATA, or set agent.bound= in the actions' own units."
            )
        if options.get("hindsight"):
            raise ConfigError("'residual' keeps what its clone saw at each step, so hindsight cannot change the goal.")
        if replay.sampling.get("n_step", 1) > 1:
            raise ConfigError("'residual' counts its returns in corrections. Give n_step to it, and not to the buffer.")
        hold = int(self.policy.corrector.hold)
        returns = SampleOptions(n_step=self._settings.n_step * hold, gamma=self._step_discount())
        options = self._with_features_for(self._base_columns().observed, replay, returns | self.sampling | options)
        view = resized_view(self.spaces, self.steps_to_learn(replay)).view(**options)
        self._base_columns().serve(view)
        return view

    def update(self, batch: TensorDictBase) -> Metrics:
        return self.update_with_caution(batch, 1.0)

    def update_with_caution(self, batch: TensorDictBase, caution: float) -> Metrics:
        settings = self._settings
        corrector = self.policy.corrector
        steps = self._base_columns().read(batch, self.device)
        corrector.follow_statistics(steps.states)
        steps = steps._replace(states=corrector.jittered(steps.states, self._feature_noise()))
        transitions = Transitions.of(batch, self._action_scale, self._step_discount())
        self.value_range.widen(transitions)

        critic_loss, q, target_q = self._critic_loss(steps, transitions)
        report_errors(batch, q - target_q)
        descend(self.critic_optimiser, critic_loss)
        self._target.follow()
        metrics = {"critic_loss": critic_loss, "value": q.mean()}

        is_offline = DEMONSTRATION in batch.keys(True) and "member" not in batch
        if not is_offline:  # demonstrations alone do not show what another action would have led to
            self.online_updates += 1
        if caution < math.inf and self.is_warm and self.online_updates % settings.actor_every == 0:
            intervened = batch[INTERVENTION].reshape(-1, 1).to(self.device)
            corrections = corrector(steps.states)
            regularisation = caution * self._regularisation()
            actor_loss = self._actor_loss(steps, corrections, intervened, transitions, regularisation)
            descend(self.actor_optimiser, actor_loss)
            metrics |= {"actor_loss": actor_loss, "correction": corrections.abs().mean()}
        return {name: value.detach() for name, value in metrics.items()}

    @torch.no_grad()
    def q(self, batch: TensorDictBase) -> torch.Tensor:
        steps = self._base_columns().read(batch, self.device)
        q = self._q(self.critics, steps.states, self.policy.corrector.in_bounds(steps.differences))
        return q.mean(0).reshape(*batch.shape, 1)

    @torch.no_grad()
    def value(self, batch: TensorDictBase) -> torch.Tensor:
        corrector = self.policy.corrector
        states = self._base_columns().read(batch, self.device).states
        q = self._q(self.critics, states, corrector.effective(states, corrector(states)))
        return q.mean(0).reshape(*batch.shape, 1)

    def compile(self) -> None:
        for name in ("_critic_loss", "_actor_loss"):
            setattr(self, name, torch.compile(getattr(self, name)))

    def _critic_loss(
        self, steps: BasePolicySteps, transitions: Transitions
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Clipped double Q-learning, with target policy smoothing."""
        corrector = self.policy.corrector
        with torch.no_grad():
            smoothed = corrector(steps.next_states, self._settings.noise / 2)
            next_correction = corrector.effective(steps.next_states, smoothed)
            next_q = self._q(self.targets, steps.next_states, next_correction).amin(0)
            next_q = self.value_range(next_q)
            # An operator who rescues every episode would hide the mistakes that called for it.
            rescued = steps.until_intervention <= self._settings.n_step * corrector.hold
            credit = torch.where(rescued, 1 - self._settings.takeover_cost, 1)
            target_q = credit * (transitions.reward + transitions.discount * next_q)
        q = self._q(self.critics, steps.states, corrector.in_bounds(steps.differences))
        return transitions.mean((q - target_q).square()), q, target_q

    def _actor_loss(
        self,
        steps: BasePolicySteps,
        corrections: torch.Tensor,
        intervened: torch.Tensor,
        transitions: Transitions,
        regularisation: torch.Tensor,
    ) -> torch.Tensor:
        corrector = self.policy.corrector
        q = self._q(self.critics, steps.states, corrector.effective(steps.states, corrections)).mean(0)
        operator_corrections = corrector.in_bounds(steps.differences).clamp(-1, 1)
        bc_loss = self._settings.imitation * (corrections - operator_corrections).square()
        size_penalty = regularisation * corrections.square()
        penalty = torch.where(intervened, bc_loss, size_penalty).sum(1, keepdim=True)
        return transitions.mean(penalty - q)

    def _regularisation(self) -> torch.Tensor:
        """Early on, the critics are wrong about untried actions, and an actor that follows them loses the task.

        The best correction is inversely proportional to this weight, which so lets it grow at a steady rate.
        """
        settings = self._settings
        since_warm_up = self.online_updates - settings.actor_after
        return torch.tensor(settings.pull * max(settings.ease_in / since_warm_up, 1))

    def _q(self, critics: Ensemble, states: torch.Tensor, corrections: torch.Tensor) -> torch.Tensor:
        """`[members, N, 1]`.

        An action whose bound is wide is scored whole, so that what the critics learn of it holds whatever the base
        proposed. A narrow correction, as of a joint's target, would be lost in that sum, and is given beside it.
        """
        corrector = self.policy.corrector
        features, proposed = corrector.normaliser(states).tensor_split([-corrector.size], 1)
        if self.is_wide is not None:
            whole = proposed + corrections * (corrector.bound / corrector.normaliser.std[-corrector.size :])
            corrections = whole.where(self.is_wide, corrections)
            proposed = proposed * ~self.is_wide
        return critics(torch.cat([features, proposed, corrections], 1))

    def _feature_noise(self) -> float:
        """It keeps the critics from telling scenes apart by their look, but would blur a precise state."""
        if self._settings.feature_noise is not None:
            return self._settings.feature_noise
        return _FEATURE_NOISE_WITH_CAMERAS if self.spaces.cameras else 0.0

    def _step_discount(self) -> float:
        return math.pow(self._settings.discount, 1 / self._base_columns().hold)

    def _base_columns(self) -> BasePolicyColumns:
        """Made when they are first needed, since naming them reads all the base's weights."""
        kind = StoredColumns if isinstance(self.policy, StoredResidualPolicy) else BasePolicyColumns
        self._columns = self._columns or kind(self.policy)
        return self._columns


def _check_fits(settings: ResidualSettings, spaces: Spaces) -> None:
    if settings.base is None:
        raise ConfigError("'residual' improves a clone. Name the run that trained it, as init_from=RUN.")
    if spaces.action.dtype.kind != "f" or len(spaces.action.shape) != 1:
        raise ConfigError(f"'residual' corrects a vector of floats, not {spaces.action}.")
    count = torch.tensor(settings.bound or 0.0).numel()
    if count not in (1, spaces.action.shape[0]):
        raise ConfigError(f"bound has {count} numbers, but there are {spaces.action.shape[0]} actions.")


def _joint_bounds(spaces: Spaces) -> torch.Tensor:
    """`_LARGEST_TURN` in each action's unit, and infinite for an action that is not known to be a joint's target."""
    scales = spaces.data_spec.radians_per_unit("action")
    if scales is None or len(scales) != spaces.action.shape[0]:
        return torch.tensor(math.inf)
    return torch.tensor(_LARGEST_TURN / scales, dtype=torch.float32).nan_to_num(math.inf, math.inf)


def _typical_change(dataset: Dataset, spaces: Spaces, steps: int) -> torch.Tensor:
    """The root mean square of how far each action moves in so many steps."""
    unneeded = None if dataset.has_transforms else list(spaces.observations)
    view = dataset.view(seed=0, action_chunk=steps + 1, exclude=unneeded)
    chunks = view.sample(_SAMPLED_ACTIONS)[ACTION_CHUNK].float()
    return (chunks[:, -1] - chunks[:, 0]).square().mean(0).sqrt()
