"""The row that a log of Gymnasium's vector envs has after each end. It is no step: the env only reset itself.

It leads from the final observation to the first of the next episode, with no reward and whatever action was passed.
"""

import numpy as np

from lerobot_rl.data.options import Report
from lerobot_rl.data.rules.table import Table

_ENDS_SAMPLED = 32
_LEAP = 3  # a reset moves the observation this many times as far as the steps around it do
_CHANCE = 0.02  # that rewards are zero after every end by accident, below which they are taken not to be


def filler_rows(table: Table, flagged: np.ndarray, jump: np.ndarray, asked: bool | None, report: Report) -> np.ndarray:
    """Bool `[length]`. Unless `asked` settles it, every row after an end must look like one."""
    filler = np.zeros(table.length, bool)
    rows = np.flatnonzero(flagged[:-1]) + 1
    if asked is False or not len(rows) or table.spare or table.timing.rows_after:
        return filler
    fits = ~flagged[rows] & ~jump[rows - 1]
    if asked or (fits.all() and _are_resets(table, rows, report)):
        filler[rows[fits]] = True
    report.count("rows in which the env only reset itself, left out (autoreset=False keeps them)", filler.sum())
    return filler


def _are_resets(table: Table, rows: np.ndarray, report: Report) -> bool:
    """Other logs give the reset as the next observation of the end itself, and their next row is a true step."""
    if table.recording.keep_all or table.recording.numbered or "reward" not in table.roles:
        return False
    rewards = table.scalars("reward")
    if rewards[rows].any():
        return False
    zeros_elsewhere = np.count_nonzero(rewards == 0) - len(rows)
    share_of_zeros = (zeros_elsewhere + 1) / (table.length - len(rows) + 2)
    zeros_tell = bool(share_of_zeros ** len(rows) < _CHANCE)

    at_end, in_row, after = _moves(table, rows[rows + 2 < table.length][:_ENDS_SAMPLED])
    leaps_in_row = _mostly(in_row > _LEAP * np.maximum(at_end, after))
    if not table.next_observations:  # many such files begin each episode with a reward of zero
        return zeros_tell and leaps_in_row
    if _mostly(at_end > _LEAP * np.maximum(in_row, after)):
        return False
    if zeros_tell or (leaps_in_row and len(in_row) > 2):
        return True
    report.count("rows after an end that may only be the env's reset, kept (autoreset=True leaves them out)", len(rows))
    return False


def _mostly(holds: np.ndarray) -> bool:
    return bool(2 * np.count_nonzero(holds) > len(holds))


def _moves(table: Table, rows: np.ndarray) -> np.ndarray:
    """`[3, N]`: how far the smallest observation moves in the row before each of these, in it, and in the next."""
    source = min(table.observations.values(), key=lambda source: np.prod(source.values.shape[1:]))
    if not len(rows):
        return np.zeros((3, 0))
    windows = np.array([np.asarray(source.values[row - 1 : row + 3]).reshape(4, -1) for row in rows], np.float32)
    with np.errstate(all="ignore"):  # what is not finite is refused later, by name
        changes = np.abs(np.diff(windows, axis=1))
        usual = changes.mean(axis=(0, 1))
        return (changes / np.where(usual > 0, usual, 1)).sum(axis=2).T
