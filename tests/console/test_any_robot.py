"""The console with robots that are not one of our arms."""

import threading

import pytest

import lerobot_rl as lr
from lerobot_rl.console.options import ConsoleOptions
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.robots.setups import Setup, setup_path
from lerobot_rl.runs.choices import EnvChoice
from lerobot_rl.runs.console import open_console, open_env
from lerobot_rl.runs.envs import Envs
from lerobot_rl.testing.console import Socket
from lerobot_rl.testing.robots import LIMITS, FakeRobot
from lerobot_rl.testing.waiting import PATIENCE, until
from tests.console.running import playing


def test_a_drivers_camera_is_shown_and_its_wheel_stands_still_in_a_pause(capsys, closing):
    robot = FakeRobot(camera=True)
    options = {"limits": LIMITS, "max_speed": 200, "max_steps": 100_000, "max_frame_age": 200}
    envs = Envs(EnvChoice(None), lambda: RobotEnv(driver=robot, **options))
    with (
        open_console(ConsoleOptions(countdown=0), "record", "browser") as console,
        open_env(envs, {"teleop": "browser"}, console) as env,
    ):
        page = closing(Socket(capsys.readouterr().out.split()[-1]))
        onward = env.action_spec.zero() + 0.2
        playing_it = threading.Thread(target=list, args=[lr.rollout(env, lambda step: step.set("action", onward))])
        playing_it.start()
        try:
            assert not page.wait_for(phase="ready")["may_drive"] and not robot.sent
            page.send(press="start")
            playing(page, 0)
            page.send(pictures=True)
            assert b'"top"' in page.next_of(bytes)
            assert robot.state["x.vel"] > 0
            page.send(press="pause")
            until(lambda: robot.state["x.vel"] == 0)
        finally:
            page.send(press="stop")
            playing_it.join(PATIENCE)


def test_a_pause_that_comes_during_the_scene_check_holds_back_the_first_step(capsys, closing):
    robot = FakeRobot()
    envs = Envs(EnvChoice(None), lambda: RobotEnv(driver=robot, limits=LIMITS, max_speed=200, max_steps=100_000))
    with (
        open_console(ConsoleOptions(countdown=0), "record", "browser") as console,
        open_env(envs, {"teleop": "browser"}, console) as env,
    ):
        page = closing(Socket(capsys.readouterr().out.split()[-1]))
        env.gymnasium_env.unwrapped.before_policy = lambda *_: console.press(page, "pause")
        onward = env.action_spec.zero() + 0.2
        playing_it = threading.Thread(target=list, args=[lr.rollout(env, lambda step: step.set("action", onward))])
        playing_it.start()
        try:
            page.wait_for(phase="ready")
            page.send(press="start")
            page.wait_for(phase="paused")
            sent = len(robot.sent)
            until(lambda: len(robot.sent) > sent + 2)  # a paused robot is sent its last goal at each beat
            assert not any(value for action in robot.sent for value in action.values())
            page.send(press="start")
            until(lambda: robot.state["x.vel"] > 0)
        finally:
            page.send(press="stop")
            playing_it.join(PATIENCE)


@pytest.mark.slow
def test_a_pair_shows_every_motor_and_a_fault_in_one_arm_stops_both(rig, cli, start):
    emulators = []
    for name in ("desk", "bench"):
        emulator, reach = rig(lockstep=False)
        Setup(setup_path(name), reach | {"timeout": 2}, {}).save()
        emulators.append(emulator)
    cli("setup", "pair", "left=desk", "right=bench")
    quick = ["env.reset_speed=20", "env.max_steps=100000", "countdown=0"]
    job, page = start("record", "robot=pair", *quick, "teleop=browser", "policy=random")
    state = page.wait_for()
    assert len(state["temperatures"]) == 12 and not state["may_drive"]
    page.send(press="start")
    playing(page, 0)
    emulators[1].fail("overheat")
    assert page.wait_for(phase="fault")["temperatures"]["right_elbow_flex"] > state["max_temperature"]
    job.finish(1)
    assert not any(servo["torque"] for emulator in emulators for servo in emulator.servos.values())
