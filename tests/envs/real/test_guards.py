"""What keeps a policy off an arm, or within its limits: the cameras, the calibration, the set-up and the data."""

import contextlib
import dataclasses
import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import lerobot_rl as lr
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.envs.like import Like
from lerobot_rl.errors import RobotError, SchemaError
from lerobot_rl.media.video import VideoWriter
from lerobot_rl.robots import cameras, capture, motions
from lerobot_rl.robots.setups import Setup, setup_path
from lerobot_rl.robots.so101 import WORKSPACE
from lerobot_rl.runs.envs import as_recorded
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.testing import lerobot_arm

NOISE = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)


def still(step):
    return step.set("action", torch.zeros(4))


def is_powered(emulator):
    return any(servo["torque"] for servo in emulator.servos.values())


def filmed(path, frames):
    with VideoWriter(path, 30) as video:
        for frame in frames:
            video.write(frame)
    return str(path)


@pytest.mark.parametrize(
    ("frames", "fault"), [(NOISE // 40, "is black"), (NOISE[:1], "is frozen")], ids=["black", "frozen"]
)
def test_a_blind_camera_is_refused_before_the_torque_comes_on(robot, tmp_path, monkeypatch, frames, fault):
    monkeypatch.setattr(cameras, "_PATIENCE", 0.3)
    emulator, env = robot(cameras={"front": filmed(tmp_path / "front.mp4", frames)})
    monkeypatch.setattr(env.gymnasium_env.controller, "start", lambda arm: pytest.fail("It has moved."))
    with pytest.raises(RobotError, match=f"'front' {fault}"):
        next(lr.rollout(env, still))
    assert not is_powered(emulator)


@pytest.mark.parametrize("fault", ["stale", "frozen"])
def test_a_camera_that_fails_in_an_episode_lets_the_arm_down_slowly(robot, tmp_path, monkeypatch, fault):
    emulator, env = robot(cameras={"front": filmed(tmp_path / "front.mp4", NOISE)})
    faded, fade = [], motions.fade
    monkeypatch.setattr(motions, "fade", lambda arms, seconds: faded.append(arms[0].powered) or fade(arms, seconds))

    def failing(step):
        camera = env.gymnasium_env.rig.cameras.running["front"]
        if fault == "stale":
            camera._max_age = 1e-9
        else:
            frame = camera.peek()
            camera._source.grab = lambda: time.sleep(0.01) or (frame, time.monotonic())
            monkeypatch.setattr(cameras, "_PATIENCE", 0.05)
            time.sleep(0.2)
            camera._thread.join = lambda: setattr(camera._source, "grab", None)
        return still(step)

    with pytest.raises(RobotError, match=f"is {fault}"):
        list(lr.rollout(env, failing))
    assert faded == [True] and not is_powered(emulator)


def test_a_frames_age_is_right_after_days_on_a_clock_that_runs_slow(tmp_path, closing, monkeypatch):
    camera = closing(capture.Capture(filmed(tmp_path / "front.mp4", NOISE), capture.Mode()))
    seconds = np.arange(0, 300_000, 100) + 17 / 30
    monkeypatch.setattr(
        camera, "_times", type("Lines", (), {"readline": iter(f"{round(30 * s)}*1/30\n" for s in seconds).__next__})
    )
    ages = []
    for now in time.monotonic() + 1.0001 * seconds:
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda now=now: now)
            ages.append(now - camera._taken())
    assert max(ages) < 0.001


AVFOUNDATION = """[AVFoundation indev @ 0x7f] AVFoundation video devices:
[AVFoundation indev @ 0x7f] [0] USB Camera 2
[AVFoundation indev @ 0x7f] [1] USB Camera
[AVFoundation indev @ 0x7f] [2] FaceTime HD Camera
[AVFoundation indev @ 0x7f] [3] Capture screen 0
[AVFoundation indev @ 0x7f] AVFoundation audio devices:
[AVFoundation indev @ 0x7f] [0] Microphone
"""


def test_on_macos_a_camera_is_chosen_by_a_name_that_only_it_has(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(capture, "_listing", lambda *arguments: AVFOUNDATION)
    assert capture._reader("FaceTime HD Camera", capture.Mode())[0][-1] == "FaceTime HD Camera:none"
    for unclear in ("0", "USB Camera", "Capture screen 0", "Microphone"):
        with pytest.raises(RobotError, match="They are: 'USB Camera 2', 'USB Camera', 'FaceTime HD Camera'.$"):
            capture._reader(unclear, capture.Mode())


def recalibrate(cli, reach, **shifts):
    """Moves these entries of the elbow's calibration by so many ticks, in the file and in the servos."""
    calibration = json.loads(Path(reach["calibration"]).read_text())
    for name, ticks in shifts.items():
        calibration["elbow_flex"][name] += ticks
    Path(reach["calibration"]).write_text(json.dumps(calibration))
    cli("calibrate", f"port={reach['port']}", f"calibration={reach['calibration']}", "timeout=0.2", "restore=true")


@pytest.mark.parametrize("shifts", [{"homing_offset": 120}, {"range_min": 120, "range_max": 120}, {"range_min": 240}])
def test_a_policy_and_a_recording_are_refused_an_arm_with_other_zeros(rig, cli, closing, shifts):
    _, reach = rig()
    quick = {"reset_speed": 20, "reset_pause": 0, "max_steps": 2}
    with lr.ExperienceReplay("demos", 100) as demos, contextlib.closing(lr.make_env("robot", **reach, **quick)) as env:
        list(lr.rollout(env, still, replay=demos))
        agent = lr.make_agent("bc", env, demos)
    recalibrate(cli, reach, **shifts)
    env = closing(lr.make_env("robot", **reach, **quick))
    with lr.ExperienceReplay("demos") as demos:
        for attempt in (
            lambda: lr.rollout(env, agent.policy),
            lambda: lr.rollout(env, still, replay=demos),
            lambda: lr.make_agent("bc", env, demos),
        ):
            with pytest.raises(SchemaError, match="calibrated otherwise, by 11° at elbow_flex"):
                attempt()
    assert (
        len(next(lr.rollout(closing(lr.make_env("robot", **reach, **quick, any_calibration=True)), agent.policy))) == 2
    )


def test_a_calibration_that_only_counts_ticks_otherwise_is_the_same(rig, cli, closing):
    _, reach = rig()
    before = closing(lr.make_env("robot", **reach)).data_spec
    recalibrate(cli, reach, homing_offset=-120, range_min=120, range_max=120)
    assert before.recalibration(closing(lr.make_env("robot", **reach)).data_spec) is None


def sweeping(folder, degrees_a_second):
    """A LeRobotDataset in which the shoulder swings to and fro at 30 fps."""
    ticks = np.tile(lerobot_arm.RANGES.mean(1), (200, 1))
    ticks[:, 1] += np.abs((np.arange(200) + 10) % 40 - 20) * degrees_a_second / 30 * 4095 / 360
    joints = lerobot_arm.in_units(np.rint(ticks), "degrees")
    return lr.load_dataset(lerobot_arm.write(folder, [(joints, joints)]), units="degrees")


@pytest.mark.parametrize(("demonstrated", "allowed"), [(9, 0.5), (57, 1.25), (114, 2.5), (170, 3.7)])
def test_a_policy_gets_the_speed_that_its_demonstrations_need(rig, closing, tmp_path, demonstrated, allowed):
    agent = lr.make_agent("bc", None, sweeping(tmp_path / "data", demonstrated))
    assert Like.of(agent).robot_options({})["policy_speed"] == pytest.approx(allowed, rel=0.05)
    env = closing(lr.make_env("robot", **rig()[1], like=agent, reset_speed=20, reset_pause=0, max_steps=2))
    sent = next(lr.rollout(env, lambda step: step.set("action", 90 * torch.eye(6)[0])))["action"][:, 0]
    assert np.radians(30 * sent.diff().item()) == pytest.approx(allowed, rel=0.05)
    assert env.gymnasium_env.robot.leader_speed == 4


@pytest.mark.parametrize(("units", "bound"), [("degrees", 5), ("percent", 100 * 5 / 180)])
def test_a_residual_corrects_a_joint_by_a_few_degrees_and_says_so(cli, tmp_path, capsys, units, bound):
    episodes = lerobot_arm.demonstrations(units, count=1, length=8, target=lerobot_arm.RANGES[:, 1])
    data = lerobot_arm.write(tmp_path / "data", [(states, states) for states, _ in episodes])
    demos = lr.load_dataset(data, units=units, final_reward=1)
    clone = lr.train({"name": "bc", "hidden": [8]}, None, demos, offline_steps=1, output_dir="clone")
    lr.train("residual", None, demos, init_from=clone, offline_steps=1, batch_size=4, output_dir="improved")
    saved = yaml.safe_load(Path("improved/config.yaml").read_text())["agent"]["bound"]
    assert saved[:5] == pytest.approx([bound] * 5) and saved[5] > bound
    assert f"agent.bound=[{bound:.3g}," in capsys.readouterr().out


@pytest.fixture
def resumed(rig, cli):
    """Trains on a set-up, changes that, and gives the arm's options of a resume."""
    _, reach = rig(scene=True)
    first = {"cameras": {"front": "emulator"}, "workspace": WORKSPACE.tolist(), "max_speed": 1.0, "reset_speed": 20}
    setup = Setup(setup_path("desk"), reach | first)
    setup.save()

    def resume(trained_with, changes, *arguments):
        few = ["env.max_steps=2", "online_steps=2", "batch_size=2", "eval.episodes=1", "eval.videos=0"]
        cli("train", "agent=sac", "dataset=none", "robot=desk", "output_dir=run", *few, *trained_with)
        dataclasses.replace(setup, env=setup.env | changes).save()
        options = compose(TrainOptions, ["output_dir=run", "resume=true", *arguments])
        return as_recorded(options.env, None).settings

    return resume


@pytest.mark.parametrize("naming", ["robot=desk", "env.port=/dev/ttyACM7"])
def test_a_resume_reads_the_set_up_afresh(resumed, naming):
    now = {"port": "/dev/ttyACM7", "workspace": [[0.1, -0.2, 0.01], [0.3, 0.0, 0.1]], "max_speed": 1.2}
    env = resumed(["env.reset_pause=0"], now | {"cameras": {"front": "/dev/video4", "unused": "/dev/video6"}}, naming)
    assert {name: env[name] for name in now} == now
    assert (env["cameras"], env["reset_pause"]) == ({"front": "/dev/video4"}, "auto")


def test_a_resume_keeps_its_own_limits_where_they_are_tighter(resumed):
    own = ["env.max_speed=0.4", "env.workspace=[[0.15,-0.05,0.01],[0.25,0.05,0.1]]"]
    env = resumed(own, {"workspace": [[0.1, -0.2, 0.0], [0.3, 0.0, 0.2]]}, "robot=desk")
    assert (env["max_speed"], env["workspace"]) == (0.4, [[0.15, -0.05, 0.01], [0.25, 0.0, 0.1]])


def test_a_resume_may_always_go_slower(resumed):
    assert resumed([], {}, "robot=desk", "env.max_speed=0.2")["max_speed"] == 0.2


def test_a_resume_is_refused_a_camera_that_the_set_up_has_lost(resumed, cli):
    resumed([], {"cameras": {"wrist": "emulator"}}, "robot=desk")
    refusal = cli("train", "output_dir=run", "resume=true", "robot=desk", "online_steps=4", status=1)
    assert "'observation.front' is uint8 [3, 64, 64] in the saved run but missing" in refusal


def test_an_arm_that_accepts_any_calibration_still_records_its_own(robot):
    _, env = robot(any_calibration=True, max_steps=2)
    demos = lr.ExperienceReplay(None, 10)
    list(lr.rollout(env, still, replay=demos))
    assert len(demos.metadata["joint_zeros"]) == 6 and "any_calibration" not in demos.metadata
