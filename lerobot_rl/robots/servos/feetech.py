"""Feetech's STS servos. A frame is FF FF, id, length, body, and the inverted sum of all but the header.

That checksum has 8 bits: it catches any one changed byte, but misses about one in 256 packets with worse damage.
"""

from lerobot_rl.robots.servos.packets import Packet, Protocol, Register, Status

MULTI_TURN_PHASE = 1 << 4  # with this bit of `phase`, positions do not wrap


class Feetech(Protocol):
    name = "Feetech"
    header = b"\xff\xff"
    word = 1
    table_size = 71
    offset_sign = -1
    baud_rates = {1_000_000: 0, 500_000: 1, 115_200: 4, 57_600: 6}  # noqa: RUF012
    effort = "torque_limit", 1000
    grip_effort = "torque_limit", 500, 200  # LeRobot's settings trip a gripper that stays above 250 for two seconds
    models = {777: "STS3215"}  # noqa: RUF012
    alarms = {  # noqa: RUF012
        0: "a supply voltage out of range",
        1: "a fault in its encoder",
        2: "overheating",
        3: "too much current",
        5: "an overload",
    }
    registers = {  # noqa: RUF012
        "model": Register(3, 2),
        "id": Register(5, 1),
        "baud_rate": Register(6, 1),
        "return_delay": Register(7, 1),
        "min_position": Register(9, 2),
        "max_position": Register(11, 2),
        "max_temperature": Register(13, 1),
        "max_voltage": Register(14, 1),
        "min_voltage": Register(15, 1),
        "max_torque": Register(16, 2),
        "phase": Register(18, 1),
        "unloading": Register(19, 1),
        "p_gain": Register(21, 1),
        "d_gain": Register(22, 1),
        "i_gain": Register(23, 1),
        "protection_current": Register(28, 2),
        "homing_offset": Register(31, 2, sign_bit=11),
        "mode": Register(33, 1),
        "protective_torque": Register(34, 1),
        "protection_time": Register(35, 1),
        "overload_torque": Register(36, 1),
        "torque": Register(40, 1),
        "acceleration": Register(41, 1),
        "goal": Register(42, 2, sign_bit=15),
        "torque_limit": Register(48, 2),
        "lock": Register(55, 1),
        "position": Register(56, 2, sign_bit=15),
        "velocity": Register(58, 2, sign_bit=15),
        "load": Register(60, 2, sign_bit=10),
        "voltage": Register(62, 1),
        "temperature": Register(63, 1),
        "alarms": Register(65, 1),
        "max_acceleration": Register(85, 1),  # beyond the table that the maker documents
    }

    def frame(self, packet: Packet) -> bytes:
        summed = bytes([packet.motor, len(packet.body) + 1]) + packet.body
        return self.header + summed + bytes([~sum(summed) & 0xFF])

    def unframe(self, frame: bytes) -> Packet | None:
        return Packet(frame[2], frame[4:-1]) if sum(frame[2:]) & 0xFF == 0xFF else None

    def status(self, body: bytes) -> Status:
        return Status(body[1:], alarms=body[0])

    def reply(self, data: bytes, alarms: int, refusal: int) -> bytes:
        return bytes([alarms]) + data  # the protocol has no way to refuse


FEETECH = Feetech()
