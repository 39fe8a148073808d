"""Rollouts that were joined with no end flag, found by the resets between them.

Two things show a reset. Most of the state *leaps* in one step, far more than in the steps around it. Or, where any
step is as large as a leap, scattered states *collapse* onto the first one. Periodic motion does neither: it comes
back to its start smoothly, and from the same place each time.

A row's *surprise* is minus the logarithm of the share of rows that leap as far, or lie as near to the first. It is
about 1 for a row that is picked blindly, so the sum over evenly spaced rows says how likely they are by chance.
"""

import math

import numpy as np

from lerobot_rl.data.rules.table import Table
from lerobot_rl.errors import DatasetError

_SHORTEST = 10  # rows in an episode that can be found
_MOST_DIMENSIONS = 64  # of each observation
_LARGEST_STATE = 1024  # values; more are frames
_AROUND = 3  # steps on each side, with which a step is compared
_LEAP, _GREAT_LEAP = 3, 8  # times the largest of those, in more than half the dimensions
_COLLAPSE = 3  # the ends are this many times as far apart as the starts, in a quarter of the dimensions
_ALIKE = 0.02  # of a dimension's spread, below which a difference is as good as none
_LIKELY, _CLEAR = 4.5, 12.0  # minus the logarithm of the chance
_MARGIN = 0.75  # of surprise; the most surprising rows differ by less from one to the next
_SUSPECTS = 8


def unflagged_ends(table: Table, rows: range) -> np.ndarray:
    """Counted from the first of these rows, the last of each episode but the final one, where that is clear.

    Refuses where it is only likely, or where a part of a table, between its flags, has episodes of several lengths.
    """
    states = _moving_states(table, rows)
    if states is None:
        return np.zeros(0, np.int64)
    log = _Log(states)
    evidence = {length: log.evidence(length) for length in log.candidate_lengths()}
    for length in sorted(evidence, key=evidence.__getitem__, reverse=True):
        starts = np.arange(length, len(rows), length)
        if evidence[length] < _LIKELY or not log.are_resets(starts):
            continue
        if log.may_be_half(starts) and evidence.get(2 * length, 0) >= _LIKELY:
            continue
        if evidence[length] >= _CLEAR and not log.has_other_resets(starts):
            return starts - 1
        if len(rows) % length == 0 and not log.has_other_resets(starts):
            raise _refusal(f"it seems to be {len(starts) + 1} rollouts of {length:,} rows", length, table.length)
    return _irregular_ends(log, rows, table.length)


class _Log:
    """Arrays have an entry for each row. A row's leap is that of the step into it."""

    def __init__(self, states: np.ndarray) -> None:
        self.states = states
        self.length = len(states)
        steps = np.abs(np.diff(states, axis=0, prepend=states[:1]))
        around = np.broadcast_to(steps.mean(axis=0) / 2, steps.shape).copy()
        for offset in range(1, _AROUND + 1):
            np.maximum(around[offset:], steps[:-offset], out=around[offset:])
            np.maximum(around[:-offset], steps[offset:], out=around[:-offset])
        ratios = steps / around
        # An impact changes the velocities and not the positions, and an angle that wraps changes alone.
        middle = (states.shape[1] - 1) // 2
        self.leaps = np.partition(ratios, middle, axis=1)[:, middle]
        self.leap_surprise = _surprise(-np.log1p(ratios).mean(axis=1))
        self.near_surprise = _surprise(np.log(np.abs(states - states[0]) + _ALIKE).mean(axis=1))

    def candidate_lengths(self) -> list[int]:
        """The divisors of the number of rows and, for a last rollout that was cut short, those of some suspects."""
        small = np.array([number for number in range(1, math.isqrt(self.length) + 1) if self.length % number == 0])
        suspects = np.argsort(self.leap_surprise + self.near_surprise)[-_SUSPECTS:]
        lengths = np.unique(np.concatenate([small, self.length // small, np.gcd.outer(suspects, suspects).ravel()]))
        return lengths[(lengths >= _SHORTEST) & (2 * lengths <= self.length)].tolist()

    def evidence(self, length: int) -> float:
        """That episodes have this length. One that is no divisor was suggested by a row, which then cannot count."""
        starts = np.arange(length, self.length, length)
        surprises = np.c_[self.leap_surprise[starts], self.near_surprise[starts]]
        if self.length % length:
            surprises = np.delete(surprises, surprises.sum(axis=1).argmax(), axis=0)
        great_leaps = _CLEAR / 2 if (self.leaps[starts] > _GREAT_LEAP).all() and self.length % length == 0 else 0
        return max(_evidence(surprises), *(_evidence(kind) - 1 for kind in surprises.T)) + great_leaps

    def are_resets(self, starts: np.ndarray) -> bool:
        """A rollout may end near its start, as when a task brings the arm home, so not each reset need leap."""
        return bool(np.median(self.leaps[starts]) > _LEAP) or self._collapses(starts)

    def may_be_half(self, starts: np.ndarray) -> bool:
        """Whether every other one of these rows is less like a reset than all the rest, in both ways."""
        kinds = self.leap_surprise[starts], self.near_surprise[starts]
        return len(starts) > 2 and all(kind[::2].max() + _MARGIN < kind[1::2].min() for kind in kinds)

    def has_other_resets(self, starts: np.ndarray) -> bool:
        """Whether rows between these leap as far as they do, so that equal lengths are not the whole story."""
        others = np.delete(self.leaps, starts) > max(_GREAT_LEAP, float(np.median(self.leaps[starts])) / 2)
        return 2 * int(others.sum()) >= max(len(starts), 2)

    def _collapses(self, starts: np.ndarray) -> bool:
        if np.quantile(self.near_surprise[starts], 0.25) < 1:
            return False
        ends = np.append(starts, self.length)[: self.length // starts[0]] - 1
        start_spread = np.maximum(self.states[np.append(0, starts)].std(axis=0), 2 * _ALIKE)
        before, after = self.states[starts - 1], self.states[np.minimum(starts + 1, self.length - 1)]
        distances = [
            self.states[starts] - before,  # smooth motion may come back to one state, but not in one step
            after - before,  # a glitch leaves it where it was
        ]
        if len(ends) > 3:  # a swing passes its middle from two sides in turn
            distances.append(self.states[ends[2:]] - self.states[ends[:-2]])
        end_spread = np.min([self.states[ends].std(axis=0), *(np.abs(each).mean(axis=0) for each in distances)], axis=0)
        return bool(4 * np.count_nonzero(end_spread > _COLLAPSE * start_spread) >= len(end_spread))


def _moving_states(table: Table, rows: range) -> np.ndarray | None:
    """`[T, D]`: the dimensions that change at many steps, each in units of its spread. A goal or a switch does not."""
    columns = [source.values for source in table.observations.values() if not source.is_camera]
    columns = [values for values in columns if math.prod(values.shape[1:]) <= _LARGEST_STATE]
    if len(rows) < 2 * _SHORTEST or not columns:
        return None
    parts = [
        np.asarray(values[rows.start : rows.stop]).reshape(len(rows), -1)[:, :_MOST_DIMENSIONS] for values in columns
    ]
    with np.errstate(all="ignore"):  # what is not finite is refused later, by name
        states = np.hstack(parts).astype(np.float32)
        spread = states.std(axis=0)
    moves = np.isfinite(spread) & (spread > 0) & ((states[1:] != states[:-1]).mean(axis=0) > 0.25)
    return states[:, moves] / spread[moves] if np.count_nonzero(moves) > 1 else None


def _surprise(values: np.ndarray) -> np.ndarray:
    """For each, of being so small. The first row is no candidate, and is left at 0."""
    as_small = np.searchsorted(np.sort(values[1:]), values[1:], side="right")
    return np.append(0, -np.log(as_small / len(as_small)))


def _evidence(surprises: np.ndarray) -> float:
    """Minus the logarithm of Chernoff's bound on the chance of so large a sum."""
    count, total = surprises.size, float(surprises.sum())
    return total - count - count * math.log(total / count) if total > count else 0


def _irregular_ends(log: _Log, rows: range, total: int) -> np.ndarray:
    """Of rollouts that differ in length. A gap in a log leaps too, but lands anywhere."""
    starts = np.flatnonzero(log.leaps > _LEAP)
    great = np.count_nonzero(log.leaps > _GREAT_LEAP)
    near_start = _evidence(log.near_surprise[starts])
    if (
        len(rows) == total
        and great == len(starts)
        and near_start >= 1.5 * _LIKELY
        and log.near_surprise[starts].min() > 2
    ):
        return starts - 1
    if great > 2 or near_start >= _LIKELY or (great == len(starts) > 0 and log.near_surprise[starts].min() > 3):
        listed = ", ".join(map(str, starts[:5] + rows.start)) + (", …" if len(starts) > 5 else "")
        raise _refusal(f"its state leaps, as at a reset, into the rows {listed}", "N", total)
    return np.zeros(0, np.int64)


def _refusal(finding: str, length: int | str, total: int) -> DatasetError:
    return DatasetError(
        f"{finding}, but no flag marks that. If each has as many rows, pass episode_length={length}; otherwise "
        f"name the column that numbers them: keys={{'name': 'episode'}}. If there is no reset, episode_length={total}."
    )
