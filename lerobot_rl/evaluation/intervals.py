"""Summaries of scores, and how far they can be trusted."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

_Z_95 = statistics.NormalDist().inv_cdf(0.975)
_RESAMPLES = 10_000


def wilson_interval(successes: int, trials: int) -> list[float]:
    """In percent. Unlike the normal approximation, it stays honest at 0 and 100%."""
    centre = successes + _Z_95**2 / 2
    radius = _Z_95 * math.sqrt(successes * (trials - successes) / trials + _Z_95**2 / 4)
    return [round(100 * (centre + sign * radius) / (trials + _Z_95**2), 6) + 0.0 for sign in (-1, 1)]


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Along the last axis, without the lowest and the highest quarter, rounded down. Under four values, the mean."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_interval(values: np.ndarray) -> np.ndarray:
    """The 95% percentile interval of the interquartile mean. The same values always give the same interval."""
    resampled = np.random.default_rng(0).choice(np.sort(values), (_RESAMPLES, len(values)))
    return np.percentile(interquartile_mean(resampled), [2.5, 97.5])


def across_tasks(tasks: Sequence[np.ndarray], *, trimmed: bool) -> np.ndarray:
    """The mean, or the interquartile mean, of all tasks' scores. Each task's are along its last axis.

    Every task weighs the same, however many runs it has. With as many in each, this is the plain statistic of them all.
    """
    values = np.concatenate(tasks, -1)
    count = values.shape[-1]
    weights = np.concatenate([np.full(task.shape[-1], count / len(tasks) / task.shape[-1]) for task in tasks])
    cut = count // 4 if trimmed else 0
    order = np.argsort(values)
    kept = np.diff(np.cumsum(weights[order], -1).clip(cut, count - cut), prepend=cut)
    return (kept * np.take_along_axis(values, order, -1)).sum(-1) / (count - 2 * cut)


def stratified_interval(tasks: Sequence[np.ndarray], *, trimmed: bool) -> np.ndarray:
    """The 95% percentile interval of `across_tasks`, with runs drawn anew within each task (Agarwal et al. 2021)."""
    random = np.random.default_rng(0)
    resampled = [random.choice(np.sort(task), (_RESAMPLES, len(task))) for task in tasks]
    return np.percentile(across_tasks(resampled, trimmed=trimmed), [2.5, 97.5])
