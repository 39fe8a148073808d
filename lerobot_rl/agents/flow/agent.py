"""Imitation by flow matching (Lipman et al. 2022, arXiv:2210.02747).

It keeps the several ways of doing a thing, where regression would average them.
"""

from typing import Any

import torch
from tensordict import TensorDictBase

from lerobot_rl.agents.base import Agent, Metrics
from lerobot_rl.agents.bc import chunks_in, decayed
from lerobot_rl.agents.chunks import OverlappingPolicy
from lerobot_rl.agents.flow.network import FlowNetwork
from lerobot_rl.agents.network_agent import NetworkAgent, descend
from lerobot_rl.agents.networks.adam import Adam
from lerobot_rl.agents.networks.augmentation import Augmentation
from lerobot_rl.agents.settings import FlowSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.mix import Dataset, for_each_member
from lerobot_rl.spec.data_spec import DEGREES, DEGREES_OR_PERCENT, PERCENT, DataSpec, bare_names

_WARM_UP = 200  # updates
_WITH_PREFIX = 0.25  # the share of chunks whose first actions are given, as they are on an arm
_BATCHES_FOR_STATISTICS = 32
_BATCH_FOR_STATISTICS = 128


class Flow(NetworkAgent):
    """Regresses the velocity of the straight line from noise to a recorded chunk, at a random time along it."""

    SETTINGS = FlowSettings
    needs_rewards = False
    follows_schedule = ("decay_steps",)
    validation_share = 0.1
    _LOSSES = ("_loss",)

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = FlowSettings(**keywords)
        super().__init__(spaces, device, settings)
        self._settings = settings
        self._network = FlowNetwork(self._encoder, spaces, settings).to(device)
        self.policy = OverlappingPolicy(self._network)
        self._optimiser = Adam([self._network], settings.lr, (0.9, 0.99), settings.weight_decay)
        self._parts["optimiser"] = self._optimiser
        if settings.chunk > 1:
            self.sampling["action_chunk"] = settings.chunk

    @classmethod
    def defaults(cls, spaces: Spaces, schedule: Any) -> dict[str, Any]:
        defaults = {
            "agent.decay_steps": schedule.offline_steps,
            "agent.relative": _has_joint_goals(spaces.data_spec),
            "agent.draws": 1,
        }
        if spaces.cameras:  # a frame costs far more than a draw of noise, so take few frames and several draws of each
            defaults |= {"batch_size": 32, "agent.draws": 4}
        return defaults

    def normalise_by(self, dataset: Dataset) -> None:
        """Chunks and changes of state are not stored as such, so their statistics are those of a fixed sample."""
        super().normalise_by(dataset)
        network = self._network
        view = for_each_member(dataset, lambda member: self.view(member, seed=0))
        chunks = []
        motions = []
        for _ in range(_BATCHES_FOR_STATISTICS):
            batch = view.sample(_BATCH_FOR_STATISTICS)
            actions, _ = chunks_in(batch, self._settings.chunk, self.device)
            chunks.append(actions - network.origins(batch))
            if network.motion:
                motions.append(network.motion.unscaled(network.states(batch)))
        network.chunks.fit_to(torch.cat(chunks))
        if network.motion:
            network.motion.normaliser.fit_to(torch.cat(motions))

    def start_from(self, other: Agent) -> None:
        if isinstance(other, Flow):  # these change what the weights mean, and not how many there are
            for name in ("relative", "angles"):
                theirs = getattr(other._settings, name)
                if theirs != getattr(self._settings, name):
                    raise ConfigError(f"The agent in init_from has {name}={theirs}, so this one must have that too.")
        super().start_from(other)

    def loss_on(self, batch: TensorDictBase) -> torch.Tensor:
        network = self._network
        settings = self._settings
        features = network.features(batch, vary=Augmentation(settings.recolour, settings.state_noise))
        actions, mask = chunks_in(batch, settings.chunk, self.device)
        chunks = network.chunks(actions - network.origins(batch))
        # A camera costs far more than the velocity field, so each frame's features serve several draws of noise.
        parts = network.velocity.context(features), chunks, mask
        return self._loss(*(part.repeat_interleave(settings.draws or 1, 0) for part in parts))

    def _update(self, batch: TensorDictBase) -> Metrics:
        settings = self._settings
        loss = self.loss_on(batch)
        warm_up = min((self._updates + 1) / _WARM_UP, 1)
        self._optimiser.param_groups[0]["lr"] = warm_up * decayed(settings.lr, self._updates, settings.decay_steps)
        descend(self._optimiser, loss)
        return {"loss": loss}

    def _loss(self, context: torch.Tensor, chunks: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The conditional flow matching loss. A chunk's known prefix stays free of noise, and has no loss."""
        network = self._network
        t, prefix_draws, length_draws = torch.rand(3, len(chunks), device=self.device)
        prefix_lengths = (length_draws * network.longest_prefix).ceil().where(prefix_draws < _WITH_PREFIX, 0)
        known = torch.arange(chunks.shape[1], device=self.device) < prefix_lengths[:, None]
        noise = torch.randn_like(chunks)
        x_t = torch.lerp(noise, chunks, t[:, None, None])
        x_t = chunks.where(known[..., None], x_t)
        target_velocity = chunks - noise
        velocity = network.velocity(context, x_t, known, t)
        errors = (velocity - target_velocity).square().mean(-1)
        counted = mask & ~known
        return (errors * counted).sum() / counted.sum().clamp_min(1)

    def _fit_actions(self, statistics: TensorDictBase) -> None:
        self._network.actions.fit(statistics["mean"], statistics["std"])


def _has_joint_goals(spec: DataSpec) -> bool:
    """Whether the actions are goals for the state's first entries, in one of LeRobot's units."""
    names = bare_names(spec.names.get("action", []))
    units = spec.units.get("action", [])
    state_names = bare_names(spec.names.get("observation.state", []))
    state_units = spec.units.get("observation.state", [])
    alike = names == state_names[: len(names)] and units == state_units[: len(units)]
    return alike and bool(names and {DEGREES, PERCENT, DEGREES_OR_PERCENT} & set(units))
