"""What servos turn, and the simplest such thing: nothing."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from lerobot_rl.emulator.servo import VirtualServo

_IDEAL_SPEED = 5.0  # radians a second


class Mechanism(Protocol):
    @property
    def angles(self) -> np.ndarray:
        """`[N]` radians."""

    def advance(self, targets: Sequence[float | None], seconds: float) -> None:
        """Let time pass, with each servo pulling toward its target, or limp."""


class FreeShafts:
    """Servos that carry nothing. Each lags as its motor makes it or, if `ideal`, turns at one speed until it is there.

    Attributes:
        angles: Writing to it is moving the arm by hand.
        stops: `[N, 2]`, the angles at which something is in a joint's way.
    """

    def __init__(self, servos: Sequence[VirtualServo], ideal: bool) -> None:
        self.angles = np.zeros(len(servos))
        self.stops = np.tile([-np.inf, np.inf], (len(servos), 1))
        self._servos, self._ideal = servos, ideal

    def advance(self, targets: Sequence[float | None], seconds: float) -> None:
        for joint, (servo, target) in enumerate(zip(self._servos, targets, strict=True)):
            if target is None:
                continue
            way, speed = target - self.angles[joint], _IDEAL_SPEED
            if not self._ideal:
                stiffness, most, damping = servo.drive()
                way, speed = way * -math.expm1(-seconds * stiffness / damping), most / damping
            low, high = self.stops[joint]
            self.angles[joint] = min(
                max(self.angles[joint] + min(max(way, -speed * seconds), speed * seconds), low), high
            )
