"""Planning a robot's next chunk in a thread, for a policy that may be slow, or far away."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch

from lerobot_rl.agents.chunks import planner
from lerobot_rl.agents.contract import Move

log = logging.getLogger(__name__)

_PATIENCE = 0.015  # seconds of a step that are spent waiting for a chunk, before the robot is held in its place


class PlanAhead:
    """The queue of one robot. The next chunk is asked for when half of the last one is left.

    A chunk starts at the step whose observation it was planned from. So when it arrives, as many of its actions are
    dropped as were played in the meantime. If the queue runs out first, the robot is held.

    Attributes:
        held_steps: How often that has happened. The wait for an episode's first chunk, or after an operator, is not
            counted.
    """

    def __init__(self) -> None:
        self.held_steps = 0
        self._queue = torch.zeros(1, 0, 0)
        self._length = 0  # of the last chunk
        self._pending: Future[torch.Tensor] | None = None
        self._played = 0  # since the pending chunk was asked for
        self._queue_is_void = True
        self._pending_is_void = False
        self._is_waiting = False
        self._failure: Exception | None = None

    def __reduce__(self) -> Any:
        """A copy has no plan under way."""
        return PlanAhead, ()

    def start_episode(self) -> None:
        if self._pending:
            self._pending.cancel()
        self._pending = None
        self._queue = self._queue[:, :0]
        self._queue_is_void = True
        self._is_waiting = False

    def hand_back(self) -> None:
        """An operator has moved the robot, so nothing that was planned until now is played."""
        self._queue_is_void = True
        self._pending_is_void = True
        self._is_waiting = True

    def act(self, plan: Callable[[], torch.Tensor], check: Callable[[], None], holding: torch.Tensor | None) -> Move:
        """`plan` gives a `[1, chunk, A]` chunk for this step, and `check` raises if no more will come.

        `holding` is the `[1, A]` action that keeps the robot still. Without one, the step waits for a late chunk.
        A failure is raised a step later, so that the last command that the robot gets is to keep still.
        """
        failure = self._failure
        self._failure = None
        if failure:
            raise failure
        try:
            check()
            return self._next_move(plan, holding)
        except Exception as error:
            self.start_episode()
            if holding is None:
                raise
            self._failure = error
            return Move(holding, holding, is_held=True)

    def _next_move(self, plan: Callable[[], torch.Tensor], holding: torch.Tensor | None) -> Move:
        self._receive(0)
        self._ask_if_due(plan)
        if holding is None:
            while not self._can_play():
                self._receive(None)
                self._ask_if_due(plan)
        elif not (self._can_play() or self._is_waiting):
            self._receive(_PATIENCE)
        if self._can_play():
            self._is_waiting = False
            action = self._pop()
            return Move(action, action)

        assert holding is not None
        self._is_waiting = True
        if not self._queue_is_void:
            self._note_late()
        # While an operator drives, a void plan is still the best word on what the policy would do in their place.
        proposed = self._pop() if self._queue.shape[1] else holding
        return Move(holding, proposed.to(holding), is_held=True)

    def _can_play(self) -> bool:
        return not self._queue_is_void and self._queue.shape[1] > 0

    def _ask_if_due(self, plan: Callable[[], torch.Tensor]) -> None:
        is_due = self._queue_is_void or self._queue.shape[1] <= self._length // 2
        if is_due and self._pending is None:
            self._pending = planner().submit(plan)
            self._pending_is_void = False
            self._played = 0

    def _receive(self, timeout: float | None) -> None:
        if self._pending is None or not wait([self._pending], timeout).done:
            return
        chunk = self._pending.result()
        self._pending = None
        self._length = chunk.shape[1]
        from_standstill = self._queue_is_void and not self._pending_is_void
        self._queue = chunk if from_standstill else chunk[:, self._played :]
        self._queue_is_void = self._pending_is_void

    def _pop(self) -> torch.Tensor:
        action = self._queue[:, 0].clone()
        self._queue = self._queue[:, 1:]
        self._played += 1
        return action

    def _note_late(self) -> None:
        if not self.held_steps:
            log.warning(
                "A chunk came late, so the robot was held. Each must be ready within %d steps, half its length: give "
                "the policy more n_action_steps, or a faster machine or link.",
                self._length // 2,
            )
        self.held_steps += 1
