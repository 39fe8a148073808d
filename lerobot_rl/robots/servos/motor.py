"""The motor in a servo, as seen from its shaft. `lerobot_rl.emulator` gives each constant's source."""

import math
from typing import NamedTuple

from lerobot_rl.robots.servos.packets import TICKS

ROOM = 30.0  # °C
_HEATING = 20.0  # kelvins a watt, once settled. A guess.
_COOLING = 300.0  # seconds. A guess.


class Drive(NamedTuple):
    """A servo's torque is `stiffness` times its goal's lead, at most `most`, less `damping` times its speed."""

    stiffness: float
    most: float
    damping: float


class DCMotor(NamedTuple):
    """A geared DC motor, given a share of the supply, the duty, that is proportional to its goal's lead."""

    gain: float
    """Duty for each radian and each unit of the P register."""
    constant: float
    """N·m for each ampere, and so volts for each radian a second."""
    resistance: float
    full_duty: float = 1.0

    def drive(self, p_gain: int, duty_limit: float, volts: float) -> Drive:
        stall = volts * self.constant / self.resistance
        return Drive(self.gain * p_gain * stall, duty_limit * stall, self.constant**2 / self.resistance)

    def current(self, duty: float, volts: float, speed: float) -> float:
        return (duty * volts - self.constant * speed) / self.resistance

    def warmed(self, temperature: float, current: float, seconds: float) -> float:
        settled = ROOM + _HEATING * self.resistance * current**2
        return settled + (temperature - settled) * math.exp(-seconds / _COOLING)


# As Rhoban's bam project identified the 7.4 V model.
STS3215 = DCMotor(gain=0.166, constant=1.21, resistance=2.68, full_duty=0.97)
STS3215_FRICTION, STS3215_VISCOSITY, STS3215_INERTIA = 0.052, 0.06, 0.026  # N·m, N·m·s/rad, kg·m²
STS3215_BACKLASH = math.radians(0.87)  # as Robonine measured it

# A guess, for every Dynamixel: a PWM of P / 128 a tick, out of 885, and an XL330's stall current and top speed.
XL330 = DCMotor(gain=TICKS / math.tau / 128 / 885, constant=0.46, resistance=3.4)
