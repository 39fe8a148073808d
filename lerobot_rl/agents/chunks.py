"""Policies that plan several actions at once, and play them in turn."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.contract import REAL_TIME, Proposal, must_replan
from lerobot_rl.agents.policy import NetworkPolicy

_FIRST_LEAD = 2  # steps


class QueuedPolicy(NetworkPolicy):
    """Plays a chunk of actions before planning again, unless an episode starts or an operator hands back.

    Where nothing says when episodes start, it plans at every step. The network's `plan` gives a `Proposal` of `play`
    actions.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self._queue: torch.Tensor | None = None  # [envs, play, ...]
        self._played = torch.zeros(0, dtype=torch.int64)

    def propose(self, steps: TensorDictBase) -> Proposal:
        return self.module.plan(steps, explore=False)

    def act(self, steps: TensorDictBase, explore: bool) -> torch.Tensor:
        stale = must_replan(steps)
        if stale is None or self.module.play == 1:
            return self.module.plan(steps, explore).actions[:, 0]
        if self._queue is None or len(self._queue) != len(steps):
            self._queue = self.module.plan(steps, explore).actions
            self._played = torch.zeros(len(steps), dtype=torch.int64)
        elif (spent := stale | (self._played == self._queue.shape[1])).any():
            self._queue = replaced(self._queue, spent, self.module.plan(steps[spent], explore).actions)
            self._played = self._played.where(~spent, 0)
        actions = self._queue[torch.arange(len(steps)), self._played]
        self._played = self._played + 1
        return actions


class OverlappingPolicy(QueuedPolicy):
    """On hardware, plans each chunk in a thread while the end of the last one plays.

    The network is told those last actions, so the new chunk continues them. It takes up to `longest_prefix` of them.

    With `play` equal to `chunk`, nothing is planned ahead. An episode's first plan, and the plan at each step of an
    intervention, are made in the control loop.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self._overlap = _Overlap()

    def act(self, steps: TensorDictBase, explore: bool) -> torch.Tensor:
        stale = must_replan(steps)
        if stale is None or steps.get(REAL_TIME, None) is None or not self.module.longest_prefix:
            return super().act(steps, explore)
        return self._overlap.act(self.module, steps, explore, bool(stale.any()))


class _Overlap:
    """The queue of one arm. Planning starts `lead` steps before it runs out, and a plan that is late adds a step."""

    def __init__(self) -> None:
        self.lead = _FIRST_LEAD
        self._queue = torch.zeros(1, 0)
        self._next: Future[Proposal] | None = None

    def __reduce__(self) -> Any:
        """A copy has no plan under way."""
        return _Overlap, ()

    def act(self, network: Any, steps: TensorDictBase, explore: bool, stale: bool) -> torch.Tensor:
        if self._next and not stale and not self._queue.shape[1]:
            if not self._next.done():
                self.lead += 1
            self._queue, self._next = self._next.result().actions, None
        if stale or not self._queue.shape[1]:
            self._queue, self._next = network.plan(steps, explore).actions, None
        if self._next is None and self._queue.shape[1] <= min(self.lead, network.longest_prefix):
            self._next = planner().submit(network.plan, steps.clone(), explore, self._queue)
        action, self._queue = self._queue[:, 0], self._queue[:, 1:]
        return action.clone()


def replaced(values: torch.Tensor, rows: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """A copy with `new` in these rows. A tensor that was made under `torch.inference_mode` cannot change in place."""
    values = values.clone()
    values[rows] = new
    return values


@functools.cache
def planner() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "lerobot_rl-planner")
