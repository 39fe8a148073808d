"""Draw slots in proportion to their weights, in NumPy alone."""

import numpy as np

_FAN = 16
_TOP = 4096

# One matrix product gives every row's running sums, several times faster than `cumsum` along so short an axis.
_RUNNING_SUMS = np.triu(np.ones((_FAN, _FAN)))
_ONES = np.ones(_FAN)


class SumTree:
    """A wide, shallow tree: a batch costs a few array operations per level, and a million slots need three levels.

    A parent is always summed afresh from its children, so rounding errors do not build up.
    """

    def __init__(self, weights: np.ndarray) -> None:
        depth = 0
        while len(weights) > _TOP * _FAN**depth:
            depth += 1
        self.weights = np.zeros(-(-len(weights) // _FAN**depth) * _FAN**depth)
        self.weights[: len(weights)] = weights
        self._levels = [self.weights]
        for _ in range(depth):
            self._levels.append(self._levels[-1].reshape(-1, _FAN) @ _ONES)
        self._lightest: tuple[int, float] | None = None
        self._heaviest: tuple[int, float] | None = None

    def set(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        if not len(slots):
            return
        self.weights[slots] = weights
        changed = self.weights[slots]  # of a slot that is named twice, only the last weight counts
        self._track_heaviest(slots, changed)
        self._track_lightest(slots, changed)
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            slots = slots // _FAN
            parents[slots] = children.reshape(-1, _FAN).take(slots, axis=0) @ _ONES

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """`count` independent slots. Some weight must be positive; a slot of weight zero is never returned."""
        running = self._levels[-1].cumsum()
        mass = generator.random(count) * running[-1]
        slots = running[:-1].searchsorted(mass, "right")
        before = running[slots] - self._levels[-1][slots]
        for level in self._levels[-2::-1]:
            mass -= before
            sums = level.reshape(-1, _FAN).take(slots, axis=0) @ _RUNNING_SUMS
            child = (sums > mass[:, None]).argmax(axis=1)
            slots = slots * _FAN + child
            if level is not self.weights:
                before = sums[np.arange(count), child] - level[slots]
        if not (weights := self.weights[slots]).all():  # rounding can stray into an empty slot
            slots[weights == 0] = self.draw(generator, int((weights == 0).sum()))
        return slots

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    @property
    def lightest(self) -> float:
        """The least positive weight. It is searched for only after its slot has become heavier, which is rare."""
        if self._lightest is None:
            positive = np.where(self.weights > 0, self.weights, np.inf)
            slot = int(positive.argmin())
            self._lightest = slot, float(positive[slot])
        return self._lightest[1]

    @property
    def heaviest(self) -> float:
        """The greatest weight. It is searched for only after its slot has become lighter."""
        if self._heaviest is None:
            slot = int(self.weights.argmax())
            self._heaviest = slot, float(self.weights[slot])
        return self._heaviest[1]

    def _track_heaviest(self, changed: np.ndarray, weights: np.ndarray) -> None:
        if self._heaviest is None:
            return
        slot, most = self._heaviest
        best = weights.argmax()
        if weights[best] >= most:
            self._heaviest = int(changed[best]), float(weights[best])
        elif self.weights[slot] != most:
            self._heaviest = None

    def _track_lightest(self, changed: np.ndarray, weights: np.ndarray) -> None:
        if self._lightest is None:
            return
        slot, least = self._lightest
        if not weights[best := weights.argmin()]:
            weights[weights == 0] = np.inf
            best = weights.argmin()
        if weights[best] <= least:
            self._lightest = int(changed[best]), float(weights[best])
        elif self.weights[slot] != least:
            self._lightest = None
