"""The guides run as they are written, but for shorter training, and give what their text says."""

import csv
import json
import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import lerobot_rl as lr
from tests.guides import GUIDES, follow
from tests.layouts import save_hdf5


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scores(run):
    return json.loads(Path(run, "eval.json").read_text())


def test_every_guide_is_followed_by_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    assert {path.name for path in GUIDES.glob("*.md")} <= set(re.findall(r'follow\(\s*"([\w.-]+)"', tests))


def test_from_a_pickle_to_a_policy():
    short = {"train": "offline_steps=300 eval.episodes=2 eval.videos=0", "eval ": "eval.episodes=5 eval.videos=0"}
    followed = follow("pickle-to-policy.md", extra=short)
    (quoted,) = re.findall(r"```text\n(.*?)```", (GUIDES / "pickle-to-policy.md").read_text(), re.S)
    assert set(quoted.splitlines()) <= set(followed.output_of("inspect").splitlines())
    assert "in 98 episodes" in followed.output_of("train")
    assert scores("runs/bc_again")["pc_success"] >= 60
    assert followed.names["step"]["action"].shape == (4,)


def test_curating_a_dataset():
    followed = follow("curate.md")
    flags = followed.names["table"]["flags"]
    assert "jerky" in flags[4] and flags[9] == ["outlier"] and flags[30] == ["duplicate"]
    assert flags.map(bool).sum() <= 4 and "episode 30    duplicate: it repeats episode 12" in followed.output_of(
        "inspect"
    )
    curated = lr.load_dataset("demos").table()
    assert set(curated.index) == set(flags.index[~flags.map(bool)])
    assert curated["steps"][0] == 16
    assert followed.names["quick_first"].sample(64).shape == (64,)


def test_training_on_many_envs(monkeypatch):
    train, briefly = lr.train, {"online_steps": 160, "eval": {"episodes": 2, "videos": 0}}
    monkeypatch.setattr(lr, "train", lambda *arguments, **options: train(*arguments, **options | briefly))
    short = {"train": "online_steps=1408 eval.episodes=2 eval.videos=0"}
    names = follow("many-envs.md", extra=short).names
    assert Path("runs/batch/checkpoints/step_00000016").is_dir()  # 8 updates after each step beyond the warm-up
    assert lr.ExperienceReplay(names["run"].folder / "replay").num_episodes == 16
    alone = lr.eval_policy(lr.make_env("Pendulum-v1"), names["policy"], num_episodes=2, seed=0)
    returns = [episode["sum_reward"] for episode in names["scores"]["episodes"][:2]]
    assert returns == pytest.approx([episode["sum_reward"] for episode in alone["episodes"]], rel=1e-3)
    assert lr.ExperienceReplay("runs/own_loop").table()["steps"].tolist() == [200] * 32


def save_as_minari(folder, env_id):
    """Five random steps, whose references put a return of 0 at 100, and one of -100 at 0."""
    random = np.random.default_rng(0)
    episode = {
        "observations": random.random((6, *gymnasium.make(env_id).observation_space.shape)),
        "actions": random.random((5, 1)),
        "rewards": -random.random(5),
        "terminations": np.zeros(5, bool),
        "truncations": np.arange(5) == 4,
    }
    env = json.loads(gymnasium.spec(env_id).to_json()) | {"max_episode_steps": 5}
    about = {"env_spec": json.dumps(env), "ref_min_score": -100.0, "ref_max_score": 0.0}
    (folder / "data").mkdir(parents=True)
    save_hdf5(folder / "data/main_data.hdf5", {"episode_0": episode})
    (folder / "data/metadata.json").write_text(json.dumps(about))


@pytest.mark.slow
def test_comparing_offline_rl_methods(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    save_as_minari(tmp_path / "D4RL/pen/human-v2", "Pendulum-v1")
    save_as_minari(tmp_path / "D4RL/door/human-v2", "MountainCarContinuous-v0")
    short = {
        "record": "episodes=3",
        "train": "offline_steps=2 batch_size=8 eval.episodes=1 eval.videos=0 eval.max_steps=5",
    }
    followed = follow("offline-rl.md", extra=short)

    results = followed.names["results"]
    assert list(results) == ["agent=bc", "agent=iql", "agent=rebrac"]
    assert results.metric == "normalized_score"
    for result in results.values():
        assert [len(task["runs"]) for task in result["tasks"].values()] == [3, 3]
    assert all(word in followed.output_of("compare runs/paper") for word in ("so101_lift", "so101_insert", "±", "IQM"))
    assert Path("scores.png").exists()

    returns = [scores(run)["avg_sum_reward"] for run in Path("runs/d4rl").glob("agent=iql,*")]
    assert len(returns) == 6
    assert lr.compare("runs/d4rl")["agent=iql"]["mean"] == pytest.approx(100 + np.mean(returns))


@pytest.mark.slow
def test_improving_a_clone():
    evaluation = "eval.episodes=1 eval.videos=0 eval.max_steps=10"
    short = {
        "so101_clone": f"offline_steps=20 {evaluation} eval.videos=1",
        "init_from": f"online_steps=30 replay_ratio=0.2 {evaluation}",
    }
    followed = follow("improve-a-clone.md", extra=short)
    assert Path("runs/clone/videos/eval_episode_0.mp4").exists()
    for run in ("runs/improved", "runs/mine"):
        assert lr.load_agent(run).agent_spec.name == "residual"
        assert len(lr.ExperienceReplay(f"{run}/replay")) >= 30
    assert re.findall(r"^agent=(\w+)", followed.output_of("compare"), re.M) == ["bc", "residual"]
    assert "data:video/mp4" in Path("practice.html").read_text()


@pytest.mark.slow
def test_an_agent_of_your_own(monkeypatch, tmp_path):
    train, briefly = lr.train, {"online_steps": 1200}
    monkeypatch.setattr(lr, "train", lambda *arguments, **options: train(*arguments, **options | briefly))
    monkeypatch.syspath_prepend(tmp_path)  # as Python does for a script or a prompt
    short = {"lerobot-rl": "eval.episodes=5 eval.videos=0", "width": "offline_steps=300", "resume": "offline_steps=600"}
    followed = follow("own-agent.md", extra=short)
    del sys.modules["my_agent"]
    assert followed.names["agent"].updates >= 100
    with Path("runs/mine/metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file) if row["loss"]] == [str(n) for n in range(50, 601, 50)]
    assert scores("runs/mine_again")["pc_success"] >= 60
    assert followed.names["mine"].policy.module.mlp[0].out_features == 256


def test_the_buffer_in_torchrl_code():
    followed = follow("torchrl.md")
    names = followed.names
    assert "Warnings\n  none" in followed.output_of("inspect")
    assert (len(names["replay"]), names["replay"].num_episodes) == (600, 3)
    assert names["optimiser"].state[names["loss"].log_alpha]["step"] == 60  # from the first batch on
    assert (names["windows"].shape, names["chunks"].shape) == ((32, 8), (256, 4, 1))
    assert names["n_step"]["steps_to_next_obs"].max() == 3
    assert names["mixed"]["member"].bincount().tolist() == [128, 128]
