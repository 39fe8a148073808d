"""Agents that must remember, or be told the task, to act well."""

import contextlib

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import GymEnv, ParallelEnv

import lerobot_rl as lr
from lerobot_rl.testing.envs import Reach, random_play

STATE = ("observation", "state")
SIDES = {"Go left": -0.5, "Go right": 0.5}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Cue(gymnasium.Env):
    """Two steps. The right action is the episode's side, which is shown at first, or given as a task, or neither."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, tells="first"):
        self.tells = tells

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        task = list(SIDES)[self.np_random.integers(2)]
        self.side, self.time = SIDES[task], 0
        if self.tells == "attribute":
            self.task_description = task
        return np.float32([self.side if self.tells == "first" else 0]), {"task": task} if self.tells == "info" else {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), -abs(action[0] - self.side), self.time == 2, False, {}


def demonstrations(folder, tells, seed=0):
    env, replay = lr.make_env(Cue, tells=tells), lr.ExperienceReplay(folder, capacity=100, seed=0)

    def expert(step):
        return step.set("action", torch.tensor([env.gymnasium_env.side]))

    list(lr.rollout(env, expert, 8, seed=seed, replay=replay))
    return replay


def cloned(replay, **settings):
    torch.manual_seed(0)
    agent = lr.make_agent("bc", dataset=replay, hidden=[16], lr=0.02, **settings)
    view = agent.view(replay)
    for _ in range(100):
        agent.update(view.sample(32))
    return agent


def worst_reward(env, policy, **options):
    return min(float(episode["next", "reward"].min()) for episode in lr.rollout(env, policy, 6, seed=9, **options))


def test_an_agent_with_a_history_acts_on_what_it_no_longer_sees(tmp_path):
    replay, env = demonstrations(tmp_path / "demos", "first"), lr.make_env(Cue)
    lr.save_agent(cloned(replay, history=2), tmp_path / "agent")
    policy = lr.load_agent(tmp_path / "agent").policy
    assert worst_reward(env, policy) > -0.1 and worst_reward(env, cloned(replay).policy) < -0.4
    with pytest.raises(lr.LeRobotRLError, match="history comes from rollout"):
        policy(env.reset())


@pytest.mark.parametrize("name", ["bc", "sac", "iql", "tdmpc2"])
def test_each_agent_learns_and_acts_with_cameras_a_history_and_tasks(tmp_path, name):
    env = lr.make_env(Reach, camera=True)
    replay = random_play(tmp_path, env, 3)
    replay.edit([0, 1], task="Near")
    replay.edit(2, task=7)
    small = {"samples": 16, "iterations": 1, "critics": 2} if name == "tdmpc2" else {}
    agent = lr.make_agent(name, env, replay, hidden=[8], history=3, tasks=True, **small)
    assert all(value.isfinite() for value in agent.update(agent.view(replay).sample(4)).values())
    assert next(lr.rollout(env, agent.policy, task=7))["task"] == 7


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    """An agent that was saved and loaded, after it learned from episodes whose env gave their tasks."""
    folder = tmp_path_factory.mktemp("told")
    replay = demonstrations(folder / "demos", "info")
    return lr.load_agent(lr.save_agent(cloned(replay, tasks=True), folder / "agent")), replay


@pytest.mark.parametrize("options", [{"tells": "info"}, {"tells": "attribute"}, {"tells": "info", "num_envs": 3}])
def test_an_agent_does_the_task_that_the_env_gives(told, options):
    assert worst_reward(lr.make_env(Cue, **options), told[0].policy) > -0.1


def test_an_agent_does_the_task_that_is_named_and_refuses_any_other(told):
    (agent, replay), env = told, lr.make_env(Cue, tells="nothing")
    for task, side in SIDES.items():
        assert (next(lr.rollout(env, agent.policy, task=task))["action"] - side).abs().max() < 0.1
    batch = replay.sample(8)
    assert (agent.policy(batch.exclude("action"))["action"] - batch["action"]).abs().max() < 0.1
    for task, complaint in ((None, "name one with task="), ("Go lefty", "Did you mean 'Go left'")):
        with pytest.raises(lr.LeRobotRLError, match=complaint):
            next(lr.rollout(env, agent.policy, task=task))


def test_buffers_that_number_their_tasks_differently_agree_in_a_mix_and_for_an_agent(told, tmp_path):
    agent, replay = told
    other = lr.ExperienceReplay(tmp_path, capacity=100, seed=0)
    for task in reversed(replay.tasks):
        other.extend(replay.view(task=task).episodes()[0])
    assert other.tasks == replay.tasks[::-1]
    views = [agent.view(other), agent.view(replay)]
    for source in (lr.Mix([other, replay]), lr.Mix(views), views[0]):
        batch = source.sample(40)
        assert [SIDES[source.tasks[index]] for index in batch["task_index"]] == batch["action"][:, 0].tolist()
    assert lr.Mix(views).tasks == list(agent.policy.known_tasks) == replay.tasks
    other.edit(0, task="Stay")
    with pytest.raises(lr.LeRobotRLError, match="'Stay', which the agent was not made for"):
        agent.view(other)


def test_a_mix_keeps_its_task_numbers_and_gives_none_to_a_member_without_tasks(told, tmp_path):
    plain = demonstrations(tmp_path, "nothing")
    mix = lr.Mix([plain, told[1].view()])
    assert (mix.sample(8)["task_index"] >= 0).tolist() == [False] * 4 + [True] * 4
    plain.edit(0, task="Later")
    restored = lr.Mix(mix.members)
    restored.load_state_dict(mix.state_dict())
    assert restored.tasks == mix.tasks == [*told[1].tasks, "Later"]


def test_a_run_that_could_not_act_is_refused_before_it_writes(told, tmp_path):
    agent, options = {"name": "bc", "tasks": True}, {"offline_steps": 2, "eval": {"episodes": 1, "videos": 0}}
    with pytest.raises(lr.LeRobotRLError, match="name one with task="):
        lr.train(agent, lambda: Cue("nothing"), told[1], output_dir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
    run = lr.train(agent, lambda: Cue("info"), told[1], output_dir=tmp_path / "run", **options)
    assert lr.load_agent(run.folder).policy.known_tasks == tuple(told[1].tasks)


@pytest.mark.parametrize("tasks", [True, "Go left", ["a", "a"], [1.5]], ids=str)
def test_tasks_that_cannot_be_listed_are_refused(tasks):
    with pytest.raises(lr.LeRobotRLError, match="tasks"):
        lr.make_agent("sac", lr.make_env(Cue), tasks=tasks)


def test_several_tasks_condition_an_agent_unless_it_is_told_to_blend_them(told):
    assert not lr.make_agent("bc", dataset=told[1].view(task="Go left")).policy.known_tasks
    assert not lr.make_agent("bc", dataset=told[1], tasks=False).policy.known_tasks
    assert list(lr.make_agent("bc", dataset=told[1]).policy.known_tasks) == told[1].tasks


def test_a_policy_that_cannot_tell_tasks_apart_is_refused_several(told):
    one_task = lr.make_agent("bc", dataset=told[1].view(task="Go left"))
    with pytest.raises(lr.LeRobotRLError, match="init_from cannot tell them apart"):
        lr.make_agent("bc", dataset=told[1], init_from=one_task)
    assert not lr.make_agent("bc", dataset=told[1], init_from=one_task, tasks=False).policy.known_tasks

    class Own(lr.Agent):
        needs_rewards = False

        def __init__(self, spaces, device):
            super().__init__(spaces, device)
            self.policy = torch.nn.Identity()

        def update(self, batch):
            return {}

    with pytest.raises(lr.LeRobotRLError, match="2 tasks, and this policy would blend them"):
        lr.make_agent(Own, dataset=told[1])


def test_a_stock_parallel_env_is_not_asked_for_its_task():
    with contextlib.closing(ParallelEnv(2, lambda: GymEnv("Pendulum-v1"), mp_start_method="fork")) as env:
        assert ["task" in episode for episode in lr.rollout(env, num_episodes=2, max_steps=2)] == [False, False]
