"""The statistics by which LeRobot's policies normalise a feature."""

from typing import Any

import numpy as np

from lerobot_rl.episode import Field
from lerobot_rl.replay.statistics import Moments

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_KEPT_BYTES = 1 << 24  # of a feature's values. Its quantiles are exact up to here, and of an even sample beyond.
_PIXELS_A_SIDE = 32  # of each frame, that count towards its quantiles


class Stats:
    """Of the rows seen so far. For images they are by channel, from 0 to 1."""

    def __init__(self) -> None:
        self._moments = Moments()
        self._count = self._bytes = 0
        self._kept: list[np.ndarray] = []
        self._share = 1.0  # of the rows, that are kept
        self._random = np.random.default_rng(0)
        self._is_image = False

    def add(self, rows: np.ndarray) -> None:
        self._moments.add(rows)
        self._count += len(rows)
        self._is_image = Field.of(rows).is_image
        if self._is_image:
            down, across = (max(side // _PIXELS_A_SIDE, 1) for side in rows.shape[2:])
            rows = rows[:, :, ::down, ::across].transpose(0, 2, 3, 1).reshape(-1, 3, 1, 1)
        self._keep(rows, 1.0)

    def merge(self, other: "Stats") -> None:
        self._moments.merge(other._moments)
        self._count += other._count
        self._is_image = other._is_image
        if not self._kept:
            self._share = other._share
        while self._share > other._share:
            self._thin()
        self._keep(np.concatenate(other._kept), other._share)

    def result(self) -> dict[str, Any]:
        quantiles = np.quantile(np.concatenate(self._kept).astype(np.float64), list(_QUANTILES.values()), axis=0)
        values = self._moments.result() | dict(zip(_QUANTILES, quantiles, strict=True))
        scale = 255 if self._is_image else 1
        return {name: (value / scale).tolist() for name, value in values.items()} | {"count": [self._count]}

    def _keep(self, rows: np.ndarray, share: float) -> None:
        """`rows` are already that `share` of those that they stand for."""
        self._kept.append(rows.copy() if share == self._share else self._sample(rows, self._share / share))
        self._bytes += self._kept[-1].nbytes
        if self._bytes > _KEPT_BYTES:
            self._thin()

    def _thin(self) -> None:
        rows = np.concatenate(self._kept)
        self._kept, self._share = [rows[self._random.permutation(len(rows))[::2]]], self._share / 2
        self._bytes = self._kept[0].nbytes

    def _sample(self, rows: np.ndarray, share: float) -> np.ndarray:
        return rows[self._random.random(len(rows)) < share]
