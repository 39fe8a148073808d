"""What must not leak between a buffer's views, and what a state does when its buffer has moved on."""

import numpy as np
import pytest
import torch
from torchrl.data import SamplerWithoutReplacement, SliceSampler
from torchrl.envs import ObservationNorm

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same, make_episode


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "replay", capacity=40, batch_size=4, seed=0)
    for tag in range(4):
        replay.extend(make_episode(tag, 6, success=tag % 2 == 1, takeover=[0, 1, 4, 5]))
    return replay


def steps_drawn(buffer):
    return set(torch.cat([buffer.sample(500) for _ in range(2)])["index"].reshape(-1).tolist())


def test_a_view_reads_a_batchs_steps_again(replay):
    view = replay.view("intervention")
    batch = view.sample(50)
    assert_same(view[batch["index"]], batch)
    assert view[2]["index"] == 4
    with pytest.raises(IndexError, match="Step 2 is not in this view"):
        view[torch.tensor([1, 2])]


def test_stock_slices_are_refused_where_they_would_join_bursts(replay):
    with pytest.raises(lr.LeRobotRLError, match="WindowSampler"):
        replay.view("intervention", sampler=SliceSampler(slice_len=4)).sample()
    assert (replay.view("success", sampler=SliceSampler(slice_len=4)).sample()["index"].diff() == 1).all()


def test_priorities_do_not_bring_other_steps_into_a_view(replay):
    whole, view = (replay.view(where, sampler=lr.PrioritizedSampler()) for where in (None, "success"))
    selected = steps_drawn(view)
    for buffer in (whole, view):
        buffer.update_priority(torch.arange(24), torch.ones(24))
    assert steps_drawn(view) == selected
    view.sampler.load_state_dict(whole.sampler.state_dict())
    assert steps_drawn(view) == selected


@pytest.mark.parametrize("filters", [(None, "success"), ("success", None), ("success", "intervention")])
def test_a_state_is_refused_by_another_view(replay, filters):
    first, second = (replay.view(where, sampler=lr.EpochSampler()) for where in filters)
    first.sample()
    with pytest.raises(lr.LeRobotRLError, match="another view"):
        second.load_state_dict(first.state_dict())


def test_a_view_starts_its_own_epoch(replay):
    parent = replay.view(sampler=SamplerWithoutReplacement())
    parent.sample()
    assert len(torch.cat(list(parent.view()))) == 24


@pytest.mark.parametrize("where", [None, "intervention"])
@pytest.mark.parametrize("later", [1, 4, 9], ids=["grown", "wrapped", "replaced"])
@pytest.mark.parametrize("route", ["buffer", "sampler"])
@pytest.mark.parametrize(
    "make", [lr.UniformSampler, lr.EpochSampler, lr.PrioritizedSampler, lambda: lr.PrioritizedSampler(length=2)]
)
def test_a_state_restores_after_more_episodes_were_written(replay, tmp_path, make, route, later, where):
    def open_view():
        view = lr.ExperienceReplay(replay.root).view(where, sampler=make(), batch_size=4, prefetch=2)
        return view, view if route == "buffer" else view.sampler

    view, owner = open_view()
    view.sample()
    view.update_priority([18, 22], [1.0, 0.05])
    owner.dumps(tmp_path / "state")
    for tag in range(later):
        replay.extend(make_episode(4 + tag, 6, takeover=[0, 1, 4, 5]))
    view, owner = open_view()
    owner.loads(tmp_path / "state")
    assert len(view.sample())
    assert steps_drawn(view) == steps_drawn(open_view()[0])
    if isinstance(view.sampler, lr.PrioritizedSampler) and later < 9:
        batch = view.sample(2000).reshape(2000, -1)[:, 0]
        assert torch.equal(batch["priority_weight"] == 1, batch["index"] == 22)


def test_queued_orders_are_served_by_a_buffer_that_does_not_prefetch(replay):
    ahead, plain = (replay.view(sampler=lr.EpochSampler(), prefetch=prefetch) for prefetch in (3, None))
    ahead.sample()
    plain.load_state_dict(ahead.state_dict())
    assert_same(torch.cat(list(plain)), torch.cat(list(ahead)))


def test_a_state_loads_again_into_a_copy_that_has_grown(replay, tmp_path):
    state, copy = replay.state_dict(), lr.ExperienceReplay(tmp_path / "copy", capacity=40)
    copy.load_state_dict(state)
    copy.extend(make_episode(9, 3))
    copy.load_state_dict(state)
    assert len(copy) == 27


def test_a_state_whose_steps_are_gone_is_refused_before_copying(replay, tmp_path):
    state, copy = replay.state_dict(), lr.ExperienceReplay(tmp_path / "copy", capacity=40)
    replay.extend(make_episode(9, 20))
    with pytest.raises(lr.LeRobotRLError, match="has since evicted"):
        copy.load_state_dict(state)
    assert not list(copy.root.glob("*.bin"))


@pytest.mark.parametrize("other", [None, ObservationNorm(torch.zeros(1, 2), torch.ones(1, 2), in_keys=["action"])])
def test_a_state_with_another_transform_is_refused(replay, other):
    state = replay.view(transform=ObservationNorm(torch.zeros(2), torch.ones(2), in_keys=["action"])).state_dict()
    with pytest.raises(lr.LeRobotRLError, match="same transform"):
        replay.view(transform=other).load_state_dict(state)


def test_numpy_integers_serve_as_options(replay, tmp_path):
    options = {"seed": np.int64(3), "batch_size": np.int64(4), "prefetch": np.int64(2)}
    view = replay.view(sampler=lr.EpochSampler(length=np.int64(2), drop_last=True), **options)
    view.sample()
    view.dumps(tmp_path / "state")
    view.loads(tmp_path / "state")
    assert view.sample().shape == (4, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("seed", -1), ("seed", 0.5), ("n_step", None), ("gamma", None), ("device", "gpu"), ("collate_fn", 3)],
)
def test_an_impossible_option_is_named_before_anything_is_created(tmp_path, name, value):
    with pytest.raises(lr.LeRobotRLError, match=name):
        lr.ExperienceReplay(tmp_path / "new", capacity=5, **{name: value})
    assert not (tmp_path / "new").exists()


def test_an_impossible_filter_is_explained(replay):
    with pytest.raises(lr.LeRobotRLError, match="function of an episode"):
        replay.view(3)
    with pytest.raises(lr.LeRobotRLError, match="sees no images"):
        len(replay.view(lambda episode: episode["observation", "image"].any()))
