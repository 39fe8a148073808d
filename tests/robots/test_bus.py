import random
import time

import pytest

from lerobot_rl.emulator.bus import Faults, VirtualBus
from lerobot_rl.emulator.servo import VirtualServo
from lerobot_rl.errors import ConfigError, RobotError
from lerobot_rl.robots.kinds import ARMS
from lerobot_rl.robots.servos.bus import Bus, MotorAlarm
from lerobot_rl.robots.servos.dynamixel import DYNAMIXEL
from lerobot_rl.robots.servos.feetech import FEETECH
from lerobot_rl.robots.servos.packets import Packet
from lerobot_rl.testing.serial_line import IDS, count_wrong_readings

both = pytest.mark.parametrize("arm", ["so101", "koch"])


@pytest.fixture
def connect(closing):
    def make(arm="so101", timeout=0.2, **options):
        line = closing(VirtualBus(arm, ideal=True))
        return line, closing(Bus(line.port, ARMS[arm].protocol, names=ARMS[arm].names, timeout=timeout, **options))

    return make


@both
def test_registers_are_read_and_written_singly_and_together(connect, arm):
    line, bus = connect(arm)
    assert bus.scan(IDS) == {motor.id: motor.model for motor in ARMS[arm].motors.values()}
    bus.write(3, "homing_offset", -1234)
    bus.sync_write("goal", {1: 7, 6: 4095})
    assert bus.sync_read([6, 1], "goal") == [4095, 7]
    assert bus.read(3, "homing_offset") == line.servos["elbow_flex"]["homing_offset"] == -1234


def test_a_value_that_looks_like_a_dynamixel_header_survives(connect):
    _, bus = connect("koch")
    bus.write(1, "homing_offset", -0x20001)  # FF FF FD FF
    assert bus.read(1, "homing_offset") == -0x20001


def test_an_offset_beyond_eleven_bits_is_refused_rather_than_changing_sign(connect):
    with pytest.raises(ConfigError, match="-2047 to 2047, not 2048"):
        connect()[1].write(1, "homing_offset", 2048)


@both
@pytest.mark.parametrize("mishap", ["drop", "corrupt", "echo", "late", "noise"])
def test_a_bad_line_never_gives_a_wrong_reading(connect, arm, mishap):
    line, bus = connect(arm, timeout=0.002, attempts=15)
    line.faults = Faults(**{mishap: 0.15})
    assert count_wrong_readings(line, bus, cycles=60) == 0
    assert line.mishaps[mishap] > 25


def test_a_late_confirmation_does_not_stand_in_for_a_refusal(connect):
    line, bus = connect("koch", timeout=0.002, attempts=15)
    line.faults = Faults(late=0.3)
    for _ in range(10):
        bus.write(1, "torque", 1)
        with pytest.raises(RobotError, match="refused mode=4: .*torque is on"):
            bus.write(1, "mode", 4)


@both
def test_a_silent_motor_is_named_and_waiting_for_it_is_not_spinning(connect, arm, monkeypatch):
    line, bus = connect(arm, timeout=0.02)
    line.servos["wrist_flex"].connected = False
    waits, receive = [], bus.port.receive
    monkeypatch.setattr(bus.port, "receive", lambda timeout: waits.append(timeout) or receive(timeout))
    with pytest.raises(RobotError, match=rf"{line.port}: no reply from motor 4 \(wrist_flex\) in 6 .* its cable"):
        bus.sync_read(IDS, "position")
    assert len(waits) < 40


@both
def test_an_alarm_is_named_and_the_motor_can_still_be_turned_off(connect, arm):
    line, bus = connect(arm)
    bus.write(3, "torque", 1)
    line.fail("overload")
    with pytest.raises(MotorAlarm, match=r"motor 3 \(elbow_flex\) reports an overload"):
        bus.sync_read(IDS, "position")
    bus.write(3, "torque", 0)
    assert line.servos["elbow_flex"]["torque"] == 0


def test_errors_name_the_likely_cause(connect, tmp_path):
    line, bus = connect(baud_rate=57600, timeout=0.001)
    with pytest.raises(RobotError, match="power supply.* at 57600 baud"):
        bus.read(1, "position")
    (tmp_path / "file").touch()
    for port, cause in [(line.port, "another program"), (tmp_path / "no", "no such"), (tmp_path / "file", "not a ser")]:
        with pytest.raises(RobotError, match=f"Cannot open {port}: .*{cause}"):
            Bus(str(port), FEETECH)
    line.close()
    with pytest.raises(RobotError, match="Lost the connection"):
        bus.read(1, "position")


def test_the_reply_to_an_interrupted_read_is_not_taken_for_the_next(connect, monkeypatch):
    line, bus = connect()
    line.faults = Faults(late=1)

    def interrupt(timeout):
        while not line.mishaps:
            time.sleep(0.001)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bus.port, "receive", interrupt)
        bus.read(1, "position")
    line.faults = Faults()
    assert bus.read(1, "max_position") == 4095


@pytest.mark.parametrize("protocol", [FEETECH, DYNAMIXEL], ids=lambda protocol: protocol.name)
def test_fuzzed_streams_neither_hang_nor_crash_either_end(protocol):
    draw, servo, found = random.Random(0), VirtualServo(protocol, 1, 777, 0), 0
    for _ in range(3000):
        body = bytes([draw.choice([1, 2, 3, 0x55, 0x82, 0x83, 0xFF])])
        body += bytes(draw.choices([0, 1, 2, 5, 0xFD, 0xFF, draw.randrange(256)], k=draw.randrange(12)))
        packet = Packet(draw.choice([servo["id"] % 254, 254]), body)
        frame = protocol.frame(packet)
        assert list(protocol.take_packets(bytearray(frame))) == [packet]
        pieces = [frame, frame[: draw.randrange(len(frame))], protocol.header, draw.randbytes(draw.randrange(20))]
        stream = bytearray()
        for piece in draw.choices(pieces, k=5):
            stream += piece
            for taken in protocol.take_packets(stream):
                found += 1
                protocol.status(taken.body)
                if reply := servo.answer(taken):
                    protocol.frame(reply)
                servo.sense(0.1)
            assert len(stream) < 1040
    assert found > 1000
