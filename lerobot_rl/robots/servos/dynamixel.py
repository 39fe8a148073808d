"""Dynamixel's Protocol 2.0, for the X series. A frame is FF FF FD 00, id, length, stuffed body, and a CRC."""

from lerobot_rl.robots.servos.packets import Packet, Protocol, Register, Status

CURRENT_MODE = 5  # position control, within `goal_current`
MULTI_TURN_MODES = (4, CURRENT_MODE)

_STATUS = 0x55
_ALERT = 0x80
_MARK, _STUFFED = b"\xff\xff\xfd", b"\xff\xff\xfd\xfd"  # so that no body holds a header
_REFUSALS = {
    1: "it failed",
    2: "it does not know the instruction",
    3: "the request arrived damaged",
    4: "the value is out of range",
    5: "the value has the wrong length",
    6: "the value is beyond its limits",
    7: "that register is read-only, or locked while the torque is on",
}


class Dynamixel(Protocol):
    name = "Dynamixel"
    header = b"\xff\xff\xfd\x00"
    word = 2
    table_size = 147
    offset_sign = 1
    baud_rates = {57_600: 1, 1_000_000: 3, 115_200: 2}  # noqa: RUF012
    effort = "goal_pwm", 885
    grip_effort = "goal_current", 500, 350  # milliamperes, of the 1,750 with which it starts
    models = {1060: "XL430-W250", 1190: "XL330-M077", 1200: "XL330-M288"}  # noqa: RUF012
    alarms = {  # noqa: RUF012
        0: "a supply voltage out of range",
        2: "overheating",
        3: "a fault in its encoder",
        4: "an electrical fault",
        5: "an overload",
    }
    registers = {  # noqa: RUF012
        "model": Register(0, 2),
        "id": Register(7, 1),
        "baud_rate": Register(8, 1),
        "return_delay": Register(9, 1),
        "drive_mode": Register(10, 1),
        "mode": Register(11, 1),
        "homing_offset": Register(20, 4, complement=True),
        "max_temperature": Register(31, 1),
        "max_voltage": Register(32, 2),
        "min_voltage": Register(34, 2),
        "max_position": Register(48, 4),
        "min_position": Register(52, 4),
        "unloading": Register(63, 1),
        "torque": Register(64, 1),
        "alarms": Register(70, 1),
        "d_gain": Register(80, 2),
        "i_gain": Register(82, 2),
        "p_gain": Register(84, 2),
        "goal_pwm": Register(100, 2, complement=True),
        "goal_current": Register(102, 2, complement=True),
        "goal": Register(116, 4, complement=True),
        "load": Register(126, 2, complement=True),
        "velocity": Register(128, 4, complement=True),
        "position": Register(132, 4, complement=True),
        "voltage": Register(144, 2),
        "temperature": Register(146, 1),
    }

    def frame(self, packet: Packet) -> bytes:
        body = packet.body.replace(_MARK, _STUFFED)
        checked = self.header + bytes([packet.motor]) + (len(body) + 2).to_bytes(2, "little") + body
        return checked + _crc(checked)

    def unframe(self, frame: bytes) -> Packet | None:
        return Packet(frame[4], frame[7:-2].replace(_STUFFED, _MARK)) if _crc(frame[:-2]) == frame[-2:] else None

    def status(self, body: bytes) -> Status | None:
        if len(body) < 2 or body[0] != _STATUS:
            return None
        number = body[1] & ~_ALERT
        refusal = _REFUSALS.get(number, f"error {number}") if number else ""
        return Status(body[2:], None if body[1] & _ALERT else 0, refusal)

    def reply(self, data: bytes, alarms: int, refusal: int) -> bytes:
        return bytes([_STATUS, refusal | _ALERT if alarms else refusal]) + data


def _remainder(byte: int) -> int:
    value = byte << 8
    for _ in range(8):
        value = value << 1 ^ (0x18005 if value & 0x8000 else 0)
    return value


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def _crc(data: bytes) -> bytes:
    """CRC-16 with the polynomial 0x8005, unreflected, from zero."""
    value = 0
    for byte in data:
        value = (value << 8 & 0xFFFF) ^ _REMAINDERS[value >> 8 ^ byte]
    return value.to_bytes(2, "little")


DYNAMIXEL = Dynamixel()
