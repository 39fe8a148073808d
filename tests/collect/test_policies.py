"""What a policy is told, what it can ask for, and what an env says of its operator."""

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import lerobot_rl as lr
from lerobot_rl.testing.envs import countdown, scripted
from tests.collect.helped_env import STYLES, Helped, still


class Bystander:
    attach = begin = act = outcome_key = close = lambda *arguments: None


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "options", [{}, {"info": False}, {"num_envs": 2}, {"teleop": Bystander()}], ids=lambda options: ",".join(options)
)
def test_takeovers_and_discards_are_never_lost(style, options):
    episodes = list(lr.rollout(lr.make_env(Helped, style=style, **options), still, 5))
    assert len(episodes) == 5
    for episode in episodes:
        assert episode["action"][:, 0].tolist() == [0, 0, 0.5, 0.5, 0, 0]
        assert episode["intervention"][:, 0].tolist() == [False, False, True, True, False, False]
        assert not episode["next", "reward"].any()


def test_an_operators_action_of_another_shape_is_not_stored(monkeypatch):
    monkeypatch.setitem(STYLES, "wide", lambda on, again: {"intervene_action": np.ones(3)} if on else {})
    episodes = lr.rollout(lr.make_env(Helped, style="wide"), still, 2)
    assert len(next(episodes)) == 2
    with pytest.raises(lr.LeRobotRLError, match=r"its actions have the shape \[1\]"):
        next(episodes)


def test_a_policy_is_told_of_each_start_and_each_hand_back():
    told = []

    def policy(step):
        told.append("i" if step["is_init"] else "h" if step["handed_back"] else ".")
        return still(step)

    policy.reset = lambda: told.append("R")
    list(lr.rollout(lr.make_env(Helped), policy))
    assert "".join(told) == "Ri..RhRh."
    policy.reset = lambda dones: 1 / 0  # another library's
    assert len(next(lr.rollout(lr.make_env(Helped), policy))) == 6


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_chunk_does_not_outlive_a_takeover(wrapped):
    env = lr.make_env(Helped)
    policy = lr.make_agent("bc", env, chunk=6, hidden=[8]).policy
    episode = next(lr.rollout(env, (lambda step: policy(step)) if wrapped else policy))
    plans = policy.module.plan(episode, explore=False).actions.detach().cpu()
    torch.testing.assert_close(episode["action"][:2], plans[0, :2])
    torch.testing.assert_close(episode["action"][4:], plans[4, :2])


@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_history_is_what_a_frame_stack_gives_in_training(tmp_path, num_envs):
    def policy(step):
        history = step["observation", "state"]
        return step.update({"action": history[..., -1, :1] / 8, "history": history})

    policy.observation_history = 3
    replay = lr.ExperienceReplay(tmp_path, 100)
    for episode in lr.rollout(countdown(num_envs=num_envs), policy, 3, seed=0, keep=["history"]):
        replay.extend(episode)
    batch = replay.view(frame_stack=3).sample(50)
    assert replay.schema["observation", "state"].shape == (2,) and batch["frame_id"].max() > 2
    assert torch.equal(batch["history"], batch["observation", "state"])


def test_only_the_outputs_that_are_named_are_kept():
    outputs = ["action", ("base", "action"), "other"]
    policy = TensorDictModule(lambda state: (torch.zeros(1), state[1:], state), [("observation", "state")], outputs)
    episode = next(lr.rollout(countdown(), policy, keep=[("base", "action")]))
    assert episode["base", "action"][:, 0].tolist() == list(range(len(episode))) and "other" not in episode
    with pytest.raises(lr.LeRobotRLError, match="'value'"):
        next(lr.rollout(countdown(), scripted, keep=["value"]))
