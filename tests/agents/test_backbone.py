import pytest
import torch
import transformers

import lerobot_rl as lr
from lerobot_rl.agents.networks.backbone import Backbone
from lerobot_rl.agents.policy import add_features, take_features
from lerobot_rl.collect.wire import decode_episode, encode_episode, encode_weights, load_weights
from lerobot_rl.testing.backbones import save_resnet
from lerobot_rl.testing.envs import Reach, random_play

SMALL = {"hidden": [32], "lr": 3e-3}


@pytest.fixture
def backbone(tmp_path):
    return save_resnet(tmp_path / "backbone", seed=0)


@pytest.fixture
def env():
    return lr.make_env(Reach, camera=True)


@pytest.fixture
def encoded(monkeypatch):
    """How many frames have been through any backbone, apart from the blank one that tells its size."""
    counts, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, x: (counts.append(len(x) * bool(x.any())), forward(self, x))[1]
    )
    return lambda: sum(counts)


def test_a_frozen_backbone_sees_each_frame_once_and_no_update_runs_it(env, backbone, encoded, tmp_path):
    random_play(tmp_path / "data", env, 60).close()
    dataset = lr.load_dataset(tmp_path / "data")
    agent = lr.make_agent("sac", env, dataset, backbone=backbone, discount=0.5, tau=0.1, **SMALL)
    assert encoded() == 60 * 4
    batches = agent.view(dataset, batch_size=64)
    for _ in range(250):
        agent.update(batch := batches.sample())
    lr.make_agent("iql", env, lr.load_dataset(tmp_path / "data"), backbone=backbone)
    assert encoded() == 60 * 4
    assert list(batch["observation"].keys()) == ["cached_features"]
    assert batches[batch["index"]]["observation", "image"].shape == (64, 3, 32, 32)
    assert list(dataset.sample(1)["observation"].keys()) == ["image"]
    assert lr.eval_policy(env, agent.policy, 20)["avg_sum_reward"] > -1.0


def test_frames_that_the_policy_acted_on_are_not_encoded_again(env, backbone, encoded, tmp_path):
    agent = lr.make_agent("sac", env, backbone=backbone, **SMALL)
    replay = lr.ExperienceReplay(tmp_path / "online", capacity=50)
    batches = agent.view(replay)
    for episode in lr.rollout(env, agent.policy, 5, seed=0):
        replay.extend(episode)
        agent.update(batches.sample(4))
    assert 0 < encoded() <= 5 * 4


@pytest.mark.parametrize("freeze", [True, False])
def test_an_actors_features_spare_the_learner_and_only_trained_weights_are_sent(
    env, backbone, encoded, freeze, tmp_path
):
    learner, actor = (lr.make_agent("sac", env, backbone=backbone, freeze=freeze, **SMALL) for _ in range(2))
    load_weights(actor.policy, weights := encode_weights(learner.policy))
    assert (b"backbone.model" in weights) != freeze
    payload = encode_episode(add_features(actor.policy, next(lr.rollout(env, actor.policy, seed=0))))
    replay, before = lr.ExperienceReplay(tmp_path / "online", capacity=50), encoded()
    replay.extend(take_features(learner.policy, decode_episode(payload).steps))
    learner.update(learner.view(replay).sample(4))
    assert (encoded() == before) == freeze
    assert ("observation", "image") in replay.schema and len(replay[:]["observation"].keys()) == 1


@pytest.mark.parametrize("name", ["bc", "sac", "iql", "tdmpc2"])
def test_cached_features_give_the_update_that_running_the_backbone_gives(name, env, backbone, tmp_path):
    replay, results = random_play(tmp_path / "data", env, 5), []
    for cached in (True, False):
        torch.manual_seed(0)
        agent = lr.make_agent(name, env, replay, backbone=backbone, **SMALL)
        view = agent.view(replay, seed=0) if cached else replay.view(**agent.sampling, seed=0)
        results.append(agent.update(view.sample(8)))
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3)


def test_features_of_other_weights_under_the_same_name_are_never_used(env, backbone, encoded, tmp_path):
    replay = random_play(tmp_path / "data", env, 5)
    old = lr.make_agent("bc", env, replay, backbone=backbone)
    save_resnet(backbone, seed=1)
    new = lr.make_agent("bc", env, replay, backbone=backbone)
    assert encoded() == 2 * 20
    new.update(old.view(replay)[:3])
    assert encoded() == 2 * 20 + 3
    with pytest.raises(lr.LeRobotRLError, match="has other weights"):
        new.load_state_dict(old.state_dict())


@pytest.mark.parametrize("freeze", [True, False])
def test_only_an_unfrozen_backbone_is_trained_shifted_and_saved(env, backbone, freeze, tmp_path):
    replay = random_play(tmp_path / "data", env, 5)
    agent = lr.make_agent("sac", env, replay, backbone=backbone, freeze=freeze, **SMALL)
    before = {name: value.clone() for name, value in agent.policy.state_dict().items() if ".backbone." in name}
    agent.update(batch := agent.view(replay).sample(8))
    changed = {name for name, value in before.items() if not torch.equal(value, agent.policy.state_dict()[name])}
    stored = replay[batch["index"]]["observation", "image"]
    shifted = not torch.equal(batch.get(("observation", "image"), stored), stored)
    assert (bool(before), bool(changed), shifted) == (not freeze,) * 3
    assert not any("running_" in name for name in changed)


def test_fewer_stages_give_features_of_their_own(env, backbone, encoded, tmp_path):
    replay = random_play(tmp_path / "data", env, 5)
    for stages in (None, 2, 1):
        lr.make_agent("bc", env, replay, backbone=backbone, stages=stages)
    assert encoded() == 2 * 20
    with pytest.raises(lr.LeRobotRLError, match="has 2"):
        lr.make_agent("bc", env, backbone=backbone, stages=3)


def test_a_vision_transformer_works_at_another_size_than_its_own(env, tmp_path):
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=16, patch_size=4
    )
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    agent = lr.make_agent("bc", env, backbone=str(tmp_path / "vit"))
    (features,) = agent.view(random_play(tmp_path / "data", env, 1))[:]["observation", "cached_features"].values()
    assert features.shape == (3, 8 * 4 * 4)


def test_a_missing_or_pickled_backbone_is_refused(env, backbone, tmp_path):
    (tmp_path / "backbone/model.safetensors").rename(tmp_path / "backbone/pytorch_model.bin")
    for name in (backbone, str(tmp_path / "nowhere")):
        with pytest.raises(lr.LeRobotRLError, match="Cannot load the backbone"):
            lr.make_agent("bc", env, backbone=name)


def test_the_reason_that_a_backbone_cannot_load_is_given_whole(env, monkeypatch):
    def needs_a_library(*arguments, **options):
        raise ImportError("\nThis model requires\nthe timm library.")

    monkeypatch.setattr("transformers.AutoModel.from_pretrained", needs_a_library)
    with pytest.raises(lr.LeRobotRLError, match="'mine': This model requires the timm library"):
        lr.make_agent("sac", env, backbone="mine")


def test_a_history_of_cached_features_gives_the_actions_of_a_history_of_frames(env, backbone, tmp_path):
    agent = lr.make_agent("sac", env, backbone=backbone, history=2, **SMALL)
    replay = lr.ExperienceReplay(tmp_path / "data", capacity=50)
    (episode,) = lr.rollout(env, agent.policy.eval(), seed=0, replay=replay)
    batch = agent.view(replay, sampler=lr.EpochSampler(shuffle=False)).sample(len(episode))
    batch["observation", "image"] = torch.zeros(len(batch))  # only the features can have been used
    torch.testing.assert_close(agent.policy(batch)["action"], episode["action"], atol=1e-3, rtol=0)
