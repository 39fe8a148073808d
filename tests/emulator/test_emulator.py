"""The emulator against figures from elsewhere: bam's, Robonine's, and the makers' tables."""

import numpy as np
import pytest

from lerobot_rl.emulator.bus import VirtualBus
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.emulator_client import EmulatedCapture, EmulatorClient
from lerobot_rl.robots.servos.bus import Bus
from lerobot_rl.robots.servos.feetech import FEETECH
from lerobot_rl.robots.servos.packets import OVERLOAD, VOLTAGE

ANY_STEP = np.full(6, np.inf)


@pytest.fixture
def posed(rig, closing):
    """Makes an emulator with a scene, and a powered arm that a hand has just let go of in the zero pose."""

    def make(p_gain=None, **options):
        emulator, reach = rig(scene=True, **options)
        hand = closing(EmulatorClient.at(emulator.port))
        next(hand.guide([np.zeros(6)]))
        arm = closing(Arm(**reach, p_gain=p_gain, clock=hand))
        arm.power_on()
        emulator.run(1)
        return emulator, arm

    return make


@pytest.mark.parametrize(("p_gain", "volts", "stiffness"), [(16, 5, 6.0), (16, 7.4, 8.9), (32, 7.4, 17.8)])
def test_a_joint_droops_by_its_load_over_the_stiffness_that_bam_found(posed, p_gain, volts, stiffness):
    _, arm = posed(p_gain, volts=volts)
    load = 9.81 * (0.104 * 0.095 + 0.079 * 0.172 + 0.087 * 0.221 + 0.012 * 0.249)  # the links beyond the elbow
    assert arm.read()[2] == pytest.approx(load / stiffness, abs=0.052 / stiffness + 0.003)


def test_friction_swallows_a_small_move_and_the_gears_have_play(posed):
    emulator, arm = posed()
    start = arm.read()[0]
    arm.move(np.array([start + 0.006, 0, 0, 0, 0, 0]), ANY_STEP)
    emulator.run(1)
    assert arm.read()[0] == start
    scene, swing = emulator.mechanism, []
    for push in (0.004, -0.004):  # N·m, short of what turns the gears
        scene.data.joint("shoulder_pan").qfrc_applied[:] = scene.data.joint("shoulder_pan_play").qfrc_applied[:] = push
        emulator.servos["shoulder_pan"]["torque"] = 0
        emulator.run(0.5)
        swing.append(arm.read()[0])
    assert np.degrees(np.ptp(swing)) == pytest.approx(0.87, abs=0.15)


@pytest.mark.parametrize("ideal", [False, True])
def test_a_limp_arm_falls_once_the_hand_lets_go_unless_it_is_ideal(posed, ideal):
    emulator, arm = posed(ideal=ideal)
    assert (np.abs(arm.read()).max() < 0.005) == ideal
    arm.release()
    emulator.mechanism.held = False
    emulator.run(0.7)
    assert (emulator.mechanism.data.site("tool").xpos[2] < 0.05) != ideal


@pytest.mark.parametrize(("registers", "trips"), [("lerobot", True), ("factory", False)])
def test_half_torque_trips_the_gripper_after_two_seconds_with_lerobots_registers_only(closing, registers, trips):
    line = closing(VirtualBus(lockstep=True, registers=registers))
    gripper, line.mechanism.stops[5] = line.servos["gripper"], (0, 0)
    gripper["torque_limit"], gripper["goal"], gripper["torque"] = 500, gripper["position"] - 300, 1
    line.run(1.9)
    assert (gripper["alarms"], gripper["load"]) == (0, -500)
    line.run(0.2)
    assert (gripper["alarms"], gripper["load"]) == ((OVERLOAD, -200) if trips else (0, -500))


def test_a_feetech_flags_a_brownout_while_it_lasts_and_keeps_holding(closing):
    line = closing(VirtualBus(lockstep=True))
    elbow = line.servos["elbow_flex"]
    elbow["goal"], elbow["torque"] = elbow["position"], 1
    line.fail("brownout")
    line.run(0.1)
    assert (elbow["alarms"], elbow["voltage"], elbow["torque"]) == (VOLTAGE, 38, 1)
    line.run(0.5)
    assert (elbow["alarms"], elbow["voltage"]) == (0, 50)


def test_a_locked_feetech_forgets_what_was_written(closing):
    line = closing(VirtualBus(lockstep=True))
    bus = closing(Bus(line.port, FEETECH, timeout=0.5))
    for lock, remembered in ((1, 16), (0, 20)):
        bus.write(1, "lock", lock)
        bus.write(1, "p_gain", 20)
        line.connect_only(None)
        assert bus.read(1, "p_gain") == remembered


def test_a_reply_waits_for_the_wire_and_the_return_delay(closing):
    line = closing(VirtualBus("koch", registers="factory"))
    request = line.kind.protocol.sync_read(line.kind.ids, 132, 4)
    bits = 10 * (20 + 6 * 15)
    assert line._transmission(request, bytes(6 * 15)) == pytest.approx(bits / 1e6 + 6 * 500e-6 + 0.001)


def test_cameras_have_a_chosen_size_and_show_the_past_with_noise(closing):
    emulator = closing(Emulator(lockstep=True, image_size=[24, 40], camera_latency=0.2, camera_noise=3))
    camera, hand = closing(EmulatedCapture(emulator.port, "front")), closing(EmulatorClient.at(emulator.port))

    def frame():
        return np.asarray(camera.grab()[0]).astype(float)

    emulator.run(0.5)
    before = frame()
    assert before.shape == (24, 40, 3) and (frame() - before).std() == pytest.approx(3 * 2**0.5, rel=0.1)
    hand.ask("place_cube", seed=3)
    emulator.run(0.15)
    assert np.abs(frame() - before).max() < 25
    emulator.run(0.1)
    assert np.abs(frame() - before).max() > 80


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"volts": 12}, "volts must be"), ({"registers": "Lerobt"}, "'lerobot'"), ({"camera_noise": -1}, "camera_noise")],
)
def test_an_impossible_emulator_is_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        Emulator(scene=False, **options)
