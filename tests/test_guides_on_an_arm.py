"""The guides for an arm, against two emulators. Only the person's keys are played by the test."""

import json
from pathlib import Path

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.cli.main import main
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.envs.teleop.operator_ui import OperatorUI
from lerobot_rl.robots.inputs import Keyboard, OutcomeKey
from lerobot_rl.robots.so101 import ELBOW_UP
from lerobot_rl.testing import lerobot_arm
from tests.guides import follow

pytestmark = pytest.mark.slow

QUICK = "env.reset_speed=20 env.max_frame_age=60"
TASK = "Lift the cube"


@pytest.fixture
def devices(closing, tmp_path, monkeypatch, type_keys):
    """The guides' variables. The person holds the leader over the table, presses Enter when asked, and soon y."""
    monkeypatch.chdir(tmp_path)
    arm, leader = closing(Emulator(lockstep=True, image_size=[24, 32])), closing(Emulator(scene=False, lockstep=True))
    type_keys("\n" * 6)
    listened, asked, playing = [], [], []

    def press_keys(keyboard, intent):
        leader.mechanism.angles[:] = np.append(ELBOW_UP, 0.5) + 0.001 * (len(listened) % 20)
        listened.append(intent)
        if len(listened) >= 12 and listened[-12] is intent and playing:  # each episode has its own
            intent.outcome_key = OutcomeKey.SUCCESS
        if asked:
            intent.ready = bool(asked.pop())

    def hear(ui, text):
        if "then press Enter" in text:
            asked.append(text)
            playing.clear()
        elif ": go." in text:
            playing.append(text)

    monkeypatch.setattr(OperatorUI, "say", hear)
    monkeypatch.setattr(Keyboard, "update", press_keys)
    return {"PORT": arm.port, "LEADER": leader.port, "FRONT": "emulator", "WRIST": "emulator"}


def scores():
    (path,) = Path("runs").glob("*/eval.json")
    return json.loads(path.read_text())


def test_a_real_arm_from_the_box(devices):
    short = {
        "scan": "max_id=6 timeout=0.2",
        "setup": "timeout=0.2",
        "teleoperate": f"seconds=0.3 {QUICK}",
        "record": f"episodes=2 {QUICK}",
        "train": "offline_steps=2",
        "eval": f"eval.episodes=1 {QUICK}",
    }
    followed = follow("real-arm.md", extra=short, variables=devices)
    assert followed.output_of("scan").count("STS3215") == 6
    assert "338°" in followed.output_of("setup") and Path("preview.png").exists()
    demos = lr.load_dataset("demos")
    assert (demos.metadata["fps"], demos.metadata["units"]["action"][0], demos.tasks) == (30, "degrees", [TASK])
    assert [bool(episode["next", "success"][-1]) for episode in demos.episodes()] == [True, True]
    assert scores()["pc_success"] == 100


def test_from_lerobot(devices, type_keys, tmp_path):
    cameras = ["cameras.front=emulator", "cameras.wrist=emulator"]
    assert main(["setup", "earlier", f"port={devices['PORT']}", "timeout=0.2", *cameras]) == 0
    recording = ["teleop=scripted", "episodes=3", "env.max_steps=12", f"task={TASK}", *QUICK.split()]
    assert main(["record", "robot=earlier", *recording, "output_dir=recording"]) == 0
    lr.convert("recording", data := tmp_path / "demos", format="lerobot")
    lerobot_arm.strip(data)
    type_keys("\n\n")

    short = {
        "setup": "timeout=0.2",
        "agent=flow": "offline_steps=2",
        "lerobot-rl eval": f"eval.episodes=1 {QUICK}",
        "agent=residual": f"online_steps=8 offline_steps=2 batch_size=8 eval.episodes=1 eval.videos=0 {QUICK}",
    }
    viewed = {"view": lambda arguments: str(lr.load_dataset(arguments[1]).num_episodes)}
    followed = follow("from-lerobot.md", extra=short, variables=devices | {"DATA": data}, instead=viewed)
    assert "earlier.json" in followed.output_of("setup")
    assert followed.output_of("view") == "3" and "in 2 episodes" in followed.output_of("agent=flow")
    assert scores()["pc_success"] == json.loads(Path("improved/eval.json").read_text())["pc_success"] == 100
    info, rows, tasks = lerobot_arm.read(Path("practice"))
    assert (info["fps"], set(tasks), info["features"]["action"]["names"]) == (30, {TASK}, lerobot_arm.JOINTS)
    assert rows["next.reward"].sum() == info["total_episodes"] and "intervention" in rows


def test_a_robot_of_your_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = follow("own-robot.md").names
    assert names["episodes"][0]["action"][:13, 1].tolist() == [*range(4, 45, 4), 45, 45]
    assert names["episode"]["next", "observation", "state"][-1].tolist() == pytest.approx([60, 45], abs=4)
