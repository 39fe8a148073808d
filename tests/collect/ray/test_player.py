"""What a worker does with what it is sent, here in the test's own process."""

import dataclasses
import functools
import itertools
import shutil

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.agents.networks.backbone import Backbone
from lerobot_rl.agents.policy import take_features
from lerobot_rl.collect import wire
from lerobot_rl.collect.ray.player import Player, play, play_several, portable
from lerobot_rl.collect.rollout import episode_seeds
from lerobot_rl.testing.backbones import save_resnet
from lerobot_rl.testing.envs import Reach, countdown, random_play, scripted


@pytest.fixture(autouse=True)
def own_threads(monkeypatch):
    monkeypatch.setenv("LP_NUM_THREADS", "0")  # or a Player would set it for the later tests


@pytest.mark.parametrize("name", ["bc", "iql", "sac", "tdmpc2"])
def test_a_copy_with_new_weights_plays_as_the_policy_does(name, tmp_path):
    open_env = functools.partial(lr.make_env, Reach)
    torch.manual_seed(0)
    dataset = random_play(tmp_path, open_env(), 5)
    old, new = (lr.make_agent(name, open_env(), dataset).policy for _ in range(2))
    for weight in new.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    player, job = Player(lambda: portable(open_env, old), cpus=1, gpus=0), functools.partial(play, seed=1)
    before, after = (
        wire.decode_episode(player.run(job, weights)).steps for weights in (None, wire.encode_weights(new))
    )
    assert torch.equal(after["action"], next(lr.rollout(open_env(), new, seed=1))["action"])
    assert not torch.equal(after["action"], before["action"])


def test_a_worker_with_a_batch_plays_the_episodes_that_single_envs_would():
    single, batched = (Player(lambda n=n: (lambda: countdown(num_envs=n), scripted), 1, 0) for n in (None, 3))
    seeds = itertools.islice(episode_seeds(5), 3)
    assert play_several(batched, 3, seed=5) == [play(single, seed=seed) for seed in seeds]


def test_a_backbone_needs_no_shared_disk_and_the_learner_need_not_run_it_again(tmp_path, monkeypatch):
    open_env = functools.partial(lr.make_env, Reach, camera=True)
    agent = lr.make_agent("sac", open_env(), backbone=save_resnet(tmp_path / "backbone", seed=0))
    shutil.rmtree(tmp_path / "backbone")
    payload = play(Player(lambda: portable(open_env, agent.policy), cpus=1, gpus=0), seed=0, features=True)
    monkeypatch.setattr(Backbone, "forward", lambda *arguments: pytest.fail("a frame was encoded again"))
    replay = lr.ExperienceReplay(tmp_path / "replay", 100)
    replay.extend(take_features(agent.policy, wire.decode_episode(payload).steps))
    assert agent.update(agent.view(replay).sample(4))["critic_loss"].isfinite()


def test_a_sampler_gives_its_buffer_the_meaning_of_the_workers_env(tmp_path):
    player = Player(lambda: portable(functools.partial(lr.make_env, "so101_lift"), lr.make_expert()), cpus=1, gpus=0)
    payload = wire.decode_episode(play(player, seed=0))
    here, there = (lr.ExperienceReplay(tmp_path / name, 1000) for name in ("here", "there"))
    here.extend(next(lr.rollout(player.env, player.policy)))
    lr.RemoteSampler("so101_lift", None, there)._write(payload, ("worker", 0))
    assert there.metadata == here.metadata and there.metadata["fps"]
    with pytest.raises(lr.LeRobotRLError, match="does not fit"):
        faster = dataclasses.replace(payload.data_spec, fps=1000)
        lr.RemoteSampler("so101_lift", None, there)._write(payload._replace(data_spec=faster), ("worker", 1))
    assert there.num_episodes == 1
