"""Agents from outside the package."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.testing.envs import Reach, random_play
from tests import own_agents
from tests.runs.small_runs import SMALL, weights

pytestmark = pytest.mark.usefixtures("cli")


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_agents", None)


class Choose(gymnasium.ActionWrapper):
    def __init__(self):
        super().__init__(Reach())
        self.action_space = gymnasium.spaces.Discrete(3)

    def action(self, action):
        return np.float32([1 + action])


def test_stock_td3_learns_and_resumes_exactly():
    def train(steps, folder, **options):
        torch.manual_seed(0)
        schedule = {"online_steps": steps, "warmup_steps": 60, "batch_size": 64, "eval": {"episodes": 20, "videos": 0}}
        return lr.train(own_agents.td3(), Reach, output_dir=folder, **schedule, **options)

    whole = train(240, "whole")
    assert whole.scores["avg_sum_reward"] > -0.8  # standing still gives -2.25
    train(231, "run")
    assert weights(train(240, "run", resume=True)) == weights(whole)
    with pytest.raises(lr.LeRobotRLError, match=r"agent=that"):
        lr.load_agent(whole)
    again = lr.load_agent(whole, agent=own_agents.td3())
    assert lr.eval_policy(lr.make_env(Reach), again.policy, 20)["avg_sum_reward"] == whole.scores["avg_sum_reward"]


def test_stock_dqn_learns_discrete_actions_and_explores_only_while_collecting():
    lr.register_agent("dqn", own_agents.dqn)
    run = lr.train("dqn", Choose, online_steps=210, warmup_steps=60, batch_size=64, eval={"episodes": 20, "videos": 0})
    assert run.scores["avg_sum_reward"] > -0.9
    steps = lr.load_dataset(run.folder / "replay")[60:90]
    greedy = lr.load_agent(run).policy[0](steps.clone())["action"]
    assert steps["action"].dtype == torch.int64 and (greedy != steps["action"]).any()
    assert run.agent.policy[1].eps == pytest.approx(0.1)


@pytest.mark.usefixtures("on_cpu")
def test_a_subclass_resumes_with_every_attribute(cli):
    lr.register_agent("mine", own_agents.Weighted)
    agent = {"name": "mine", "width": 4}
    whole = lr.train(agent, "Reach-v0", online_steps=18, **SMALL)
    lr.train(agent, "Reach-v0", online_steps=9, output_dir="run", **SMALL)
    cli("train", "output_dir=run", "resume=true", "online_steps=18")
    resumed = lr.load_agent("run")
    assert weights("run") == weights(whole) and (resumed.updates, resumed.baseline) == (18, whole.agent.baseline)
    assert "agent.width=8" in cli("train", "agent=mine", "--help")
    assert "agent.width must be a whole number" in cli("train", "agent=mine", "agent.width=wide", status=1)


def test_only_the_user_can_have_an_agents_module_imported(cli):
    shutil.copy(own_agents.__file__, "my_agents.py")
    name, quick = "agent=my_agents:Weighted", ("eval.episodes=1", "eval.videos=0")
    cli("train", name, "agent.rate=0.1", "env=gym", "env.id=Reach-v0", "online_steps=3", *quick, "output_dir=run")
    resume = "train", "output_dir=run", "resume=true", "online_steps=6"
    for command in (("eval", "checkpoint=run", *quick), ("record", "checkpoint=run", "episodes=1"), resume):
        del sys.modules["my_agents"]
        assert f"If you trust it, pass {name}" in cli(*command, status=1)
        assert "my_agents" not in sys.modules
        cli(*command, name)
    assert lr.load_agent("run").optimisers[0].param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("name", ["os:mkdir", "pathlib:Path", "this:Agent"])
def test_a_checkpoint_cannot_have_anything_else_called(name):
    record = lr.save_agent(lr.make_agent("sac", lr.make_env(Reach)), "agent") / "checkpoint.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"agent": {"name": name}, "builder": name}))
    with pytest.raises(lr.LeRobotRLError, match="never imports code"):
        lr.load_agent("agent")
    assert "this" not in sys.modules


@pytest.mark.slow
def test_a_subclass_drives_an_actor():
    shutil.copy(own_agents.__file__, "my_agents.py")
    options = "agent=my_agents:Weighted env=gym env.id=Pendulum-v1 +env.max_episode_steps=5 fps=100 batch_size=8"
    options += " online_steps=40 link.publish_every=0.05 eval.episodes=1 eval.videos=0 output_dir=run"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [Path(sys.executable).with_name("lerobot-rl"), "hil", *options.split(), f"link.port={port}"]
    subprocess.run(command, check=True, timeout=300)
    first = lr.load_dataset("run/replay").episodes()[0]
    assert first["policy_version"].eq(0).all() and lr.load_agent("run", agent=own_agents.Weighted).updates == 40
    torch.manual_seed(0)
    untrained = lr.make_agent(own_agents.Weighted, lr.make_env("Pendulum-v1"))  # as the learner made it
    torch.testing.assert_close(first["action"], untrained.policy(first.clone())["action"].detach())


def test_a_saved_agent_acts_learns_and_is_scored_as_it_was(cli):
    env = lr.make_env("Reach-v0")
    replay = random_play("play", env, 3)
    agent = lr.make_agent("iql", env, replay, hidden=[8])
    batch = agent.view(replay).sample(4)
    for _ in range(2):  # as when a notebook's cell is run again
        agent.update(batch)
        lr.save_agent(agent, "my policy")
    torch.testing.assert_close(lr.load_agent("my policy").update(batch), agent.update(batch))
    assert "Policy:  " in cli("eval", "checkpoint=my policy", "eval.episodes=1", "eval.videos=0")
    with pytest.raises(lr.LeRobotRLError, match="already holds something"):
        lr.save_agent(agent, "play")


class Forgetful(own_agents.Weighted):
    def update(self, batch):
        super().update(batch)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (Forgetful, "must return a dict of numbers"),
        (lambda spaces, device: torch.nn.Linear(1, 1), "LossAgent wraps"),
        (lambda: None, "must take spaces and device"),
        ("no_such_package:Mine", "No module named"),
    ],
)
def test_what_is_wrong_with_an_agent_is_named(agent, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.train(agent, Reach, online_steps=3, **SMALL)
