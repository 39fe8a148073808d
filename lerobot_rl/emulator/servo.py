"""A servo in software: its memory, and how it answers instructions. Something else turns its shaft."""

import math

from lerobot_rl.robot.servos.dynamixel import MULTI_TURN_MODES
from lerobot_rl.robot.servos.feetech import FEETECH
from lerobot_rl.robot.servos.packets import BROADCAST, TICKS, Instruction, Packet, Protocol

_UNKNOWN_INSTRUCTION, _OUT_OF_RANGE, _NO_ACCESS = 2, 4, 7  # Dynamixel's numbers
_FIRMWARE = 52
_SENSED = ("model", "position", "velocity", "load", "voltage", "temperature", "alarms")


class VirtualServo:
    """Registers are items: `servo["temperature"] = 80`.

    It has the habits that catch hosts out: it wakes with a stale goal, its encoder wraps wherever the horn happens
    to be mounted, a Feetech turns its torque on at a goal beyond its limits, and a Dynamixel locks its settings while
    the torque is on.

    Args:
        mount: What the encoder reads when the joint is at zero.
    """

    def __init__(self, protocol: Protocol, motor: int, model: int, mount: int) -> None:
        self.connected = True
        self._protocol = protocol
        self._memory = bytearray(256)
        self._mount = self._encoder = mount
        self._turns: int | None = None  # that the shaft had made at power-on
        initial = {"id": motor, "model": model, "max_position": TICKS - 1, "temperature": 30, "voltage": 50}
        for name, value in (initial | ({} if protocol is FEETECH else {"mode": 3})).items():
            self[name] = value

    def __getitem__(self, name: str) -> int:
        register = self._protocol.registers[name]
        return register.decode(self._memory[register.span])

    def __setitem__(self, name: str, value: int) -> None:
        register = self._protocol.registers[name]
        self._memory[register.span] = register.encode(value)

    def sense(self, angle: float) -> None:
        """Tell it where its joint is, in radians."""
        self._encoder = self._mount + round(angle * TICKS / math.tau)
        if self._turns is None:
            self._turns = self._encoder // TICKS
        position = self._encoder - TICKS * self._turns + self._protocol.offset_sign * self["homing_offset"]
        self["position"] = position if self._is_multi_turn() else position % TICKS

    def target(self) -> float | None:
        """The angle that it pulls its joint toward, or None if it is limp."""
        if not self["torque"]:
            return None
        goal = self["goal"]
        if not self._is_multi_turn():
            goal = min(max(goal, self["min_position"]), self["max_position"])
        return (self._encoder - self._mount + goal - self["position"]) * math.tau / TICKS

    def answer(self, request: Packet) -> Packet | None:
        """Obey a request, and give the reply if there is one."""
        motor, word = self["id"], self._protocol.word
        if not self.connected or request.motor not in (motor, BROADCAST):
            return None
        instruction, parameters = request.body[0], request.body[1:]
        address, size = (int.from_bytes(parameters[at : at + word], "little") for at in (0, word))
        data, refusal, listed = b"", 0, parameters[2 * word :]
        match instruction:
            case Instruction.PING:
                data = b"" if self._protocol is FEETECH else bytes([*self._memory[:2], _FIRMWARE])
            case Instruction.READ | Instruction.SYNC_READ:
                if instruction == Instruction.SYNC_READ and motor not in listed:
                    return None
                fits = address + size < 250
                data, refusal = (bytes(self._memory[address : address + size]), 0) if fits else (b"", _NO_ACCESS)
            case Instruction.WRITE:
                refusal = self._write(address, parameters[word:])
            case Instruction.SYNC_WRITE:
                for at in range(0, len(listed) - size, size + 1):
                    if listed[at] == motor:
                        self._write(address, listed[at + 1 : at + 1 + size])
            case _:
                refusal = _UNKNOWN_INSTRUCTION
        if request.motor == BROADCAST and instruction not in (Instruction.PING, Instruction.SYNC_READ):
            return None
        return Packet(motor, self._protocol.reply(data, self["alarms"], refusal))

    def _write(self, address: int, data: bytes) -> int:
        """Returns the number of a refusal, or 0."""
        registers, end = self._protocol.registers, address + len(data)
        touched = {name for name, at in registers.items() if address < at.span.stop and at.address < end}
        locked = self._protocol is not FEETECH and self["torque"] and address < registers["torque"].address
        if locked or end > len(self._memory) or touched.intersection(_SENSED):
            return _NO_ACCESS
        before = bytes(self._memory)
        self._memory[address:end] = data
        beyond = "goal" in touched and not self["min_position"] <= self["goal"] <= self["max_position"]
        if beyond and self._protocol is FEETECH:
            self["torque"] = 1
        elif (beyond and not self._is_multi_turn()) or self["id"] >= BROADCAST or abs(self["homing_offset"]) > 2**20:
            self._memory[:] = before
            return _OUT_OF_RANGE
        return 0

    def _is_multi_turn(self) -> bool:
        return self._protocol is not FEETECH and self["mode"] in MULTI_TURN_MODES
