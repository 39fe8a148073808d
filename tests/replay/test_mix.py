import pytest
import torch
from torchrl.data import SliceSampler
from torchrl.envs import ToTensorImage

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same, assert_untorn, make_episode


@pytest.fixture
def make(tmp_path):
    def make(tag, episode=None, **options):
        replay = lr.ExperienceReplay(tmp_path / str(tag), capacity=50, **options)
        replay.extend(make_episode(tag, 10) if episode is None else episode)
        return replay

    return make


def counts(batch):
    assert torch.equal(batch["member"], batch["observation", "state"][..., 0].long())
    return torch.bincount(batch["member"], minlength=2).tolist()


def test_shares_are_exact_and_may_change(make):
    mix = lr.Mix([make(0), make(1, sampler=lr.EpochSampler())], shares=[0.5, 0.5])
    assert counts(mix.sample(256)) == [128, 128]
    mix.shares = [3, 1]
    assert counts(mix.sample(256)) == [192, 64]
    mix.shares = [0, 1]
    assert counts(mix.sample(7)) == [0, 7]
    assert_untorn(mix.sample(3000))


def test_a_share_below_one_sample_is_exact_over_time(make):
    mix = lr.Mix([make(0), make(1)], shares=[0.99, 0.01], batch_size=10)
    assert counts(torch.cat([mix.sample() for _ in range(30)])) == [297, 3]


def test_an_empty_member_yields_its_share_until_it_fills(make, tmp_path):
    online = lr.ExperienceReplay(tmp_path / "online", capacity=50)
    mix = lr.Mix([make(0), online])
    assert counts(mix.sample(8)) == [8, 0]
    online.extend(make_episode(1, 3))
    assert counts(mix.sample(8)) == [4, 4]


def test_only_shared_keys_are_returned_but_weights_and_horizons_survive(make):
    timed = make_episode(1, 10).set("timestamp", torch.zeros(10))
    batch = lr.Mix([make(0), make(1, timed, n_step=2, sampler=lr.PrioritizedSampler())]).sample(400)
    assert "timestamp" not in batch
    assert (batch["priority_weight"] == 1).all()
    assert [batch["steps_to_next_obs"][batch["member"] == member].max() for member in (0, 1)] == [1, 2]


@pytest.mark.parametrize("length", [None, 2])
def test_priorities_go_back_to_the_member_that_was_sampled(make, length):
    members = [make(tag, sampler=lr.PrioritizedSampler(alpha=1, length=length)) for tag in range(2)]
    mix = lr.Mix(members)
    batch = mix.sample(1000)
    starts = batch["frame_id"].reshape(1000, -1)[:, :1]
    favourite = starts == 3 + batch["member"].reshape(1000, -1)[:, :1]
    batch["td_error"] = (1e6 * favourite).expand(1000, length or 1).reshape(batch.shape)
    mix.update_tensordict_priority(batch)
    assert [set(member.sample(50)["frame_id"].reshape(50, -1)[:, 0].tolist()) for member in members] == [{3}, {4}]


def test_members_whose_observations_differ_are_refused(make, tmp_path):
    demos = make(0)
    with pytest.raises(lr.LeRobotRLError, match="'observation.image' is uint8 .* in member 0 but missing in member 1"):
        lr.Mix([demos, make(1, make_episode(1, 5, image=False))])
    late = lr.ExperienceReplay(
        tmp_path / "late", capacity=50, transform=ToTensorImage(in_keys=[("observation", "image")])
    )
    mix = lr.Mix([demos, late])
    late.extend(make_episode(1, 5))
    with pytest.raises(lr.LeRobotRLError, match="uint8 .* but float32"):
        mix.sample(4)


@pytest.mark.parametrize("shares", [[1], [0, 0], [-1, 2], [1, float("nan")], 0.5, ["a", "b"], [[1], [1]]])
def test_impossible_shares_are_refused(make, shares):
    with pytest.raises(lr.LeRobotRLError, match="shares must be"):
        lr.Mix([make(0), make(1)], shares)


def test_its_state_round_trips(make):
    mix = lr.Mix([make(0), make(1)], shares=[1, 2], batch_size=4)
    mix.sample()
    state, expected = mix.state_dict(), torch.cat([mix.sample() for _ in range(4)])
    mix.load_state_dict(state)
    assert_same(torch.cat([mix.sample() for _ in range(4)]), expected)


def test_members_must_be_a_list_of_buffers(make):
    for members in (make(0), [make(1), "runs/online"], None):
        with pytest.raises(lr.LeRobotRLError, match="list of replay buffers"):
            lr.Mix(members)


@pytest.mark.parametrize("emptied", [0, 1])
def test_a_member_that_empties_just_after_it_was_asked_yields_its_share(make, emptied):
    class EmptiedOnceAsked(lr.UniformSampler):
        def can_sample(self, storage, batch_size):
            answer = super().can_sample(storage, batch_size)
            mix.members[emptied].empty()
            return answer

    mix = lr.Mix([make(tag, sampler=EmptiedOnceAsked() if tag == emptied else None) for tag in range(2)])
    assert counts(mix.sample(10)) == [[0, 10], [10, 0]][emptied]
    mix.shares = [[1, 0], [0, 1]][emptied]
    mix.members[emptied].extend(make_episode(emptied, 5))
    with pytest.raises(lr.LeRobotRLError, match="anything to sample"):
        mix.sample(10)


def test_trajectories_of_different_members_have_different_ids(make):
    batch = lr.Mix([make(0), make(1)]).sample(8)
    assert len(batch["episode"].unique()) == 1 and len(batch["collector", "traj_ids"].unique()) == 2


def test_a_slice_sampler_supplies_whole_slices(make):
    mix = lr.Mix([make(0), make(1, sampler=SliceSampler(slice_len=3))])
    batch = mix.sample(12)
    assert counts(batch) == [6, 6]
    assert (batch["frame_id"][6:].reshape(2, 3).diff() == 1).all()
    with pytest.raises(lr.LeRobotRLError, match="multiple of 3"):
        mix.sample(8)


def test_a_member_that_cannot_fill_its_share_with_drop_last_yields_it(make):
    mix = lr.Mix([make(0), make(1, sampler=lr.EpochSampler(drop_last=True))])
    assert counts(mix.sample(20)) == [10, 10]
    assert counts(mix.sample(22)) == [22, 0]
