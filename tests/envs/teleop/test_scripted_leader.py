"""The scripted operator under joint control, on the heavy emulator."""

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.robots.so101 import WORKSPACE

AS_LEROBOT = {"control": "joints", "units": "degrees", "fps": 30, "workspace": WORKSPACE.tolist()}


@pytest.fixture
def operated(rig, closing):
    def make(drive=False, teleop=None, **options):
        emulator, reach = rig(scene=True)
        teleop = {"name": "scripted", "drive": drive, **(teleop or {})}
        return emulator, closing(lr.make_env("robot", **reach, **AS_LEROBOT | options, teleop=teleop))

    return make


def holding_still(env):
    robot = env.gymnasium_env.unwrapped
    return lambda step: step.set("action", torch.tensor(robot.action_for(robot.arm.goal), dtype=torch.float32))


@pytest.mark.parametrize("options", [{}, {"units": None, "fps": 10, "workspace": None}])
def test_it_lifts_the_cube_and_only_its_key_is_rewarded(operated, options):
    _, env = operated(drive=True, **options)
    (episode,) = lr.rollout(env, seed=0)
    assert episode["intervention"].all()
    assert episode["next", "reward"][:, 0].tolist() == [0] * (len(episode) - 1) + [1]
    assert episode["next", "terminated"][-1] and episode["next", "success"].sum() == 1
    seconds_lifted = (episode["next", "info", "lifted"].flip(0).cumprod(0).sum() - 1) / env.metadata["render_fps"]
    assert seconds_lifted == pytest.approx(0.3)


def test_it_takes_over_from_a_policy_that_gets_nowhere_without_a_jump(operated):
    _, env = operated()
    (episode,) = lr.rollout(env, holding_still(env), seed=0)
    driven = episode["intervention"][:, 0].tolist()
    assert driven[:40] == [False] * 24 + [True] * 15 + [False]  # 0.8 s of patience, and 0.5 s of help
    assert episode["next", "success"][-1]
    assert episode["action"][:, :5].diff(dim=0).abs().max() <= np.degrees(1.5 / 30) + 0.1


def test_it_presses_the_failure_key_once_the_cube_is_out_of_reach(operated):
    emulator, env = operated()

    def knock_away(running):
        emulator.mechanism.data.joint("cube").qpos[1] = 0.2

    (episode,) = lr.rollout(env, holding_still(env), seed=0, watch=knock_away)
    assert len(episode) == 1 and episode["next", "terminated"].all() and not episode["next", "success"].any()


def test_a_humanlike_operator_waits_pauses_grasps_in_two_ways_and_sometimes_fails(operated):
    _, env = operated(drive=True, teleop={"humanlike": True}, max_steps=600)
    episodes = list(lr.rollout(env, None, 8, seed=0))
    pauses = 0
    for episode in episodes:
        is_still = episode["action"].diff(dim=0).abs().amax(1) < 0.05
        wait = int(is_still.int().argmin())
        assert 55 <= wait <= 135  # two or three seconds, which a pause may follow
        pauses += bool(is_still[wait:].unfold(0, 5, 1).all(1).any())
    assert pauses
    lifts = [episode for episode in episodes if episode["next", "success"][-1]]
    assert len(episodes) / 2 <= len(lifts) < len(episodes)
    assert all(episode["next", "terminated"][-1] for episode in episodes)
    turns = [float(episode["action"][-1, 4] - episode["action"][0, 4]) for episode in lifts]
    assert max(turns) > 70 and min(turns) < 20


def test_a_humanlike_operator_takes_over_late_and_keeps_the_policys_grasp(operated):
    _, env = operated(teleop={"humanlike": True, "steps": 15})
    (episode,) = lr.rollout(env, holding_still(env), seed=0)
    assert episode["intervention"][:85, 0].tolist() == [False] * 39 + [True] * 45 + [False]  # half a second later
    assert episode["next", "success"][-1]
    assert (episode["action"][-1, 4] - episode["action"][0, 4]).abs() < 45


def test_a_humanlike_operator_needs_an_emulated_arm():
    with pytest.raises(lr.LeRobotRLError, match="one emulated arm"):
        lr.make_env("so101_lift", teleop={"name": "scripted", "humanlike": True})
