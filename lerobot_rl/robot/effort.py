"""How hard an arm's servos may push: a gripper that eases off once it holds something, and torque that fades."""

import numpy as np

from lerobot_rl.robot.servos.bus import Bus

# Shares of a servo's full effort. LeRobot's settings trip a gripper that stays above 0.25 for two seconds.
_CLOSING, _HOLDING = 0.5, 0.2
_PRESSING = 0.03  # radians from its goal, beyond which a gripper that stands still is pressing on something
_STILL = 0.15  # radians a second
_PATIENCE = 0.3  # seconds


class Effort:
    """The limits in the servos' RAM. They outlast our process, so `restore` them for whichever program comes next."""

    def __init__(self, bus: Bus, ids: list[int]) -> None:
        self._bus, self._ids = bus, ids
        self._grip = _CLOSING
        self._pressing = 0.0  # the direction in which the gripper presses, if it does
        self._since = 0.0

    @property
    def is_gripping(self) -> bool:
        return self._grip == _HOLDING

    def restore(self) -> None:
        self._grip, self._pressing = _CLOSING, 0.0
        self.limit(1.0)

    def limit(self, share: float) -> None:
        """Let no servo use more than this share of its supply. The gripper may use less still."""
        name, full = self._bus.protocol.effort
        self._bus.sync_write(name, dict.fromkeys(self._ids[:-1], round(share * full)))
        name, full = self._bus.protocol.grip_effort
        self._bus.sync_write(name, {self._ids[-1]: round(min(share, self._grip) * full)})

    def watch_grip(self, lead: float, speed: float, now: float) -> None:
        """Given the gripper's goal less its position, and its speed, whenever a goal is sent."""
        pressing = np.sign(lead) if abs(lead) > _PRESSING and abs(speed) < _STILL else 0.0
        if not pressing or pressing != self._pressing:
            self._pressing, self._since = pressing, now
        grip = _HOLDING if now - self._since >= _PATIENCE else _CLOSING
        if grip != self._grip:
            name, full = self._bus.protocol.grip_effort
            self._bus.write(self._ids[-1], name, round(grip * full))
            self._grip = grip
