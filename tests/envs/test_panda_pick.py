import importlib.util
import sys

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.envs.sim.panda.expert import expert_action
from lerobot_rl.envs.sim.panda.pick import CLOSE, GRIPPER_PENALTY, STAY, PandaPick
from lerobot_rl.errors import ConfigError

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gym_hil"), reason="gym-hil is not installed")

CUBE = ("info", "cube_position")


@pytest.fixture(scope="module")
def env():
    return lr.make_env("panda_pick")


def test_the_expert_closes_the_gripper_once_and_lifts_the_cube(env):
    episode = next(lr.rollout(env, lr.make_expert("panda_pick"), seed=0))
    assert [episode["next", name][-1].item() for name in ("success", "terminated", "reward")] == [True, True, 1]
    gripper = episode["action"][:, 3]
    assert gripper[gripper != STAY].tolist() == [CLOSE]
    assert torch.equal(episode["next", "info", "discrete_penalty"], (gripper == CLOSE) * GRIPPER_PENALTY)


def test_the_expert_takes_over_from_a_closed_hand_on_the_floor(env):
    task = env.gymnasium_env
    task.reset(seed=1)
    for _ in range(6):
        observation, _, over, _, info = task.step([0.3, -0.5, -1, 1.4])
    while not over:
        action = expert_action(observation["state"], info["cube_position"])
        assert action[3] in (0, 1, 2)
        observation, _, terminated, truncated, info = task.step(action)
        over = terminated or truncated
    assert info["success"]


def test_the_cube_follows_the_seed_at_any_batch_size_and_numpy_is_left_alone(env):
    before = np.random.get_state()
    expert = lr.make_expert("panda_pick")
    single = list(lr.rollout(env, expert, 3, seed=4, max_steps=2))
    batched = lr.rollout(lr.make_env("panda_pick", num_envs=2), expert, 3, seed=4, max_steps=2)
    np.testing.assert_equal(np.random.get_state(), before)
    assert all((one == other).all() for one, other in zip(single, batched, strict=True))
    assert len({tuple(episode[CUBE][0].tolist()) for episode in single}) == 3


def test_the_time_limit_truncates(env, monkeypatch):
    monkeypatch.setattr("lerobot_rl.envs.sim.panda.pick.MAX_STEPS", 3)
    episode = next(lr.rollout(env, lambda step: step.set("action", torch.tensor([0, 0, 0, STAY])), seed=0))
    assert (len(episode), episode["next", "truncated"][-1], episode["next", "terminated"].any()) == (3, True, False)


def test_cameras_replace_the_cubes_position_which_the_expert_still_gets(opengl):
    env = lr.make_env("panda_pick", cameras=True, image_size=32, random_cube=False)
    episode = next(lr.rollout(env, lr.make_expert("panda_pick"), max_steps=2))
    assert set(episode["observation"].keys()) == {"state", "front", "wrist"}
    assert episode["observation", "wrist"].shape == (2, 3, 32, 32)
    assert episode[CUBE][0].tolist() == pytest.approx([0.5, 0, 0.02])
    frame = env.render()
    assert frame.shape == (320, 320, 3)
    assert frame.std() > 10


def test_without_gym_hil_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym_hil.envs", None)
    with pytest.raises(ConfigError, match=r"lerobot_rl\[panda\]"):
        PandaPick()
