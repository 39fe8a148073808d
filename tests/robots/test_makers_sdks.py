"""The makers' own SDKs as independent peers: they drive our emulator, and send the bytes that we send."""

import time

import dynamixel_sdk
import pytest
import scservo_sdk

from lerobot_rl.emulator.bus import VirtualBus
from lerobot_rl.robots.kinds import ARMS
from lerobot_rl.robots.servos.bus import Bus
from lerobot_rl.testing.serial_line import IDS

GOALS = dict(zip(IDS, (0, 255, 1023, 2047, 3000, 4095), strict=True))


def feetech_session(port):
    servos = scservo_sdk.sms_sts(port)
    yield servos.ping(1)
    yield servos.write2ByteTxRx(2, 31, servos.scs_toscs(-1000, 11))
    yield servos.read2ByteTxRx(2, 31)
    writer, reader = scservo_sdk.GroupSyncWrite(servos, 42, 2), scservo_sdk.GroupSyncRead(servos, 42, 2)
    for motor, goal in GOALS.items():
        writer.addParam(motor, list(goal.to_bytes(2, "little")))
        reader.addParam(motor)
    yield writer.txPacket(), reader.txRxPacket(), [reader.getData(motor, 42, 2) for motor in IDS]
    yield servos.write1ByteTxRx(2, 40, 1)
    yield lambda: servos.ReadPos(2)[0]


def dynamixel_session(port):
    servos = dynamixel_sdk.PacketHandler(2.0)
    # Version 4.1.0 stuffs a copy of the packet, and then sends the original. This makes it send the copy.
    stuff = servos.addStuffing
    servos.addStuffing = lambda packet: packet.__setitem__(slice(None), stuff(packet))
    yield servos.ping(port, 1)
    yield servos.write4ByteTxRx(port, 1, 20, 0xFFFDFFFF)  # which needs stuffing, both ways
    yield servos.read4ByteTxRx(port, 1, 20)
    writer, reader = (
        kind(port, servos, 116, 4) for kind in (dynamixel_sdk.GroupSyncWrite, dynamixel_sdk.GroupSyncRead)
    )
    for motor, goal in GOALS.items():
        writer.addParam(motor, list(goal.to_bytes(4, "little")))
        reader.addParam(motor)
    yield writer.txPacket(), reader.txRxPacket(), [reader.getData(motor, 116, 4) for motor in IDS]
    yield servos.write1ByteTxRx(port, 2, 64, 1)
    yield lambda: servos.read4ByteTxRx(port, 2, 132)[0]


def recording(owner, method):
    sent, send = [], getattr(owner, method)
    setattr(owner, method, lambda data: sent.append(bytes(data)) or send(data))
    return sent


@pytest.mark.parametrize(
    ("arm", "sdk", "session", "motor", "offset", "stored"),
    [
        ("so101", scservo_sdk, feetech_session, 2, -1000, 2048 + 1000),
        ("koch", dynamixel_sdk, dynamixel_session, 1, -0x20001, 0xFFFDFFFF),
    ],
    ids=["feetech", "dynamixel"],
)
def test_the_sdk_drives_the_emulator_with_the_same_bytes(closing, arm, sdk, session, motor, offset, stored):
    port = sdk.PortHandler(closing(VirtualBus(arm, ideal=True)).port)
    assert port.setBaudRate(1_000_000)
    port.isPacketTimeout = lambda: time.sleep(0.001)  # its own patience is too short for a busy machine
    theirs = recording(port, "writePort")
    *results, position = session(port)
    assert results == [
        (ARMS[arm].motors["shoulder_pan"].model, 0, 0),
        (0, 0),
        (stored, 0, 0),
        (0, 0, list(GOALS.values())),
        (0, 0),
    ]
    while position() != GOALS[2]:
        assert len(theirs) < 20_000, "the servo never reached its goal"
    port.closePort()

    bus = closing(Bus(closing(VirtualBus(arm)).port, ARMS[arm].protocol, timeout=30))
    ours = recording(bus.port, "send")
    bus.write(motor, "homing_offset", offset)
    bus.read(motor, "homing_offset")
    bus.sync_write("goal", GOALS)
    bus.sync_read(IDS, "goal")
    bus.write(2, "torque", 1)
    bus.read(2, "position")
    assert ours == theirs[theirs.index(ours[0]) :][:6]
