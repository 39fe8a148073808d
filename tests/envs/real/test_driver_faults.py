"""Drivers that misbehave as real ones do."""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.errors import RobotError
from lerobot_rl.robots.limits import is_velocity
from lerobot_rl.testing import lerobot_arm
from lerobot_rl.testing.robots import JOINTS, LIMITS, FakeRobot
from lerobot_rl.testing.waiting import until

FPS = 500
QUICK = {"fps": FPS, "limits": LIMITS, "max_speed": 2 * FPS, "reset_pause": 0, "max_steps": 5000}
LOW, HIGH = np.transpose(list(LIMITS.values()))
ONWARD = np.array([30, 20, 50, 0.2])


class Unruly(FakeRobot):
    """`sees` and `answers` change what it gives. `asked` has each action as it was given."""

    def __init__(self, sees=lambda observation: observation, answers=lambda sent: sent, **options):
        super().__init__(**options)
        self.sees, self.answers, self.asked = sees, answers, []

    def get_observation(self):
        return self.sees(super().get_observation())

    def send_action(self, action):
        self.asked.append(list(action.values()))
        return self.answers(super().send_action(action))


@pytest.fixture
def env_of(closing, monkeypatch):
    monkeypatch.setattr("lerobot_rl.robots.cameras._PATIENCE", 0.1)
    monkeypatch.setattr("lerobot_rl.robots.silence.PATIENCE", 0.05)
    return lambda robot, **options: closing(RobotEnv(driver=robot, **QUICK | options))


def noise(observation):
    return observation | {"top": np.random.randint(256, size=(24, 32, 3), dtype=np.uint8)}


STILL = noise({})


def play(env, action, steps):
    for _ in range(steps):
        env.step(action)


def test_a_robot_that_was_found_outside_its_range_never_leaves_it_again(env_of):
    env = env_of(robot := Unruly())
    robot.state["elbow.pos"] = -70.0
    env.reset(), play(env, ONWARD, 40), env.close()
    outside = np.maximum(-45 - np.array(robot.asked)[:, 1], 0)
    assert (np.diff(outside) <= 0).all() and robot.asked[-1][:2] == [0, -45]


def test_our_own_arm_rests_within_its_limits(robot):
    _, env = robot(control="joints", units="degrees", limits={"shoulder_lift.pos": (-20, 20)})
    env.reset()
    arm = env.gymnasium_env.robot
    env.close()
    assert arm.action_for(arm.goal)[1] == pytest.approx(-20, abs=0.1)


@pytest.mark.parametrize(
    "answers",
    [
        lambda sent: None,
        lambda sent: True,
        lambda sent: {},
        lambda sent: {name: np.float32(value) for name, value in sent.items()} | {"action": np.zeros(4)},
        lambda sent: {name: torch.tensor([value]) for name, value in sent.items()},
        lambda sent: {name: value + 25 * (name in JOINTS) for name, value in sent.items()},
        lambda sent: {name: value * (name in JOINTS) for name, value in sent.items()},
    ],
)
def test_no_answer_leads_a_goal_past_its_limits_or_leaves_a_velocity_on(env_of, answers):
    env = env_of(robot := Unruly(answers=answers))
    env.reset(), play(env, 100 * ONWARD, 60)
    env.stop_velocities()
    asked = np.array(robot.asked)
    assert (asked >= LOW).all() and (asked <= HIGH).all() and np.abs(np.diff(asked, axis=0)).max() <= 2 + 1e-9
    assert asked[-1].tolist() == [*HIGH[:3], 0]


def test_an_answer_in_other_units_is_a_fault_and_is_not_obeyed(env_of):
    env = env_of(robot := Unruly(answers=lambda sent: sent | {"elbow.pos": 2048}))
    with pytest.raises(RobotError, match="says that it sent 2048"):
        env.reset()
    assert not np.any(robot.asked) and not robot.is_connected


@pytest.mark.parametrize("kind", [np.float32, np.int16, torch.tensor, np.atleast_1d])
def test_a_reading_may_be_any_kind_of_number(env_of, kind):
    robot = Unruly(sees=lambda seen: seen | {"elbow.pos": kind(seen["elbow.pos"]), "extra": "text"})
    robot.state["elbow.pos"] = 7.0
    assert env_of(robot).reset()[0]["state"].tolist() == [0, 7, 0, 0]


@pytest.mark.parametrize(
    ("sees", "cause"),
    [
        (lambda seen: None, "gave None"),
        (lambda seen: np.zeros(4), "not its features by name"),
        (lambda seen: {"x.vel": 0}, "lacks shoulder.pos"),
        (lambda seen: seen | {"x.vel": None}, "None for x.vel"),
        (lambda seen: seen | {"x.vel": np.zeros(2)}, "for x.vel, not a finite"),
    ],
)
def test_a_bad_observation_stops_it_and_keeps_the_steps_before(closing, sees, cause):
    env = closing(lr.make_env("robot", driver=(robot := Unruly()), **QUICK))
    replay = lr.ExperienceReplay(None, 100)

    def policy(step):
        if step["step_count"] == 5:
            robot.sees = sees
        return step.set("action", torch.tensor(ONWARD).float())

    with pytest.raises(RobotError, match=cause):
        list(lr.rollout(env, policy, replay=replay))
    assert len(replay) == 5 and robot.state["x.vel"] == 0 and not robot.is_connected


def test_flags_may_be_methods(env_of):
    robot = Unruly()
    robot.is_calibrated = lambda: False
    with pytest.raises(RobotError, match="not calibrated"):
        env_of(robot).reset()
    assert not robot.asked


@pytest.mark.parametrize("ending", ["stall", "close"])
def test_a_stop_that_is_lost_is_sent_again(env_of, ending):
    env = env_of(robot := FakeRobot(), hold=True)
    env.reset(), env.step(ONWARD)
    losses = [0, 0]
    robot.faults["send_action"] = lambda: losses and 1 / losses.pop()
    if ending == "close":
        env.close()
    until(lambda: robot.state["x.vel"] == 0, seconds=10)
    if ending == "stall":
        with pytest.raises(RobotError, match="ZeroDivisionError"):
            env.step(ONWARD)
    assert robot.state["x.vel"] == 0 and not env.robot.warning


def test_a_signal_during_the_last_stop_does_not_leave_a_velocity_on(env_of):
    env = env_of(robot := FakeRobot(), hold=True, fps=10)
    env.reset(), env.step(ONWARD)

    def interrupt():
        robot.faults.clear()
        raise KeyboardInterrupt

    robot.faults["send_action"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        env.close()
    assert robot.state["x.vel"] == 0


@pytest.mark.slow
def test_a_program_that_exits_without_closing_leaves_no_velocity_on():
    program = f"""
import atexit
atexit.register(lambda: print(robot.state["x.vel"]))
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.testing.robots import FakeRobot
env = RobotEnv(driver=(robot := FakeRobot()), **{QUICK | {"fps": 1}})
env.reset(), env.step({ONWARD.tolist()})
print(robot.state["x.vel"])
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert list(map(float, printed.split())) == pytest.approx([0.2, 0])


@pytest.mark.parametrize(("frame", "fault"), [(STILL["top"], "frozen"), (STILL["top"] // 32, "black")])
def test_nothing_moves_while_a_drivers_camera_is_blind(env_of, frame, fault):
    robot = Unruly(sees=lambda seen: seen | {"top": frame}, camera=True)
    with pytest.raises(RobotError, match=f"'top' is {fault}"):
        env_of(robot, home={"elbow.pos": 30}).reset()
    assert not np.any(robot.asked) and not robot.is_connected


def test_a_simulated_drivers_pictures_may_repeat(env_of):
    env = env_of(Unruly(sees=lambda seen: seen | STILL, camera=True), noiseless=True, max_frame_age=0.01)
    env.reset()
    play(env, ONWARD, 20)
    assert env.robot.powered


def test_a_pause_between_observations_does_not_age_a_drivers_frames(env_of):
    env = env_of(Unruly(sees=noise, camera=True), max_frame_age=0.01)
    env.reset(), time.sleep(0.03), env.step(ONWARD), time.sleep(0.03), env.reset()
    assert env.robot.powered


@pytest.mark.parametrize(("camera", "cause"), [(True, "'top' is frozen"), (False, "same readings")])
def test_a_driver_that_repeats_its_last_observation_is_stopped(env_of, camera, cause):
    env = env_of(robot := Unruly(sees=noise, camera=camera), max_frame_age=0.02)
    env.reset()
    last = robot.get_observation()
    robot.sees = lambda seen: last
    with pytest.raises(RobotError, match=cause):
        play(env, ONWARD, 500)
    assert robot.state["x.vel"] == 0 and not robot.is_connected


def test_a_robot_that_is_still_or_grips_something_is_not_taken_for_lost(env_of):
    env = env_of(Unruly(sees=lambda seen: seen | {"gripper.pos": 0}), max_speed=400)
    env.reset()
    play(env, np.array([0, 0, 100, 0]), 200)
    assert env.robot.goal.tolist() == [0, 0, 100]


def test_home_stays_where_it_was_while_envs_take_turns(env_of):
    first, second = env_of(robot := FakeRobot()), env_of(robot)
    first.reset(), second.reset(), play(second, ONWARD, 30)
    assert first.reset()[0]["state"].tolist() == pytest.approx([0] * 4, abs=1)


def test_a_name_that_could_mean_either_is_not_guessed():
    either = [
        "joint_1.pwm",
        "joint1.rate",
        "ee.delta_pos",
        "joint_2.current",
        "speed_lever.position",
        "gripper_effort2",
    ]
    assert {is_velocity(name) for name in either} == {None}
    assert {is_velocity(name) for name in ["left_joint_2", "ee.gripper_pos", "pos_x", "gripper_left"]} == {False}


def test_inspect_does_not_hold_a_foreign_robots_actions_to_one(cli, tmp_path):
    ramp = np.linspace([10, 5, 40, 0.1], [29, 6, 2, 0.2], 20, dtype=np.float32)
    data = lerobot_arm.write(tmp_path / "data", [(ramp, ramp)], robot="franka", names=list(LIMITS))
    assert "out of bounds" not in cli("inspect", data)
    assert "out of bounds (±20" in cli("inspect", data, "action_bound=20")
