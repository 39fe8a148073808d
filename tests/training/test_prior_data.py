"""Training learns what its data means: which steps, at which rewards, and sampled as the user asked."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf
from torchrl.data.replay_buffers import RandomSampler
from torchrl.envs import ObservationNorm, RewardScaling

import lerobot_rl as lr
from lerobot_rl.errors import ConfigError, DatasetError, SchemaError
from lerobot_rl.training.metrics import MetricsLog
from tests.layouts import save

STATE = ("observation", "state")
FEW = {"batch_size": 64, "eval": {"episodes": 1, "videos": 0}}


@pytest.fixture(autouse=True)
def scratch(cli, monkeypatch):
    monkeypatch.setattr(MetricsLog, "_draw_curves", lambda metrics: None)


def batches_of(kind, env, data, **options):
    """What an agent is given in a run."""
    agent, batches = lr.make_agent(kind, env, data if hasattr(data, "view") else None, hidden=[8]), []
    update = agent.update
    agent.update = lambda batch: (update(batch), batches.append(batch.clone()))[0]
    lr.train(agent, env, data, **FEW | {"offline_steps": 3} | options)
    return batches


def reaching(wait, seed, length=90):
    """Joint goals in degrees at 30 fps. The hand trembles throughout, the arm sags at first, and the move eases in."""
    random = np.random.default_rng(seed)
    progress = np.append(np.zeros(wait), (1 - np.cos(np.linspace(0, np.pi, length))) / 2)
    goals = (
        random.uniform(-20, 20, 4) + progress[:, None] * [60, -40, 25, 0] + random.normal(0, 0.1, (len(progress), 4))
    )
    sag = 3 * -np.expm1(-np.arange(len(goals) + 1) / 2)[:, None] * [0, 1, 0, 0]
    states = np.concatenate([goals[:1].repeat(4, 0), goals[:-3]]) - sag
    return {"observations": states.astype("f4"), "actions": goals.astype("f4")}


@pytest.mark.parametrize("seed", range(3))
def test_imitation_leaves_out_the_wait_and_hardly_any_of_the_move(seed):
    waits = [0, 45, 60, 90, 0, 150]
    demos = lr.load_dataset(
        save(Path("demos.pkl"), [reaching(wait, 10 * seed + n) for n, wait in enumerate(waits)]), fps=30
    )
    kept = lr.make_agent("bc", None, demos).view(demos)[:]
    firsts = [int(kept["frame_id"][kept["episode"] == number].min()) for number in range(len(waits))]
    assert firsts[0] == firsts[4] == 0
    assert all(0 <= late <= 12 for late in np.subtract(firsts, waits))  # the first 12 steps cover under 3 degrees


@pytest.mark.parametrize("kind", ["slow ramp", "steady push", "noise", "never moves"])
def test_what_is_no_wait_is_kept(kind):
    time = np.arange(1001.0)[:, None]
    states = {"noise": np.random.default_rng(0).normal(size=(1001, 1)), "never moves": 0 * time}.get(kind, time)
    actions = time[:-1] if kind == "slow ramp" else np.where(time[:-1] < 500, 1.0, -1.0)
    demos = lr.load_dataset(save(Path("demos.pkl"), [{"observations": states, "actions": actions}]))
    assert len(lr.make_agent("bc", None, demos).steps_to_learn(demos)) == 1000


def test_a_run_says_what_it_leaves_out_and_can_keep_it(cli):
    save(Path("demos.pkl"), [reaching(60, n) for n in range(3)])
    cli("edit", "demos.pkl", "failure=[1]")
    training = ["train", "dataset.path=demos.pkl", "env=none", "offline_steps=1"]
    said = cli(*training)
    assert "Leaving out 1 episodes that were judged failures" in said and "in 2 episodes" in said
    assert 120 <= int(said.partition(" idle steps")[0].split()[-1]) <= 140
    assert "450 steps in 3 episodes" in cli(*training, "keep_failures=true", "keep_idle=true")
    cli("edit", "demos.pkl", "failure=all")
    assert "keep_failures=true" in cli(*training, status=1)


@pytest.mark.parametrize("source", ["demos.pkl", "buffer"])
def test_a_failure_is_still_one_in_a_copy_that_has_its_edit_built_in(source):
    lr.convert(save(Path("demos.pkl"), [reaching(0, n) for n in range(3)]), "buffer")
    lr.load_dataset(source).edit(1, success=False)
    lr.convert(source, "copy", final_reward=1)
    copy = lr.load_dataset("copy")
    assert lr.make_agent("bc", None, copy).steps_to_learn(copy)["episode"].unique().tolist() == [0, 2]


def test_reinforcement_learning_leaves_out_what_nobody_has_judged():
    lr.load_dataset(save(Path("demos.pkl"), [reaching(0, n) for n in range(4)])).edit(0, success=True)
    demos = lr.load_dataset("demos.pkl")
    demos.edit(2, success=False)
    assert torch.cat(batches_of("iql", None, demos))["episode"].unique().tolist() == [0, 2]
    assert torch.cat(batches_of("iql", None, demos, keep_unjudged=True))["episode"].unique().tolist() == [0, 1, 2, 3]
    demos.edit([0, 2], drop=True)
    with pytest.raises(DatasetError, match="nobody has judged"):
        lr.train("iql", None, demos)


class Sparse(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, rewards):
        self.rewards = rewards

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, "f4"), {}

    def step(self, action):
        self.time += 1
        return np.zeros(2, "f4"), self.rewards[self.time - 1], False, self.time == len(self.rewards), {}


def sparse_data(rewards):
    random = np.random.default_rng(0)
    episodes = [{"observations": random.random((5, 2)), "actions": random.random((4, 2)), "rewards": rewards}] * 3
    return lr.load_dataset(save(Path("sparse.pkl"), episodes))


ONLINE = {"online_steps": 12, "replay_ratio": 0.5}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ([-1, -1, 0, 0], [-0.1, -0.1, 10, 10]),
        ([0, 0, 0, 1], [0, 0, 0, 10]),
        ([-1, -1, -1, 0], [0, 0, 0, 0]),
        ([0, 0, 0, 1], [-1, -1, -1, -1]),
        ([0, 0, 0, 1], [-1, -1, -1, 0]),
        ([0, 0, 0, 1], [0.1, 0.2, 0.3, 0.4]),
    ],
)
def test_sparse_rewards_that_disagree_stop_the_run_once_it_is_saved(theirs, ours):
    with pytest.raises(ConfigError, match="reward=success"):
        lr.train("iql", Sparse(ours), sparse_data(theirs), offline_steps=2, output_dir="run", **FEW, **ONLINE)
    assert lr.load_agent("run") and len(lr.ExperienceReplay("run/replay")) <= 8


@pytest.mark.parametrize("ours", [[0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 0, -5]])
def test_sparse_rewards_that_agree_are_taken(ours):
    assert len(batches_of("iql", lr.make_env(Sparse(ours)), sparse_data([0, 0, 0, 1]), **ONLINE)) == 9


@pytest.mark.parametrize(
    ("reward", "ours", "served"),
    [("success", [-0.1, -0.1, 10, 10], [0, 1]), ({"scale": 10, "shift": -1}, [-1, -1, 0, 0], [-11, -1])],
)
def test_reward_brings_the_data_and_the_env_to_one_convention(reward, ours, served):
    env, demos = lr.make_env(Sparse(ours)), sparse_data([-1, -1, 0, 0])
    batch = batches_of("iql", env, demos, reward=reward, output_dir="run", **ONLINE)[-1]
    assert batch["member"].unique().tolist() == [0, 2]
    assert batch["next", "reward"][:, 0].tolist() == [served[int(time >= 2)] for time in batch["frame_id"]]
    assert lr.ExperienceReplay("run/replay")["next", "reward"][:4, 0].tolist() == pytest.approx(ours)


def test_dense_rewards_without_flags_cannot_become_successes():
    with pytest.raises(ConfigError, match="not sparse"):
        lr.train("iql", None, sparse_data([0.1, 0.2, 0.3, 0.4]), reward="success")


def test_a_views_sampler_priorities_and_options_reach_the_agent():
    view = sparse_data([0, 0, 0, 1]).view(sampler=lr.PrioritizedSampler(1, 0), n_step=3, batch_size=20)
    view.update_priority(torch.arange(12), torch.where(torch.arange(12) == 5, 1.0, 0.0))
    first, *_, last = batches_of("iql", lr.make_env(Sparse([0, 0, 0, 1])), view, batch_size=None, **ONLINE)
    assert first["index"].tolist() == [5] * 20
    assert first["next", "reward"].unique().item() == pytest.approx(0.97**2)
    assert last["steps_to_next_obs"][last["member"] == 2].max() == 3


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        ({"name": "iql", "n_step": 2}, {"n_step": 3}),
        ("iql", {"n_step": 3, "gamma": 0.5}),
        ("tdmpc2", {"sampler": lr.EpochSampler()}),
    ],
)
def test_a_view_that_contradicts_the_agent_is_refused(agent, options):
    with pytest.raises(ConfigError, match="but the agent samples with"):
        lr.train(agent, None, sparse_data([0, 0, 0, 1]).view(**options))


def test_a_users_sampler_gets_the_agents_errors_as_priorities():
    given = []

    class Own(RandomSampler):
        def update_priority(self, index, priority, *, storage=None):
            given.append(len(priority))

    batches_of("iql", None, sparse_data([0, 0, 0, 1]).view(sampler=Own()))
    assert given == [64] * 3


@pytest.mark.parametrize("transform", ["function", "declared"])
def test_normalisation_and_bounds_are_of_the_transformed_data(transform):
    def shifted(batch):
        for key in ("action", STATE, ("next", *STATE)):
            batch[key] = batch[key] + 100
        return batch

    declared = ObservationNorm(loc=100, scale=1, in_keys=["action", STATE])
    demos = sparse_data([0, 0, 0, 1]).view(transform=shifted if transform == "function" else declared)
    network = lr.make_agent("iql", None, demos).policy.module.cpu()
    assert torch.allclose(network.perception.normalisers[0].mean, demos[:][STATE].mean(0))
    assert torch.equal(network.actions.low, demos[:]["action"].amin(0))
    with pytest.raises(SchemaError, match="far outside the env's bounds"):
        lr.make_agent("iql", lr.make_env(Sparse([0])), demos)


@pytest.mark.parametrize("spare", ["goal", "proprio_copy"])
def test_one_entry_leaves_out_an_observation_that_the_env_lacks(cli, spare):
    side = {"state": np.zeros((4, 2)), spare: np.ones((4, 3))}
    save(Path("more.pkl"), [{"obs": side, "next_obs": side, "actions": np.zeros((4, 2))}])
    env = lr.make_env(Sparse([0]))
    with pytest.raises(SchemaError, match=rf"keys=\{{'observation.{spare}': None\}}") as refusal:
        lr.make_agent("bc", env, lr.load_dataset("more.pkl"))
    for key in (f"observation.{spare}", f"obs.{spare}"):
        assert lr.make_agent("bc", env, lr.load_dataset("more.pkl", keys={key: None}))
    option = str(refusal.value).split()[-1].removesuffix(".")
    cli("train", "dataset.path=more.pkl", "env=none", "offline_steps=1", option, "output_dir=run")
    assert list(lr.load_agent("run").spaces.observations) == [STATE]


def test_lists_from_a_users_hydra_config_are_saved_as_lists():
    agent = {"name": "flow", "hidden": [8, 8], "angles": [0]}
    config = OmegaConf.create({"agent": agent, "dataset": {"path": "sparse.pkl", "episodes": [0, 1]}})
    sparse_data([0, 0, 0, 1])
    lr.train(config.agent, None, config.dataset, offline_steps=1, output_dir="run")
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (saved["agent"]["hidden"], saved["dataset"]["episodes"]) == ([8, 8], [0, 1])
    lr.save_agent(lr.make_agent("bc", None, lr.load_dataset("sparse.pkl"), hidden=config.agent.hidden), "saved")
    assert lr.load_agent("run") and lr.load_agent("saved")


@pytest.mark.parametrize("way", ["init_from", "resume", "command"])
def test_no_file_makes_a_run_import_a_module(cli, monkeypatch, way):
    env = {"id": "Pendulum-v1", "max_episode_steps": 2}
    lr.train({"name": "sac", "hidden": [8]}, env, online_steps=2, output_dir="run", **FEW)
    Path("unasked.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    for path in (Path("run/config.yaml"), *Path("run").rglob("checkpoint.json")):
        path.write_text(path.read_text().replace("Pendulum-v1", "unasked:Pendulum-v1"))
    if way == "command":
        assert "would import a module" in cli("train", "output_dir=run", "resume=true", status=1)
    else:
        with pytest.raises(ConfigError, match="would import a module"):
            lr.train(**{"init_from": "run"} if way == "init_from" else {"output_dir": "run", "resume": True})
    assert "unasked" not in sys.modules


def test_unjudged_demonstrations_stay_out_under_any_convention_but_not_under_a_reward_of_ones_own():
    lr.load_dataset(save(Path("demos.pkl"), [reaching(0, n) for n in range(3)])).edit(0, success=True)
    demos = lr.load_dataset("demos.pkl")
    for reward in ("success", {"shift": -1}):
        assert torch.cat(batches_of("iql", None, demos, reward=reward))["episode"].unique().tolist() == [0]
    demos.derive(("next", "reward"), lambda episode: 0 * episode["action"][:, :1], producer="mine")
    batch = torch.cat(batches_of("iql", None, demos, reward={"shift": -1}))
    assert (batch["episode"].unique().tolist(), batch["next", "reward"].unique().tolist()) == ([0, 1, 2], [-1])


def test_reward_is_refused_beside_a_transform_that_changes_it_again():
    view = sparse_data([0, 0, 0, 1]).view(transform=RewardScaling(loc=-1, scale=10))
    with pytest.raises(ConfigError, match="A transform changes the rewards"):
        lr.train("iql", None, view, reward="success")


@pytest.mark.parametrize(("observed", "first", "kept"), [("clock", 0, 30), ("cameras", 0, 30), ("cameras", 0.5, 50)])
def test_a_wait_is_found_beside_a_clock_and_by_a_zero_action_alone(observed, first, kept):
    actions = np.where(np.arange(50)[:, None] < 20, [first, 0, -1], [1, -1, -1])
    states = np.column_stack([np.arange(51) / 10, np.append(0, actions[:, 0].cumsum())])
    observations = states if observed == "clock" else np.zeros((51, 8, 8, 3), np.uint8)
    demos = lr.load_dataset(save(Path("demos.pkl"), [{"observations": observations, "actions": actions.astype("f4")}]))
    assert len(lr.make_agent("bc", None, demos).steps_to_learn(demos)) == kept
