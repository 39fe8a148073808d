"""Prioritized replay of steps or windows, without TorchRL's C++ extension."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Sampler

from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.replay.sampling.gather import MASK
from lerobot_rl.replay.sampling.samplers import Draw, StepSampler
from lerobot_rl.replay.sampling.sum_tree import SumTree

PRIORITY_WEIGHT = ("priority_weight",)
FIRST_WEIGHT = 1.0  # of new steps, while no other is stored


class PrioritizedSampler(StepSampler):
    """Draws a step, or the window that starts at it, in proportion to `(priority + eps) ** alpha`.

    New steps get the highest priority that is still stored. Batches carry the importance weight `(P / min P) ** -beta`
    as `priority_weight`, which TorchRL's losses apply.

    Args:
        alpha: How strongly priorities count; 0 is uniform.
        beta: How fully the importance weights correct for that. The attribute may be changed at any time.
        length: Draws windows of this many steps.
        pad: Lets any step start a window, as in `WindowSampler`.
        burn_in: The steps to put before each window, as in `WindowSampler`.
        eps: Keeps every step's chance above zero.

    Example:
        ```python
        log = {"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]}
        demos = lr.load_dataset(log, sampler=lr.PrioritizedSampler(alpha=0.6, beta=0.4))
        batch = demos.sample(4)
        demos.update_priority(batch["index"], batch["action"].abs())
        ```
    """

    _tree: SumTree
    _start: int
    _stop: int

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
        """Set the priorities of steps. Steps that have since been evicted are ignored.

        Args:
            index: The steps' numbers, as in a batch's `index`.
            priority: One for each step.
            storage: Is part of TorchRL's signature, and is not used.
        """
        steps, priorities = checked_priorities(index, priority)
        self.set_weights(steps, self.weights_of(priorities))

    def weights_of(self, priorities: np.ndarray) -> np.ndarray:
        return (priorities + self._eps) ** self._alpha

    def current_tree(self) -> SumTree:
        """As of the folder's snapshot. The caller holds its lock."""
        self._catch_up()
        return self._tree

    def set_weights(self, steps: np.ndarray, weights: np.ndarray) -> None:
        folder = self.starts.folder
        with folder.lock:
            folder.refresh()
            self._catch_up()
            slots = steps % folder.capacity
            live = (steps >= self._start) & (steps < self._stop)
            if self._has_gaps:  # a step that starts no window, or is outside a view, stays at zero
                live &= self._tree.weights.take(slots, mode="clip") > 0
            if not live.all():
                slots, weights = slots[live], weights[live]
            self._tree.set(slots, weights)

    def take_priorities(self, other: "PrioritizedSampler") -> None:
        """Start from those of a sampler of the same folder. The caller holds the folder's lock."""
        self._tree = SumTree(other._tree.weights)
        self._start, self._stop = other._start, other._stop
        self.restart()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "weights": torch.tensor(self._tree.weights),
            "span": [self._start, self._stop],
            "beta": float(self.beta),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._tree = SumTree(state_dict["weights"].numpy())
        self._start, self._stop = state_dict["span"]
        self.beta = state_dict["beta"]

    def reset(self) -> None:
        self._tree = SumTree(np.zeros(1))
        self._start = self._stop = 0  # the steps that the tree knows
        self._has_gaps = False

    def choose(self, count: int) -> Draw:
        self._catch_up()
        slots = self._tree.draw(self.generator, count)
        importance = (self._tree.weights[slots] / self._tree.lightest) ** -self.beta
        steps = (slots - self._start) % self.starts.folder.capacity + self._start
        return steps, {PRIORITY_WEIGHT: importance.astype(np.float32)}

    def _catch_up(self) -> None:
        folder = self.starts.folder
        head, capacity = folder.snapshot.head, folder.capacity
        starts = self.starts.update()
        if head.start == self._start and head.stop == self._stop and self._checked:
            return
        if self._checked and min(head.stop, capacity) <= len(self._tree.weights):
            evicted = np.arange(self._start, min(head.start, self._stop)) % capacity
            self._tree.set(evicted, 0)
            self._tree.set(starts.members(self._stop) % capacity, self._tree.heaviest or FIRST_WEIGHT)
        else:
            self._rebuild(starts.members(), capacity, head.stop)
        self._start, self._stop, self._checked = head.start, head.stop, True
        self._has_gaps = len(starts) < head.stop - head.start

    def _rebuild(self, members: np.ndarray, capacity: int, stop: int) -> None:
        """A tree of exactly these steps, with room to grow. Those that have a priority keep it."""
        old = self._tree.weights
        weights = np.zeros(len(old) if min(stop, capacity) <= len(old) else min(2 * stop, capacity))
        known = members[slice(*members.searchsorted([self._start, self._stop]))] % capacity
        kept = old.take(known, mode="clip")
        heaviest = kept.max(initial=0) or FIRST_WEIGHT
        weights[members % capacity] = heaviest
        weights[known] = np.where(kept > 0, kept, heaviest)
        self._tree = SumTree(weights)


def takes_priorities(sampler: Sampler) -> bool:
    """TorchRL's base class has an `update_priority` too, which only warns."""
    return type(sampler).update_priority is not Sampler.update_priority


def checked_priorities(index: Any, priority: Any) -> tuple[np.ndarray, np.ndarray]:
    """Step numbers `[N]`, and a priority for each."""
    steps = _to_array(index, np.int64)
    priorities = _to_array(priority, np.float64)
    if len(priorities) != len(steps):
        if len(priorities) != 1:
            raise SchemaError(f"Got {len(priorities)} priorities for {len(steps)} steps.")
        priorities = priorities.repeat(len(steps))
    if not ((priorities >= 0) & (priorities < math.inf)).all():
        raise SchemaError("Priorities must be finite and not negative.")
    return steps, priorities


def _to_array(values: Any, dtype: type) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.numpy() if values.is_cpu and not values.requires_grad else values.numpy(force=True)
    return np.asarray(values, dtype).ravel()


def masked_priority(batch: TensorDictBase, key: str) -> torch.Tensor:
    """A batch's priorities, with zero where a window is padding."""
    if (priority := batch.get(key, None)) is None:
        raise SchemaError(f"The batch has no '{key}' to take priorities from.")
    mask = batch.get(MASK, None)
    if mask is None or priority.shape[:2] != mask.shape:
        return priority
    return torch.where(mask[..., None].to(priority.device), priority.reshape(*mask.shape, -1), 0)
