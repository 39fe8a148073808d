"""A servo in software: its memory, and how it answers instructions. Something else turns its shaft."""

import math
from collections.abc import Mapping

from lerobot_rl.emulator import registers as presets
from lerobot_rl.robots.servos.dynamixel import CURRENT_MODE, MULTI_TURN_MODES
from lerobot_rl.robots.servos.feetech import FEETECH, MULTI_TURN_PHASE
from lerobot_rl.robots.servos.motor import ROOM, STS3215, XL330, Drive
from lerobot_rl.robots.servos.packets import (
    BROADCAST,
    OVERHEATING,
    OVERLOAD,
    TICKS,
    VOLTAGE,
    Instruction,
    Packet,
    Protocol,
)

_UNKNOWN_INSTRUCTION, _OUT_OF_RANGE, _NO_ACCESS = 2, 4, 7  # Dynamixel's numbers
_FIRMWARE = 52
_SENSED = ("model", "position", "velocity", "load", "voltage", "temperature", "alarms")


class VirtualServo:
    """Registers are items: `servo["temperature"] = 80`.

    It has the habits that catch hosts out: it wakes with a stale goal, its encoder wraps wherever the horn happens
    to be mounted, a Feetech turns its torque on at a goal beyond its limits and forgets what was written while it was
    locked, and a Dynamixel locks its settings while the torque is on.

    Args:
        mount: What the encoder reads when the joint is at zero.
        stored: Its EEPROM. By default that is the factory's.

    Attributes:
        eeprom_writes: How often a host has written there.
    """

    def __init__(
        self, protocol: Protocol, motor: int, model: int, mount: int, stored: Mapping[str, int] | None = None
    ) -> None:
        self.connected = True
        self.volts = 5.0
        self.eeprom_writes = 0
        self._protocol, self._motor = protocol, STS3215 if protocol is FEETECH else XL330
        self._memory = bytearray(256)
        self._mount = self._encoder = mount
        self._angle = self._earlier_angle = 0.0
        self._temperature = ROOM
        stored = stored or presets.permanent(protocol, "factory", gripper=False)
        for name, value in {"id": motor, "model": model, **stored}.items():
            self[name] = value
        self._eeprom = self._memory[: protocol.registers["torque"].address]
        self.power_cycle()

    def power_cycle(self) -> None:
        self._memory[:] = self._eeprom.ljust(len(self._memory), b"\0")
        self._turns: int | None = None  # that the shaft had made at power-on
        self._strained = 0.0  # seconds for which it has been over its overload torque
        self._tripped = self._flagged = False  # by an overload, and by its voltage
        fresh = presets.at_power_on(self._protocol, self["max_torque"] if self._protocol is FEETECH else 0)
        for name, value in (fresh | {"temperature": round(self._temperature), "voltage": 50}).items():
            self[name] = value

    def __getitem__(self, name: str) -> int:
        register = self._protocol.registers[name]
        if register.size == 1:  # as most are, and each tick reads dozens
            return self._memory[register.address]
        return register.decode(self._memory[register.span])

    def __setitem__(self, name: str, value: int) -> None:
        register = self._protocol.registers[name]
        self._memory[register.span] = register.encode(value)

    def sense(self, angle: float) -> None:
        """Tell it where its joint is, in radians."""
        self._angle, self._encoder = angle, self._mount + round(angle * TICKS / math.tau)
        if not self["torque"]:  # a hand may move it in no time, which is no speed of the motor's
            self._earlier_angle = angle
        if self._turns is None:
            self._turns = self._encoder // TICKS
        position = self._encoder - TICKS * self._turns + self._protocol.offset_sign * self["homing_offset"]
        self["position"] = position if self._is_multi_turn() else position % TICKS

    def target(self) -> float | None:
        """The angle that it pulls its joint toward, or None if it is limp."""
        if not self["torque"]:
            return None
        goal = self["goal"]
        if self._protocol is FEETECH or not self._is_multi_turn():
            goal = min(max(goal, self["min_position"]), self["max_position"])
        return (self._encoder - self._mount + goal - self["position"]) * math.tau / TICKS

    def drive(self) -> Drive:
        """Without torque its motor is disconnected, and does not even brake."""
        return self._motor.drive(self["p_gain"], self._duty_limit(), self.volts) if self["torque"] else Drive(0, 0, 0)

    def run(self, seconds: float) -> float:
        """Let time pass for its heat and its protections. Returns the amperes that it draws from the supply."""
        speed, self._earlier_angle = (self._angle - self._earlier_angle) / seconds, self._angle
        target, limit = self.target(), self._duty_limit()
        demand = 0.0 if target is None else self._motor.gain * self["p_gain"] * (target - self._angle)
        duty = min(max(demand, -limit), limit)
        current = 0.0 if target is None else self._motor.current(duty, self.volts, speed)
        self["load"] = round(1000 * (duty if self._protocol is FEETECH else min(max(current, -30), 30)))

        before, self._temperature = self._temperature, self._motor.warmed(self._temperature, current, seconds)
        self["temperature"] = min(max(self["temperature"] + round(self._temperature) - round(before), 0), 255)
        if self["temperature"] > self["max_temperature"]:
            self._raise_alarm(OVERHEATING)
        self["voltage"] = round(10 * self.volts)
        flagged = not self["min_voltage"] <= self["voltage"] <= self["max_voltage"]
        if flagged:
            self._raise_alarm(VOLTAGE)
        elif self._flagged and self._protocol is FEETECH:  # a Dynamixel's alarms last until it restarts
            self["alarms"] &= ~VOLTAGE
        self._flagged = flagged
        if self._protocol is FEETECH:
            self._time_overload(abs(demand), abs(duty), seconds)
        return max(duty * current, 0.0)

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
        if address < len(self._eeprom):
            self.eeprom_writes += 1
            if self._protocol is not FEETECH or not self["lock"]:
                kept = slice(address, min(end, len(self._eeprom)))
                self._eeprom[kept] = self._memory[kept]
        return 0

    def _duty_limit(self) -> float:
        name, full = self._protocol.effort
        limit = min(abs(self[name]) / full, self._motor.full_duty)
        if self._tripped:
            return min(limit, self["protective_torque"] / 100)
        if self._protocol is not FEETECH and self["mode"] == CURRENT_MODE:
            return min(limit, abs(self["goal_current"]) / 1000 * self._motor.resistance / self.volts)  # as at a stall
        return limit

    def _raise_alarm(self, alarm: int) -> None:
        self["alarms"] |= alarm
        if alarm & self["unloading"]:
            self["torque"] = 0

    def _time_overload(self, demand: float, duty: float, seconds: float) -> None:
        """Too long above the overload torque, it falls back to the protective torque until less is asked of it."""
        threshold = self["overload_torque"] / 100
        self._strained = self._strained + seconds if duty > threshold else 0.0
        if self._strained > self["protection_time"] / 100:
            self._tripped = True
            self["alarms"] |= OVERLOAD
        elif self._tripped and demand <= threshold:
            self._tripped = False
            self["alarms"] &= ~OVERLOAD

    def _is_multi_turn(self) -> bool:
        if self._protocol is FEETECH:
            return bool(self["phase"] & MULTI_TURN_PHASE)
        return self["mode"] in MULTI_TURN_MODES
