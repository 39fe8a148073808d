"""What the two servo protocols share: registers, instructions, and finding packets in a noisy stream."""

import abc
import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from lerobot_rl.errors import ConfigError

BROADCAST = 0xFE
TICKS = 4096  # in a turn
VOLTAGE, OVERHEATING, OVERLOAD = 1 << 0, 1 << 2, 1 << 5  # bits of `alarms`, for both makers


class Instruction(enum.IntEnum):
    PING = 0x01
    READ = 0x02
    WRITE = 0x03
    SYNC_READ = 0x82
    SYNC_WRITE = 0x83


class Packet(NamedTuple):
    motor: int
    body: bytes
    """An instruction and its parameters, or a status and its data."""


class Status(NamedTuple):
    """A motor's reply."""

    data: bytes
    alarms: int | None = 0
    """The bits of the motor's `alarms` register, or None if some are set and only that register tells which."""
    refusal: str = ""
    """Why it did not carry out the instruction."""


class Register(NamedTuple):
    """A little-endian number in a servo's memory. It is unsigned unless it has a `sign_bit` or is a `complement`."""

    address: int
    size: int
    sign_bit: int | None = None
    complement: bool = False

    @property
    def span(self) -> slice:
        return slice(self.address, self.address + self.size)

    def encode(self, value: int) -> bytes:
        bits = 8 * self.size - self.complement if self.sign_bit is None else self.sign_bit
        lowest = -(1 << bits) if self.complement else 0 if self.sign_bit is None else 1 - (1 << bits)
        if not lowest <= value < 1 << bits:
            raise ConfigError(f"The register at {self.address} holds {lowest} to {(1 << bits) - 1}, not {value}.")
        if self.sign_bit is not None and value < 0:
            value = -value | 1 << self.sign_bit
        return int(value).to_bytes(self.size, "little", signed=self.complement)

    def decode(self, data: bytes | bytearray) -> int:
        value = int.from_bytes(data, "little", signed=self.complement)
        if self.sign_bit is not None and value >> self.sign_bit & 1:
            return -(value & (1 << self.sign_bit) - 1)
        return value


class Protocol(abc.ABC):
    """One maker's framing and control table. It holds no state, and serves both ends of the line."""

    name: ClassVar[str]
    header: ClassVar[bytes]
    word: ClassVar[int]
    """The bytes in an address or a length."""
    registers: ClassVar[Mapping[str, Register]]
    table_size: ClassVar[int]
    models: ClassVar[Mapping[int, str]]
    alarms: ClassVar[Mapping[int, str]]
    """What each bit of the `alarms` register means."""
    offset_sign: ClassVar[int]
    """A servo reports its encoder plus this times its homing offset."""
    baud_rates: ClassVar[Mapping[int, int]]
    """What the `baud_rate` register holds for each rate. The factory's comes first."""
    effort: ClassVar[tuple[str, int]]
    """The register that limits how hard a servo pushes, and its full value."""
    grip_effort: ClassVar[tuple[str, int, int]]
    """The register that limits a gripper, and its values for moving and for holding something."""

    @abc.abstractmethod
    def frame(self, packet: Packet) -> bytes: ...

    @abc.abstractmethod
    def unframe(self, frame: bytes) -> Packet | None:
        """None if the checksum is wrong."""

    @abc.abstractmethod
    def status(self, body: bytes) -> Status | None:
        """None if this is not a reply."""

    @abc.abstractmethod
    def reply(self, data: bytes, alarms: int, refusal: int) -> bytes:
        """The body of a reply."""

    def is_permanent(self, name: str) -> bool:
        """Whether a register is in EEPROM."""
        return self.registers[name].address < self.registers["torque"].address

    def read(self, motor: int, address: int, size: int) -> Packet:
        return Packet(motor, self._body(Instruction.READ, address, size))

    def write(self, motor: int, address: int, data: bytes) -> Packet:
        return Packet(motor, self._body(Instruction.WRITE, address) + data)

    def sync_read(self, motors: Sequence[int], address: int, size: int) -> Packet:
        return Packet(BROADCAST, self._body(Instruction.SYNC_READ, address, size) + bytes(motors))

    def sync_write(self, register: Register, values: Mapping[int, int]) -> Packet:
        entries = b"".join(bytes([motor]) + register.encode(value) for motor, value in values.items())
        return Packet(BROADCAST, self._body(Instruction.SYNC_WRITE, register.address, register.size) + entries)

    def take_packets(self, stream: bytearray) -> Iterator[Packet]:
        """Remove and yield the whole packets in `stream`, skipping noise, and leave what may begin another."""
        length_at = len(self.header) + 1
        while (start := stream.find(self.header)) >= 0:
            del stream[:start]
            if len(stream) < length_at + self.word:
                return
            length = int.from_bytes(stream[length_at : length_at + self.word], "little")
            end = length_at + self.word + length
            plausible = stream[length_at - 1] <= BROADCAST and self.word < length <= 1024
            if plausible and len(stream) < end:
                return
            packet = self.unframe(bytes(stream[:end])) if plausible else None
            del stream[: end if packet else 1]  # a false header may hide a true one
            if packet:
                yield packet
        del stream[: 1 - len(self.header)]

    def _body(self, instruction: Instruction, *words: int) -> bytes:
        return bytes([instruction]) + b"".join(word.to_bytes(self.word, "little") for word in words)
