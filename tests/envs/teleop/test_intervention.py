import sys
import termios
import time

import gymnasium
import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.collect.rollout import late_steps
from lerobot_rl.errors import ConfigError, RobotError

KEYBOARD = {"name": "keyboard", "speed": 1, "grace": 0}
STEADY = [0.0, 0.0, 0.25, 0.5]


def steady(before_each_step=lambda: None):
    def policy(step):
        before_each_step()
        return step.set("action", torch.tensor(STEADY))

    return policy


def typing(type_keys, *keys):
    """A policy during each of whose steps the next keys are typed."""
    queue = iter(keys)
    return steady(lambda: type_keys(next(queue)))


def test_the_keyboard_takes_over_and_its_action_reaches_the_buffer(type_keys, closing, tmp_path):
    settings = termios.tcgetattr(sys.stdin)
    env = lr.make_env("so101_lift", teleop=KEYBOARD)
    replay = closing(lr.ExperienceReplay(tmp_path, capacity=10))
    replay.extend(next(lr.rollout(env, typing(type_keys, "", "W", "\x1b[Do", "", " ", "y"))))
    env.close()
    episode = replay.episodes()[0]
    assert episode["action"].tolist() == [STEADY, [1, 0, 0, 0.5], [0, 1, 0, -1], [0, 0, 0, -1], STEADY, STEADY]
    assert episode["intervention"][:, 0].tolist() == [False, True, True, True, False, False]
    moved = episode["next", "observation", "state"][1, 6:] - episode["observation", "state"][1, 6:]
    assert moved == pytest.approx([0.01, 0, 0], abs=0.002)
    assert [episode["next", key][-1].item() for key in ("reward", "success", "terminated")] == [1, True, True]
    assert termios.tcgetattr(sys.stdin) == settings


class Gullible(gymnasium.Wrapper):
    """A reward that sees success everywhere."""

    def step(self, action):
        observation, _, _, _, info = self.env.step(action)
        return observation, 1.0, True, False, info | {"success": True}


def test_the_failure_key_overrides_a_reward_inside(type_keys, closing):
    env = closing(lr.make_env("so101_lift", wrap=Gullible, teleop=KEYBOARD))
    episodes = list(lr.rollout(env, typing(type_keys, "", "n"), 2))
    assert [(e["next", "reward"].item(), e["next", "success"].item()) for e in episodes] == [(1, True), (0, False)]


def test_a_discarded_episode_leaves_no_steps_or_frames_and_stop_ends_the_run(type_keys, closing):
    env = closing(lr.make_env("so101_lift", teleop=KEYBOARD))
    policy = typing(type_keys, "", "", "", "r", "", "y", "q")
    scores, video = lr.eval_policy(env, policy, 5, return_first_video=True)
    assert [(row["steps"], row["success"]) for row in scores["episodes"]] == [(2, True), (1, False)]
    assert (scores["pc_success"], scores["left_out"], len(video)) == (100, {"stopped": 1}, 3)


@pytest.mark.parametrize("follower", ["simulated", "tool", "joints"])
def test_a_leader_takes_over_without_a_jump_and_is_then_followed(rig, robot, closing, type_keys, follower):
    leader, reach = rig()
    leader.mechanism.angles[:] = 0.6, -0.5, 0.4, 1.0, 0.0, 1.5  # nowhere near the follower
    teleop = {"name": "leader", "grace": 0, **reach}
    if follower == "simulated":
        env = closing(lr.make_env("so101_lift", teleop=teleop)).gymnasium_env
    else:
        env = robot(control=follower, teleop=teleop)[1].gymnasium_env
    start = env.reset(seed=0)[0]["state"]
    type_keys(" ")
    for _ in range(3):
        observation, *_, info = env.step(env.action_space.high)
        assert info["is_intervention"] and observation["state"] == pytest.approx(start, abs=0.1)
    leader.mechanism.angles[0] += 0.2
    assert any(env.step(env.action_space.low)[0]["state"][0] > start[0] + 0.14 for _ in range(60))
    assert not any(servo["torque"] for servo in leader.servos.values())


@pytest.mark.parametrize("task", ["so101_lift", "panda_pick"])
def test_the_scripted_operator_rescues_a_bad_policy_and_leaves_a_good_one_alone(closing, task):
    env = closing(lr.make_env(task, teleop="scripted"))
    good = next(lr.rollout(env, lr.make_expert(task), seed=0))
    assert good["next", "success"].any() and not good["intervention"].any()
    idle = torch.tensor([0, 0, 0, 1.0])
    bad = next(lr.rollout(env, lambda step: step.set("action", idle), seed=0))
    assert bad["next", "success"].any() and 0.2 < bad["intervention"].float().mean() < 0.8
    assert (bad["action"] != idle).any(-1).tolist() == bad["intervention"][:, 0].tolist()


@pytest.mark.parametrize("info", [True, False])
def test_gym_hils_own_reports_are_understood(closing, monkeypatch, info):
    from gym_hil.wrappers import hil_wrappers, intervention_utils

    class Pushing(intervention_utils.InputController):  # in place of a gamepad
        def get_deltas(self):
            return 0.5, 0.0, 0.0

        def should_intervene(self):
            return True

    monkeypatch.setattr(intervention_utils, "GamepadController", lambda **_: Pushing())
    limited = gymnasium.wrappers.TimeLimit(lr.make_env("panda_pick").gymnasium_env, 3)
    env = closing(lr.make_env(hil_wrappers.InputsControlWrapper(limited, use_gripper=True), info=info))
    episode = next(lr.rollout(env, steady()))
    assert episode["action"].tolist() == [[0.5, 0, 0, 1]] * 3 and episode["intervention"].all()
    assert episode["next", "truncated"][-1] and not episode["next", "terminated"].any()


def test_pacing_never_runs_early_and_counts_late_steps(closing):
    env = closing(lr.make_env("so101_lift", fps=50))
    timestamps = next(lr.rollout(env, steady(), max_steps=5))["timestamp"][:, 0].numpy()
    assert (timestamps >= np.arange(5) / 50 - 1e-6).all()
    assert late_steps(next(lr.rollout(env, steady(lambda: time.sleep(0.03)), max_steps=3))) == 3


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        ("so101_lift", {"teleop": "keybord"}, "Did you mean 'keyboard'"),
        ("so101_lift", {"teleop": "keyboard"}, "ssh -t"),
        ("so101_lift", {"teleop": "leader"}, "needs the option 'port'"),
        ("so101_lift", {"teleop": "scripted", "num_envs": 2}, "cannot be batched"),
        ("Pendulum-v1", {"teleop": "scripted"}, "has to see the cube"),
    ],
)
def test_a_teleoperator_that_cannot_work_says_why(env, options, cause, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises((ConfigError, RobotError), match=cause):
        lr.make_env(env, **options)
