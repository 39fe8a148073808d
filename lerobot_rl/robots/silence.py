"""Noticing a robot that no longer answers, from a driver that goes on giving its last readings."""

import math

import numpy as np

PATIENCE = 1.0  # seconds


class Silence:
    """A robot is silent if no reading has changed, to the bit, long after its action has.

    Args:
        noticeable: `[actions]`, a change that some reading must show. Infinite where none has to.
    """

    def __init__(self, noticeable: np.ndarray) -> None:
        self._noticeable = noticeable
        self._readings: list[float] | None = None
        self._action = np.zeros(len(noticeable))  # when those first came
        self._deadline = math.inf

    def has_lasted(self, readings: list[float], action: np.ndarray, now: float) -> bool:
        """To be asked at each observation, with the last action."""
        if readings != self._readings:
            self._readings = readings
            self._action = action
            self._deadline = math.inf
        elif (np.abs(action - self._action) > self._noticeable).any():
            self._deadline = min(self._deadline, now + PATIENCE)
        return now > self._deadline
