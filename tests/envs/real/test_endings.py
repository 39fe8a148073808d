"""How the torque goes: at rest after a normal end, by degrees after Ctrl-C, and at once after a second or a fault."""

import contextlib
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl import signals
from lerobot_rl.errors import RobotError

SIDEWAYS = np.array([0, 1.0, 0, -1])
MAIN = threading.main_thread().ident


class Log:
    """What the arm did at each tick of its emulator. `when` is called with this at each."""

    def __init__(self, emulator, when=lambda log: None):
        self.powered, self.tool, self.targets, self.times = [], [], [], []
        scene, advance = emulator.mechanism, emulator.mechanism.advance

        def logged(targets, seconds):
            advance(targets, seconds)
            if seconds:
                self.powered.append(None not in targets)
                self.targets.append(targets)
                self.times.append(emulator.time)
                self.tool.append(scene.data.site("tool").xpos.copy() if hasattr(scene, "data") else None)
                when(self)

        scene.advance = logged

    def fastest_fall(self):
        return -(np.diff(np.array(self.tool)[:, 2]) / np.diff(self.times)).min()


@pytest.fixture(autouse=True)
def no_signal_is_left_over():
    yield
    signals.carry_on()


def test_a_normal_end_folds_the_arm_so_that_it_has_nowhere_to_fall(arm_env):
    emulator, env = arm_env(scene=True, reset_speed=2)
    env.reset()
    env.close()
    before = emulator.mechanism.angles
    emulator.run(1)
    assert before[:3] == pytest.approx([0, -1.7, 1.6], abs=0.12)
    assert emulator.mechanism.angles == pytest.approx(before, abs=0.03)
    assert not any(servo["torque"] for servo in emulator.servos.values())
    assert [servo["torque_limit"] for servo in emulator.servos.values()] == [1000] * 5 + [500]  # for the next program


@pytest.mark.parametrize("rest", [None, [0.1, 0.2, 0.3, 0.4, 0.5, 0]])
def test_a_koch_arm_rests_where_it_was_found_or_is_told_to(arm_env, rest):
    emulator, env = arm_env("koch", control="joints", rest=rest)
    emulator.mechanism.angles[:] = -0.4
    emulator.mechanism.angles[5] = 0
    env.reset(), env.close()
    assert emulator.mechanism.angles[:5] == pytest.approx((rest or [-0.4] * 5)[:5], abs=0.01)


@pytest.mark.parametrize("handled", [False, True], ids=["raised", "requested"])
def test_ctrl_c_stops_the_motion_and_lets_the_arm_down_gently(arm_env, handled):
    emulator, env = arm_env(scene=True, reset_speed=3)
    env.reset()
    with contextlib.suppress(KeyboardInterrupt), signals.StopRequest() if handled else contextlib.nullcontext():
        for _ in range(4):
            env.step(SIDEWAYS)
        signal.raise_signal(signal.SIGINT)
    pan, log = emulator.mechanism.angles[0], Log(emulator)
    env.close()
    emulator.run(0.5)
    assert log.targets[0][0] == pytest.approx(pan, abs=0.003) and emulator.mechanism.angles[0] == pytest.approx(
        pan, abs=0.06
    )
    assert log.tool[0][2] > 0.06 and log.tool[-1][2] < 0.02 and not log.powered[-1]
    assert log.fastest_fall() < 0.1  # m/s


@pytest.mark.parametrize("watched_before", [False, True])
def test_ctrl_c_counts_once_under_another_librarys_handler(watched_before):
    """TorchRL's memmap storage installs one, which cleans up and then sends the signal again."""

    def send_again(number, frame):
        signal.signal(number, original)
        signal.raise_signal(number)

    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if watched_before:
            signals.watch()
        original = signal.signal(signal.SIGINT, send_again)
        signals.watch()
        signals.carry_on()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert signals.received() == 1
    finally:
        signal.signal(signal.SIGINT, outer)
        signals.carry_on()


def test_a_halt_leaves_the_joints_that_only_bear_a_load_as_they_are(arm_env):
    _, env = arm_env(scene=True, control="joints", reset_speed=3, hold=True)
    env.reset()
    for _ in range(3):
        env.step(np.array([1.0, 0, 0, 0, 0, 0]))
    goal = env.arm.goal
    env.arm.halt()
    assert goal[0] - env.arm.goal[0] > 0.05 and env.arm.position[1] - goal[1] > 0.05
    assert env.arm.goal[1:3] == pytest.approx(goal[1:3])


def test_a_fault_cuts_the_torque_at_once_and_the_arm_falls(arm_env):
    emulator, env = arm_env(scene=True, reset_speed=3)
    env.reset()
    emulator.fail("overload")
    with pytest.raises(RobotError, match="an overload. This is a fault"):
        env.step(SIDEWAYS)
    log = Log(emulator)
    emulator.run(0.5)
    assert not any(log.powered) and log.fastest_fall() > 0.2
    emulator.connect_only(None)  # off and on
    assert env.reset()[0]["state"][8] > 0.07  # the emulator's hand picks it up


def test_a_second_ctrl_c_cuts_the_fade_short(arm_env):
    emulator, env = arm_env()
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    began, sleep = emulator.time, env.arm.clock.sleep
    env.arm.clock.sleep = lambda seconds: sleep(seconds) or signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        env.close()
    assert emulator.time - began < 0.1
    assert {(servo["torque"], servo["torque_limit"] > 0) for servo in emulator.servos.values()} == {(0, True)}


def test_after_two_signals_there_is_no_fade(arm_env):
    emulator, env = arm_env()
    env.reset()
    with pytest.raises(KeyboardInterrupt), signals.StopRequest():
        signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
    began = emulator.time
    env.close()
    assert emulator.time == began and not any(servo["torque"] for servo in emulator.servos.values())


def test_a_policys_exception_does_not_send_the_arm_to_rest(arm_env):
    emulator, env = arm_env()
    start = env.reset()[0]["state"][:6]
    with pytest.raises(ZeroDivisionError), contextlib.closing(env):
        _ = 1 / 0
    assert emulator.mechanism.angles == pytest.approx(start, abs=0.01)


@pytest.mark.slow
def test_a_program_that_crashes_without_closing_its_env_lets_the_arm_down_where_it_is(rig):
    emulator, reach = rig()
    code = f"import lerobot_rl as lr; env = lr.make_env('robot', control='joints', **{reach}); env.reset(); 1 / 0"
    subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert emulator.mechanism.angles[[1, 5]] == pytest.approx([0, 0.7], abs=0.02)
    assert not any(servo["torque"] for servo in emulator.servos.values())


def test_a_signal_during_the_reset_ends_the_glide_and_records_nothing(robot):
    emulator, env = robot(reset_speed=0.5)
    Log(emulator, lambda log: len(log.times) == 20 and signal.pthread_kill(MAIN, signal.SIGINT))
    with signals.StopRequest() as stop:
        assert list(lr.rollout(env, env.rand_action, stop=stop.__bool__)) == []
    env.close()
    assert 0.05 < np.abs(emulator.mechanism.angles[:5]).max() < 0.3  # home is 1.5 rad away


def test_an_action_that_is_chosen_after_the_signal_is_neither_executed_nor_stored(robot):
    emulator, env = robot(control="joints")

    def policy(step):
        if late := step["step_count"] == 3:
            signal.raise_signal(signal.SIGINT)
        return step.set("action", torch.full((6,), float(late)))

    with signals.StopRequest() as stop:
        (episode,) = lr.rollout(env, policy, 5, stop=stop.__bool__)
    assert len(episode) == 3 and episode["next", "truncated"][-1] and not episode["action"].any()
    assert emulator.servos["shoulder_pan"].target() == pytest.approx(0, abs=0.005)
