"""Agents learn from small frames, and act on full-size cameras."""

import copy
import os
from pathlib import Path

import gymnasium
import pytest
import torch
import yaml
from tensordict.nn import TensorDictModule

import lerobot_rl as lr
from lerobot_rl.testing.envs import Webcam, random_play
from lerobot_rl.testing.episodes import IMAGE
from tests.runs.small_runs import SMALL, TYPED

pytestmark = pytest.mark.usefixtures("cli")
FRAMING = {"resize": [12, 16], "crop": {"image": [10, 20, 90, 200]}}


class RealWebcam(Webcam):
    is_hardware = True


gymnasium.register("Webcam-v0", Webcam)
gymnasium.register("RealWebcam-v0", RealWebcam)


class Brightness(lr.Agent):
    def __init__(self, spaces, device):
        super().__init__(spaces, device)
        self.shape = spaces.observations[IMAGE].shape
        self.policy = TensorDictModule(lambda image: image.float().mean((-1, -2))[..., :1] / 255, [IMAGE], ["action"])

    def update(self, batch):
        assert batch[IMAGE].shape[1:] == self.shape
        return {"action": self.policy(batch)["action"].mean()}


@pytest.mark.parametrize("kind", ["bc", Brightness])
@pytest.mark.parametrize("how", ["options", "view"])
def test_a_checkpoint_acts_on_the_camera_just_as_on_the_small_copy(kind, how):
    env = lr.make_env("Webcam-v0")
    demos = random_play("demos", env, 2)
    small = demos.view(**FRAMING)
    data = {"dataset": demos, **FRAMING} if how == "options" else {"dataset": small}
    run = lr.train(kind, env, **data, offline_steps=3, **SMALL)
    agent = lr.load_agent(run)
    assert agent.view(demos).sample(2)[IMAGE].shape == (2, 3, 12, 16)
    full = demos[:]
    for policy in (agent.policy.eval(), copy.deepcopy(agent.policy)):
        assert torch.equal(policy(full)["action"], run.agent.policy(small[:])["action"])
        assert torch.equal(full[IMAGE], demos[IMAGE]) and set(full.keys()) == set(demos[:].keys())
    with pytest.raises(lr.LeRobotRLError, match="size is set already"):
        lr.train(agent, env, demos, resize=20, offline_steps=1)


def test_train_picks_a_size_says_so_and_keeps_it(cli):
    online = "agent=sac", "env=gym", "env.id=Webcam-v0", *TYPED, "output_dir=run"
    assert "resize=[96,192]" in cli("train", *online, "online_steps=6")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["resize"] == [96, 192]
    assert "resize=" not in cli("train", *online, "online_steps=12", "resume=true")
    replay = lr.load_dataset("run/replay")
    assert (replay.frames, replay.schema[IMAGE].shape) == (None, (3, 150, 300))
    assert "Return:" in cli("eval", "checkpoint=run", "eval.episodes=1", "eval.videos=0")
    assert "cannot resume with resize" in cli("train", *online, "resume=true", "resize=32", status=1)


@pytest.mark.parametrize(
    "command", [("record", "policy=random", "episodes=1"), ("train", "agent=sac", "online_steps=1", *TYPED)]
)
@pytest.mark.parametrize(
    ("options", "frames"),
    [
        (["env.id=RealWebcam-v0"], "jpeg"),
        (["env.id=RealWebcam-v0", "frames=exact"], None),
        (["env.id=Webcam-v0"], None),
    ],
)
def test_real_cameras_are_stored_as_jpeg_and_that_is_said(cli, command, options, frames):
    printed = cli(*command, "env=gym", *options, "output_dir=out")
    assert lr.load_dataset("out" if command[0] == "record" else "out/replay").frames == frames
    assert ("as JPEG" in printed) == bool(frames)


def test_no_update_decodes_a_frame_even_if_none_is_resized(monkeypatch):
    env, demos = lr.make_env(Webcam, width=200), lr.ExperienceReplay("demos", 99, frames="jpeg")
    list(lr.rollout(env, None, replay=demos))
    view = lr.make_agent("bc", env, demos, hidden=[8]).view(demos)
    monkeypatch.setattr("lerobot_rl.media.jpeg.decode", None)
    assert view.sample(4)[IMAGE].shape == (4, 3, 150, 200)


def test_a_classifier_learns_small_and_judges_the_camera():
    demos = lr.ExperienceReplay("demos", 99)
    for number, episode in enumerate(lr.rollout(lr.make_env(Webcam, steps=2), None, 8)):
        demos.extend(episode.set(("next", "success"), torch.tensor([[False], [number % 2 == 1]])))
    lr.train_classifier(demos, "reward", backbone=None, steps=1, frames=1, doubt=0)
    classifier = lr.load_classifier("reward")
    assert classifier._agent.spaces.cameras[IMAGE].shape == (3, 96, 192)
    assert len(next(lr.rollout(lr.make_env(Webcam, wrap=classifier.wrap))))
    classifier.relabel(demos)


def test_damage_is_refused_and_the_advice_gets_the_run_going_again(cli):
    online = "agent=sac", "env=gym", "env.id=Reach-v0", *TYPED, "output_dir=run"
    cli("train", *online, "online_steps=30")
    with Path("run/replay/rows.bin").open("r+b") as file:
        file.write(b"rot")
    for command in (("train", "output_dir=run", "resume=true"), ("train", "dataset.path=run/replay", "env=none")):
        assert "lerobot-rl repair" in cli(*command, status=1)
    assert "Nothing was lost" not in cli("repair", "run/replay", "mended")
    os.rename("run/replay", "damaged"), os.rename("mended", "run/replay")  # noqa: PTH104
    assert "and 27 online steps" in cli("train", "output_dir=run", "resume=true", "online_steps=36")
    assert (len(lr.load_dataset("run/replay")), lr.load_agent("run").state_dict()["updates"]) == (36, 36)
