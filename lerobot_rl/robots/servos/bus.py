"""Reading and writing servos' registers over a line that drops, damages, echoes and delays bytes."""

import collections
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from lerobot_rl.errors import RobotError, check_count, check_number
from lerobot_rl.robots.servos.packets import VOLTAGE, Packet, Protocol, Status
from lerobot_rl.robots.servos.ports import Port

log = logging.getLogger(__name__)

BAUD_RATE = 1_000_000
TIMEOUT = 0.02  # seconds; some USB adapters hold bytes back for 16 ms
_REMEMBERED = 16  # requests, for recognising their echoes and their late replies


class MotorAlarm(RobotError):
    """A motor answers, but has a fault such as overheating or an overload."""


class Bus:
    """The servos on one port. A read gives a fresh value from every motor that was asked, or raises `RobotError`.

    Replies carry no sequence number, so one that comes late looks like the answer to the next request. Their length
    stands in for that number: while a motor owes replies, it is asked for a count of bytes that none of those has. It
    answers in order, so the first reply of that length is fresh, and settles the older ones.

    Args:
        names: What errors call each motor, by id.
        timeout: Seconds to wait for replies in the first of the `attempts`. Each later one waits twice as long.

    Attributes:
        warnings: By id, the alarms through which a motor keeps holding. Each is logged once; any other is raised.
    """

    def __init__(
        self,
        port: str,
        protocol: Protocol,
        *,
        baud_rate: int = BAUD_RATE,
        names: Mapping[int, str] | None = None,
        timeout: float = TIMEOUT,
        attempts: int = 6,
    ) -> None:
        self.protocol = protocol
        self.retries = 0
        self.warnings: dict[int, int] = collections.defaultdict(lambda: VOLTAGE)
        self._warned = 0
        self._names = names or {}
        self._timeout = check_number("timeout", timeout, above=0)
        self._attempts = check_count("attempts", attempts)
        self._owed: dict[int, collections.deque[int]] = collections.defaultdict(self._memory)
        self._sent: collections.deque[Packet] = self._memory()
        self.port = Port(port, baud_rate)

    def scan(self, motors: Iterable[int] = range(253)) -> dict[int, int]:
        """The model number of each of these ids that answers. Each is asked twice at most."""
        model = self.protocol.registers["model"]
        replies = (self._fetch([motor], model.address, model.size, attempts=2) for motor in motors)
        return {motor: model.decode(status.data) for reply in replies for motor, status in reply.items()}

    def read(self, motor: int, name: str, *, heed_alarms: bool = True) -> int:
        return self.sync_read([motor], name, heed_alarms=heed_alarms)[0]

    def sync_read(self, motors: Sequence[int], name: str, *, heed_alarms: bool = True) -> list[int]:
        """One register of several motors, in one request."""
        register = self.protocol.registers[name]
        replies = self._fetch(motors, register.address, register.size, self._attempts)
        if silent := [motor for motor in motors if motor not in replies]:
            raise self._silence(silent, others_answer=bool(replies))
        for motor, status in replies.items():
            if status.alarms != 0 and heed_alarms:
                self._heed(motor, status.alarms or self.read(motor, "alarms", heed_alarms=False))
        return [register.decode(replies[motor].data) for motor in motors]

    def write(self, motor: int, name: str, value: int) -> None:
        """Return once the motor has confirmed. A motor with an alarm can still be written, so as to turn it off."""
        register = self.protocol.registers[name]
        request = self.protocol.write(motor, register.address, register.encode(value))
        for attempt in range(self._attempts):
            self.retries += bool(attempt)
            if self._owed[motor]:  # all confirmations look alike, so the old ones must be settled first
                self.read(motor, "id", heed_alarms=False)
            if status := self._exchange(request, [motor], 0, attempt).get(motor):
                if status.refusal:
                    raise RobotError(f"{self.describe(motor)} refused {name}={value}: {status.refusal}.")
                return
        raise self._silence([motor], others_answer=False)

    def sync_write(self, name: str, values: Mapping[int, int]) -> None:
        """One register of several motors, in one packet that nobody confirms."""
        self._send(self.protocol.sync_write(self.protocol.registers[name], values))

    def describe(self, motor: int) -> str:
        return f"{self.port.path}: {self._name(motor)}"

    def close(self) -> None:
        self.port.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _fetch(self, motors: Sequence[int], address: int, size: int, attempts: int) -> dict[int, Status]:
        """The replies of those motors that give one. Only the silent ones are asked again."""
        replies: dict[int, Status] = {}
        waiting = list(motors)
        for attempt in range(attempts):
            self.retries += bool(attempt)
            length = size
            while any(length in self._owed[motor] for motor in waiting):
                length += 1
            end = max(self.protocol.table_size, address + size)
            start = max(0, min(address, end - length))
            if len(waiting) == 1:
                request = self.protocol.read(waiting[0], start, length)
            else:
                request = self.protocol.sync_read(waiting, start, length)
            for motor, status in self._exchange(request, waiting, length, attempt).items():
                replies[motor] = status._replace(data=status.data[address - start :][:size])
            if not (waiting := [motor for motor in waiting if motor not in replies]):
                break
            waiting = [*waiting[1:], waiting[0]]  # a dead Dynamixel silences those that wait their turn behind it
        return replies

    def _exchange(self, request: Packet, motors: Sequence[int], size: int, attempt: int) -> dict[int, Status]:
        """Send once, and gather the replies that hold `size` bytes."""
        for motor in motors:
            self._owed[motor].append(size)  # first, so that a read cut short by a signal is remembered too
        self._send(request)
        replies: dict[int, Status] = {}
        stream, deadline = bytearray(), time.monotonic() + self._timeout * 2**attempt
        while len(replies) < len(motors):
            remaining = deadline - time.monotonic()
            stream += self.port.receive(remaining)
            for packet in self.protocol.take_packets(stream):
                # The echo of a Feetech request is a well-formed reply.
                status = None if packet in self._sent else self.protocol.status(packet.body)
                if status and packet.motor in motors and len(status.data) == size and not (size and status.refusal):
                    replies[packet.motor] = status
                    self._owed[packet.motor].clear()
            if remaining <= 0:
                break
        return replies

    def _send(self, request: Packet) -> None:
        self._sent.append(request)
        self.port.send(self.protocol.frame(request))

    def _name(self, motor: int) -> str:
        return f"motor {motor}" + (f" ({self._names[motor]})" if motor in self._names else "")

    def _silence(self, motors: Sequence[int], *, others_answer: bool) -> RobotError:
        advice = (
            "The others answer, so check its cable and its id."
            if others_answer
            else "Check the arm's power supply (USB does not power the servos), the cables, and that these are "
            f"{self.protocol.name} servos at {self.port.baud_rate} baud; `lerobot-rl scan port={self.port.path}` tells."
        )
        who = ", ".join(map(self._name, motors))
        return RobotError(f"{self.port.path}: no reply from {who} in {self._attempts} attempts. {advice}")

    def _heed(self, motor: int, alarms: int) -> None:
        if alarms & ~self.warnings[motor]:
            advice = "Remove the cause, then switch it off and on."
            raise MotorAlarm(f"{self.describe(motor)} reports {self._causes(alarms)}. This is a fault. {advice}")
        if fresh := alarms & ~self._warned:
            self._warned |= fresh
            log.warning(
                "%s reports %s. This is a warning, so the arm goes on.", self.describe(motor), self._causes(fresh)
            )

    def _causes(self, alarms: int) -> str:
        named = [text for bit, text in self.protocol.alarms.items() if alarms >> bit & 1]
        return " and ".join(named) or f"the alarm {alarms:#04x}"

    @staticmethod
    def _memory() -> collections.deque:
        return collections.deque(maxlen=_REMEMBERED)
