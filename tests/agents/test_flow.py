"""`flow`."""

import copy
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

import lerobot_rl as lr
from lerobot_rl.agents.flow.network import FlowNetwork
from lerobot_rl.testing.envs import Reach, countdown, random_play

STATE = ("observation", "state")
SMALL = {"hidden": [64], "lr": 1e-2}


class Line(gymnasium.Env):
    """A point that goes wherever it is sent, from a start within `spread` of `centre`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-100, 100, (1,))

    def __init__(self, steps=4, spread=1.0, centre=0.0, is_hardware=False):
        self.steps, self.spread, self.centre, self.is_hardware = steps, spread, centre, is_hardware

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.centre + self.np_random.uniform(-self.spread, self.spread, 1).astype("f4"), {}

    def step(self, action):
        self.time += 1
        return action, 0.0, False, self.time == self.steps, {}


def moves_in(episode):
    return (episode["action"] - episode[STATE])[:, 0]


def demonstrate(replay, env, move, seeds, task=None):
    for seed in seeds:
        replay.extend(next(lr.rollout(env, lambda step: step.set("action", step[STATE] + move), seed=seed)), task=task)
    return replay


def trained(name, env, dataset, updates, **settings):
    torch.manual_seed(0)
    agent = lr.make_agent(name, env, dataset, decay_steps=updates, **SMALL | settings)
    batches = agent.view(dataset, batch_size=128)
    for _ in range(updates):
        agent.update(batches.sample())
    return agent


@pytest.fixture(scope="module")
def two_ways(tmp_path_factory):
    """From each start, one demonstration goes left at a speed of 1, and one goes right."""
    replay, env = lr.ExperienceReplay(tmp_path_factory.mktemp("two_ways"), 1000), lr.make_env(Line, steps=8, spread=20)
    return demonstrate(demonstrate(replay, env, -1.0, range(25)), env, 1.0, range(25))


@pytest.fixture(scope="module")
def clone(two_ways):
    return trained("flow", lr.make_env(Line), two_ways, 800, chunk=4, play=2, relative=True)


def test_flow_keeps_both_modes_where_bc_averages_them(two_ways, clone):
    places = torch.linspace(-8, 8, 400)[:, None]
    steps = TensorDict({STATE: places}, [400])
    moves = clone.policy(steps.clone())["action"] - places
    for mode in (-1, 1):
        assert ((moves - mode).abs() < 0.3).float().mean() > 0.3
    assert (moves.abs() < 0.5).float().mean() < 0.1
    moves = trained("bc", lr.make_env(Line), two_ways, 300).policy(steps.clone())["action"] - places
    assert (moves.abs() < 0.5).float().mean() > 0.9


def test_in_evaluation_it_takes_one_of_the_modes_and_always_the_same(clone):
    steps = TensorDict({STATE: torch.linspace(-8, 8, 400)[:, None]}, [400])
    first, again = (clone.policy.propose(steps).actions[:, 0].cpu() - steps[STATE] for _ in range(2))
    assert torch.equal(first, again)
    assert (first.abs() > 0.5).float().mean() > 0.9


def test_on_an_arm_chunks_are_planned_ahead_and_continue_each_other(clone, monkeypatch):
    def turns(env):
        episodes = lr.rollout(env, clone.policy, 20, seed=0)
        return sum(int((moves_in(episode).sign().diff() != 0).sum()) for episode in episodes)

    assert turns(lr.make_env(Line, steps=8)) > 15  # of 60 joins, since each chunk picks a way afresh
    threads, plan = [], FlowNetwork.plan
    monkeypatch.setattr(FlowNetwork, "plan", lambda *given: threads.append(threading.current_thread()) or plan(*given))
    assert turns(lr.make_env(Line, steps=8, is_hardware=True)) <= 3
    assert threads.count(threading.current_thread()) == 20  # only each episode's first plan holds up the arm
    copy.deepcopy(clone.policy)


def test_a_plan_under_way_does_not_hold_up_a_step_and_is_dropped_after_a_takeover(monkeypatch):
    policy, plan, released = (
        lr.make_agent("flow", countdown(), chunk=8).policy.eval(),
        FlowNetwork.plan,
        threading.Event(),
    )

    def held_back(network, steps, explore, prefix=None):
        assert prefix is None or released.wait(60)
        return plan(network, steps, explore, prefix)

    def at(value, **flags):
        flags = {name: torch.tensor([flag]) for name, flag in ({"real_time": True, "is_init": False} | flags).items()}
        return TensorDict({STATE: torch.full((2,), value), **flags})

    monkeypatch.setattr(FlowNetwork, "plan", held_back)
    played = [policy(at(0.0, is_init=not number))["action"] for number in range(4)]
    torch.testing.assert_close(torch.stack(played), policy.propose(at(0.0)[None]).actions[0].cpu())
    played = [policy(at(5.0, handed_back=not number))["action"] for number in range(4)]
    released.set()
    torch.testing.assert_close(torch.stack(played), policy.propose(at(5.0)[None]).actions[0].cpu())


def test_a_history_shows_which_way_it_was_going(two_ways):
    agent = trained("flow", lr.make_env(Line), two_ways, 400, chunk=1, history=2, relative=True)
    states = torch.tensor([[[3.0], [4.0]], [[5.0], [4.0]]])
    actions = agent.policy.eval()(TensorDict({STATE: states}, [2]))["action"]
    torch.testing.assert_close(actions, torch.tensor([[5.0], [3.0]]), atol=0.2, rtol=0)


def test_it_does_the_task_that_it_is_given(tmp_path):
    replay, env = lr.ExperienceReplay(tmp_path, 1000), lr.make_env(Line, steps=2, centre=50)
    demonstrate(demonstrate(replay, env, -1.0, range(20), "left"), env, 1.0, range(20), "right")
    policy = trained("flow", env, replay, 300, chunk=2, tasks=True).policy.eval()
    for task, move in (("left", -1), ("right", 1)):
        assert (moves_in(next(lr.rollout(env, policy, seed=99, task=task))) - move).abs().max() < 0.3


def test_an_angle_is_the_same_after_a_whole_turn():
    policy = lr.make_agent("flow", countdown(), angles=[1]).policy
    states = torch.tensor([[1.0, 0.5], [1.0, 0.5 + 2 * torch.pi], [1.0, 1.5]])
    same, turned, other = policy.propose(TensorDict({STATE: states}, [3])).features
    torch.testing.assert_close(same, turned)
    assert not torch.allclose(same, other)


@pytest.mark.slow
def test_keypoints_learn_where_a_thing_is_from_few_frames(tmp_path):
    env, replay = lr.make_env(Reach, camera=True), lr.ExperienceReplay(tmp_path, 1000)

    def expert(step):
        column = (step["observation", "image"][0, 5] > 0).nonzero()[0].float()
        return step.set("action", 2 - (column - 12) / 6)

    replay.extend(torch.cat(list(lr.rollout(env, expert, 12, seed=0))))
    torch.manual_seed(0)
    agent = lr.make_agent("flow", env, replay, chunk=1, keypoints=4, draws=8, shift=0, decay_steps=300, **SMALL)
    batches = agent.view(replay, batch_size=16)
    for _ in range(300):
        agent.update(batches.sample())
    assert lr.eval_policy(env, agent.policy, 10, seed=100)["avg_sum_reward"] > -0.6  # standing still has about -2.2


def test_an_update_leaves_no_tensor_on_the_cpu(tmp_path):
    env = lr.make_env(Reach, camera=True)
    agent = lr.make_agent("flow", env, device="meta", history=2, chunk=2, draws=2)
    batch = agent.view(random_play(tmp_path, env, 2)).sample(4)
    assert agent.loss_on(batch).is_meta


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Line, {"chunk": 4, "play": 5}, "only 4 actions"),
        (Line, {"angles": [1]}, "the state has 1 entries"),
        (Line, {"angles": 0}, "must be a list"),
        (Line, {"hidden": []}, "at least one"),
        (lambda: Reach(gripper=True), {"relative": True}, "first 2 entries"),
        ("CartPole-v1", {}, "'bc' can make a choice"),
    ],
)
def test_impossible_settings_are_refused(env, settings, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.make_agent("flow", lr.make_env(env), **settings)
