"""Whether an episode's measure stands out from those of its peers, of which a third may be faulty themselves."""

from typing import NamedTuple

import numpy as np

_FEWEST_PEERS = 3  # for anything to be usual
_FEWEST_OF_TASK = 5  # for a task's episodes to be judged among themselves alone
_QUARTILE = 0.6745  # of a normal distribution, in deviations
_BULK = 2.5  # deviations, beyond which an episode has no say in what is usual
_DOUBT = 3  # episodes, among which the margin is doubled
_UNSEEN_SPREAD = 0.3  # over the root of their number: a few episodes are no proof that the spread is small
_SHIFT = 1000  # beyond any logarithm


class Standing(NamedTuple):
    usual: np.ndarray  # for each episode, the median of its peers
    is_high: np.ndarray
    is_low: np.ndarray


class Peers:
    """An episode's peers are its task's. Where those are few, it must stand out from the whole dataset too."""

    def __init__(self, tasks: np.ndarray) -> None:
        _, self._groups, sizes = np.unique(tasks, return_inverse=True, return_counts=True)
        self._sizes = sizes[self._groups]

    def usual(self, values: np.ndarray) -> np.ndarray:
        return self.standing(values, deviations=0, ratio=1, slack=1).usual

    def standing(self, values: np.ndarray, *, deviations: float, ratio: float, slack: float) -> Standing:
        """`values + slack` stand out if their logarithm is so many `deviations` away, and they differ by `ratio`.

        Among few episodes both must be more, since those tell less of what is usual.
        """
        logs = np.log(values.astype(np.float64) + slack)
        centre, spread = _bulk(logs, self._groups)
        margin = _margin(spread, self._sizes, deviations, ratio)
        high = centre + margin
        low = centre - margin
        is_rare = self._sizes < _FEWEST_OF_TASK
        if is_rare.any():
            own_margin = np.where(self._sizes > 1, np.log(ratio), -np.inf)
            overall, spread = _bulk(logs, np.zeros_like(self._groups))
            margin = _margin(spread, len(logs), deviations, ratio)
            high[is_rare] = np.maximum(overall + margin, centre + own_margin)[is_rare]
            low[is_rare] = np.minimum(overall - margin, centre - own_margin)[is_rare]
            centre = np.where(is_rare, overall, centre)
        has_peers = len(values) >= _FEWEST_PEERS
        return Standing(np.maximum(np.exp(centre) - slack, 0), (logs > high) & has_peers, (logs < low) & has_peers)


def _margin(spread: np.ndarray, sizes: np.ndarray | int, deviations: float, ratio: float) -> np.ndarray:
    return np.maximum(deviations * spread, np.log(ratio)) * (1 + _DOUBT / sizes)


def _bulk(logs: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value, the median and the deviation of its group's bulk. One sort serves all groups and rounds."""
    shifts = _SHIFT * np.arange(groups.max() + 1)
    ordered = np.sort(logs + shifts[groups])
    starts, stops = (ordered.searchsorted(shifts + side * _SHIFT / 2) for side in (-1, 1))
    sizes = stops - starts
    for round_number in range(4):
        places = starts + np.array([[0.25], [0.5], [0.75]]) * (stops - starts - 1)
        lower, centre, upper = np.interp(places, np.arange(len(ordered)), ordered)
        halves = np.stack([centre - lower, upper - centre]) / _QUARTILE
        # Faults on one side widen that half, so the first round trusts the narrower.
        spread = halves.mean(0) if round_number else halves.min(0)
        spread = np.sqrt(spread**2 + _UNSEEN_SPREAD**2 / sizes)
        reach = _BULK * spread * (1 + _DOUBT / sizes)
        starts = np.minimum(ordered.searchsorted(centre - reach), np.floor(places[1]).astype(np.int64))
        stops = np.maximum(ordered.searchsorted(centre + reach), np.ceil(places[1]).astype(np.int64) + 1)
    return (centre - shifts)[groups], spread[groups]
