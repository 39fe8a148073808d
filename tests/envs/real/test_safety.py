import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.cli.main import main
from lerobot_rl.emulator.bus import Faults
from lerobot_rl.errors import RobotError, SchemaError
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.servos.packets import Instruction
from lerobot_rl.robots.so101 import WORKSPACE

CAMERAS = {"front": "emulator", "wrist": "emulator"}


def powered(emulator):
    return [servo["torque"] for servo in emulator.servos.values()]


def test_making_the_env_only_reads(rig, closing):
    emulator, reach = rig()
    emulator.requests.clear()
    closing(lr.make_env("robot", **reach, wrap=gymnasium.Wrapper))
    assert {request.body[0] for request in emulator.requests} == {Instruction.SYNC_READ}


@pytest.mark.parametrize("arm", ["so101", "koch"])
def test_torque_comes_on_without_a_jump_to_the_stale_goal(rig, arm):
    emulator, reach = rig(arm)
    emulator.mechanism.angles[:] = 0.5
    with Arm(**reach) as follower:
        follower.power_on()
        assert all(powered(emulator))
        assert [servo.target() for servo in emulator.servos.values()] == pytest.approx([0.5] * 6, abs=0.002)
        assert emulator.mechanism.angles == pytest.approx([0.5] * 6, abs=0.002)
    assert not any(powered(emulator))
    with pytest.raises(RobotError, match="switched off"):
        follower.move(np.full(6, 9.0), np.ones(6))  # which would turn a Feetech's torque back on


def test_an_arm_outside_its_calibration_is_not_powered(rig):
    emulator, reach = rig()
    emulator.mechanism.angles[1] = 2.1
    with Arm(**reach) as arm, pytest.raises(RobotError, match=r"shoulder_lift\) is 23° outside"):
        arm.power_on()
    assert not any(powered(emulator))


def test_a_reset_glides(robot, monkeypatch):
    _, env = robot(reset_speed=3, control="joints", home=[1, -1, 0.5, 0, 0, 0])
    goals, move = [], Arm.move
    monkeypatch.setattr(Arm, "move", lambda arm, *given: move(arm, *given) or goals.append(arm.goal))
    assert env.reset()["observation", "state"][:6] == pytest.approx([1, -1, 0.5, 0, 0, 0], abs=0.1)
    assert np.abs(np.diff([np.zeros(6), *goals], axis=0)).max() <= 3 / 30 + 0.003


@pytest.mark.parametrize(("max_speed", "expected"), [(0.4, 0.4), (3, 0.8), (None, 0.8)])
def test_by_default_no_glide_is_faster_than_max_speed(arm_env, monkeypatch, max_speed, expected):
    _, env = arm_env(max_speed=max_speed, control="joints", home=[0.2, 0, 0, 0, 0, 0], reset_pause=0, hold=True)
    goals, move = [], Arm.move
    monkeypatch.setattr(Arm, "move", lambda arm, *given: move(arm, *given) or goals.append(arm.goal[0]))
    env.reset()
    assert 30 * np.diff(goals).max() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("arm", "control", "workspace"),
    [("so101", "tool", WORKSPACE), ("so101", "joints", WORKSPACE), ("koch", "joints", None)],
    ids=["tool", "joints", "koch"],
)
def test_no_action_however_wild_sends_a_goal_outside_the_limits(robot, arm, control, workspace):
    emulator, env = robot(arm, True, control=control, workspace=workspace, fps=10, max_speed=1.5, max_steps=10**6)
    task, draw, visited = env.gymnasium_env, np.random.default_rng(0), []
    task.reset()
    goal = task.arm.goal
    for step in range(300):
        if step % 25 == 0:
            action = draw.standard_normal(task.action_space.shape) * draw.choice([1, 1e3, 1e300])
        task.step(action)
        with emulator.lock:
            servos = emulator.servos.values()
            assert all(servo["min_position"] <= servo["goal"] % 4096 <= servo["max_position"] for servo in servos)
            before, goal = goal, np.array([servo.target() for servo in servos])
        assert np.abs(goal - before)[:5].max() <= 0.15 + 0.004
        if workspace is not None:
            point = task.controller.tool(goal)
            assert np.abs(point - point.clip(*workspace)).max() < 0.002
        visited.append(goal)
    assert np.ptp(visited, axis=0).min() > 0.3


@pytest.mark.parametrize(
    ("mishap", "error", "cause"),
    [
        ("overheat", RobotError, r"elbow_flex\) is at 68 °C"),
        ("overload", RobotError, r"elbow_flex\) reports an overload"),
        ("unplug", RobotError, r"no reply from .*elbow_flex"),
        ("nan", SchemaError, "finite"),
    ],
)
def test_a_mishap_releases_the_arm_and_keeps_the_episode(robot, caplog, mishap, error, cause):
    emulator, env = robot(timeout=0.02 if mishap == "unplug" else 0.2, fps=20, max_speed=3)

    def policy(step):
        if step["step_count"] == 3 and mishap != "nan":
            emulator.fail(mishap)
        return step.set("action", torch.full((4,), torch.nan if mishap == "nan" and step["step_count"] == 3 else 0.1))

    episodes = lr.rollout(env, policy, 2)
    episode = next(episodes)
    assert len(episode) >= 3 and episode["next", "truncated"][-1] and not episode["next", "terminated"].any()
    # Nothing can reach the servos beyond a pulled cable, and the user is told.
    assert powered(emulator) == ([0, 0, 1, 1, 1, 1] if mishap == "unplug" else [0] * 6)
    assert ("Switch its power off" in caplog.text) == (mishap == "unplug")
    with pytest.raises(error, match=cause):
        next(episodes)


def test_a_signal_in_the_middle_of_a_read_still_releases_the_arm(rig):
    emulator, reach = rig()
    code = f"""
from lerobot_rl.robots.arm import Arm
with Arm(**{reach | {"timeout": 60}}) as arm:
    arm.power_on()
    print(flush=True)
    while True:
        arm.read()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout.readline() and all(powered(emulator))
        emulator.faults = Faults(late=1)
        while not emulator.mishaps:
            time.sleep(0.01)
        with emulator.lock:
            emulator.faults = Faults()
        child.send_signal(signal.SIGTERM)
    assert not any(powered(emulator))


def test_two_envs_take_turns_at_one_arm_and_only_hold_leaves_it_on(rig):
    emulator, reach = rig()
    first, second = (lr.make_env("robot", **reach, reset_speed=20, hold=hold) for hold in (True, False))
    second.reset(), first.reset(), first.close()
    assert all(powered(emulator))
    second.reset(), second.close()
    assert not any(powered(emulator))


def test_real_episodes_mix_with_simulated_ones_and_have_measured_timestamps(robot, closing, tmp_path):
    _, real = robot(scene=True, emulated={"lockstep": False, "ideal": True}, cameras=CAMERAS, image_size=32, fps=10)
    simulated = closing(lr.make_env("so101_lift", cameras=True, image_size=32))
    buffers = [closing(lr.ExperienceReplay(tmp_path / name, capacity=10)) for name in ("real", "simulated")]

    def slow_policy(step):
        time.sleep(0.15)
        return real.rand_action(step)

    for env, buffer in zip((real, simulated), buffers, strict=True):
        buffer.extend(next(lr.rollout(env, slow_policy, max_steps=3)))
    agent = lr.make_agent("bc", real, buffers[1])
    assert agent.update(lr.Mix(buffers).sample(4))["loss"] > 0
    assert real.action_spec == simulated.action_spec
    assert buffers[0].episodes()[0]["timestamp"].diff(dim=0).min() >= 0.15  # not the nominal 0.1
    assert real.gymnasium_env.metronome.late_steps == 3


def test_a_checkpoint_cannot_move_an_arm_by_itself(rig, tmp_path, capsys):
    emulator, reach = rig()
    arm = ["env=robot", "env.reset_speed=20", "env.max_steps=2", *(f"env.{k}={v}" for k, v in reach.items())]
    assert main(["record", *arm, "episodes=1", f"output_dir={tmp_path}/data"]) == 1
    assert "cannot see a real cube" in capsys.readouterr().err
    assert main(["record", *arm, "policy=random", "episodes=1", f"output_dir={tmp_path}/data"]) == 0
    training = [f"dataset.path={tmp_path}/data", "offline_steps=1", "eval.episodes=1", f"output_dir={tmp_path}/run"]
    assert main(["train", *arm, *training]) == 0
    emulator.requests.clear()
    assert main(["eval", f"checkpoint={tmp_path}/run", f"output_dir={tmp_path}/scores"]) == 1
    assert f"name its port yourself: env.port={emulator.port}" in capsys.readouterr().err
    assert not emulator.requests
