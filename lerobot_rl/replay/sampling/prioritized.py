"""Prioritized replay of steps or windows, without TorchRL's C++ extension."""

import math
from typing import Any

import numpy as np
import torch

from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.replay.sampling.samplers import Draw, StepSampler
from lerobot_rl.replay.sampling.sum_tree import SumTree


class PrioritizedSampler(StepSampler):
    """Draws a step, or with `length` the window that starts at it, in proportion to `(priority + eps) ** alpha`.

    New steps get the highest priority seen so far. Batches carry the importance weight `(P / min P) ** -beta` as
    `priority_weight`, which TorchRL's losses apply. `beta` may be changed at any time.
    """

    _heaviest: float

    def __init__(
        self,
        alpha: float = 0.6,
        beta: float = 0.4,
        *,
        length: int | None = None,
        pad: bool = False,
        burn_in: int = 0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(length, pad, burn_in)
        if not (0 <= alpha < math.inf and 0 <= beta < math.inf and 0 < eps < math.inf):
            raise ConfigError(f"alpha and beta must be at least 0 and eps above it, not {alpha}, {beta} and {eps}.")
        self._alpha = alpha
        self._eps = eps
        self.beta = beta

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """Set the priorities of steps by their numbers. Steps that have since been evicted are ignored."""
        steps, priorities = _to_array(index, np.int64), _to_array(priority, np.float64)
        if len(priorities) != len(steps):
            if len(priorities) != 1:
                raise SchemaError(f"Got {len(priorities)} priorities for {len(steps)} steps.")
            priorities = priorities.repeat(len(steps))
        if not ((priorities >= 0) & (priorities < math.inf)).all():
            raise SchemaError("Priorities must be finite and not negative.")
        folder = self._starts.folder
        with folder.lock:
            folder.refresh()
            self._catch_up()
            weights, slots = (priorities + self._eps) ** self._alpha, steps % folder.capacity
            live = (steps >= self._start) & (steps < self._stop)
            if self._has_gaps:  # a step that starts no window, or is outside a view, stays at zero
                live &= self._tree.weights.take(slots, mode="clip") > 0
            if not live.all():
                slots, weights = slots[live], weights[live]
            if len(slots):
                self._tree.set(slots, weights)
                self._heaviest = max(self._heaviest, float(weights[weights.argmax()]))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "weights": torch.tensor(self._tree.weights),
            "span": [self._start, self._stop],
            "heaviest": self._heaviest,
            "beta": float(self.beta),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._tree = SumTree(state_dict["weights"].numpy())
        self._start, self._stop = state_dict["span"]
        self._heaviest, self.beta = state_dict["heaviest"], state_dict["beta"]

    def _reset(self) -> None:
        self._tree = SumTree(np.zeros(1))
        self._start = self._stop = 0  # the steps that the tree knows
        self._heaviest = 1.0
        self._has_gaps = False

    def _draw(self, count: int) -> Draw:
        self._catch_up()
        slots = self._tree.draw(self._generator, count)
        importance = (self._tree.weights[slots] / self._tree.lightest) ** -self.beta
        steps = (slots - self._start) % self._starts.folder.capacity + self._start
        return steps, {("priority_weight",): importance.astype(np.float32)}

    def _catch_up(self) -> None:
        folder = self._starts.folder
        head, capacity = folder.snapshot.head, folder.capacity
        if head.start == self._start and head.stop == self._stop and self._checked:
            return
        starts = self._starts.update()
        if self._checked and min(head.stop, capacity) <= len(self._tree.weights):
            evicted = np.arange(self._start, min(head.start, self._stop)) % capacity
            added = starts.members(self._stop) % capacity
            self._tree.weights[evicted] = 0
            self._tree.weights[added] = self._heaviest
            changed = np.concatenate([evicted, added])
            self._tree.set(changed, self._tree.weights[changed])
        else:
            self._rebuild(starts.members(), capacity, head.stop)
        self._start, self._stop, self._checked = head.start, head.stop, True
        self._has_gaps = len(starts) < head.stop - head.start

    def _rebuild(self, members: np.ndarray, capacity: int, stop: int) -> None:
        """A tree of exactly these steps, with room to grow. Those that have a priority keep it."""
        old = self._tree.weights
        weights = np.zeros(len(old) if min(stop, capacity) <= len(old) else min(2 * stop, capacity))
        weights[members % capacity] = self._heaviest
        known = members[slice(*members.searchsorted([self._start, self._stop]))] % capacity
        kept = old.take(known, mode="clip")
        weights[known] = np.where(kept > 0, kept, self._heaviest)
        self._tree = SumTree(weights)


def _to_array(values: Any, dtype: type) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.numpy() if values.is_cpu and not values.requires_grad else values.numpy(force=True)
    return np.asarray(values, dtype).ravel()
