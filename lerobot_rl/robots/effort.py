"""How hard an arm's servos may push: a gripper that eases off once it holds something, and torque that fades."""

import numpy as np

from lerobot_rl.robots.servos.bus import Bus

_PRESSING = 0.03  # radians from its goal, beyond which a gripper that stands still is pressing on something
_STILL = 0.15  # radians a second
_PATIENCE = 0.3  # seconds


class Effort:
    """The limits in the servos' RAM. They outlast our process, so `restore` them for whichever program comes next."""

    def __init__(self, bus: Bus, ids: list[int]) -> None:
        self._bus, self._ids = bus, ids
        self._grip_register, self._moving, self._holding = bus.protocol.grip_effort
        self._grip = self._moving
        self._pressing = 0.0  # the direction in which the gripper presses, if it does
        self._since = 0.0

    @property
    def is_gripping(self) -> bool:
        return self._grip == self._holding

    def restore(self) -> None:
        self._grip, self._pressing = self._moving, 0.0
        for motor in self._ids[:-1]:  # each is confirmed, since a lost packet would leave the arm without strength
            self._bus.write(motor, *self._bus.protocol.effort)
        self._bus.write(self._ids[-1], self._grip_register, self._grip)

    def limit(self, share: float) -> None:
        """Let each servo use this share of its usual effort."""
        register, full = self._bus.protocol.effort
        self._bus.sync_write(register, dict.fromkeys(self._ids[:-1], round(share * full)))
        self._bus.sync_write(self._grip_register, {self._ids[-1]: round(share * self._grip)})

    def watch_grip(self, lead: float, speed: float, now: float) -> None:
        """Given the gripper's goal less its position, and its speed, whenever a goal is sent."""
        pressing = np.sign(lead) if abs(lead) > _PRESSING and abs(speed) < _STILL else 0.0
        if not pressing or pressing != self._pressing:
            self._pressing, self._since = pressing, now
        grip = self._holding if now - self._since >= _PATIENCE else self._moving
        if grip != self._grip:
            self._bus.write(self._ids[-1], self._grip_register, grip)
            self._grip = grip
