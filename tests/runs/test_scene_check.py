"""No policy moves the emulated arm while its cameras differ from the demonstrations', and a trial on that arm."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import lerobot_rl as lr
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.envs.real.env import RobotEnv
from lerobot_rl.envs.teleop.operator_ui import OperatorUI
from lerobot_rl.statefile import load_state, save_state
from lerobot_rl.testing.console import COMMAND, Command, Socket
from lerobot_rl.testing.scenes import bumped

pytestmark = pytest.mark.slow

CAMERAS = {"front": "emulator", "wrist": "emulator"}
BRIEF = "eval.episodes=2", "eval.videos=0"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """An emulator, the arguments that reach it, and a folder of `demos` and two runs on them."""
    folder = tmp_path_factory.mktemp("lab")
    with contextlib.closing(Emulator(lockstep=True, image_size=48)) as emulator:
        reach = {"port": emulator.port, "calibration": emulator.calibrate(folder / "arm.json"), "timeout": 1}
        reach |= {"reset_speed": 20, "max_frame_age": 60, "max_steps": 3, "image_size": 48}
        for name, cameras in (("both", CAMERAS), ("front", {"front": "emulator"})):
            env = lr.make_env("robot", **reach, cameras=cameras, reset_pause=0)
            with contextlib.closing(env), lr.ExperienceReplay(folder / f"{name}_demos", 100) as demos:
                list(lr.rollout(env, env.rand_action, 4, seed=100, replay=demos))
            lr.train("bc", None, folder / f"{name}_demos", offline_steps=1, batch_size=2, output_dir=folder / name)
        arm = ["env=robot", *(f"env.{key}={value}" for key, value in reach.items())]
        yield emulator, [*arm, "env.cameras.front=emulator", "env.cameras.wrist=emulator"], folder


@pytest.fixture
def steps(monkeypatch):
    """One entry for each that the arm has taken."""
    taken, step = [], RobotEnv.step
    monkeypatch.setattr(RobotEnv, "step", lambda env, action: taken.append(action) or step(env, action))
    return taken


@pytest.fixture
def nobody(monkeypatch):
    with open(os.devnull) as nothing:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", nothing)
        yield


@pytest.mark.parametrize("command", ["eval", "record", "train"])
def test_unattended_a_bump_ends_the_run_before_a_step_unless_the_check_is_off(lab, cli, steps, nobody, command):
    emulator, arm, folder = lab
    arguments = (
        {
            "eval": [f"checkpoint={folder}/both", *BRIEF],
            "record": [f"checkpoint={folder}/both", "episodes=1"],
            "train": ["agent=sac", f"dataset.path={folder}/both_demos", "offline_steps=1", "online_steps=3", *BRIEF],
        }[command]
        + [*arm, "env.reset_pause=0"]
        + ["batch_size=2", "random_warmup=true"] * (command == "train")
    )
    with bumped(emulator, "wrist", [0, 0, 1], 5):
        assert "nobody is there" in cli(command, *arguments, status=1)
        assert not steps
        cli(command, *arguments, "scene=off")
    cli(command, *arguments)


def test_the_run_waits_until_a_person_has_put_the_camera_back(lab, cli, steps, answers, monkeypatch):
    emulator, arm, folder = lab
    shown = []
    monkeypatch.setattr(OperatorUI, "show_scene", lambda ui, note, overlays: shown.append((note, list(overlays))))
    bump = contextlib.ExitStack()

    def put_back():
        assert len(steps) == 3 and Path("run/scene.png").exists()
        bump.close()
        return "\n"

    def knock():
        bump.enter_context(bumped(emulator, "front", [1, 0, 0], 5))
        return "\n"

    answers.on("Set the scene", "\n").on("Put the scene back", knock, "\n", put_back)
    with bump:
        cli("eval", f"checkpoint={folder}/both", *arm, *BRIEF, "teleop=keyboard", "teleop.grace=0", "output_dir=run")
    assert len(steps) == 6
    assert "'front' has moved" in shown[0][0] and shown[0][1] == ["front"] and shown[-1] == (None, [])


def test_two_go_aheads_accept_a_camera_for_the_rest_of_the_run(lab, cli, steps, answers):
    emulator, arm, folder = lab
    answers.on("Set the scene", "\n").on("Put the scene back", *"\n" * 3)
    with bumped(emulator, "front", [0, 1, 0], 5):
        cli("eval", f"checkpoint={folder}/both", *arm, *BRIEF, "teleop=keyboard", "teleop.grace=0")
    assert (len(steps), answers.count("Put the scene back")) == (6, 3)


def test_a_checkpoint_carries_its_frames_and_an_older_one_finds_them(lab, cli, steps, nobody):
    emulator, arm, folder = lab
    lr.save_agent(lr.load_agent(folder / "both"), "alone")
    shutil.copytree(folder / "both", "older")
    (path,) = Path("older").glob("checkpoints/step_*/training.safetensors")
    save_state(path, {name: part for name, part in load_state(path).items() if name != "first_frames"})
    shutil.copytree(path.parent, "older_alone")
    arguments = *arm, *BRIEF, "env.reset_pause=0"
    with bumped(emulator, "front", [0, 1, 0], 5):
        for given in (
            ["checkpoint=alone"],
            ["checkpoint=older"],
            ["checkpoint=older_alone", f"scene={folder}/both_demos"],
        ):
            assert "nobody is there" in cli("eval", *given, *arguments, status=1)
        assert not steps
        cli("eval", "checkpoint=older_alone", *arguments)


def test_a_trial_on_the_arm_names_no_policy_and_resumes_within_a_start(lab, cli, answers):
    _, arm, folder = lab
    trial = "eval", *arm, "teleop=keyboard", "teleop.grace=0", "env.emulator_reward=false", "output_dir=trial"
    answers.on("Set the scene", "\n", "\n").on("Was that take", *"ynyn").on("Put the scene back", "\n", "\n", "q")
    assert "over 1 matched start" in cli(*trial, f"checkpoint=[{folder}/front,{folder}/both]", *BRIEF)
    assert "over 2 matched starts" in cli(*trial, "resume=true")
    assert not any(str(folder) in line for line in answers.heard)
    policies = json.loads(Path("trial/report.json").read_text())["policies"]
    assert sum(each["successes"] for each in policies.values()) == 2
    starts = [episode["observation", "front"][0].float() for episode in lr.load_dataset("trial/episodes").episodes()]
    gaps = [(starts[first] - starts[second]).abs().gt(60).sum() for first, second in ((0, 1), (2, 3), (1, 2))]
    assert max(gaps[:2]) < gaps[2] / 2


def test_a_swap_is_caught_in_python_too(lab, cli, steps, nobody, monkeypatch, closing):
    emulator, arm, folder = lab
    reach = dict(argument.removeprefix("env.").split("=") for argument in arm[1:3])
    agent = lr.load_agent(folder / "both")
    env = closing(lr.make_env("robot", **reach, cameras=CAMERAS, like=agent, reset_pause=0, reset_speed=20, timeout=1))
    frame = emulator._frame
    monkeypatch.setattr(emulator, "_frame", lambda camera: frame({"front": "wrist", "wrist": "front"}[camera]))
    with pytest.raises(lr.LeRobotRLError, match="nobody is there"):
        lr.eval_policies(env, {"ours": agent, "random": env.rand_action}, 1)
    with pytest.raises(lr.LeRobotRLError, match="nobody is there"):
        lr.train("bc", env, folder / "both_demos", offline_steps=1, batch_size=2)
    assert not steps


def test_an_actor_waits_too(lab, tmp_path):
    emulator, arm, folder = lab
    with socket.create_server(("127.0.0.1", 0)) as free:
        link = f"link.port={free.getsockname()[1]}"
    learning = "agent=residual", f"init_from={folder}/both", "offline_steps=0", "online_steps=3", "batch_size=2"
    with bumped(emulator, "front", [0, 0, 1], 5):
        command = [*COMMAND, "hil", *learning, *arm, link, "env.reset_pause=0", "output_dir=run"]
        hil = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=120, check=False)
    assert hil.returncode == 1 and "'front' has moved" in hil.stderr, hil.stderr
    assert "Played 0 episodes" in hil.stdout


def test_the_console_holds_a_trial_for_a_bump_and_overlays_the_start_to_match(lab, closing, tmp_path):
    emulator, arm, folder = lab
    trial = f"checkpoint=[{folder}/front,{folder}/both]", "eval.episodes=1", "env.emulator_reward=false"
    watched = "teleop=browser", "countdown=0", "console_port=0"
    command = closing(Command("eval", *trial, *watched, *arm, "output_dir=trial", cwd=tmp_path))
    page = closing(Socket(command.address))

    def wait_for(words):
        state = page.wait_for(lambda state: words in state["note"])
        assert str(folder) not in json.dumps(state)
        return state

    wait_for("until you press Start")
    with bumped(emulator, "wrist", [1, 0, 0], 5):
        page.send(press="start")
        assert wait_for("'wrist' has moved")["steps"] == 0
    assert wait_for("now match")["steps"] == 0
    for words in ("a success or a failure", "as it was at this start", "a success or a failure"):
        page.send(press="success" if "as it was" in words else "start")
        wait_for(words)
    page.send(press="failure")
    assert "over 1 matched start" in command.finish()
