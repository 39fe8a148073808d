"""Bringing servos' registers to given values. EEPROM wears, so only what differs is written."""

from collections.abc import Mapping

from lerobot_rl.robots.servos.bus import Bus
from lerobot_rl.robots.servos.feetech import MULTI_TURN_PHASE


def update(bus: Bus, motor: int, wanted: Mapping[str, int]) -> None:
    """Registers that this maker's servos lack are skipped. A change to EEPROM turns the motor's torque off.

    A Feetech is also made to report positions within one turn, which some batches do not.
    """
    registers = bus.protocol.registers
    wanted = {name: value for name, value in wanted.items() if name in registers}
    if "phase" in registers:
        wanted["phase"] = bus.read(motor, "phase", heed_alarms=False) & ~MULTI_TURN_PHASE
    changes = {name: value for name, value in wanted.items() if bus.read(motor, name, heed_alarms=False) != value}
    permanent = any(map(bus.protocol.is_permanent, changes))
    if permanent:
        bus.write(motor, "torque", 0)
        set_lock(bus, motor, False)
    for name, value in changes.items():
        bus.write(motor, name, value)
    if permanent:
        set_lock(bus, motor, True)


def set_lock(bus: Bus, motor: int, locked: bool) -> None:
    """What is written to a locked Feetech lasts only until its power goes."""
    if "lock" in bus.protocol.registers:
        bus.write(motor, "lock", int(locked))
