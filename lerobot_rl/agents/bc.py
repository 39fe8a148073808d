"""Behaviour cloning, with optional action chunks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn

from lerobot_rl.agents.networks import Encoder, Normaliser, mlp
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.episode import ACTION
from lerobot_rl.errors import ConfigError, SchemaError, check_count
from lerobot_rl.replay.gather import ACTION_CHUNK, ACTION_IS_PAD, MASK
from lerobot_rl.replay.options import SampleOptions
from lerobot_rl.replay.transforms import RandomShift


class ChunkNetwork(nn.Module):
    """From observations to the next `chunk` actions: normalised if continuous, as logits if discrete."""

    def __init__(self, spaces: Spaces, hidden: Sequence[int], chunk: int) -> None:
        super().__init__()
        self.spaces = spaces
        self.shape = chunk, spaces.choices or spaces.schema[ACTION].shape[0]
        self.encoder = Encoder(spaces.observations)
        self.head = mlp(self.encoder.size, hidden, math.prod(self.shape))
        self.actions = Normaliser(self.shape[1:])

    def forward(self, step: TensorDictBase) -> torch.Tensor:
        return self.head(self.encoder(step)).unflatten(-1, self.shape)

    def plan(self, step: TensorDictBase) -> torch.Tensor:
        """`[*step.shape, chunk, ...]` actions that the env accepts."""
        if self.spaces.choices:
            return self(step).argmax(-1)
        actions = self.actions.inverse(self(step))
        return actions.clamp(*map(actions.new_tensor, self.spaces.bounds)) if self.spaces.bounds else actions


class QueuedPolicy(TensorDictModule):
    """Plays a chunk of actions before planning again. An env's queue is cleared when its `step_count` is 0.

    Without a `step_count` nothing says when an episode starts, so it plans at every step.
    """

    def __init__(self, network: ChunkNetwork) -> None:
        super().__init__(network, in_keys=network.encoder.keys, out_keys=["action"])
        self._queue: torch.Tensor | None = None  # [envs, chunk, ...]
        self._played = torch.zeros(0, dtype=torch.int64)

    def forward(self, step: TensorDictBase) -> TensorDictBase:
        steps, count = step.reshape(-1), step.get("step_count", None)
        if count is None or self.module.shape[0] == 1:
            actions = self.module.plan(steps)[:, 0]
        else:
            actions = self._next_in_queue(steps, count.reshape(-1).cpu() == 0)
        return step.set("action", actions.reshape(step.shape + actions.shape[1:]).to(step[self.in_keys[0]].device))

    def _next_in_queue(self, steps: TensorDictBase, starting: torch.Tensor) -> torch.Tensor:
        if self._queue is None or len(self._queue) != len(steps):
            self._queue, self._played = self.module.plan(steps).detach(), torch.zeros(len(steps), dtype=torch.int64)
        elif (spent := starting | (self._played == self._queue.shape[1])).any():
            self._queue[spent], self._played[spent] = self.module.plan(steps[spent]).detach(), 0
        actions = self._queue[torch.arange(len(steps)), self._played]
        self._played += 1
        return actions


class BehaviourCloning:
    """Regresses the recorded actions (or classifies them, if discrete).

    The learning rate falls to zero along a cosine over `decay_steps` updates, if given. Images are shifted by up to
    `shift` pixels when batches are sampled with `sampling`.
    """

    needs_rewards = False

    def __init__(
        self,
        spaces: Spaces,
        device: torch.device,
        *,
        hidden: Sequence[int] = (256, 256),
        chunk: int = 1,
        lr: float = 1e-3,
        decay_steps: int | None = None,
        shift: int = 4,
    ) -> None:
        check_count("chunk", chunk)
        if not isinstance(lr, int | float) or not 0 < lr < math.inf:
            raise ConfigError(f"lr must be a number above 0, not {lr!r}.")
        if not isinstance(hidden, Sequence):
            raise ConfigError(f"hidden must be a list of layer sizes, not {hidden!r}.")
        self.spaces = spaces
        self.device = device
        self._network = ChunkNetwork(spaces, [check_count("hidden", size) for size in hidden], chunk).to(device)
        self.policy = QueuedPolicy(self._network)
        self._optimiser = torch.optim.Adam(self._network.parameters(), lr, fused=True)
        self._lr, self._decay_steps, self._updates = lr, decay_steps and check_count("decay_steps", decay_steps), 0
        self.sampling = SampleOptions(action_chunk=chunk) if chunk > 1 else SampleOptions()
        if shift and any(field.is_image for field in spaces.observations.values()):
            self.sampling["transform"] = RandomShift(shift)

    def normalise_by(self, statistics: TensorDictBase) -> None:
        self._network.encoder.fit(statistics)
        if not self.spaces.choices and "action" in statistics:
            self._network.actions.fit(statistics["action"])

    def update(self, batch: TensorDictBase) -> dict[str, torch.Tensor]:
        targets, real = (value.to(self.device) for value in self._targets(batch))
        predicted = self._network(batch)
        if self.spaces.choices:
            errors = -predicted.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
        else:
            errors = (predicted - self._network.actions(targets)).square().mean(-1)
        loss = (errors * real).sum() / real.sum()

        progress = min(self._updates / self._decay_steps, 1) if self._decay_steps else 0
        self._optimiser.param_groups[0]["lr"] = self._lr * (1 + math.cos(math.pi * progress)) / 2
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        self._updates += 1
        return {"loss": loss.detach()}

    def state_dict(self) -> dict[str, Any]:
        return {"policy": self.policy.state_dict(), "optimiser": self._optimiser.state_dict(), "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        self._optimiser.load_state_dict(state["optimiser"])
        self._updates = state["updates"]

    def _targets(self, batch: TensorDictBase) -> tuple[torch.Tensor, torch.Tensor]:
        """`[*batch.shape, chunk, ...]` actions, and which of them are not padding."""
        chunk = self._network.shape[0]
        real = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool)).reshape(*batch.shape, 1)
        if chunk == 1:
            return batch[ACTION].unsqueeze(batch.ndim), real
        padding = batch.get(ACTION_IS_PAD, None)
        if padding is None or padding.shape[-1] != chunk:
            raise SchemaError(f"This agent needs chunks of {chunk} actions: sample from replay.view(**agent.sampling).")
        return batch[ACTION_CHUNK], real.to(padding.device) & ~padding
