"""Virtual servos behind a pseudo-terminal, on a line that can be made as bad as a real one."""

import collections
import contextlib
import dataclasses
import fcntl
import itertools
import math
import os
import random
import select
import struct
import sys
import threading
import time
import tty
from typing import Self

from lerobot_rl.emulator import registers as presets
from lerobot_rl.emulator.servo import VirtualServo
from lerobot_rl.emulator.shafts import FreeShafts, Mechanism
from lerobot_rl.errors import check_flag, check_known, check_number
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.servos.packets import BROADCAST, OVERLOAD, Instruction, Packet

FAILURES = ("overheat", "overload", "unplug", "brownout")

_TCGETS2, _TERMIOS2 = 0x802C542A, struct.Struct("4IB19s2I")
_TICK = 0.02  # the most seconds between two moves
_LONGEST_MOVE = 0.5  # seconds; time in which the process did not run is not made up beyond this
_MOUNTS = (3650, 330, 250, 3200, 2140, 2100)  # the first five wrap within their joints' travel
_BYTE = 10 / 1_000_000  # seconds, with its start and stop bits
_TURNAROUND = 0.001  # seconds; one frame of full-speed USB
_SUPPLY_RESISTANCE = 0.1  # ohms. A guess.
_BROWNOUT_VOLTS, _BROWNOUT_SECONDS = 3.8, 0.3


@dataclasses.dataclass(frozen=True)
class Faults:
    """The chance of each mishap for each reply."""

    drop: float = 0.0
    corrupt: float = 0.0
    """One byte is changed."""
    echo: float = 0.0
    """The request, or its first bytes, come back first."""
    late: float = 0.0
    """A late reply comes only after the next request, where it does the most harm."""
    noise: float = 0.0
    """Stray bytes come first."""

    def __post_init__(self) -> None:
        for name, chance in vars(self).items():
            check_number(f"faults.{name}", chance, least=0)
        check_number("The sum of the faults", sum(vars(self).values()), most=1)


class VirtualBus:
    """Serves an arm's servos at `port`, from a thread, until it is closed.

    Args:
        ideal: Servos and a line without lag, heat, protections or transmission time.
        lockstep: Time passes only in `run`, and not by the clock.
        volts: Of the supply.
        registers: As "lerobot" leaves them, or the "factory".
        ids: Whether the servos have been given their ids and baud rate. Otherwise each has the id 1.

    Attributes:
        servos: By joint name. Hold `lock` to change them or the mechanism.
        faults: May be replaced at any time. `mishaps` counts those that happened.
        requests: The latest packets that it received.
        time: The seconds that have passed for the servos.
    """

    def __init__(
        self,
        arm: str = "so101",
        *,
        ideal: bool = False,
        lockstep: bool = False,
        volts: float = 5.0,
        registers: str = "lerobot",
        ids: bool = True,
        faults: Faults | None = None,
        seed: int = 0,
    ) -> None:
        self.kind = arm_kind(arm)
        self.ideal, self.lockstep = check_flag("ideal", ideal), check_flag("lockstep", lockstep)
        self.volts = check_number("volts", volts, least=3, most=9)
        check_known([registers], presets.PRESETS, "There are no registers")
        self.faults = faults or Faults()
        self.mishaps: collections.Counter[str] = collections.Counter()
        self.requests: collections.deque[Packet] = collections.deque(maxlen=10_000)
        self.lock = threading.RLock()
        self._protocol = protocol = self.kind.protocol
        self.servos: dict[str, VirtualServo] = {}
        for (joint, motor), mount in zip(self.kind.motors.items(), itertools.cycle(_MOUNTS)):
            stored = presets.permanent(protocol, registers, gripper=joint == self.kind.joints[-1])
            if not check_flag("ids", ids):
                stored |= {"id": 1, "baud_rate": next(iter(protocol.baud_rates.values()))}
            self.servos[joint] = VirtualServo(protocol, motor.id, motor.model, mount, stored)
        self.mechanism = self._make_mechanism()
        self.time = self._accounted = self._brownout_ends = self._amperes = 0.0
        self._random = random.Random(seed)
        self._stream, self._held = bytearray(), b""
        self._wall_time = time.monotonic()
        # Keeping the host's end open too lets hosts come and go.
        self._ours, self._theirs = os.openpty()
        tty.setraw(self._theirs)
        os.set_blocking(self._ours, False)
        self.port = os.ttyname(self._theirs)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="lerobot_rl-servos", daemon=True)
        self.advance()
        self._thread.start()

    def advance(self) -> None:
        """Bring the mechanism, and what the servos sense of it, up to the present."""
        with self.lock:
            before, self._wall_time = self._wall_time, time.monotonic()
            self._pass(0.0 if self.lockstep else min(self._wall_time - before, _LONGEST_MOVE))

    def run(self, seconds: float) -> None:
        """In lockstep, let time pass. Whatever a host has sent by now is obeyed first."""
        with self.lock:
            self._receive()
            self._pass(seconds)

    def fail(self, failure: str, joint: str = "elbow_flex") -> None:
        """One of `FAILURES`. Pulling a servo's cable also cuts off those beyond it, and a brownout is the supply's."""
        with self.lock:
            if failure == "overheat":
                self.servos[joint]["temperature"] = 68  # short of where it protects itself
            elif failure == "overload":
                self.servos[joint]["alarms"] = OVERLOAD
            elif failure == "brownout":
                self._brownout_ends = self.time + _BROWNOUT_SECONDS
            else:
                for beyond in self.kind.joints[self.kind.joints.index(joint) :]:
                    self.servos[beyond].connected = False

    def connect_only(self, joint: str | None) -> None:
        """Plug one servo alone into the board or, with None, all of them."""
        with self.lock:
            for name, servo in self.servos.items():
                servo.connected = joint in (name, None)
                servo.power_cycle()

    def close(self) -> None:
        """To a host, this is the USB cable being pulled."""
        if not self._closing.is_set():
            self._closing.set()
            self._thread.join()
            os.close(self._ours)
            os.close(self._theirs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _make_mechanism(self) -> Mechanism:
        return FreeShafts(list(self.servos.values()), self.ideal)

    def _pass(self, seconds: float) -> None:
        ticks = max(math.ceil(seconds / _TICK), 1)
        for _ in range(ticks):
            self._tick(seconds / ticks)

    def _tick(self, seconds: float) -> None:
        servos = self.servos.values()
        self.mechanism.advance([servo.target() for servo in servos], seconds)
        self.time += seconds
        for servo, angle in zip(servos, self.mechanism.angles.tolist(), strict=True):
            servo.sense(angle)
        # Over less time, a mechanism's own time step would look like a great speed.
        if (elapsed := self.time - self._accounted) >= _TICK / 2 and not self.ideal:
            self._accounted = self.time
            supply = _BROWNOUT_VOLTS if self.time < self._brownout_ends else self.volts
            for servo in servos:
                servo.volts = max(supply - _SUPPLY_RESISTANCE * self._amperes, supply / 2)
            self._amperes = sum(servo.run(elapsed) for servo in servos)

    def _serve(self) -> None:
        while not self._closing.is_set():
            readable = select.select([self._ours], [], [], _TICK)[0]
            with self.lock:
                if readable:
                    self._receive()
                else:
                    self._stream.clear()  # as a servo gives up on a packet after a gap
                    self.advance()

    def _receive(self) -> None:
        while select.select([self._ours], [], [], 0)[0]:
            self._stream += os.read(self._ours, 4096)
            for request in self._protocol.take_packets(self._stream):
                arrived = time.monotonic()
                self.advance()
                replies = self._answer(request)
                if replies and not (self.ideal or self.lockstep):
                    time.sleep(max(0.0, arrived + self._transmission(request, replies) - time.monotonic()))
                with contextlib.suppress(BlockingIOError):  # nobody is reading
                    os.write(self._ours, replies)
            if not self.lockstep:  # others may want the lock
                return

    def _transmission(self, request: Packet, replies: bytes) -> float:
        """The seconds from a request's start until the host has the last reply."""
        asked = [servo for servo in self.servos.values() if request.motor in (servo["id"], BROADCAST)]
        delays = sum(2e-6 * servo["return_delay"] for servo in asked)
        return _TURNAROUND + delays + _BYTE * (len(self._protocol.frame(request)) + len(replies))

    def _listening(self) -> list[VirtualServo]:
        """Those whose baud rate the host uses, which only Linux tells."""
        if sys.platform != "linux":
            return list(self.servos.values())
        # Unlike tcgetattr, this also tells a rate that was set as a number, which is how LeRobot sets it.
        *_, rate = _TERMIOS2.unpack(fcntl.ioctl(self._theirs, _TCGETS2, bytes(_TERMIOS2.size)))
        return [servo for servo in self.servos.values() if servo["baud_rate"] == self._protocol.baud_rates.get(rate)]

    def _answer(self, request: Packet) -> bytes:
        self.requests.append(request)
        replies = [reply for servo in self._listening() if (reply := servo.answer(request))]
        if len(set(replies)) > len({reply.motor for reply in replies}):
            return self._random.randbytes(8)  # servos that share an id talk over one another
        replies = list(dict.fromkeys(replies))
        if request.body[0] == Instruction.SYNC_READ:
            order = request.body[1 + 2 * self._protocol.word :]
            replies.sort(key=lambda reply: order.index(reply.motor))
        if not replies:
            return b""
        overdue, self._held = self._held, b""
        return overdue + b"".join(self._spoil(self._protocol.frame(reply), request) for reply in replies)

    def _spoil(self, reply: bytes, request: Packet) -> bytes:
        chances, draw = vars(self.faults), self._random
        mishap = draw.choices([*chances, ""], [*chances.values(), max(0, 1 - sum(chances.values()))])[0]
        if not mishap:
            return reply
        self.mishaps[mishap] += 1
        match mishap:
            case "corrupt":
                at = draw.randrange(len(reply))
                return reply[:at] + bytes([reply[at] ^ draw.randrange(1, 256)]) + reply[at + 1 :]
            case "echo":
                return self._protocol.frame(request)[: draw.choice([None, None, 1, 2, 5])] + reply
            case "noise":
                return draw.randbytes(draw.randint(1, 8)) + reply
            case "late":
                self._held += reply
        return b""
