"""Returns-to-go, kept in memory for each stored step, so that sampling them costs the same for any episode's length."""

import numpy as np

from lerobot_rl.replay.sampling.slots import Slots
from lerobot_rl.spec.episode import EPISODE, Key
from lerobot_rl.store.column import Column
from lerobot_rl.store.folder import Snapshot

RETURN_TO_GO: Key = ("return_to_go",)
CONTINUED = "continued"  # the option's value for returns that go on past a time limit

_STEPS_AT_ONCE = 1 << 16


class ReturnsToGo:
    """The discounted rewards from each step to the end of its episode. Make a new one when rewards or ends change."""

    def __init__(self, gamma: float, capacity: int) -> None:
        self._gamma, self._capacity = gamma, capacity
        self._values = np.zeros((0, 1), np.float32)  # by slot
        self._stop = 0  # the steps before this have theirs

    def catch_up(self, snapshot: Snapshot, reward: Column, terminated: Column | None = None) -> Column:
        """With `terminated`, the last reward of an episode that ended in any other way is repeated for ever."""
        head = snapshot.head
        if len(self._values) < min(head.stop, self._capacity):
            known, self._values = self._values, np.zeros((min(2 * head.stop, self._capacity), 1), np.float32)
            self._values[: len(known)] = known
        later = 0.0  # the return of the step after the piece
        for stop in range(head.stop, oldest := max(self._stop, head.start), -_STEPS_AT_ONCE):
            steps = np.arange(max(stop - _STEPS_AT_ONCE, oldest), stop)
            ends = snapshot.episodes_numbered(Slots(snapshot, steps).index_column(EPISODE))["stop"]
            slots = steps - snapshot.ring_wrap
            rewards = reward.take(slots)[:, 0]
            goes_on = steps + 1 < ends
            if terminated is not None:
                rewards = np.where(goes_on | terminated.take(slots)[:, 0], rewards, rewards / (1 - self._gamma))
            returns = self._sum(rewards, goes_on, later)
            self._values[steps % self._capacity, 0], later = returns, returns[0]
        self._stop = head.stop
        return Column(self._values)

    def _sum(self, rewards: np.ndarray, goes_on: np.ndarray, later: float) -> np.ndarray:
        """Each pass doubles how many steps a sum covers, so there are only as many as an episode's length has bits."""
        sums, discounts = np.append(rewards.astype(np.float64), later), np.append(self._gamma * goes_on, 0.0)
        covered = 1
        while discounts.any():
            sums[:-covered] += discounts[:-covered] * sums[covered:]
            discounts[:-covered] *= discounts[covered:].copy()
            covered *= 2
        return sums[:-1]
