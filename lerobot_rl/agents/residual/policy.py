"""A base policy, and a small network that corrects its actions."""

import math

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from lerobot_rl.agents.bases import Base
from lerobot_rl.agents.chunks import replaced
from lerobot_rl.agents.contract import is_same_in_batches, must_replan
from lerobot_rl.agents.networks.blocks import Normaliser, mlp
from lerobot_rl.agents.policy import is_exploring
from lerobot_rl.agents.residual.settings import ResidualSettings
from lerobot_rl.agents.spaces import Spaces

_FOLLOWING = 0.005  # of the way to a batch's statistics, in each update
_LEAST_VARIANCE = 1e-3  # and less for an action in small units


class Corrector(nn.Module):
    """From the base's features and its action to a correction, which is zero until the network has learned.

    A *state* is `[N, features + actions]`: what the base sees at a step, and then the action that it plays there.
    A *correction* is `[N, actions]`, in units of `bound`.

    Attributes:
        bound: The largest correction of each action, in the env's units.
        hold: The steps for which one correction is kept.
    """

    bound: torch.Tensor
    hold: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor

    def __init__(self, spaces: Spaces, features: int, settings: ResidualSettings) -> None:
        super().__init__()
        (self.size,) = spaces.action.shape
        self.normaliser = Normaliser([features + self.size])
        self.network = mlp(features + self.size, settings.hidden, self.size, layer_norm=True)
        self.clear()
        low, high = spaces.bounds or ([-math.inf] * self.size, [math.inf] * self.size)
        self.register_buffer("low", torch.tensor(low, dtype=torch.float32), persistent=False)
        self.register_buffer("high", torch.tensor(high, dtype=torch.float32), persistent=False)
        self.register_buffer("bound", torch.zeros(self.size))
        self.register_buffer("hold", torch.tensor(1))
        self.follow(settings)

    def clear(self) -> None:
        """Make every correction zero."""
        for weight in self.network[-1].parameters():
            nn.init.zeros_(weight)

    def follow_statistics(self, states: torch.Tensor) -> None:
        """Move the normalisation toward a batch's, unless that would change a correction that has been learned.

        A feature that hardly varies in a few demonstrations, such as an object's tilt, can be thousands of their
        deviations away once the policy errs, and would drown all others.
        """
        normaliser = self.normaliser
        is_zero = ~next(self.network[-1].parameters()).any()
        least = torch.full_like(normaliser.std, _LEAST_VARIANCE)
        of_actions = (self.bound / 8).square().clamp_max(_LEAST_VARIANCE)
        least[-self.size :] = of_actions.where(self.bound > 0, _LEAST_VARIANCE)
        variance = (states - normaliser.mean).square().mean(0).maximum(least)
        std = torch.lerp(normaliser.std.square(), variance, _FOLLOWING).sqrt()
        normaliser.std.copy_(std.where(is_zero, normaliser.std))
        normaliser.mean.lerp_(states.mean(0), _FOLLOWING * is_zero)

    def follow(self, settings: ResidualSettings) -> None:
        """Take `bound` and `hold` from the settings, where they are given."""
        for buffer, given in ((self.bound, settings.bound), (self.hold, settings.hold)):
            if given is not None:
                buffer.copy_(torch.tensor(given))

    def forward(self, states: torch.Tensor, noise: float = 0.0) -> torch.Tensor:
        corrections = self.network(self.normaliser(states)).tanh()
        return (corrections + noise * torch.randn_like(corrections)).clamp(-1, 1) if noise else corrections

    def jittered(self, states: torch.Tensor, noise: float) -> torch.Tensor:
        """With noise on the features, so that a network cannot tell episodes apart by their exact values."""
        if not noise:
            return states
        offsets = noise * self.normaliser.std * torch.randn_like(states)
        offsets[:, -self.size :] = 0
        return states + offsets

    def corrected(self, proposed: torch.Tensor, corrections: torch.Tensor) -> torch.Tensor:
        """A correction takes no action out of the env's bounds, and leaves one that the base put outside them."""
        return (proposed + self.bound * corrections).clamp(proposed.minimum(self.low), proposed.maximum(self.high))

    def effective(self, states: torch.Tensor, corrections: torch.Tensor) -> torch.Tensor:
        """What the env's bounds leave of these corrections."""
        proposed = states[:, -self.size :]
        return self.in_bounds(self.clipped(proposed + self.bound * corrections) - self.clipped(proposed))

    def clipped(self, actions: torch.Tensor) -> torch.Tensor:
        return actions.clamp(self.low, self.high)

    def in_bounds(self, differences: torch.Tensor) -> torch.Tensor:
        """Differences between actions, in units of `bound`. They are zero for an action that is never corrected."""
        return differences * torch.where(self.bound > 0, 1 / self.bound, 0)


class ResidualPolicy(TensorDictModuleBase):
    """Plays the base's chunks as the base would, and adds a correction that it chooses anew every `hold` steps.

    Both start afresh with an episode, and when an operator hands back. The base runs only when either is renewed.
    """

    def __init__(self, base: Base, spaces: Spaces, settings: ResidualSettings) -> None:
        super().__init__()
        self.in_keys, self.out_keys = list(spaces.observations), ["action"]
        self.base = base
        self.corrector = Corrector(spaces, base.feature_size, settings)
        self.observation_history, self.known_tasks = base.observation_history, base.known_tasks
        self.is_same_in_batches = is_same_in_batches(base.policy)
        self._noise = settings.noise
        self._ages = torch.zeros(0, dtype=torch.int64)  # for each env, the steps since it started afresh
        self._chunks = self._corrections = torch.zeros(0)

    @torch.no_grad()
    def forward(self, step: TensorDictBase) -> TensorDictBase:
        actions = self._act(step.reshape(-1), self._noise if is_exploring(self) else 0.0)
        return step.set("action", actions.reshape(*step.shape, -1).to(step[self.in_keys[0]].device))

    def _act(self, steps: TensorDictBase, noise: float) -> torch.Tensor:
        corrector, afresh = self.corrector, must_replan(steps)
        if afresh is None:  # these steps are no part of the episodes under way, which are left as they are
            features, chunks = self.base.propose(steps)
            return corrector.corrected(chunks[:, 0], corrector(torch.cat([features, chunks[:, 0]], 1), noise))
        if len(self._ages) != len(steps):
            self._ages = torch.zeros(len(steps), dtype=torch.int64)
            self._chunks = corrector.bound.new_zeros(len(steps), self.base.chunk, corrector.size)
            self._corrections = corrector.bound.new_zeros(len(steps), corrector.size)
        self._ages = self._ages.where(~afresh, 0)
        places = self._ages % self.base.chunk
        plans, corrects = places == 0, self._ages % int(corrector.hold) == 0
        if plans.any() or corrects.any():
            features, chunks = self.base.propose(steps)
            self._chunks = replaced(self._chunks, plans, chunks[plans])
        proposed = self._chunks[torch.arange(len(steps)), places]
        if corrects.any():
            corrections = corrector(torch.cat([features, proposed], 1), noise)
            self._corrections = replaced(self._corrections, corrects, corrections[corrects])
        self._ages = self._ages + 1
        return corrector.corrected(proposed, self._corrections)
