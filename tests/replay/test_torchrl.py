"""Stock TorchRL parts on our buffer."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import (
    Bounded,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
    TensorStorage,
)
from torchrl.envs import Compose, GymEnv, ObservationNorm, RewardScaling, SerialEnv, StepCounter, ToTensorImage
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import IQLLoss, SACLoss, SoftUpdate

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same, assert_untorn, make_episode

STATE = ("observation", "state")


@pytest.fixture(params=[20, 100], ids=["wrapped", "half full"])
def replay(tmp_path, request):
    replay = lr.ExperienceReplay(tmp_path, capacity=request.param)
    for tag in range(5):
        replay.extend(make_episode(tag, 7, terminal=tag % 2 == 0))
    return replay


def test_it_is_a_tensordict_replay_buffer(replay):
    assert isinstance(replay, TensorDictReplayBuffer)
    assert isinstance(replay.storage, TensorStorage)
    replay.sample(3)
    assert (replay.stats()["write_count"], replay.stats()["samples_returned"]) == (35, 3)
    assert replay.sample(3, return_info=True)[1]["index"].shape == (3,)
    replay.empty()
    assert len(replay) == len(lr.ExperienceReplay(replay.root)) == 0
    replay.extend(make_episode(9, 3))
    assert_same(replay.episodes()[0], make_episode(9, 3))


@pytest.mark.parametrize("host", ["ours", "stock"])
def test_stock_samplers_work_on_our_storage(replay, host):
    def open_with(sampler):
        if host == "ours":
            return replay.view(sampler=sampler, batch_size=900)
        return TensorDictReplayBuffer(storage=replay.storage, sampler=sampler, batch_size=900)

    batch = open_with(RandomSampler()).sample()
    assert_untorn(batch)
    assert len(batch["action"].unique(dim=0)) == len(replay)

    epoch = torch.cat(list(open_with(SamplerWithoutReplacement())))
    assert len(epoch) == len(epoch["action"].unique(dim=0)) == len(replay)

    for key in ({}, {"end_key": ("next", "done")}, {"traj_key": "episode", "cache_values": True}):
        slicer = open_with(SliceSampler(slice_len=3, **key))
        for tag in (5, 6):
            slices = slicer.sample().reshape(300, 3)
            assert_untorn(slices)
            assert (slices["episode"].diff() == 0).all()
            assert (slices["frame_id"].diff() == 1).all()
            assert slices["episode"].max() == replay.episodes()[-1]["episode"][0]
            replay.extend(make_episode(tag, 4))


def test_stock_transforms_reach_both_observations_and_the_reward(replay):
    image = ("observation", "image")
    transform = Compose(
        ObservationNorm(1.0, 2.0, in_keys=[STATE], standard_normal=True),
        RewardScaling(0.0, 10.0),
        ToTensorImage(in_keys=[image, ("next", *image)], shape_tolerant=True),
    )
    plain, changed = replay.view(seed=0).sample(9), replay.view(seed=0, transform=transform).sample(9)
    for before, after in ((plain, changed), (plain["next"], changed["next"])):
        torch.testing.assert_close(after[STATE], (before[STATE] - 1) / 2)
        torch.testing.assert_close(after[image], before[image] / 255)
    torch.testing.assert_close(changed["next", "reward"], 10 * plain["next", "reward"])
    replay.append_transform(lambda batch: batch.set("seen", torch.ones(batch.shape)))
    assert replay.sample(2)["seen"].all()


def pendulum():
    return GymEnv("Pendulum-v1").append_transform(StepCounter(7))


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("mode", [{}, {"extend_buffer": False}, {"replay_write_mode": "trajectory"}], ids=str)
def test_a_stock_collector_writes_whole_episodes(tmp_path, envs, mode, caplog):
    replay = lr.ExperienceReplay(tmp_path, capacity=1000)
    env = SerialEnv(envs, pendulum) if envs else pendulum()
    collector = Collector(env, env.rand_action, frames_per_batch=15, total_frames=105, replay_buffer=replay, **mode)
    for _ in collector:
        pass
    collector.shutdown()
    assert [len(episode) for episode in replay.episodes()] == [7] * 15
    assert not [record for record in caplog.records if record.name.startswith("lerobot_rl")]
    steps = replay[:]
    (_, sine, speed), torque = steps["observation"].unbind(1), steps["action"][:, 0]
    expected = (speed + (15 * sine + 3 * torque) * 0.05).clamp(-8, 8)
    torch.testing.assert_close(steps["next", "observation"][:, 2], expected, atol=1e-4, rtol=0)


def test_a_collectors_flattened_batches_are_told_apart(tmp_path):
    replay, env = lr.ExperienceReplay(tmp_path, capacity=1000), SerialEnv(3, pendulum)
    for batch in Collector(env, env.rand_action, frames_per_batch=15, total_frames=105):
        replay.extend(batch.reshape(-1))
    assert [len(episode) for episode in replay.episodes()] == [7] * 15


@pytest.mark.parametrize("kind", [SACLoss, IQLLoss])
def test_stock_losses_train_on_its_batches(tmp_path, kind):
    torch.manual_seed(0)
    replay = lr.ExperienceReplay(tmp_path, capacity=100, n_step=2, gamma=0.5, sampler=lr.PrioritizedSampler())
    for tag in range(4):
        episode = make_episode(tag, 4, terminal=True)
        replay.extend(episode.set("action", episode["action"] / 5))
    head = nn.Sequential(MLP(2, 4, num_cells=[16]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(head, [STATE], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=Bounded(-1, 1, (2,)),
        distribution_class=TanhNormal,
    )
    networks = [actor, ValueOperator(MLP(4, 1, num_cells=[16]), in_keys=[STATE, "action"])]
    if kind is IQLLoss:
        networks.append(ValueOperator(MLP(2, 1, num_cells=[16]), in_keys=[STATE]))
    loss = kind(*networks)
    loss.make_value_estimator(gamma=0.5)
    updater, optimiser = SoftUpdate(loss, tau=0.05), torch.optim.Adam(loss.parameters(), 3e-2)
    errors = []
    for _ in range(60):
        batch = replay.sample(32)
        losses = loss(batch)
        optimiser.zero_grad()
        sum(value for key, value in losses.items() if key.startswith("loss")).backward()
        optimiser.step()
        updater.step()
        replay.update_tensordict_priority(batch)
        errors.append(batch["td_error"].mean().item())
    assert sum(errors[-10:]) / 10 < errors[0] / 3
    assert replay.sample(100)["priority_weight"].std() > 0


def test_a_collector_may_start_with_random_frames(tmp_path, caplog):
    replay, env = lr.ExperienceReplay(tmp_path, capacity=1000), pendulum()
    policy = TensorDictModule(lambda seen: (seen[:1].tanh(), seen[:1]), ["observation"], ["action", "loc"])
    for _ in Collector(env, policy, frames_per_batch=14, total_frames=42, init_random_frames=14, replay_buffer=replay):
        pass
    assert len(replay) == 42
    assert caplog.text.count("'loc' is not stored") == 1


@pytest.mark.parametrize("set_truncated", [True, False])
def test_a_collector_that_resets_each_batch_is_told_to_truncate(tmp_path, set_truncated, caplog):
    replay, env = lr.ExperienceReplay(tmp_path, capacity=1000), pendulum()
    options = {"reset_at_each_iter": True, "set_truncated": set_truncated, "replay_buffer": replay}
    for _ in Collector(env, env.rand_action, frames_per_batch=2, total_frames=140, **options):
        pass
    assert (len(replay), caplog.text.count("set_truncated=True")) == ((140, 0) if set_truncated else (0, 1))


def test_info_is_returned_whatever_becomes_of_the_batch(replay):
    view = replay.view(sampler=lr.PrioritizedSampler(), collate_fn=lambda batch: batch["action"])
    actions, info = view.sample(5, return_info=True)
    assert info.keys() == {"index", "priority_weight"}
    assert torch.equal(actions, replay[info["index"]]["action"])
    assert "index" in replay.sample(5, include_info=True)
    assert "index" not in replay.sample(5, include_info=False)


@pytest.mark.parametrize(
    ("method", "message"),
    [("set_storage", "cannot be replaced"), ("set_writer", "cannot be replaced"), ("query", "view")],
)
def test_methods_that_would_bypass_the_folder_are_refused(replay, method, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        getattr(replay, method)(None)
