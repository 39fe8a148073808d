"""What a servo's registers hold when it is new, and after LeRobot has used it."""

from lerobot_rl.robots.servos.feetech import FEETECH, MULTI_TURN_PHASE
from lerobot_rl.robots.servos.packets import TICKS, Protocol

PRESETS = ("lerobot", "factory")

_BOTH = {"max_position": TICKS - 1, "max_temperature": 70}
_FEETECH = _BOTH | {
    "max_voltage": 80,
    "min_voltage": 40,
    "max_torque": 1000,
    "phase": 12 | MULTI_TURN_PHASE,  # as the batches have it for whose sake LeRobot clears that bit
    "unloading": 44,
    "p_gain": 32,
    "d_gain": 32,
    "protection_current": 500,
    "protective_torque": 20,
    "protection_time": 200,
    "overload_torque": 80,
}
_DYNAMIXEL = _BOTH | {"return_delay": 250, "mode": 3, "max_voltage": 70, "min_voltage": 35, "unloading": 53}


def permanent(protocol: Protocol, preset: str, *, gripper: bool) -> dict[str, int]:
    """The EEPROM of a servo that has its id and its baud rate, and no calibration."""
    values = (_FEETECH if protocol is FEETECH else _DYNAMIXEL) | {"baud_rate": protocol.baud_rates[1_000_000]}
    if preset == "factory":
        return values
    if protocol is not FEETECH:
        return values | {"return_delay": 0, "mode": 5 if gripper else 4}
    values |= {"phase": 12, "p_gain": 16}
    return values | {"max_torque": 500, "protection_current": 250, "overload_torque": 25} if gripper else values


def at_power_on(protocol: Protocol, max_torque: int) -> dict[str, int]:
    if protocol is FEETECH:
        return {"torque_limit": max_torque, "lock": 1}
    return {"p_gain": 400, "goal_pwm": 885, "goal_current": 1750}
