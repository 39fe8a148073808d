"""The priorities of steps whose episodes are under way, which go with them into the buffer."""

import numpy as np

from lerobot_rl.replay.sampling.prioritized import FIRST_WEIGHT, PrioritizedSampler
from lerobot_rl.replay.sampling.sum_tree import SumTree
from lerobot_rl.replay.unfinished import UnfinishedSteps
from lerobot_rl.store.streams import spread
from lerobot_rl.store.under_way import FIRST_STEP, StageSnapshot, as_committed


class UnderWayPriorities:
    """A tree by slot of the journal, beside the sampler's own. Callers hold the folder's lock."""

    def __init__(self, steps: UnfinishedSteps, sampler: PrioritizedSampler) -> None:
        self._steps = steps
        self._sampler = sampler
        self._known: StageSnapshot | None = None
        self._tree = SumTree(np.zeros(1))
        self._numbers = np.zeros(1, np.int64)  # of the step in each slot that has a weight

    def follow(self) -> None:
        """Catch up with the steps' last `refresh`."""
        known = self._known
        snapshot = self._steps.snapshot
        if snapshot is known:
            return
        if known is not None:
            self._hand_over(known, snapshot)
        if snapshot is not None:
            self._admit(snapshot, known)
        self._known = snapshot

    def totals(self) -> tuple[float, float]:
        """The weight of the stored steps, and of those under way."""
        return self._sampler.current_tree().total, self._tree.total

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Steps, and their importance weights."""
        slots = self._tree.draw(self._sampler.generator, count)
        importance = (self._tree.weights[slots] / self._lightest()) ** -self._sampler.beta
        return self._numbers[slots], importance.astype(np.float32)

    def rescaled(self, importance: np.ndarray) -> np.ndarray:
        """The sampler's own importance weights, as they are among all steps."""
        return importance * np.float32(
            (self._sampler.current_tree().lightest / self._lightest()) ** -self._sampler.beta
        )

    def update(self, steps: np.ndarray, priorities: np.ndarray) -> None:
        """Of those that have provisional numbers, whether or not their episodes have been stored since."""
        is_provisional = steps >= FIRST_STEP
        self._set(steps[is_provisional], self._sampler.weights_of(priorities[is_provisional]))

    def take_priorities(self, other: "UnderWayPriorities") -> None:
        """Start from those of another sampler of the same writer's episodes."""
        slots = np.flatnonzero(other._tree.weights)
        self._set(other._numbers[slots], other._tree.weights[slots])

    def _set(self, steps: np.ndarray, weights: np.ndarray) -> None:
        is_held = np.zeros(len(steps), bool)
        if self._known is not None:
            is_held = self._known.holds(steps)
            slots = self._known.slots(steps[is_held])
            is_start = self._tree.weights[slots] > 0
            self._tree.set(slots[is_start], weights[is_held][is_start])
        self._set_stored(steps[~is_held], weights[~is_held])

    def _lightest(self) -> float:
        return min(self._tree.lightest, self._sampler.current_tree().lightest)

    def _hand_over(self, known: StageSnapshot, snapshot: StageSnapshot | None) -> None:
        """Forget the episodes that have ended. Those that were stored keep their priorities there."""
        has_ended = np.ones(len(known.starts), bool) if snapshot is None else ~snapshot.holds(known.starts)
        if not has_ended.any():
            return
        steps = spread(known.starts[has_ended], known.lengths[has_ended])
        slots = known.slots(steps)
        weights = self._tree.weights[slots]
        self._tree.set(slots, 0)
        self._set_stored(steps[weights > 0], weights[weights > 0])

    def _set_stored(self, steps: np.ndarray, weights: np.ndarray) -> None:
        if len(steps):
            self._sampler.set_weights(as_committed(list(self._steps.writer.numbering.commits), steps), weights)

    def _admit(self, snapshot: StageSnapshot, known: StageSnapshot | None) -> None:
        """New starts get the highest priority that there is."""
        size = snapshot.stage.journal.size
        if size > len(self._numbers):
            self._tree = SumTree(np.append(self._tree.weights[: len(self._numbers)], np.zeros(2 * size)))
            self._numbers = np.append(self._numbers, np.zeros(2 * size, np.int64))
        length = self._sampler.needed_in_a_row
        steps = snapshot.steps_since(None if self._steps.by_task else known, length - 1)  # a task may change
        starts, stops = self._steps.window_starts(length)
        is_start = starts.searchsorted(steps, "right") > stops.searchsorted(steps, "right")
        slots = snapshot.slots(steps)
        has_weight = self._tree.weights[slots] > 0
        heaviest = max(self._tree.heaviest, self._sampler.current_tree().heaviest) or FIRST_WEIGHT
        self._numbers[slots] = steps
        self._tree.set(slots[is_start & ~has_weight], heaviest)
        self._tree.set(slots[has_weight & ~is_start], 0)
