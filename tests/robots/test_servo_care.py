"""The registers that the arm sets, a long grip, and warnings as against faults."""

import numpy as np
import pytest

from lerobot_rl.emulator.bus import VirtualBus
from lerobot_rl.errors import ConfigError, RobotError
from lerobot_rl.robots.arm import Arm

SHUT, OPEN = np.array([0, 0, 0, 0, 0, -1.0]), np.array([0, 0, 0, 0, 0, 0.5])


def eeprom_writes(emulator):
    return sum(servo.eeprom_writes for servo in emulator.servos.values())


@pytest.mark.parametrize("arm", ["so101", "koch"])
@pytest.mark.parametrize("registers", ["lerobot", "factory"])
def test_eeprom_is_written_only_where_it_differs_and_then_lasts(rig, arm, registers):
    emulator, reach = rig(arm, registers=registers)
    written = []
    for _ in range(2):
        before = eeprom_writes(emulator)
        with Arm(**reach) as follower:
            follower.power_on()
            for joint, motor in emulator.kind.motors.items():
                assert {name: emulator.servos[joint][name] for name in motor.settings} == motor.settings
        written.append(eeprom_writes(emulator) - before)
        emulator.connect_only(None)  # which takes their power away
    assert [bool(count) for count in written] == [registers == "factory", False]
    assert emulator.servos["elbow_flex"]["p_gain"] == (16 if arm == "so101" else 400)  # a Dynamixel's is in RAM


def test_p_gain_is_for_feetechs(rig):
    with pytest.raises(ConfigError, match="p_gain is for Feetech"):
        Arm(**rig("koch")[1], p_gain=32)


def test_an_arm_whose_positions_do_not_wrap_is_read_rightly_and_starts(arm_env):
    emulator, env = arm_env(control="joints")
    emulator.mechanism.angles[:] = folded = 0.8, -1.65, 1.55, 1.5, 0, 0
    for servo in emulator.servos.values():
        servo.power_cycle()
        servo["phase"] = 0x1C
    emulator.advance()
    assert not all(0 <= servo["position"] < 4096 for servo in emulator.servos.values())
    env.rig.connect(hold=False)
    assert env.arm.position == pytest.approx(folded, abs=0.005)
    assert env.reset()[0]["state"][:5] == pytest.approx(np.zeros(5), abs=0.01)
    assert {servo["phase"] for servo in emulator.servos.values()} == {0x0C}


@pytest.mark.parametrize(("arm", "registers"), [("so101", "lerobot"), ("so101", "factory"), ("koch", "factory")])
def test_a_long_grip_neither_trips_nor_overheats(arm_env, arm, registers):
    emulated = {"registers": registers, "volts": 7.4 if arm == "so101" else 5}
    emulator, env = arm_env(arm, emulated=emulated, control="joints", max_steps=999)
    gripper, emulator.mechanism.stops[5, 0] = emulator.servos["gripper"], 0.21
    env.reset()
    for _ in range(30):
        env.step(SHUT)
        assert not gripper["alarms"]
    gripper.run(3600)  # an hour more of the same
    assert gripper["temperature"] < 50 and gripper["torque"] and not gripper["alarms"]
    assert gripper["load"] == (-200 if arm == "so101" else -350)  # thousandths, and milliamperes

    assert [env.step(OPEN)[0]["state"][5] for _ in range(4)][-1] > 0.9  # it opens at its full speed again


@pytest.mark.parametrize(("arm", "volts"), [("so101", 7.4), ("koch", 5)])
def test_a_new_gripper_that_is_not_eased_off_does_overheat(closing, arm, volts):
    line = closing(VirtualBus(arm, lockstep=True, registers="factory", volts=volts))
    gripper, line.mechanism.stops[5] = line.servos["gripper"], (0, 0)
    gripper[line.kind.protocol.effort[0]] //= 2 if arm == "so101" else 1
    gripper["goal"], gripper["torque"] = gripper["position"] - 300, 1
    line.run(0.1), gripper.run(600)
    assert gripper["temperature"] > 70 and not gripper["torque"]


def test_a_gripper_that_trips_while_the_policy_thinks_keeps_its_object(arm_env, caplog):
    emulator, env = arm_env(control="joints")
    emulator.mechanism.stops[5, 0] = 0.6
    env.reset(), env.step(SHUT)
    emulator.run(3)
    env.step(SHUT)
    assert "(gripper) reports an overload. This is a warning" in caplog.text
    assert all(servo["torque"] for servo in emulator.servos.values())


def test_a_voltage_flag_is_one_warning_and_the_episode_goes_on(arm_env, caplog):
    emulator, env = arm_env()
    env.reset()
    emulator.fail("brownout")
    for _ in range(12):
        env.step(np.zeros(4))
    assert caplog.text.count("reports a supply voltage out of range. This is a warning") == 1
    assert all(servo["torque"] for servo in emulator.servos.values())


def test_a_servo_that_lets_go_at_a_voltage_flag_is_a_fault(arm_env):
    emulator, env = arm_env("koch", control="joints")
    env.reset()
    emulator.volts = 3.2
    with pytest.raises(RobotError, match="has turned its torque off"):
        for _ in range(11):
            env.step(OPEN)
