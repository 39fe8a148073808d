"""What the learner samples from."""

from typing import Any

import torch
from tensordict import TensorDictBase

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.values import DEMONSTRATION
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Mix


class Batches:
    """Online, `prior_share` of a batch is demonstrations: the prior data and the takeovers, each step equally likely.

    The takeovers are a view of `replay`, so their frames are stored once.
    """

    def __init__(
        self,
        agent: Agent,
        prior: ExperienceReplay | None,
        replay: ExperienceReplay | None,
        batch_size: int,
        prior_share: float,
    ) -> None:
        buffers = {} if prior is None else {"prior": prior}
        if replay is not None:
            buffers |= {"takeovers": replay.view("intervention"), "replay": replay}
        self._views = {name: agent.view(buffer, batch_size=batch_size) for name, buffer in buffers.items()}
        self._mix = None if replay is None else Mix(list(self._views.values()), batch_size=batch_size)
        self._prior_share = prior_share
        self._online: ExperienceReplay | Mix
        self._sampled: ExperienceReplay | Mix

    def follow(self) -> None:
        """Catch up with the replay buffer. It must be called after each write, and before the first online batch."""
        if self._mix is not None:
            *shown, _ = map(len, self._mix.members)
            self._online = self._mix if sum(shown) else self._views["replay"]
            if sum(shown):
                self._mix.shares = [*(self._prior_share * size / sum(shown) for size in shown), 1 - self._prior_share]

    def sample(self, online: bool) -> TensorDictBase:
        self._sampled = self._online if online else self._views["prior"]
        batch = self._sampled.sample()
        if not online:
            batch.set(DEMONSTRATION, torch.ones(batch.shape, dtype=torch.bool))
        elif self._sampled is self._mix:
            batch.set(DEMONSTRATION, batch["member"] < len(self._views) - 1)
        return batch

    def update_priorities(self, batch: TensorDictBase) -> None:
        """Of the last batch, from its `td_error`."""
        self._sampled.update_tensordict_priority(batch)

    def state_dict(self) -> dict[str, Any]:
        return {"prior": self._views["prior"].state_dict()} if self._mix is None else {"mix": self._mix.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An offline run's state also fits a run that goes on online."""
        if "prior" in state:
            self._views["prior"].load_state_dict(state["prior"])
        elif self._mix is None:
            raise KeyError("online_steps")
        else:
            self._mix.load_state_dict(state["mix"])
