"""Training on a batch of envs, and on an env that never ends; and scoring in a batch."""

import contextlib
import json
from pathlib import Path

import gymnasium
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.envs.batch import EnvList
from lerobot_rl.testing.backbones import save_resnet
from lerobot_rl.testing.envs import Countdown, Endless, NativeCountdown, Reach, countdown, random_play
from tests.collect.helped_env import Helped

AGENT = {"name": "sac", "hidden": [8]}
QUICK = {"batch_size": 8, "output_dir": "run", "eval": {"episodes": 2, "videos": 0, "max_steps": 4}}
STATE = ("observation", "state")

pytestmark = pytest.mark.usefixtures("cli")


def collected():
    return lr.ExperienceReplay("run/replay", read_only=True)


@pytest.mark.parametrize("option", ["env.num_envs=3", "+env.num_envs=3"])
def test_the_command_collects_in_a_batch(option, cli):
    brief = "online_steps=12", "agent.hidden=[8]", "eval.episodes=1", "eval.videos=0", "eval.max_steps=2"
    cli("train", "experiment=pendulum_sac", option, *brief, "warmup_steps=0", "output_dir=run")
    assert [len(episode) for episode in collected().episodes()] == [4, 4, 4]


def test_only_the_command_that_collects_in_a_batch_offers_to(cli):
    assert "env.num_envs=N" in cli("train", "--help")
    assert "Did you mean 'eval.num_envs'?" in cli("eval", "env.num_envs=3", status=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"id": "Pendulum-v1", "num_envs": 3},
        lambda: gymnasium.make_vec("Pendulum-v1", 3),
        lambda: lambda: gymnasium.make_vec("Pendulum-v1", 3),
    ],
    ids=["num_envs", "vector env", "function"],
)
def test_a_batch_acts_with_new_weights_at_each_step_and_stops_at_online_steps(make):
    run = lr.train(AGENT, make(), None, online_steps=20, warmup_steps=6, **QUICK)
    versions = sorted(episode["policy_version"][:, 0].tolist() for episode in collected().episodes())
    assert versions == [[-1, -1]] * 3 + [[0, 3, 6, 9]] + [[0, 3, 6, 9, 12]] * 2
    assert run.agent.state_dict()["updates"] == 14


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_natively_batched_env_is_learned_from(autoreset):
    run = lr.train(AGENT, NativeCountdown(autoreset=autoreset), None, online_steps=40, **QUICK)
    assert len(collected()) == run.agent.state_dict()["updates"] == 40
    for episode in collected().episodes():
        assert episode[STATE][:, 1].tolist() == list(range(len(episode)))


@pytest.mark.parametrize("capacity", [1000, 16])
def test_an_env_that_never_ends_is_learned_from_and_keeps_its_steps(capacity):
    lr.train(AGENT, Endless, None, online_steps=40, capacity=capacity, **QUICK)
    steps = torch.cat(list(collected().episodes()))
    assert steps[STATE][:, 0].tolist() == steps["policy_version"][:, 0].tolist() == list(range(40))[-len(steps) :]
    assert len(collected()) > min(39, capacity / 2)


def test_without_unfinished_it_stops_at_online_steps_too():
    run = lr.train(AGENT, Endless, None, online_steps=10, unfinished=False, **QUICK)
    assert collected()["policy_version"][:, 0].tolist() == [0] * 10
    assert run.agent.state_dict()["updates"] == 10


def test_an_evaluation_in_the_collecting_env_cuts_its_episodes():
    lr.train(
        AGENT, lr.make_env(Endless, num_envs=2), None, online_steps=12, **QUICK | {"eval": QUICK["eval"] | {"every": 6}}
    )
    assert [episode["next", *STATE][:, 0].tolist() for episode in collected().episodes()] == [[1, 2, 3]] * 4


def test_a_run_on_a_batch_resumes_with_new_starts():
    env = {"id": "Pendulum-v1", "num_envs": 3}
    lr.train(AGENT, env, None, online_steps=9, **QUICK)
    run = lr.train(env=env | {"num_envs": 2}, output_dir="run", resume=True, online_steps=13)
    assert [len(episode) for episode in collected().episodes()] == [3, 3, 3, 2, 2]
    assert len({float(episode[STATE][0, 0]) for episode in collected().episodes()}) == 5
    assert lr.make_env(run.agent.env_recipe.pop("id"), **run.agent.env_recipe).ndim == 0


@pytest.mark.parametrize("name", ["tdmpc2", "iql", "sac"])
def test_an_agent_waits_for_as_many_steps_as_it_needs(name):
    settings = {"name": name, "hidden": [8]} | ({"samples": 16} if name == "tdmpc2" else {"n_step": 3})
    run = lr.train(settings, {"id": "Pendulum-v1", "num_envs": 2}, None, online_steps=16, **QUICK)
    assert run.agent.state_dict()["updates"] == 16
    assert collected()["policy_version"].max() > 0


@pytest.mark.parametrize("kind", ["residual", "frozen backbone"])
def test_an_agent_with_derived_columns_learns_from_a_batch(kind):
    env = {"id": "Reach-v0", "camera": True}
    demos = random_play("demos", lr.make_env("Reach-v0", camera=True), 4)
    options = {"agent": AGENT | {"backbone": save_resnet(Path("backbone"), seed=0)}}
    if kind == "residual":
        options = {
            "agent": "residual",
            "init_from": lr.make_agent("bc", lr.make_env("Reach-v0", camera=True), demos, chunk=2),
        }
    run = lr.train(env=env | {"num_envs": 2}, dataset=demos, offline_steps=2, online_steps=18, **options, **QUICK)
    assert (len(collected()), run.metrics[-1]["step"]) == (18, 20)


def test_observations_are_scaled_by_a_warm_up_that_ends_in_mid_episode():
    env = {"id": "Pendulum-v1", "num_envs": 4}
    run = lr.train(AGENT, env, None, online_steps=16, warmup_steps=10, normalise_by_warmup=True, **QUICK)
    mean = torch.cat(list(collected().episodes())[:4])[STATE].mean(0)
    means = [value for name, value in run.agent.policy.state_dict().items() if name.endswith("mean")]
    assert any(value.shape == mean.shape and torch.allclose(value.cpu(), mean, atol=1e-5) for value in means)


@pytest.mark.parametrize(("reward", "versions"), [("recorded", [3, 5, 7, 9]), ({"scale": 2}, [3, 3, 3, 3])], ids=str)
def test_episodes_under_way_are_mixed_with_prior_data_unless_a_column_needs_their_ends(reward, versions):
    demos = random_play("demos", lr.make_env("Pendulum-v1", max_episode_steps=5), 2)
    env = {"id": "Pendulum-v1", "num_envs": 2}
    run = lr.train(AGENT, env, demos, offline_steps=3, online_steps=8, reward=reward, **QUICK)
    assert collected().episodes()[0]["policy_version"][:, 0].tolist() == versions
    assert run.agent.state_dict()["updates"] == 11


def test_hardware_never_waits_for_an_update_between_steps():
    arm = lr.make_env(type("Arm", (Reach,), {"is_hardware": True}))
    with pytest.raises(lr.LeRobotRLError, match="would wait for updates"):
        lr.train(AGENT, arm, None, online_steps=6, unfinished=True, **QUICK)
    lr.train(AGENT, arm, None, online_steps=6, **QUICK)
    assert collected()["policy_version"][:, 0].tolist() == [0, 0, 0, 3, 3, 3]


class InAWindow(Countdown):
    def __init__(self, render_mode=None):
        super().__init__("human")


@pytest.mark.parametrize(
    ("agent", "kind", "widest"),
    [(AGENT, Countdown, 7), (AGENT, InAWindow, 1), ({"name": "tdmpc2", "hidden": [8], "samples": 16}, Countdown, 1)],
)
def test_scoring_is_in_a_batch_where_that_gives_the_same_scores(agent, kind, widest, monkeypatch, cli):
    monkeypatch.setitem(gymnasium.registry, "Count-v0", gymnasium.envs.registration.EnvSpec("Count-v0", kind))
    torch.manual_seed(0)
    settings = dict(agent)
    lr.save_agent(lr.make_agent(settings.pop("name"), lr.make_env("Count-v0"), **settings), "policy")
    sizes = []
    step = EnvList.step
    monkeypatch.setattr(EnvList, "step", lambda envs, *given: sizes.append(envs.size) or step(envs, *given))
    cli("eval", "checkpoint=policy", "eval.episodes=7", "eval.videos=0", "output_dir=scores")
    assert max(sizes) == widest
    rows = json.loads(Path("scores/eval.json").read_text())["episodes"]
    alone = lr.eval_policy(countdown(), lr.load_agent("policy").policy, 7)["episodes"]
    assert rows == [pytest.approx(row) for row in alone]


@pytest.mark.parametrize("unfinished", [False, True])
def test_steps_that_an_envs_own_operator_discards_are_made_up(unfinished):
    lr.train(AGENT, lr.make_env(Helped), None, online_steps=15, unfinished=unfinished, **QUICK)
    assert [len(episode) for episode in collected().episodes()] == [6, 6, 3]


def test_the_stop_key_of_an_envs_own_operator_ends_the_run():
    class Left(Endless):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            return observation, reward, False, self.time == 3, {"stop_requested": self.time == 3}

    with contextlib.suppress(KeyboardInterrupt):
        lr.train(AGENT, lr.make_env(Left), None, online_steps=15, **QUICK)
    assert len(collected()) == 3


def test_a_paced_env_does_not_wait_for_updates_between_its_steps():
    lr.train(AGENT, lr.make_env(Endless, fps=1000), None, online_steps=4, **QUICK)
    assert collected()["policy_version"][:, 0].tolist() == [0] * 4
