"""The network of `flow`: a velocity field that carries noise to a chunk of actions."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.contract import Proposal
from lerobot_rl.agents.networks.augmentation import UNCHANGED, Augmentation
from lerobot_rl.agents.networks.blocks import Normaliser
from lerobot_rl.agents.networks.encoder import Encoder, Projection
from lerobot_rl.agents.networks.precision import HiddenLinear, Linear
from lerobot_rl.agents.settings import FlowSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.episode import STATE

_OCTAVES = 4  # of the sines and cosines that tell the flow's time


class Motion(nn.Module):
    """The latest state, and how it differs from each earlier one, with each angle as its sine and cosine.

    Successive states are nearly equal, so their differences get a scale of their own.
    """

    angles: torch.Tensor

    def __init__(self, size: int, history: int, angles: Sequence[int]) -> None:
        super().__init__()
        self.size = history * (size + len(angles))
        self.normaliser = Normaliser([self.size])
        self.register_buffer("angles", torch.tensor(list(angles), dtype=torch.int64))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.normaliser(self.unscaled(states))

    def unscaled(self, states: torch.Tensor) -> torch.Tensor:
        """`[N, size]`, from `[N, history, D]` states."""
        angles = states.index_select(2, self.angles)
        states = torch.cat([states.index_copy(2, self.angles, angles.sin()), angles.cos()], 2)
        latest, earlier = states[:, -1:], states[:, :-1]
        return torch.cat([latest, latest - earlier], 1).flatten(1)


class Velocity(nn.Module):
    """A residual MLP, with one block for each of the `hidden` sizes."""

    frequencies: torch.Tensor

    def __init__(self, features: int, chunk: int, actions: int, hidden: Sequence[int]) -> None:
        super().__init__()
        width = hidden[0]
        self.context = nn.Sequential(HiddenLinear(features, width), nn.SiLU(), Linear(width, width))
        self.entry = Linear(chunk * (actions + 1) + 2 * _OCTAVES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), HiddenLinear(width, size), nn.SiLU(), Linear(size, width))
            for size in hidden
        )
        self.exit = nn.Sequential(nn.LayerNorm(width), Linear(width, chunk * actions))
        self.register_buffer("frequencies", math.pi / 2 * 2.0 ** torch.arange(_OCTAVES), persistent=False)

    def forward(
        self, context: torch.Tensor, chunks: torch.Tensor, known: torch.Tensor, times: torch.Tensor
    ) -> torch.Tensor:
        """Of `[N, chunk, A]` chunks at `[N]` times from 0 to 1. Where `[N, chunk]` `known` is set, they are clean."""
        phases = times[:, None] * self.frequencies
        hidden = context + self.entry(torch.cat([chunks.flatten(1), known.float(), phases.sin(), phases.cos()], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.exit(hidden).view_as(chunks)


class FlowNetwork(nn.Module):
    """Chunks are learned less their `origins`, and with each step of them normalised by itself."""

    def __init__(self, encoder: Encoder, spaces: Spaces, settings: FlowSettings) -> None:
        super().__init__()
        _check_suits(spaces, settings)
        self.perception, self.projection = encoder, Projection(encoder)
        self.settings, self._bounds = settings, spaces.bounds
        self.chunk = settings.chunk
        self.play = settings.played
        self.longest_prefix = min(self.play, settings.chunk - self.play)
        (self._action_size,) = spaces.action.shape
        size, self.motion = self.projection.size, None
        if STATE in spaces.observations:
            (state_size,) = spaces.observations[STATE].shape
            self.motion = Motion(state_size, settings.history, settings.angles)
            size += self.motion.size - settings.history * state_size
        self.velocity = Velocity(size, settings.chunk, self._action_size, settings.hidden)
        self.chunks = Normaliser([settings.chunk, self._action_size])
        self.actions = Normaliser([self._action_size])  # only to tell an env that takes other units

    def features(self, steps: TensorDictBase, *, acting: bool = False, vary: Augmentation = UNCHANGED) -> torch.Tensor:
        features = self.perception(steps, acting=acting, vary=vary)
        if self.motion:
            features[self.perception.keys.index(STATE)] = vary.vectors(self.motion(self.states(steps)), 1)
        return self.projection(features)

    def states(self, steps: TensorDictBase) -> torch.Tensor:
        """`[N, history, D]`."""
        states = steps[STATE].to(self.chunks.mean)
        return states.reshape(-1, self.settings.history, states.shape[-1])

    def origins(self, steps: TensorDictBase) -> torch.Tensor | float:
        """What a chunk's actions are measured from: with `relative`, the `[N, 1, A]` present positions."""
        return self.states(steps)[:, -1:, : self._action_size] if self.settings.relative else 0.0

    @torch.no_grad()
    def plan(self, steps: TensorDictBase, explore: bool, prefix: torch.Tensor | None = None) -> Proposal:
        """The next `play` actions or, given `[N, n, A]` actions that will be played first, those after them."""
        features, origins = self.features(steps, acting=True), self.origins(steps)
        context = self.velocity.context(features)
        chunks = features.new_zeros(len(features), *self.chunks.mean.shape)
        if explore:
            chunks.normal_()
        known = torch.zeros_like(chunks[..., 0], dtype=torch.bool)
        start = 0 if prefix is None else prefix.shape[1]
        if prefix is not None:
            padded = nn.functional.pad(prefix, [0, 0, 0, self.settings.chunk - start])
            chunks[:, :start], known[:, :start] = self.chunks(padded - origins)[:, :start], True
        for step in range(count := self.settings.flow_steps):
            velocity = self.velocity(context, chunks, known, features.new_full([len(features)], step / count))
            chunks[:, start:] += velocity[:, start:] / count
        actions = (self.chunks.inverse(chunks) + origins)[:, start : start + self.play]
        return Proposal(features, actions.clamp(*map(actions.new_tensor, self._bounds)) if self._bounds else actions)


def _check_suits(spaces: Spaces, settings: FlowSettings) -> None:
    action, state = spaces.action, spaces.observations.get(STATE)
    if action.dtype.kind != "f" or len(action.shape) != 1:
        raise ConfigError(f"'flow' acts with a vector of floats, not with {action}. 'bc' can make a choice.")
    entries = state.shape[0] if state else 0
    if any(angle >= entries for angle in settings.angles):
        raise ConfigError(f"angles is {list(settings.angles)}, but the state has {entries} entries, numbered from 0.")
    if not settings.relative:
        return
    (size,), units = action.shape, spaces.data_spec.units
    wanted = f"relative=true needs actions that are targets for the state's first {size} entries"
    if entries < size:
        raise ConfigError(f"{wanted}, but the state has {entries}.")
    for entry, (ours, theirs) in enumerate(
        zip(units.get("action", ()), units.get("observation.state", ()), strict=False)
    ):
        if ours != theirs:
            raise ConfigError(f"{wanted}, but entry {entry} is in {ours} in the action and in {theirs} in the state.")
