"""Giving a servo its id and our baud rate. New ones all have the same id, so each must be alone on the bus for it."""

from lerobot_rl.errors import RobotError
from lerobot_rl.robots import settings
from lerobot_rl.robots.kinds import ArmKind
from lerobot_rl.robots.servos.bus import BAUD_RATE, Bus

_FACTORY_ID = 1


def assign_id(port: str, kind: ArmKind, joint: str, *, max_id: int, timeout: float) -> int:
    """Make the one servo on `port` that of `joint`. Returns the id that it had."""
    protocol, wanted = kind.protocol, kind.motors[joint]
    baud_rate, motor = _find_alone(port, kind, joint, max_id, timeout)
    with Bus(port, protocol, baud_rate=baud_rate, timeout=timeout) as bus:
        if (motor, baud_rate) == (wanted.id, BAUD_RATE):
            return motor
        bus.write(motor, "torque", 0)
        settings.set_lock(bus, motor, False)
        # Makers differ on whether the old or the new setting confirms these two, so none is waited for.
        bus.sync_write("id", {motor: wanted.id})
        bus.read(wanted.id, "id", heed_alarms=False)
        if baud_rate != BAUD_RATE:
            bus.sync_write("baud_rate", {wanted.id: protocol.baud_rates[BAUD_RATE]})
            bus.scan([wanted.id])  # whose silence gives the packet time to leave
    with Bus(port, protocol, timeout=timeout) as bus:
        bus.read(wanted.id, "id", heed_alarms=False)
        settings.set_lock(bus, wanted.id, True)
    return motor


def _find_alone(port: str, kind: ArmKind, joint: str, max_id: int, timeout: float) -> tuple[int, int]:
    """The baud rate and the id of the only servo there is, which must be of the joint's model."""
    protocol, ids = kind.protocol, sorted({_FACTORY_ID, *kind.ids, *range(max_id + 1)})
    for baud_rate in protocol.baud_rates:
        with Bus(port, protocol, baud_rate=baud_rate, timeout=timeout) as bus:
            if not (found := bus.scan(ids)):
                continue
            (motor, model), *others = found.items()
            alone = f"Nothing was changed. Connect only the {joint} servo."
            if others:
                raise RobotError(f"{port} has servos with the ids {', '.join(map(str, found))}. {alone}")
            try:
                bus.read(motor, "position", heed_alarms=False)  # in which twins differ, and so garble each other
            except RobotError:
                raise RobotError(f"Several servos on {port} seem to have the id {motor}. {alone}") from None
            if model != (needed := kind.motors[joint].model):
                this, that = (protocol.models.get(number, f"model {number}") for number in (model, needed))
                raise RobotError(f"The servo on {port} is an {this}, but {joint} takes an {that}. {alone}")
            return baud_rate, motor
    raise RobotError(
        f"No {protocol.name} servo with an id up to {ids[-1]} answers on {port}. Check the power supply (USB does not "
        f"power the servos), and that the {joint} servo alone is connected; or raise max_id."
    )
