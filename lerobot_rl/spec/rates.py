"""The rate that steps really had, by their timestamps, where that is not the rate that they are said to have."""

import numpy as np

TIMESTAMP = ("timestamp",)
"""Seconds, as a paced env stores them."""

_TOLERANCE = 1.15  # as a ratio; 25 and 30 differ by more
_STRETCH = 4  # steps
_MOST_JITTER = 0.03  # within which a measured rate is taken for the whole number beside it


def measured_rate(timestamps: np.ndarray) -> float | None:
    """Steps a second, by the median time that a few take, so neither jitter nor a pause changes it.

    The clock may start again with each episode. None if it never rises for long enough.
    """
    intervals = np.diff(np.asarray(timestamps, np.float64).reshape(-1))
    if len(intervals) < _STRETCH:
        return None
    stretches = np.lib.stride_tricks.sliding_window_view(intervals, _STRETCH)
    durations = stretches[(stretches > 0).all(axis=1)].sum(axis=1)
    if not len(durations):
        return None
    rate = _STRETCH / float(np.median(durations))
    return float(round(rate)) if abs(round(rate) - rate) <= _MOST_JITTER * rate else float(f"{rate:.3g}")


def strays(timestamps: np.ndarray, starts: np.ndarray, stops: np.ndarray, rate: float) -> np.ndarray:
    """For each of these ranges of rows, whether most of it ran at another rate."""
    durations = timestamps[_STRETCH:] - timestamps[:-_STRETCH]
    ratios = durations * rate / _STRETCH
    is_off = (durations > 0) & ((ratios > _TOLERANCE) | (ratios * _TOLERANCE < 1))
    off_before = np.append(0, np.cumsum(is_off))
    firsts = np.minimum(starts, len(durations))
    ends = np.maximum(stops - _STRETCH, firsts)
    return 2 * (off_before[ends] - off_before[firsts]) > ends - firsts


def contradicts(measured: float | None, stated: float | None) -> bool:
    return bool(measured and stated and max(measured / stated, stated / measured) > _TOLERANCE)
