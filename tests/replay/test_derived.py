import pytest
import torch

import lerobot_rl as lr
from tests.fakes import make_episode

FEATURES = ("observation", "features")


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=20)
    replay.extend(torch.cat([make_episode(tag, 4) for tag in range(3)]))
    return replay


class Backbone:
    def __init__(self, scale=1.0):
        self.scale, self.frames = scale, 0

    def __call__(self, observations):
        self.frames += len(observations)
        return self.scale * observations["observation", "image"].float().mean((2, 3))


def test_features_are_computed_once_per_frame_across_writes_and_reopens(replay):
    backbone = Backbone()
    replay.derive(FEATURES, backbone, producer="a")
    replay.extend(make_episode(3, 4))
    replay.sample(10)
    dataset = lr.ExperienceReplay(replay.root, read_only=True, sampler=lr.WindowSampler(2))
    dataset.derive(FEATURES, backbone, producer="a")
    assert backbone.frames == 4 * 5
    batch = dataset.sample(100).reshape(-1)
    assert torch.equal(batch["next"][FEATURES], Backbone()(batch["next"]))


def test_another_producers_values_are_never_reused(replay):
    replay.derive(FEATURES, Backbone(), producer="a")
    replay.derive(FEATURES, Backbone(2), producer="b")
    assert torch.equal(replay[:][FEATURES], Backbone(2)(replay[:]))
    with pytest.raises(lr.LeRobotRLError, match="'c' is not stored"):
        replay.derive(FEATURES, producer="c")


def test_relabelled_rewards_shadow_the_recorded_ones_until_deleted(replay):
    recorded, schema = replay[:]["next", "reward"], replay.schema
    replay.derive(("next", "reward"), lambda episode: torch.ones(len(episode), 1), producer="ones")
    batch = replay.view(n_step=2, gamma=0.5).sample(100)
    assert torch.equal(batch["next", "reward"], torch.where(batch["steps_to_next_obs"] == 2, 1.5, 1.0))
    assert (replay.verify(), replay.schema) == ([], schema)
    replay.delete_derived(("next", "reward"), producer="ones")
    assert torch.equal(replay[:]["next", "reward"], recorded)
    replay.derive(("next", "reward"), lambda episode: torch.zeros(len(episode), 1), producer="ones")
    assert not replay[:]["next", "reward"].any()


def test_an_interrupted_computation_serves_nothing_and_can_be_repeated(replay):
    def fail_late(episode):
        return episode["action"] / (episode["episode"][0] != 2)

    with pytest.raises(lr.LeRobotRLError, match="'copy' is not finite at step 0 of episode 2"):
        replay.derive("copy", fail_late, producer="a")
    assert "copy" not in replay.sample(1)
    replay.derive("copy", lambda episode: episode["action"], producer="a")
    assert torch.equal(replay[:]["copy"], replay[:]["action"])
