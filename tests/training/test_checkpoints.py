import json
import os
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import lerobot_rl as lr
from lerobot_rl.signals import StopRequest
from lerobot_rl.testing.episodes import make_episode
from lerobot_rl.training.checkpoints import Checkpoint
from lerobot_rl.training.learner import Learner
from lerobot_rl.training.metrics import MetricsLog
from lerobot_rl.training.options import Schedule
from tests.paths import FIXTURES

SETTINGS = {"hidden": [8], "chunk": 2}


@pytest.fixture
def run(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "data", capacity=50)
    replay.extend(make_episode(3, 9))
    agent, folder = lr.make_agent("bc", dataset=replay, **SETTINGS), tmp_path / "run"

    def start(steps=10):
        schedule = Schedule(offline_steps=steps, batch_size=4, log_every=3, checkpoint_every=5)
        return Learner(agent, schedule, MetricsLog(folder), folder, prior=replay).run(StopRequest())

    return agent, replay, start, folder


def test_the_latest_checkpoint_acts_and_learns_as_the_agent_did(run):
    agent, replay, start, folder = run
    start()
    assert sorted(os.listdir(folder / "checkpoints")) == ["step_00000010"]
    loaded, batch = lr.load_agent(folder), agent.view(replay).sample(5)
    for _ in range(2):
        assert torch.equal(loaded.policy(replay[:])["action"], agent.policy(replay[:])["action"])
        loaded.update(batch), agent.update(batch)
    assert [line.split(",")[0] for line in (folder / "metrics.csv").read_text().split()] == [
        "step",
        "3",
        "5",
        "6",
        "9",
        "10",
    ]


def test_a_failed_save_leaves_no_checkpoint(run, monkeypatch):
    _, _, start, folder = run

    def full_disk(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full_disk)
    with pytest.raises(lr.LeRobotRLError, match="No space left"):
        start()
    assert os.listdir(folder / "checkpoints") == []


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("policy.safetensors", lambda content: content[:-9], "policy.safetensors is missing or damaged"),
        ("policy.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        ("checkpoint.json", lambda content: json.dumps(json.loads(content) | {"version": 99}).encode(), "Upgrade"),
        ("checkpoint.json", lambda content: content.replace(b'"chunk": 2', b'"chunk": 3'), "do not fit"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(run, name, harm, message):
    path = run[2](5).path / name
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.load_agent(path.parent)


def test_format_version_3_opens_whole():
    folder = FIXTURES / "checkpoint_v3"
    expected = json.loads((folder / "expected.json").read_text())
    agent, checkpoint = lr.load_agent(folder), Checkpoint.load(folder)
    assert checkpoint.plays.startswith("the base policy")
    for name, load in (("played", checkpoint.restore), ("learning", checkpoint.resume)):
        load(agent)
        step = TensorDict({("observation", "state"): torch.tensor([[0.5, 0.0]])}, [1])
        assert agent.policy.eval()(step)["action"].item() == pytest.approx(expected[name], abs=1e-4)


def test_format_version_2_opens_whole():
    folder = FIXTURES / "checkpoint_v2"
    agent, expected = lr.load_agent(folder), torch.tensor(json.loads((folder / "expected_actions.json").read_text()))
    torch.testing.assert_close(agent.policy(make_episode(3, 9))["action"], expected, atol=1e-3, rtol=0)
    assert (agent.state_dict()["updates"], agent.spaces.crop_resize.crop) == (10, (1, 1, 4, 6))


@pytest.mark.parametrize("name", ["bc", "iql", "sac", "tdmpc2"])
def test_format_version_1_opens_whole(name):
    folder = FIXTURES / "checkpoint_v1" / name
    step = TensorDict(observation=make_episode(3, 9, image=name == "bc")["observation"], batch_size=[9])
    agent = lr.load_agent(folder)
    expected = torch.tensor(json.loads((folder / "expected_actions.json").read_text()))
    torch.manual_seed(0)
    torch.testing.assert_close(agent.policy.eval()(step)["action"], expected, atol=1e-3, rtol=0)
    assert agent.state_dict()["updates"] == 10
