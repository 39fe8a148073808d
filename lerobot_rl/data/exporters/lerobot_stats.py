"""The statistics by which LeRobot's policies normalise a feature."""

from typing import Any

import numpy as np

from lerobot_rl.replay.statistics import Moments
from lerobot_rl.spec.episode import Field

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_KEPT_BYTES = 1 << 24  # of a feature's values. Its quantiles are exact up to here, and of an even sample beyond.
_PIXELS_A_SIDE = 64  # of each frame, that count towards its quantiles


class Stats:
    """Of the rows seen so far. For images they are by channel, from 0 to 1."""

    def __init__(self, field: Field) -> None:
        self._moments, self._count = Moments(), 0
        self._values: Any = _Histogram() if field.is_image else _Sample()
        self._scale: float = 255 if field.is_image else 1

    def add(self, rows: np.ndarray) -> None:
        self._moments.add(rows)
        self._values.add(rows)
        self._count += len(rows)

    def merge(self, other: "Stats") -> None:
        self._moments.merge(other._moments)
        self._values.merge(other._values)
        self._count += other._count

    def result(self) -> dict[str, Any]:
        quantiles = self._values.quantiles(np.array(list(_QUANTILES.values())))
        values = self._moments.result() | dict(zip(_QUANTILES, quantiles, strict=True))
        return {name: (value / self._scale).tolist() for name, value in values.items()} | {"count": [self._count]}


class DepthStats(Stats):
    """Of all pixels as one channel, multiplied by `scale`."""

    def __init__(self, scale: float) -> None:
        super().__init__(Field((1, 1, 1), np.dtype(np.float32)))
        self._scale = 1 / scale

    def add(self, rows: np.ndarray) -> None:
        down, across = (max(side // _PIXELS_A_SIDE, 1) for side in rows.shape[1:3])
        pixels = rows[:, ::down, ::across].reshape(-1, 1, 1, 1)
        self._moments.add(pixels)
        self._values.add(pixels)
        self._count += len(rows)


def stats_by_episode(rows: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
    """What `Stats` would give for each of some short episodes in a row, which have no images."""
    values = rows.astype(np.float64)
    starts = np.cumsum(lengths) - lengths
    counts = lengths.reshape(-1, *[1] * (rows.ndim - 1))
    mean = np.add.reduceat(values, starts) / counts
    variance = np.add.reduceat((values - mean.repeat(lengths, axis=0)) ** 2, starts) / counts

    ranked = np.full((len(lengths), lengths.max(), *rows.shape[1:]), np.inf)
    ranked[np.arange(lengths.max()) < lengths[:, None]] = values
    ranked.sort(axis=1)
    episodes = np.arange(len(lengths))
    stats = {"mean": mean, "std": np.sqrt(variance), "min": ranked[:, 0], "max": ranked[episodes, lengths - 1]}
    for name, share in _QUANTILES.items():
        ranks = share * (lengths - 1)
        below = ranked[episodes, np.floor(ranks).astype(np.intp)]
        above = ranked[episodes, np.ceil(ranks).astype(np.intp)]
        stats[name] = below + (above - below) * (ranks % 1).reshape(counts.shape)
    return stats | {"count": lengths[:, None]}


class _Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros((3, 256), np.int64)

    def add(self, frames: np.ndarray) -> None:
        down, across = (max(side // _PIXELS_A_SIDE, 1) for side in frames.shape[2:])
        for channel, counts in enumerate(self._counts):
            counts += np.bincount(frames[:, channel, ::down, ::across].ravel(), minlength=256)

    def merge(self, other: "_Histogram") -> None:
        self._counts += other._counts

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        levels = [np.searchsorted(counts.cumsum(), shares * counts.sum()) for counts in self._counts]
        return np.transpose(levels).reshape(-1, 3, 1, 1)


class _Sample:
    """All the rows or, once they are too many, the same random share of each part of them."""

    def __init__(self) -> None:
        self._kept: list[np.ndarray] = []
        self._bytes, self._share = 0, 1.0
        self._random = np.random.default_rng(0)

    def add(self, rows: np.ndarray, share: float = 1.0) -> None:
        """`rows` are that `share` of those that they stand for."""
        self._kept.append(rows[self._random.random(len(rows)) < self._share / share])
        self._bytes += self._kept[-1].nbytes
        if self._bytes > _KEPT_BYTES:
            self._thin()

    def merge(self, other: "_Sample") -> None:
        if not self._kept:
            self._share = other._share
        while self._share > other._share:
            self._thin()
        self.add(np.concatenate(other._kept), other._share)

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        return np.quantile(np.concatenate(self._kept).astype(np.float64), shares, axis=0)

    def _thin(self) -> None:
        rows = np.concatenate(self._kept)
        self._kept, self._share = [rows[self._random.permutation(len(rows))[::2]]], self._share / 2
        self._bytes = self._kept[0].nbytes
