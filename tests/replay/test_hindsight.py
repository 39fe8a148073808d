"""Hindsight goals. test_against_naive_model.py checks which goals are drawn, across the seam."""

import gymnasium
import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same

ACHIEVED, DESIRED = ("observation", "achieved_goal"), ("observation", "desired_goal")

pytestmark = pytest.mark.usefixtures("no_syncs")


class Walk(gymnasium.Env):
    """Walks right from 0, whatever it is told. It ends at its goal, in a fall at 6, or at a time limit."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Dict(
        {name: gymnasium.spaces.Box(0, 99, (1,)) for name in ("observation", "achieved_goal", "desired_goal")}
    )

    def __init__(self, goal=4, limit=9):
        self.goal = np.float32([goal])
        self.step_limit = limit

    def reset(self, *, seed=None, options=None):
        self.place = np.float32([0])
        return self.observe(), {"is_success": False}

    def step(self, action):
        self.place = self.place + 1
        reached = self.compute_terminated(self.place, self.goal, {})
        reward, fell = self.compute_reward(self.place, self.goal, {}), self.place[0] == 6
        return self.observe(), reward, reached or fell, self.place[0] == self.step_limit, {"is_success": reached}

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(axis=-1).astype(np.float32)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)  # for one step only, as the mazes' is


def walked(folder, **settings):
    replay = lr.ExperienceReplay(folder, capacity=100, seed=0)
    replay.extend(next(lr.rollout(lr.make_env(Walk(**settings)), seed=0)))
    return replay


@pytest.mark.parametrize(("goal", "limit", "end"), [(4, 9, "goal"), (50, 9, "fall"), (50, 5, "limit")])
def test_an_episode_ends_at_the_new_goal_and_in_a_fall_but_not_at_the_old_goal(tmp_path, goal, limit, end):
    replay = walked(tmp_path, goal=goal, limit=limit)
    batch = replay.view(hindsight=lr.Hindsight(lr.make_env(Walk), 1, strategy="episode")).sample(300)
    after, reached = batch["next"], batch["next", *ACHIEVED] == batch[DESIRED]
    is_last = after[ACHIEVED] == len(replay)
    assert (is_last & ~reached).any() and (reached & ~is_last).any()
    assert torch.equal(after["reward"], reached.float() - 1) and torch.equal(after["success"], reached)
    assert torch.equal(after["terminated"], reached | is_last if end == "fall" else reached)
    assert torch.equal(after["done"], reached | is_last)
    assert torch.equal(after["done"], after["terminated"] | after["truncated"])


def test_n_step_returns_stop_at_the_new_goal(tmp_path):
    batch = walked(tmp_path, goal=50).view(hindsight=lr.Hindsight(Walk(), 1), n_step=3, gamma=1).sample(200)
    distance = batch[DESIRED] - batch[ACHIEVED]
    assert torch.equal(batch["steps_to_next_obs"], distance.clamp(max=3).long())
    assert torch.equal(batch["next", *ACHIEVED], batch[ACHIEVED] + distance.clamp(max=3))
    assert torch.equal(batch["next", "reward"], -(distance - 1).clamp(max=3))
    assert torch.equal(batch["next", "terminated"], distance <= 3)


def test_a_window_its_stacks_and_its_later_rewards_share_one_goal(tmp_path):
    options = {"sampler": lr.WindowSampler(3), "frame_stack": 2, "offsets": {"reward": [0, 1]}}
    batch = walked(tmp_path, goal=50).view(hindsight=lr.Hindsight(Walk(), 1), **options).sample(100)
    goals, places = batch[DESIRED][:, :1, :1], batch["next", *ACHIEVED][:, :, -1:]
    assert (batch[DESIRED] == goals).all() and (batch["next", *DESIRED] == goals).all() and (goals >= places).all()
    later_places = torch.cat([places, (places + 1).clamp(max=6)], 2)
    assert torch.equal(batch["next", "reward"], -(later_places != goals).float())


@pytest.mark.parametrize(
    "reward",
    [
        lambda achieved, desired: -(achieved != desired).float(),
        lambda achieved, desired: -torch.dist(achieved, desired).sign(),
        lambda achieved, desired, info=None: 0 if achieved == desired else -1,
        lambda achieved, desired, info: -(achieved != desired).astype(float) + 0 * info["action"],
    ],
    ids=["tensors", "one answer for a batch", "fails on a batch", "arrays and the action"],
)
@pytest.mark.parametrize("size", [1, 40])
def test_any_reward_function_serves(tmp_path, reward, size):
    view = walked(tmp_path, goal=50).view(hindsight=lr.Hindsight(reward, 1))
    for batch in (view.sample(size), view.sample(40)):
        assert torch.equal(batch["next", "reward"], -(batch["next", *ACHIEVED] != batch[DESIRED]).float())


@pytest.mark.parametrize("prefetch", [None, 2])
def test_goals_follow_from_the_seed_and_are_restored(tmp_path, prefetch):
    replay, options = walked(tmp_path), {"hindsight": lr.Hindsight(Walk()), "seed": 1, "batch_size": 20}
    view, plain = replay.view(prefetch=prefetch, **options), replay.view(**options)
    assert_same(view.sample(), plain.sample())
    view.dumps(tmp_path / "state")
    view.sample()
    view.loads(tmp_path / "state")
    for _ in range(4):
        assert_same(view.sample(), plain.sample())


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: {"hindsight": 0.8}, "must be a lerobot_rl.Hindsight"),
        (lambda: {"hindsight": lr.Hindsight(Walk(), 80)}, "share must be"),
        (lambda: {"hindsight": lr.Hindsight(Walk(), strategy="futur")}, "Did you mean 'future'"),
        (lambda: {"hindsight": lr.Hindsight(gymnasium.make("Pendulum-v1"))}, "not a goal env"),
        (lambda: {"hindsight": lr.Hindsight(lambda goal: 0)}, "function of \\(achieved, desired\\)"),
        (lambda: {"hindsight": lr.Hindsight(lambda a, b: torch.zeros(2), 1)}, "one number a step"),
        (lambda: {"hindsight": lr.Hindsight(Walk(), achieved="hand")}, "needs the observation 'observation.hand'"),
        (lambda: {"hindsight": lr.Hindsight(Walk()), "returns_to_go": True}, "recorded goals"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, make, complaint):
    with pytest.raises(lr.LeRobotRLError, match=complaint):
        walked(tmp_path).view(**make()).sample(4)


def test_fetchs_recorded_rewards_are_those_of_its_own_goals(tmp_path):
    env = lr.make_env("gymnasium_robotics:FetchReach-v4")
    replay = lr.ExperienceReplay(tmp_path, capacity=100, seed=0, hindsight=lr.Hindsight(env, 0.5))
    replay.extend(next(lr.rollout(env, seed=0, max_steps=20)))
    batch = replay.sample(200)
    is_near = (batch["next", *ACHIEVED] - batch[DESIRED]).norm(dim=1, keepdim=True) < 0.05
    assert 10 < is_near.sum() < 100 and not batch["next", "terminated"].any()
    assert torch.equal(batch["next", "reward"], is_near.float() - 1) and batch["next", "success"].equal(is_near)


class Watching(lr.Agent):
    def __init__(self, spaces, device):
        super().__init__(spaces, device)
        self.policy, self.goals = lr.make_agent("sac", spaces, hidden=[4]).policy, set()

    def update(self, batch):
        self.goals |= set(batch[DESIRED][:, 0].tolist())
        return {}

    def normalise_by(self, dataset):
        self.normalised_by = len(dataset)


@pytest.mark.parametrize(
    ("hindsight", "goals"),
    [
        ({}, {50}),
        ({"share": 0.5, "strategy": "final"}, {6, 50}),
        (lr.Hindsight(lambda achieved, desired: achieved * 0, 1), {1, 2, 3, 4, 5, 6}),
    ],
    ids=["none", "the env's", "a function"],
)
def test_a_run_trains_on_hindsight_goals(tmp_path, hindsight, goals):
    options = {"online_steps": 12, "warmup_steps": 6, "eval": {"episodes": 1, "videos": 0}, "output_dir": tmp_path}
    run = lr.train(Watching, lambda: Walk(50), None, hindsight=hindsight, normalise_by_warmup=True, **options)
    assert run.agent.goals == goals
    assert run.agent.normalised_by == 12


def test_a_run_refuses_hindsight_without_goals_before_it_writes(tmp_path):
    with pytest.raises(lr.LeRobotRLError, match="not a goal env"):
        lr.train("sac", "Pendulum-v1", None, online_steps=9, hindsight={"share": 1}, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
