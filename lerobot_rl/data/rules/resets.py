"""Rollouts that were joined with no end flag, found by the resets between them.

Three things show a reset. Most of the state *leaps* in one step, far more than in the steps around it. Or, where any
step is as large as a leap, scattered states *collapse* onto the first one. Or one step takes most of it *home*, from
afar to almost the first state. Periodic motion does none of these: it comes back to its start smoothly, and from the
same place each time.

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
_HOME, _CLEARLY_HOME = 6, 20  # times nearer to the first state, after one step
_FAR_LEAP = 4  # which, if it also crosses the state's spread, is more than a short gap
_FLIP = 0.1  # of a step, by which a value that only changed its sign may differ in size
_AFAR = 0.5  # of a dimension's spread
_ABRUPT = 1.15  # times the longest step around it, which a glitch's way back equals
_MANY_DIMENSIONS = 6  # in which noise does not come home by chance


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
        self.steps = _step_sizes(states)
        ratios = _against_neighbours(self.steps)
        # An impact changes the velocities and not the positions, and an angle that wraps changes alone.
        middle = (states.shape[1] - 1) // 2
        self.leaps = np.partition(ratios, middle, axis=1)[:, middle]
        self.leap_surprise = _surprise(-np.log1p(ratios).mean(axis=1))
        self.near_surprise = _surprise(np.log(np.abs(states - states[0]) + _ALIKE).mean(axis=1))

    def homecomings(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that one abrupt step brings home, and how many times nearer to the first state each is then."""
        distances = np.linalg.norm(self.states - self.states[0], axis=1)
        rows = np.flatnonzero(distances[:-1] > _HOME * distances[1:]) + 1
        rows = rows[(rows >= _SHORTEST) & (rows < self.length - _AROUND)]
        if not len(rows):
            return rows, np.zeros(0)
        size = self.states.shape[1]
        abruptness = _against_neighbours(np.linalg.norm(self.steps, axis=1))
        is_abrupt = abruptness[rows] > (_ABRUPT if size >= _MANY_DIMENSIONS else _LEAP)
        moved = np.count_nonzero(self.steps[rows] > _AFAR, axis=1)
        is_most = moved > max(min(size, _MANY_DIMENSIONS) // 2, 2)  # an angle that wraps comes home alone
        rows = rows[is_abrupt & is_most]
        return rows, distances[rows - 1] / np.maximum(distances[rows], _ALIKE)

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


def _step_sizes(states: np.ndarray) -> np.ndarray:
    """Into each row. A quaternion that changes its sign has not moved, though most of a pose then seems to leap."""
    before = np.concatenate([states[:1], states[:-1]])
    steps = np.abs(states - before)
    mirrored = np.abs(states + before)
    flips = mirrored < _FLIP * steps
    rows = np.flatnonzero(np.count_nonzero(flips, axis=1) >= 3)
    steps[rows] = np.where(flips[rows], mirrored[rows], steps[rows])
    return steps


def _against_neighbours(steps: np.ndarray) -> np.ndarray:
    """Each step's size, over the largest of those around it, or half the mean if that is more."""
    around = np.broadcast_to(steps.mean(axis=0) / 2, steps.shape).copy()
    for offset in range(1, _AROUND + 1):
        np.maximum(around[offset:], steps[:-offset], out=around[offset:])
        np.maximum(around[:-offset], steps[offset:], out=around[:-offset])
    return steps / around


def _surprise(values: np.ndarray) -> np.ndarray:
    """For each, of being so small. The first row is no candidate, and is left at 0."""
    as_small = np.searchsorted(np.sort(values[1:]), values[1:], side="right")
    return np.append(0, -np.log(as_small / len(as_small)))


def _evidence(surprises: np.ndarray) -> float:
    """Minus the logarithm of Chernoff's bound on the chance of so large a sum."""
    count, total = surprises.size, float(surprises.sum())
    return total - count - count * math.log(total / count) if total > count else 0


def _irregular_ends(log: _Log, rows: range, total: int) -> np.ndarray:
    """Of rollouts that differ in length. A gap in a log leaps too, but not far, and lands anywhere."""
    starts = np.flatnonzero(log.leaps > _LEAP)
    is_great = log.leaps[starts] > _GREAT_LEAP
    all_are_great = len(starts) > 0 and is_great.all()
    near_start = _evidence(log.near_surprise[starts])
    farthest = log.near_surprise[starts].min(initial=np.inf)
    homes, nearer = log.homecomings()
    if len(rows) == total:
        if all_are_great and near_start >= 1.5 * _LIKELY and farthest > 2:
            return starts - 1
        if len(homes) and np.isin(starts, homes).all() and nearer.min() > _CLEARLY_HOME:
            return homes - 1

    suspects = np.union1d(starts, homes)
    lengths = np.unique(np.diff(suspects, prepend=0, append=log.length))
    if len(suspects) and len(lengths) == 1 and lengths[0] >= _SHORTEST:
        raise _refusal(f"it seems to be {len(suspects) + 1} rollouts of {lengths[0]:,} rows", lengths[0], total)
    reach = np.sqrt(np.square(log.steps[starts]).mean(axis=1))  # in spreads
    is_inside = (starts >= _SHORTEST) & (starts <= log.length - _SHORTEST)
    crosses = (is_inside & (log.leaps[starts] > _FAR_LEAP) & (reach > 1)).any()
    leaps_often = np.count_nonzero(is_great & (reach > _AFAR)) > 2
    lands_near = near_start >= _LIKELY or (all_are_great and farthest > 3)
    if crosses or leaps_often or lands_near or len(homes):
        listed = ", ".join(map(str, suspects[:5] + rows.start)) + (", …" if len(suspects) > 5 else "")
        raise _refusal(f"its state leaps, as at a reset, into the rows {listed}", "N", total)
    return np.zeros(0, np.int64)


def _refusal(finding: str, length: int | str, total: int) -> DatasetError:
    return DatasetError(
        f"{finding}, but no flag marks that. If each has as many rows, pass episode_length={length}; otherwise "
        f"name the column that numbers them: keys={{'name': 'episode'}}. If there is no reset, episode_length={total}."
    )
