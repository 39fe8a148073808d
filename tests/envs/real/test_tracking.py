"""The controller on an arm with weight. benchmarks/tracking.py runs the same trials in full."""

import numpy as np
import pytest

from lerobot_rl.errors import RobotError
from lerobot_rl.robots.so101 import WORKSPACE
from lerobot_rl.testing.arm_trials import drift, lifts, moves, push


@pytest.mark.parametrize(("p_gain", "volts", "fps", "max_speed"), [(16, 5, 10, 0.3), (32, 7.4, 30, 1.5)])
def test_the_tool_holds_still_and_moves_as_far_as_it_is_told(arm_env, p_gain, volts, fps, max_speed):
    options = {"p_gain": p_gain, "fps": fps, "max_speed": max_speed, "reset_speed": 3, "hold": True}
    _, env = arm_env(scene=True, emulated={"volts": volts}, **options)
    assert drift(env, seconds=2) < 0.002
    assert moves(env, axes=[0, 2]) == pytest.approx([0.035] * 4, abs=0.005)


def test_the_tool_holds_still_at_the_default_settings(arm_env):
    _, env = arm_env(scene=True)
    assert drift(env, seconds=10) < 0.002


@pytest.mark.parametrize("fps", [10, 30])
@pytest.mark.parametrize("joint", [0, 1], ids=["level", "with gravity"])
def test_an_arm_with_weight_keeps_to_the_default_speed_limit(arm_env, fps, joint):
    _, env = arm_env(scene=True, control="joints", fps=fps, home=[1.5, 0, 0, 0, 0, 0], hold=True)
    start = env.reset()[0]["state"][joint]
    action = np.array([0.8, 0, 0, 0, 0, 0])
    action[joint] = -1
    path = [start, *(env.step(action)[0]["state"][joint] for _ in range(fps))]
    travelled = start - np.array(path)
    assert (travelled <= 1.5 * np.arange(fps + 1) / fps).all()
    assert travelled[-1] > 1.2
    assert np.diff(travelled).max() * fps < 2.1  # the limit is the goal's, with which a joint that lags catches up


@pytest.mark.parametrize("fps", [10, 30])
def test_the_expert_lifts_with_the_weakest_servos(arm_env, fps):
    assert lifts(arm_env(scene=True, fps=fps, reset_speed=3, hold=True)[1], episodes=2) == 2


def test_the_tool_and_not_its_goal_comes_to_rest_on_the_floor(arm_env):
    floor = 0.04  # clear of the table, which would otherwise be what stops it
    _, env = arm_env(scene=True, workspace=[[0.11, -0.1, floor], WORKSPACE[1]], reset_speed=3, hold=True)
    env.reset()
    path = np.array([*push(env, [0, 0, -1], 12), *push(env, [1, 0, -1], 8), *push(env, [0, 0, 0], 5)])
    assert env.controller.droop > 0.01
    assert path[:, 2].min() > floor - 0.004 and path[-1, 2] == pytest.approx(floor, abs=0.002)


@pytest.mark.parametrize("fps", [10, 30])
@pytest.mark.parametrize("max_speed", [0.3, 3])
def test_max_speed_means_the_same_at_any_rate(arm_env, fps, max_speed):
    _, env = arm_env(control="joints", home=[-1.8, 0, 0, 0, 0, 0], fps=fps, max_speed=max_speed, reset_speed=4)
    env.reset()
    pan = [env.step(np.array([1.0, 0, 0, 0, 0, 0]))[0]["state"][0] for _ in range(fps)]
    assert (pan[-1] - pan[-1 - fps // 5]) * 5 == pytest.approx(max_speed, rel=0.05)
    assert env.step_limit == 10 * fps


@pytest.mark.parametrize("control", ["tool", "joints"])
def test_a_blocked_arm_does_not_wind_up_or_leap_when_it_is_freed(arm_env, control):
    emulator, env = arm_env(control=control, fps=30)
    blocked_at = env.reset()[0]["state"][0] + 0.05
    emulator.mechanism.stops[0, 1] = blocked_at
    onward = np.array([0, -1, 0, 0] if control == "tool" else [1, 0, 0, 0, 0, 0], float)
    for _ in range(90):
        env.step(onward)
    pan = emulator.servos["shoulder_pan"]
    assert pan.target() - blocked_at < 0.21 and pan["load"] < 600 and not pan["alarms"]

    emulator.mechanism.stops[0, 1] = np.inf
    path = [blocked_at, *(env.step(onward * (control == "joints"))[0]["state"][0] for _ in range(15))]
    assert np.diff(path).max() * 30 < 2.1
    assert control == "joints" or path[-1] - blocked_at < 0.27


def test_a_reset_names_the_joint_that_is_blocked(arm_env):
    emulator, env = arm_env(control="joints", home=[0, 0, 1, 0, 0, 0])
    emulator.mechanism.stops[2, 1] = 0.3
    with pytest.raises(RobotError, match="elbow_flex stopped 40° short of its home pose"):
        env.reset()
    assert not any(servo["torque"] for servo in emulator.servos.values())


def test_an_arm_that_is_handed_over_does_not_sink(arm_env):
    _, env = arm_env(scene=True, reset_speed=3, hold=True)
    env.reset()
    goal = env.arm.goal
    env.close()
    env.rig.connect(hold=True)
    env.arm.power_on()
    assert env.arm.goal == pytest.approx(goal, abs=0.002)
