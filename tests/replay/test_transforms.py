import pytest
import torch
from torchrl.envs import (
    CatFrames,
    CatTensors,
    Compose,
    MultiStepTransform,
    ObservationNorm,
    RewardClipping,
    RewardScaling,
    SignTransform,
)

import lerobot_rl as lr
from lerobot_rl.testing.episodes import make_episode

STATE, NEXT_STATE, REWARD = ("observation", "state"), ("next", "observation", "state"), ("next", "reward")


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=20, batch_size=4)
    replay.extend(make_episode(1, 5))
    return replay


def times(factor, *keys):
    return ObservationNorm(0.0, factor, in_keys=list(keys))


@pytest.mark.parametrize(
    ("transform", "factors"),
    [
        (times(2, STATE, "action"), [2, 2, 2, 1]),
        (times(2, STATE, "reward"), [2, 2, 1, 2]),
        (times(2, STATE, REWARD), [2, 2, 1, 2]),
        (times(2, STATE, NEXT_STATE, "reward", "action"), [2, 2, 2, 2]),
        (Compose(times(2, STATE), times(3, STATE, NEXT_STATE)), [6, 6, 1, 1]),
        (Compose(times(2, STATE), times(3, NEXT_STATE)), [2, 3, 1, 1]),
        (Compose(times(2, "reward"), times(3, REWARD)), [1, 1, 1, 6]),
        (Compose(Compose(Compose(times(2, STATE)), times(3, "action")), times(5, "reward")), [2, 2, 3, 5]),
    ],
    ids=range(8),
)
def test_each_transform_reaches_each_key_once(replay, transform, factors):
    plain, changed = replay[:], replay.view(transform=transform)[:]
    assert set(changed.keys(True, True)) == set(plain.keys(True, True))
    for key, factor in zip([STATE, NEXT_STATE, "action", REWARD], factors, strict=True):
        torch.testing.assert_close(changed[key], factor * plain[key])


def test_a_merge_reaches_next_only_if_all_its_keys_are_there(replay):
    merges = [CatTensors([STATE], "alone", del_keys=False), CatTensors([STATE, "action"], "both", del_keys=False)]
    batch = replay.view(transform=Compose(*merges)).sample()
    assert torch.equal(batch["next", "alone"], batch[NEXT_STATE])
    assert "both" in batch
    assert "both" not in batch["next"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CatFrames(2, dim=-1, in_keys=[STATE]), "frame_stack"),
        (lambda: MultiStepTransform(3, 0.9), "n_step and gamma"),
        (lambda: Compose(Compose(RewardClipping(-1, 1))), "sum of several rewards"),
        (lambda: RewardScaling(1.0, 2.0), "sum of several rewards"),
        (lambda: SignTransform(in_keys=[REWARD]), "sum of several rewards"),
        (lambda: [times(2, STATE)], "Compose"),
    ],
)
def test_transforms_that_would_give_wrong_batches_are_refused(replay, make, message):
    view = replay.view(n_step=2)
    for give in (lambda t: view.view(transform=t), view.append_transform, lambda t: view.insert_transform(0, t)):
        with pytest.raises(lr.LeRobotRLError, match=message):
            give(make())


def test_n_step_rewards_may_be_scaled(replay):
    plain, scaled = (replay.view(n_step=2, seed=0, transform=t).sample() for t in (None, RewardScaling(0.0, 10.0)))
    torch.testing.assert_close(scaled[REWARD], 10 * plain[REWARD])


def test_an_appended_transform_reaches_prefetched_batches_and_later_views(replay):
    ahead = replay.view(prefetch=2)
    ahead.sample()
    ahead.state_dict()  # waits for the prefetched batches
    ahead.append_transform(times(2, STATE))
    for buffer in (ahead, ahead.view()):
        assert (buffer.sample()[STATE][:, 0] == 2).all()
    assert (ahead.view(transform=None).sample()[STATE][:, 0] == 1).all()
