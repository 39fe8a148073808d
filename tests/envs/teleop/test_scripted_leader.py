"""The scripted operator under joint control, on the heavy emulator."""

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.robots.so101 import WORKSPACE

AS_LEROBOT = {"control": "joints", "units": "degrees", "fps": 30, "workspace": WORKSPACE.tolist()}


@pytest.fixture
def operated(rig, closing):
    def make(drive=False, **options):
        emulator, reach = rig(scene=True)
        teleop = {"name": "scripted", "drive": drive}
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
