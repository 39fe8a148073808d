"""`view(flat=True)`, and returns that go on past a time limit."""

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.testing.episodes import make_episode

STATE = ("observation", "state")


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 100)
    for number in range(2):
        episode = make_episode(number, 6, terminal=bool(number))
        for side in (episode, episode["next"]):
            side["observation", "force"] = -side[STATE][:, :1]
        replay.extend(episode)
    return replay


def joined(steps):
    return torch.cat([steps["observation", "force"], steps[STATE]], -1)


@pytest.mark.parametrize(
    "options", [{}, {"n_step": 3}, {"frame_stack": 2}, {"sampler": lr.WindowSampler(3)}, {"prefetch": 1}]
)
def test_vectors_are_joined_by_name_and_cameras_stand_beside_them(replay, options):
    nested, flat = (replay.view(seed=0, batch_size=8, flat=flag, **options).sample() for flag in (False, True))
    for side, flat_side in ((nested, flat), (nested["next"], flat["next"])):
        assert torch.equal(flat_side["observation"], joined(side))
        assert torch.equal(flat_side["image"], side["observation", "image"])
    assert torch.equal(flat["action"], nested["action"])


def test_indexing_mixing_and_transforms_work_as_on_any_view(replay):
    flat = replay.view(flat=True, transform=lambda batch: batch.set(STATE, batch[STATE] * 0))
    assert torch.equal(flat["observation"], flat[:]["observation"])
    assert torch.equal(flat["observation"][:, :1], replay["observation", "force"])
    assert not lr.Mix([flat, flat]).sample(4)["observation"][:, 1:].any()


def test_a_lone_camera_is_the_observation(replay):
    flat = replay.view(flat=True, exclude=[STATE, ("observation", "force")], seed=0).sample(4)
    assert torch.equal(flat["observation"], replay.view(seed=0).sample(4)["observation", "image"])


def test_what_cannot_be_flat_is_refused(replay):
    with pytest.raises(lr.LeRobotRLError, match="same number of offsets"):
        replay.view(flat=True, offsets={STATE: [-1, 0]}).sample(2)
    with pytest.raises(lr.LeRobotRLError, match="collate_fn"):
        replay.view(flat=True, collate_fn=dict)


def test_continued_returns_repeat_the_last_reward_after_a_time_limit_only(replay):
    expected = []
    for episode in replay.episodes():
        rewards = episode["next", "reward"].flatten().tolist()
        assert rewards[-1]
        rewards += [] if episode["next", "terminated"][-1] else rewards[-1:] * 60
        expected += [sum(reward / 2**k for k, reward in enumerate(rewards[t:])) for t in range(len(episode))]
    returns = replay.view(returns_to_go="continued", gamma=0.5)[:]["return_to_go"]
    torch.testing.assert_close(returns.flatten(), torch.tensor(expected))
    with pytest.raises(lr.LeRobotRLError, match="gamma below 1"):
        replay.view(returns_to_go="continued", gamma=1)
