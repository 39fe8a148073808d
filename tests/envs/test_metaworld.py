import importlib.util

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.collect.demonstrations import ScriptedOperator
from lerobot_rl.errors import ConfigError

STATE = ("observation", "state")


@pytest.fixture(scope="module")
def env():
    return lr.make_env("metaworld", name="coffee-push-v3")


def test_the_script_is_rewarded_only_when_it_ends_the_episode(env):
    episode = next(lr.rollout(env, ScriptedOperator("metaworld", env), seed=0))
    assert episode["next", "reward"].flatten().tolist() == [0] * (len(episode) - 1) + [1]
    assert episode["next", "terminated"][-1] and episode["next", "success"][-1]
    mug, goal = episode["next", *STATE][-1, 4:6], episode["next", *STATE][-1, -3:-1]
    assert (mug - goal).norm() < 0.07 < (episode[STATE][0, 4:6] - goal).norm()


def test_doing_nothing_is_cut_off_without_a_reward(env):
    episode = next(lr.rollout(env, lambda step: step.set("action", torch.zeros(4)), seed=0))
    assert len(episode) == 200 and episode["next", "truncated"][-1] and not episode["next", "reward"].any()


def test_a_seed_fixes_the_start_and_the_goal(env):
    starts = []
    for seed in (1, 2, 1):
        env.set_seed(seed)
        starts.append(env.reset()[STATE])
    torch.testing.assert_close(starts[0], starts[2])
    assert (starts[0] - starts[1])[[4, 5, -3, -2]].abs().min() > 1e-4


def test_mistakes_are_named(env, monkeypatch):
    with pytest.raises(ConfigError, match="no task 'assembly'.*assembly-v3"):
        lr.make_env("metaworld", name="assembly")
    with pytest.raises(ConfigError, match="no cube or hole to misjudge"):
        ScriptedOperator("metaworld", env, misjudge=0.01)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="--no-deps metaworld"):
        lr.make_env("metaworld")
