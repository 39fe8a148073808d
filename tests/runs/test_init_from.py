"""`init_from`, takeovers that are weighted up, and the loss on held-out episodes."""

import shutil

import pytest
import torch
from tensordict.nn import TensorDictModule

import lerobot_rl as lr
from lerobot_rl.agents.bases import make_base
from lerobot_rl.agents.flow.agent import Flow
from lerobot_rl.runs.folder import read_options
from lerobot_rl.testing.envs import Reach, countdown, random_play
from lerobot_rl.testing.episodes import make_episode
from lerobot_rl.training.batches import TrainingBatches
from tests.own_agents import STATE, Weighted

SMALL = {"batch_size": 8, "log_every": 5, "eval": {"episodes": 1, "videos": 0}}
TYPED = ("batch_size=8", "eval.episodes=1", "eval.videos=0")
FLOW = {"name": "flow", "hidden": [8], "chunk": 2, "relative": True}

pytestmark = pytest.mark.usefixtures("cli")


class OnTop(Weighted):
    def __init__(self, spaces, device, *, base=None):
        super().__init__(spaces, device)
        self.policy.base = make_base(base, spaces, device)

    def start_from(self, other):
        self.policy.base.take_weights(other)


def same_weights(one, other):
    torch.testing.assert_close(one.policy.state_dict(), other.policy.state_dict(), atol=1e-5, rtol=0)


@pytest.fixture
def clone(cli):
    demos = random_play("demos", lr.make_env(Reach), 4)
    return lr.train(FLOW, "Reach-v0", demos, offline_steps=10, output_dir="clone", **SMALL)


def test_a_clone_goes_on_with_its_weights_settings_env_and_normalisation(cli, clone):
    random_play("new", lr.make_env(Reach), 9).close()
    cli("train", "init_from=clone", "dataset.path=new", "agent.lr=1e-9", "offline_steps=3", *TYPED, "output_dir=typed")
    called = [
        lr.train({"lr": 1e-9}, dataset="new", init_from=clone, offline_steps=3, **SMALL),
        lr.train({"lr": 1e-9}, "Reach-v0", "new", init_from=clone.agent, offline_steps=3, **SMALL),
    ]
    for folder in (clone.folder.with_name("typed"), *(run.folder for run in called)):
        same_weights(lr.load_agent(folder), clone.agent)
        saved = read_options(folder)
        assert (saved["agent"]["decay_steps"], saved["env"]["id"], saved["takeover_share"]) == (3, "Reach-v0", 0.5)


def test_such_a_run_resumes_without_the_clone(cli, clone):
    cli("train", "init_from=clone", "offline_steps=3", *TYPED, "output_dir=run")
    shutil.rmtree("clone")
    cli("train", "resume=true", "output_dir=run", "offline_steps=5")
    cli("train", "init_from=clone", "offline_steps=6", *TYPED, "output_dir=run", "resume=true")
    assert lr.load_agent("run").state_dict()["updates"] == 6


def test_an_agent_with_a_base_gets_the_clone_and_its_dataset_and_keeps_it(clone):
    run = lr.train(OnTop, init_from=clone, offline_steps=2, output_dir="run", **SMALL)
    shutil.rmtree("clone")
    same_weights(lr.load_agent(run).policy.base, clone.agent)
    same_weights(lr.train(OnTop, init_from=run, offline_steps=2, **SMALL).agent.policy.base, clone.agent)


def test_a_users_module_is_a_base():
    module = TensorDictModule(torch.nn.Linear(1, 1), [STATE], ["action"])
    run = lr.train(OnTop, Reach, None, init_from=module, online_steps=3, **SMALL)
    assert torch.equal(run.agent.policy.base.policy.module.weight.cpu(), module.module.weight)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"agent": "sac"}, "holds a 'flow' agent"),
        ({"agent": {"hidden": [9]}}, "do not fit these settings"),
        ({"agent": {"relative": False}}, "has relative=True"),
        ({"env": countdown, "dataset": None, "online_steps": 1}, "does not fit this run"),
        ({"init_from": "demos"}, "neither a checkpoint nor a run"),
        ({"init_from": 3}, "init_from must be"),
    ],
)
def test_what_cannot_start_from_a_clone_is_refused_before_anything_is_written(tmp_path, clone, given, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.train(**{"init_from": clone, "output_dir": tmp_path / "run"} | given)
    assert not (tmp_path / "run").exists()


def test_takeovers_get_their_share_and_the_steps_before_them_none():
    replay, episode = lr.ExperienceReplay("corrected", 100), make_episode(0, 40)
    episode["intervention"] = ((torch.arange(40) >= 20) & (torch.arange(40) < 23))[:, None]
    replay.extend(episode)
    batch = TrainingBatches(lr.make_agent("flow", dataset=replay), replay, None, 2000, 0.5, takeover_share=0.5).sample(
        False
    )
    assert batch["intervention"].sum() == 1000
    assert set(batch["frame_id"].tolist()) == {*range(12), *range(20, 40)}


def test_without_an_env_flow_reports_its_loss_on_episodes_that_it_never_learns_from(capsys, monkeypatch):
    seen, loss_on = {True: set(), False: set()}, Flow.loss_on

    def noting(agent, batch):
        seen[torch.is_grad_enabled()] |= set(batch["episode"].tolist())
        return loss_on(agent, batch)

    monkeypatch.setattr(Flow, "loss_on", noting)
    run = lr.train(FLOW | {"lr": 0.1}, None, random_play("demos", lr.make_env(Reach), 20), offline_steps=40, **SMALL)
    assert (len(seen[True]), len(seen[False]), len(seen[True] | seen[False])) == (18, 2, 20)
    assert run.metrics[-1]["validation_loss"] < run.metrics[0]["validation_loss"]
    assert "on 2 held-out episodes" in capsys.readouterr().out


@pytest.mark.parametrize(("agent", "message"), [("sac", "needs an agent with a loss_on"), ("bc", "leaves none")])
def test_validation_that_cannot_be_done_is_refused(agent, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.train(agent, Reach, random_play("demos", lr.make_env(Reach), 1), validation=0.1)
