"""What a policy is told, what it can ask for, and what an env says of its operator."""

import enum

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import lerobot_rl as lr
from lerobot_rl.testing.envs import countdown, scripted

Events = enum.Enum("Events", {"IS_INTERVENTION": "is_intervention", "RERECORD_EPISODE": "rerecord_episode"})
Numbered = enum.Enum("Numbered", ["IS_INTERVENTION", "RERECORD_EPISODE"])
THEIRS = np.float32([0.5])

STYLES = {
    "always": lambda on, again: {"is_intervention": on, "teleop_action": THEIRS, "rerecord_episode": again},
    "when set": lambda on, again: (
        ({"is_intervention": 1, "teleop_action": [0.5]} if on else {}) | ({"rerecord_episode": True} if again else {})
    ),
    "lerobot": lambda on, again: {
        Events.IS_INTERVENTION: on,
        "teleop_action": torch.tensor([[0.5]]),
        Events.RERECORD_EPISODE: again,
    },
    "enum": lambda on, again: {Numbered.IS_INTERVENTION: on, "teleop_action": THEIRS, Numbered.RERECORD_EPISODE: again},
    "both": lambda on, again: {"is_intervention": on, "intervene_action": THEIRS, "rerecord_episode": again},
    "serl": lambda on, again: ({"intervene_action": THEIRS} if on else {}) | {"rerecord_episode": again},
}


class Helped(gymnasium.Env):
    """Moves by the executed action for 6 steps. An operator drives steps 2 and 3, and discards the second attempt."""

    observation_space = gymnasium.spaces.Box(-99, 99, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, style="always"):
        self.report, self.attempts = STYLES[style], 0

    def reset(self, *, seed=None, options=None):
        self.time, self.place = 0, np.zeros(1, "f4")
        return self.place, {}

    def step(self, action):
        taken, self.time = self.time in (2, 3), self.time + 1
        self.place = self.place + (THEIRS if taken else action)
        self.attempts += self.time == 6
        discarded = self.time == 6 and self.attempts == 2
        return self.place, float(discarded), False, self.time == 6, self.report(taken, discarded)


class Bystander:
    attach = begin = act = verdict = close = lambda *arguments: None


def still(step):
    return step.set("action", torch.zeros(*step.shape, 1))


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
    plans = policy.module.plan(episode, explore=False).actions.detach()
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
