"""Virtual servos behind a pseudo-terminal, on a line that can be made as bad as a real one."""

import collections
import contextlib
import dataclasses
import os
import random
import select
import termios
import threading
import time
import tty
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from lerobot_rl.emulator.servo import VirtualServo
from lerobot_rl.errors import check_number
from lerobot_rl.robot.kinds import IDS, JOINTS, arm_kind
from lerobot_rl.robot.servos.bus import BAUD_RATE
from lerobot_rl.robot.servos.packets import Instruction, Packet

FAILURES = ("overheat", "overload", "unplug")

_TICK = 0.02  # seconds between moves while the line is quiet
_LONGEST_MOVE = 0.5  # seconds; time in which the process did not run is not made up beyond this
_MOUNTS = (3650, 330, 250, 3200, 2140, 2100)  # the first five wrap within their joints' travel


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


class Mechanism(Protocol):
    """What the servos turn."""

    angles: np.ndarray
    """`[6]` radians. Writing to it is moving the arm by hand."""

    def advance(self, targets: Sequence[float | None], seconds: float) -> None:
        """Let time pass, with each servo pulling toward its target, or limp."""


class FreeShafts:
    """Servos that carry nothing, and turn at their top speed."""

    def __init__(self) -> None:
        self.angles = np.zeros(len(JOINTS))

    def advance(self, targets: Sequence[float | None], seconds: float) -> None:
        reach = 5.0 * seconds
        for joint, target in enumerate(targets):
            if target is not None:
                self.angles[joint] += min(max(target - self.angles[joint], -reach), reach)


class VirtualBus:
    """Serves an arm's servos at `port`, from a thread, until it is closed.

    Attributes:
        servos: By joint name. Hold `lock` to change them or the mechanism.
        faults: May be replaced at any time. `mishaps` counts those that happened.
        requests: The latest packets that it received.
    """

    def __init__(
        self, arm: str = "so101", mechanism: Mechanism | None = None, *, faults: Faults | None = None, seed: int = 0
    ) -> None:
        kind = arm_kind(arm)
        self.mechanism = mechanism or FreeShafts()
        self.faults = faults or Faults()
        self.mishaps: collections.Counter[str] = collections.Counter()
        self.requests: collections.deque[Packet] = collections.deque(maxlen=10_000)
        self.lock = threading.RLock()
        parts = zip(JOINTS, IDS, kind.models, _MOUNTS, strict=True)
        self.servos = {joint: VirtualServo(kind.protocol, *settings) for joint, *settings in parts}
        self._protocol = kind.protocol
        self._random = random.Random(seed)
        self._held = b""
        self._time = time.monotonic()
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
            before, self._time = self._time, time.monotonic()
            targets = [servo.target() for servo in self.servos.values()]
            self.mechanism.advance(targets, min(self._time - before, _LONGEST_MOVE))
            for servo, angle in zip(self.servos.values(), self.mechanism.angles.tolist(), strict=True):
                servo.sense(angle)

    def fail(self, failure: str, joint: str = "elbow_flex") -> None:
        """One of `FAILURES`. Pulling a servo's cable also cuts off those beyond it."""
        with self.lock:
            if failure == "overheat":
                self.servos[joint]["temperature"] = 68  # short of where it protects itself
            elif failure == "overload":
                self.servos[joint]["alarms"] = 1 << 5
            else:
                for beyond in JOINTS[JOINTS.index(joint) :]:
                    self.servos[beyond].connected = False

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

    def _serve(self) -> None:
        stream = bytearray()
        while not self._closing.is_set():
            if select.select([self._ours], [], [], _TICK)[0]:
                received = os.read(self._ours, 4096)
                stream += received if self._baud_rate_matches() else b""
            else:
                stream.clear()  # as a servo gives up on a packet after a gap
                self.advance()
            for request in self._protocol.take_packets(stream):
                with self.lock:
                    self.advance()
                    replies = self._answer(request)
                with contextlib.suppress(BlockingIOError):  # nobody is reading
                    os.write(self._ours, replies)

    def _baud_rate_matches(self) -> bool:
        speed = getattr(termios, f"B{BAUD_RATE}", None)  # only Linux tells
        return speed is None or termios.tcgetattr(self._theirs)[tty.OSPEED] == speed

    def _answer(self, request: Packet) -> bytes:
        self.requests.append(request)
        replies = [reply for servo in self.servos.values() if (reply := servo.answer(request))]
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
