"""An arm that is set up once, under a name."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.inputs import Keyboard, OutcomeKey
from lerobot_rl.robots.setups import Setup, setup_path
from lerobot_rl.robots.so101 import WORKSPACE
from tests.commands import options_class
from tests.paths import FIXTURES

FIXTURE = FIXTURES / "robot_v1/desk.yaml"
DESK = {
    "port": "/dev/ttyACM0",
    "arm": "so101",
    "calibration": "desk",
    "cameras": {"front": "/dev/video0", "wrist": "/dev/video2"},
    "capture": {"front": {"size": [720, 1280], "fps": 15}},
    "crop": {"front": [0, 80, 480, 480]},
    "workspace": [[0.1098, -0.1001, 0.006], [0.29, 0.1002, 0.1102]],
    "p_gain": 32,
    "max_speed": 0.5,
}
LEADER = {"port": "/dev/ttyACM1", "calibration": "desk"}


@pytest.fixture
def desk():
    """The fixture as a saved set-up. Its devices are only named, and never opened."""
    (path := setup_path("desk")).parent.mkdir(parents=True)
    return Path(shutil.copy(FIXTURE, path))


@pytest.fixture
def bench(closing, cli, type_keys):
    """An emulator with two cameras, set up as "bench" by the command."""
    emulator = closing(Emulator(lockstep=True, image_size=[24, 32]))
    type_keys("\n" * 4)
    cli("setup", "bench", f"port={emulator.port}", "cameras.front=emulator", "cameras.wrist=emulator", "timeout=0.2")
    return emulator


def options_of(command, *arguments):
    return compose(options_class(command), arguments)


def test_version_1_is_read_and_written(desk):
    setup = Setup.load("Desk")
    assert (setup.env, setup.leader) == (DESK, LEADER)
    setup.save()
    assert desk.read_text() == FIXTURE.read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("port", "Port").replace("p_gain", "P-Gain").replace("front", "FRONT").encode(),
        lambda text: text.replace("32", "'32.0'").replace("0.5", "5e-1").replace("so101", "SO-101").encode(),
        lambda text: (text.replace("format: lerobot_rl.robot\nversion: 1\n", "") + "model:\n").encode(),
    ],
)
def test_a_file_means_the_same_however_it_is_typed(desk, change):
    desk.write_bytes(change(desk.read_text()))
    assert Setup.load("desk").env == DESK


def test_names_are_text_and_files_lie_beside_the_set_up(tmp_path):
    path = tmp_path / "mon bras é.yml"
    path.write_text("port: a\ncalibration: 007\nleader: {port: b, calibration: l.json}")
    setup = Setup.load(path)
    assert (setup.env["calibration"], setup.leader["calibration"]) == ("007", str(tmp_path / "l.json"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version: 1", "version: 3", "version 3.*Upgrade"),
        (
            "max_speed: 0.5",
            "max_speed: 0,5",
            "line 19: max_speed must be a number.* not '0,5'",
        ),
        ("max_speed", "max_sped", "line 19: .*Did you mean 'max_speed'"),
        ("p_gain: 32", "Port: /dev/ttyACM2", "line 18: port is given twice"),
        ("port: /dev/ttyACM0\n", "", "needs a line such as 'port"),
        ("0.29,", "290,", "Its unit must be the metre"),
        ("{front: /dev/video0, wrist: /dev/video2}", "/dev/video0", "line 7: cameras needs indented lines"),
        ("so101", "so102", "desk.yaml: .*so102"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(desk, old, new, cause):
    desk.write_text(desk.read_text().replace(old, new))
    with pytest.raises(lr.LeRobotRLError, match=cause):
        Setup.load("desk")


@pytest.mark.parametrize("command", ["record", "train", "hil", "actor", "eval", "replay", "preview", "teleoperate"])
def test_each_command_with_an_env_takes_the_name(desk, command):
    env = options_of(command, "robot=desk", "env.cameras.wrist=other.mp4").env
    assert env.name == "robot" and env.was_named("port")
    assert env.settings.items() >= (DESK | {"cameras": {"front": "/dev/video0", "wrist": "other.mp4"}}).items()


def test_the_other_commands_and_the_leader_take_it_too(desk):
    for command in ("scan", "ids", "calibrate", "workspace"):
        assert options_of(command, "robot=desk").port == "/dev/ttyACM0"
    assert options_of("calibrate", "robot=desk", "leader=true").port == "/dev/ttyACM1"
    for arguments in (["teleoperate"], ["record", "teleop=leader"]):
        assert options_of(*arguments, "robot=desk").teleop.settings.items() >= LEADER.items()
    assert options_of("record", "robot=desk").teleop.name == "none"
    without = options_of("record", "robot=desk", "env.cameras.front=null").env.settings
    assert (without["cameras"], without["crop"], without["capture"]) == ({"wrist": "/dev/video2"}, {}, {})
    with pytest.raises(ConfigError, match="Did you mean 'desk'"):
        options_of("record", "robot=dsk")
    with pytest.raises(ConfigError, match="cannot go with env=so101_lift"):
        options_of("record", "robot=desk", "env=so101_lift")


def test_a_file_neither_moves_a_named_arm_nor_redirects_one(desk, cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("robot: desk\nagent: sac\nonline_steps: 5\nenv:\n  port: elsewhere\n")
    assert "This would move an arm" in cli("train", "experiment=mine.yaml", status=1)
    assert options_of("train", "experiment=mine.yaml", "robot=desk").env.settings["port"] == "/dev/ttyACM0"


def test_one_command_sets_up_an_arm_and_later_changes_only_what_is_given(bench, cli, closing, type_keys):
    first = Setup.load("bench").env
    assert (first["port"], first["calibration"]) == (bench.port, "bench")
    assert np.array(first["workspace"]) == pytest.approx(WORKSPACE, abs=0.002)
    assert not any(servo["torque"] for servo in bench.servos.values())

    leader = closing(Emulator(scene=False, lockstep=True))
    type_keys("\n\n")
    cli("setup", "bench", f"leader.port={leader.port}", "cameras.wrist=null", "crop.front=[0,4,24,24]")
    setup = Setup.load("bench")
    assert setup.env == first | {"cameras": {"front": "emulator"}, "crop": {"front": [0, 4, 24, 24]}}
    assert setup.leader == {"port": leader.port, "calibration": "bench"}
    assert cli("setup").split() == ["bench", str(setup.path)]

    type_keys("")
    env = closing(lr.make_env("robot", name="bench", teleop="leader", image_size=None))
    assert env.observation_spec["observation", "front"].shape == (3, 24, 24)


def test_a_failed_change_leaves_the_set_up_alone(bench, cli, closing):
    before, stranger = setup_path("bench").read_text(), closing(Emulator(scene=False, lockstep=True))
    no_cameras = "cameras.front=null", "cameras.wrist=null"
    assert "restore=true" in cli("setup", "bench", f"port={stranger.port}", *no_cameras, status=1)
    assert "no camera 'side'" in cli("setup", "bench", "cameras.side=emulator", status=1)
    assert setup_path("bench").read_text() == before


def test_the_calibration_that_lerobot_left_in_the_servos_is_found_among_others(closing, cli, tmp_path):
    emulator = closing(Emulator(scene=False, lockstep=True))
    folder = Path(os.environ["HF_LEROBOT_HOME"]) / "calibration/robots/so_follower"
    joints = json.loads(Path(emulator.calibrate(folder / "mine.json")).read_text())
    joints["gripper"]["range_max"] -= 1
    (folder / "another.json").write_text(json.dumps(joints))
    (folder / "legacy.json").write_text('{"motor_names": []}')
    cli("setup", "desk", f"port={emulator.port}", "workspace=false", "timeout=0.2")
    assert Setup.load("desk").env == {"port": emulator.port, "arm": "so101", "calibration": "mine", "timeout": 0.2}


@pytest.mark.slow
def test_a_named_arm_records_as_lerobot_does_and_runs_with_the_cameras_that_a_policy_needs(bench, cli, closing):
    quick = "env.max_steps=6", "env.reset_speed=20"
    cli("record", "robot=bench", "teleop=scripted", "env.cameras.wrist=null", *quick, "episodes=2", "output_dir=demos")
    demos = lr.load_dataset("demos")
    assert (demos.metadata["fps"], demos.metadata["units"]["action"][0]) == (30, "degrees")
    assert demos.sample(1)["observation", "front"].shape == (1, 3, 24, 32)

    cli("train", "dataset.path=demos", "offline_steps=2", "batch_size=4", "output_dir=clone")
    assert "or robot=NAME" in cli("eval", "checkpoint=clone", status=1)
    cli("eval", "checkpoint=clone", "robot=bench", quick[1], "eval.episodes=1", "output_dir=scores")
    env = closing(lr.make_env("robot", name="bench", like=demos))
    assert set(env.observation_spec["observation"].keys()) == {"state", "front"}

    demos.edit([0, 1], success=True)
    brief = {"batch_size": 4, "offline_steps": 0, "eval": {"episodes": 1, "videos": 0}, "output_dir": "improved"}
    lr.train("residual", {"reset_speed": 20}, init_from="clone", robot="bench", online_steps=6, **brief)
    again = "train", "output_dir=improved", "resume=true", "online_steps=12"
    assert "This would move an arm" in cli(*again, status=1)
    cli(*again, "robot=bench")
    assert len(lr.load_dataset("improved/replay")) == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["eval", "policy=random"], ["train", "agent=sac", "online_steps=1", "batch_size=2"]]
)
def test_a_persons_key_judges_the_scoring_of_an_arm_that_goes_by_joints(bench, cli, monkeypatch, tmp_path, command):
    def press_keys(keyboard, intent):
        intent.engaged, intent.outcome_key = True, OutcomeKey.SUCCESS

    monkeypatch.setattr(Keyboard, "update", press_keys)
    arm = "robot=bench", "env.control=joints", "env.reset_speed=20", "env.reset_pause=0", "teleop=keyboard"
    cli(*command, *arm, "eval.episodes=2", "eval.videos=0", "output_dir=run")
    rows = json.loads((tmp_path / "run/eval.json").read_text())["episodes"]
    assert [(row["success"], row["steps"]) for row in rows] == [(True, 1)] * 2
