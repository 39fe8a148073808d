import json
import os
import queue
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lerobot_rl as lr
from lerobot_rl.cli.main import main
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.errors import ConfigError, LeRobotRLError, RobotError
from lerobot_rl.media.video import VideoWriter
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.calibration import Scale, calibration_path, read_calibration, write_calibration
from lerobot_rl.robots.cameras import Camera, CameraGroup
from lerobot_rl.robots.controller import Controller
from lerobot_rl.robots.emulator_client import EmulatorClient
from lerobot_rl.robots.homing import measure
from lerobot_rl.robots.ids import assign_id
from lerobot_rl.robots.kinds import ARMS, ArmKind
from lerobot_rl.robots.servos.bus import Bus
from lerobot_rl.robots.units import calibrated_ends
from lerobot_rl.robots.workspace import read_workspace, write_workspace
from tests.paths import FIXTURES

SO101 = ARMS["so101"]


@pytest.mark.parametrize("arm", ["so101", "koch"])
def test_a_calibrated_arm_reads_true_angles_though_its_encoders_wrap(rig, arm):
    emulator, reach = rig(arm)
    with Arm(**reach) as calibrated:
        for angle in (-1.5, -0.1, 0.7, 1.5):
            emulator.mechanism.angles[:] = angle
            assert calibrated.read() == pytest.approx([angle] * 6, abs=0.004)


def test_a_joint_that_was_not_moved_is_refused_and_nothing_is_stored(closing):
    emulator = closing(Emulator(scene=False))
    with pytest.raises(RobotError, match="motor 1 moved through 0°"):
        measure(closing(Bus(emulator.port, SO101.protocol, timeout=0.2)), SO101, [], range(3))
    assert not any(servo["homing_offset"] for servo in emulator.servos.values())


@pytest.mark.parametrize(("name", "leader"), [("so101_follower", False), ("so101_leader", True)])
def test_lerobots_files_are_found_read_and_written_back_the_same(real_data, tmp_path, name, leader):
    original = real_data / "calibration" / f"{name}.json"
    folder = Path(os.environ["HF_LEROBOT_HOME"], "calibration") / ("teleoperators" if leader else "robots") / name
    folder.mkdir(parents=True)
    shutil.copy(original, folder / "mine.json")
    assert calibration_path(None, SO101, leader=leader) == calibration_path("mine", SO101, leader=leader)
    calibration = read_calibration(calibration_path(None, SO101, leader=leader), SO101)
    write_calibration(tmp_path / "copy.json", calibration)
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(original.read_text())
    pan = calibration["shoulder_pan"]
    degrees = np.degrees(Scale(calibration, SO101).to_radians(np.full(6, 3000))[0])
    assert degrees == pytest.approx((3000 - (pan.range_min + pan.range_max) / 2) * 360 / 4095)
    shutil.copy(original, folder / "other.json")
    with pytest.raises(ConfigError, match="one of: mine, other"):
        calibration_path(None, SO101, leader=leader)


@pytest.mark.parametrize("name", ["legacy_so100_follower", "legacy_koch_follower"])
def test_the_legacy_form_is_refused_with_the_way_forward(real_data, name):
    with pytest.raises(ConfigError, match="legacy form.*lerobot-rl calibrate"):
        read_calibration(real_data / "calibration" / f"{name}.json", SO101)


def test_a_calibration_saved_on_windows_reads_the_same(rig, tmp_path):
    path, copy = Path(rig()[1]["calibration"]), tmp_path / "bras gauche é.JSON"
    copy.write_text(path.read_text().upper(), encoding="utf-8-sig", newline="\r\n")
    assert read_calibration(calibration_path(copy, SO101), SO101) == read_calibration(path, SO101)
    copy.write_text(re.sub(r": (-?\d+)", r': "\1.0"', path.read_text()))  # numbers as text
    assert read_calibration(copy, SO101) == read_calibration(path, SO101)


def test_another_arms_calibration_is_refused_until_it_is_restored(rig, closing):
    _, reach = rig()
    fresh = closing(Emulator(scene=False))
    with pytest.raises(RobotError, match="shoulder_pan.* has homing_offset 0, but .*restore=true"):
        Arm(**reach | {"port": fresh.port})
    arguments = ["calibrate", f"port={fresh.port}", f"calibration={reach['calibration']}", "timeout=0.2"]
    assert main(arguments) == 1  # it would overwrite the file
    assert main([*arguments, "restore=true"]) == 0
    assert closing(Arm(**reach | {"port": fresh.port})).position == pytest.approx(np.zeros(6), abs=0.004)


def test_an_so101s_wrist_roll_is_calibrated_between_its_stops_and_an_so100s_is_free(rig):
    spans = [np.degrees(np.ptp(calibrated_ends(arm, rig(arm)[1]["calibration"])[4])) for arm in ("so101", "so100")]
    assert spans == pytest.approx([338, 360], abs=0.2)


def test_a_joint_that_was_swept_to_one_stop_only_is_refused(closing):
    emulator = closing(Emulator(scene=False, lockstep=True))
    hand = closing(EmulatorClient.at(emulator.port))
    sweep = hand.guide(np.array([[-1, -1, -1, -1, 0, 0], np.zeros(6), [1, 1, 1, 1, 2.9, 1]]))
    with pytest.raises(RobotError, match="motor 5 was held 83°"):
        measure(closing(Bus(emulator.port, SO101.protocol, timeout=0.2)), SO101, [], sweep)


@pytest.mark.parametrize("arm", ["so101", "koch"])
def test_servos_from_the_box_get_their_ids_one_at_a_time(closing, type_keys, capsys, arm):
    emulator = closing(Emulator(arm, scene=False, lockstep=True, registers="factory", ids=False))
    for joint in ("gripper", "shoulder_lift"):
        type_keys("\n")
        assert main(["ids", f"port={emulator.port}", f"arm={arm}", f"joint={joint}", "max_id=1", "timeout=0.04"]) == 0
    assert "shoulder_lift had the id 1, and has 2." in capsys.readouterr().out
    with Bus(emulator.port, ARMS[arm].protocol, timeout=0.2) as bus:  # their power has been off since
        assert bus.sync_read([2, 6], "id") == [2, 6]


@pytest.mark.parametrize(("ids", "cause"), [(True, "ids 1, 2, 3, 4, 5, 6"), (False, "Several servos .* have the id 1")])
def test_no_id_is_given_while_the_arm_is_chained(closing, ids, cause):
    emulator = closing(Emulator(scene=False, ideal=True, ids=ids))
    with pytest.raises(RobotError, match=f"{cause}. Nothing was changed"):
        assign_id(emulator.port, SO101, "gripper", max_id=1, timeout=0.04)
    assert not any(servo.eeprom_writes for servo in emulator.servos.values())


@pytest.mark.parametrize("joints", [3, 8])
def test_a_kind_with_another_joint_count_needs_only_its_entry(robot, monkeypatch, joints):
    motors = {f"axis_{number}": SO101.motors["elbow_flex"]._replace(id=10 + number) for number in range(joints)}
    ARMS.register("other", ArmKind(SO101.protocol, motors, ("other",)))
    _, env = robot("other", control="joints", max_steps=40)
    episode = next(lr.rollout(env, lambda step: step.set("action", torch.full((joints,), 0.5))))
    assert episode["next", "observation", "state"][-1] == pytest.approx([0.8] * (joints - 1) + [1.265], abs=0.02)


def test_scan_tells_the_kind_of_servos(closing, capsys):
    port = closing(Emulator("koch")).port
    assert main(["scan", f"port={port}", "max_id=1", "baud_rates=[1000000]", "timeout=0.2"]) == 0
    assert capsys.readouterr().out == f"{port}: Dynamixel servos at 1000000 baud\n  id 1: XL430-W250\n"


def test_the_first_workspace_format_still_opens():
    box = read_workspace(FIXTURES / "workspace_v1/workspace.json")
    assert box == pytest.approx(np.array([[0.11, -0.1, 0.006], [0.29, 0.1, 0.11]]), abs=0.001)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"low": [0.1, 0, 0], "high": [0.3, 0.001, 0.1]}, "spans 1 mm along y"),
        ({"low": [110, -100, 6], "high": [290, 100, 110]}, "must be the metre"),
        ({"low": [0.1, 0], "high": [0.3, 0.1, 0.1]}, "a low and a high corner"),
        ({"version": 2}, "format version 2"),
    ],
)
def test_a_bad_workspace_is_refused(tmp_path, content, cause):
    (tmp_path / "box.json").write_text(json.dumps(content))
    with pytest.raises(LeRobotRLError, match=f"box.json.*{cause}"):
        read_workspace(tmp_path / "box.json")


def test_a_degenerate_workspace_is_not_saved_and_an_unreachable_one_not_used(tmp_path):
    with pytest.raises(ConfigError, match="along x"):
        write_workspace(tmp_path / "box.json", np.zeros((2, 3)))
    assert not (tmp_path / "box.json").exists()
    with pytest.raises(ConfigError, match="outside the workspace"):
        Controller("tool", "so101", None, "tool", [[1, 1, 1], [1.2, 1.2, 1.2]], None)


def test_a_urdf_steers_by_one_of_its_links_without_its_meshes(tmp_path):
    turning = '<axis xyz="0 0 1"/><limit lower="-2" upper="2" effort="1" velocity="1"/>'
    (tmp_path / "arm.urdf").write_text(f"""<robot name="arm">
      <link name="base"><collision><geometry><mesh filename="package://gone.stl"/></geometry></collision></link>
      <link name="upper"/><link name="tip"/>
      <joint name="pan" type="revolute"><parent link="base"/><child link="upper"/>{turning}</joint>
      <joint name="end" type="fixed"><parent link="upper"/><child link="tip"/><origin xyz="0.2 0 0.1"/></joint>
    </robot>""")
    controller = Controller("joints", "koch", tmp_path / "arm.urdf", "tip", None, None)
    assert controller.tool(np.array([np.pi / 2, 0, 0, 0, 0, 0])) == pytest.approx([0, 0.2, 0.1])


@pytest.fixture
def clip(tmp_path):
    """Red on the left, and blue on the right."""
    with VideoWriter(tmp_path / "vidéo 1.mp4", 30) as video:
        for _ in range(3):
            video.write(np.tile(np.uint8([[255, 0, 0], [0, 0, 255]]).repeat(64, axis=0), (96, 1, 1)))
    return video.path


def test_the_preview_shows_the_crop_that_a_policy_sees(clip, tmp_path):
    options = [f"env.cameras.front={clip}", "env.crop.front=[8,72,48,48]", "env.max_frame_age=60"]
    assert main(["preview", *options, f"path={tmp_path}/p.png"]) == 0
    picture = np.asarray(Image.open(tmp_path / "p.png"))
    assert np.abs(picture[:, -360:].astype(int) - (0, 0, 255)).max() < 10
    assert picture[200, 50, 0] > 245
    assert picture[120, 272, 1] > 200  # the outline


@pytest.mark.parametrize(
    ("name", "crop", "cause"),
    [("gone.mp4", None, "no camera or video"), ("text", None, "not a video"), (None, [0, 0, 97, 8], "96 high")],
)
def test_a_camera_that_cannot_work_says_why(clip, tmp_path, name, crop, cause):
    (tmp_path / "text").write_text("hello")
    cameras = CameraGroup({"front": tmp_path / name if name else clip}, 16, {"front": crop}, 60)
    with pytest.raises(RobotError, match=cause):
        cameras.start({})
        cameras.read()
    cameras.stop()


def test_a_stalled_camera_is_an_error(closing):
    class Stalling:
        frames, on_demand = queue.Queue(), False

        def grab(self):
            return self.frames.get().copy(), time.monotonic()

        def close(self):
            self.frames.put(None)

    Stalling.frames.put(Image.new("RGB", (8, 8)))
    camera = closing(Camera("wrist", Stalling(), 4, max_age=0.01))
    with pytest.raises(RobotError, match="'wrist' is stale"):
        for _ in range(2):
            camera.read()
            time.sleep(0.02)


@pytest.mark.parametrize(("size", "shapes"), [(None, [(96, 128), (40, 60)]), ([30, 50], [(30, 50), (30, 50)])])
def test_an_arms_frames_need_not_be_square_or_resized(robot, clip, size, shapes):
    _, env = robot(cameras={"front": clip, "wrist": clip}, crop={"wrist": [0, 0, 40, 60]}, image_size=size)
    env.gymnasium_env.needs_sight = False  # the clip is a still
    observation = next(lr.rollout(env, env.rand_action, max_steps=1))["observation"]
    assert [tuple(observation[name].shape[-2:]) for name in ("front", "wrist")] == shapes
    assert env.render().shape == (shapes[0][0], shapes[0][1] + shapes[1][1], 3)
