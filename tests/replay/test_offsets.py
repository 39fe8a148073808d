"""Offsets as users spell them, and returns-to-go. test_against_naive_model.py checks their values across the seam."""

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl import durable
from lerobot_rl.replay.sampling import batch_reader, returns
from lerobot_rl.testing.episodes import IMAGE, assert_same, make_episode

STATE = ("observation", "state")

pytestmark = pytest.mark.usefixtures("no_syncs")


def any_goal(strategy, share=0.7):
    """With the state for both goals, which any episode has."""
    return lr.Hindsight(
        lambda a, b: -(a - b).abs().sum(-1), share, strategy=strategy, achieved="state", desired="state"
    )


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=30, sampler=lr.EpochSampler(shuffle=False), batch_size=30)
    replay.extend(make_episode(0, 6, takeover=[2, 3]))
    durable.write_json(tmp_path / "metadata.json", {"fps": 30})
    return replay


@pytest.mark.parametrize(
    "options",
    [
        {"offsets": {"observation.images.image": np.array([-2, 0]), "action": torch.arange(3), "next.reward": (1,)}},
        {"offsets": {"Observation/Image": [-2.0, 0.0], "action": [0, 1, 2], "reward": [1]}},
        {"delta_timestamps": {"observation.image": [-2 / 30, 0], "action": [0, 0.0333, 0.0667], "reward": [1 / 30]}},
        {"delta_timestamps": {"observation.image": [-2 / 30, 0]}, "offsets": {"action": range(3), "reward": [1]}},
    ],
)
def test_other_spellings_and_seconds_give_the_same_batch(replay, options):
    plain = replay.view(offsets={IMAGE: [-2, 0], "action": range(3), ("next", "reward"): [1]}).sample()
    assert plain["action"].shape == (6, 3, 2) and plain["next", "reward_is_pad"][:, 0].tolist() == [False] * 5 + [True]
    assert_same(replay.view(**options).sample(), plain)


def test_stacks_and_chunks_are_cases_of_offsets(replay):
    general = replay.view(offsets={"observation": range(-2, 1), "action": range(4)}).sample()
    cases = replay.view(frame_stack=3, action_chunk=4).sample()
    assert_same(general, cases.select("observation", "next", "action_is_pad"))
    assert torch.equal(general["action"], cases["action_chunk"])


@pytest.mark.parametrize("others", [{"frame_stack": 3}, {"offsets": {"observation": [-2, -1, 0]}}])
def test_a_keys_own_offsets_override_those_of_all_observations(replay, others):
    batch = replay.view(**others, delta_timestamps={STATE: [0]}).sample()
    assert (batch[STATE].shape[1], batch[IMAGE].shape[1]) == (1, 3)


def test_later_offsets_stop_with_a_views_selection_and_earlier_ones_do_not(replay):
    batch = replay.view("intervention", offsets={"frame_id": [-2, 0, 1, 2]}).sample()
    assert batch["frame_id"].tolist() == [[0, 2, 3, 3], [1, 3, 3, 3]]
    assert batch["frame_id_is_pad"].sum(1).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"offsets": [0, 1]}, "must be a dict"),
        ({"offsets": {"action": 3}}, "list or a range"),
        ({"offsets": {"action": []}}, "list or a range"),
        ({"offsets": {"action": range(10**12)}}, "list or a range"),
        ({"offsets": {"action": [0.1]}}, "use delta_timestamps"),
        ({"offsets": {"action": [float("nan")]}}, "numbers of steps"),
        ({"offsets": {"acton": [0]}}, "Did you mean 'action'"),
        ({"offsets": {("next", *STATE): [0]}}, "Give offsets to 'observation.state'"),
        ({"offsets": {"action": [0]}, "action_chunk": 2}, "Choose one"),
        ({"offsets": {"action": [0]}, "delta_timestamps": {"action": [0.1]}}, "two different lists"),
        ({"offsets": {"reward": [0]}, "n_step": 2}, "n_step moves 'next.reward'"),
        ({"delta_timestamps": {"action": [0.05]}}, "between two steps at 30 fps"),
        ({"returns_to_go": 0.9}, "true or false"),
    ],
)
def test_impossible_offsets_are_refused(replay, options, complaint):
    with pytest.raises(lr.LeRobotRLError, match=complaint):
        replay.view(**options).sample()


def test_seconds_need_a_rate(replay):
    (replay.root / "metadata.json").unlink()
    with pytest.raises(lr.LeRobotRLError, match="no fps. Use offsets"):
        replay.view(delta_timestamps={"action": [0]}).sample()


@pytest.mark.parametrize("gamma", [0, 0.9, 1])
def test_returns_span_the_pieces_that_they_are_summed_in_and_follow_a_new_reward(replay, monkeypatch, gamma):
    monkeypatch.setattr(returns, "_STEPS_AT_ONCE", 4)
    replay.extend(make_episode(1, 19))
    view = replay.view(returns_to_go=True, gamma=gamma)
    view.sample()
    replay.derive(("next", "reward"), lambda episode: torch.ones(len(episode), 1), producer="one")
    expected = [sum(gamma**k for k in range(left)) for length in (6, 19) for left in range(length, 0, -1)]
    assert view.sample()["return_to_go"][:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": lr.WindowSampler(2, pad=True)},
        {"offsets": {STATE: [-9, 0]}},
        {"sampler": lr.WindowSampler(1, burn_in=9)},
        {"hindsight": any_goal("episode", 1)},
    ],
    ids=["padded windows", "offsets", "burn-in", "hindsight"],
)
def test_a_sample_that_looked_back_at_an_overwritten_step_is_drawn_again(tmp_path, monkeypatch, options):
    replay = lr.ExperienceReplay(tmp_path, capacity=12, seed=0, **options)
    replay.extend(make_episode(0, 12))
    gather, later = batch_reader.gather, [make_episode(1, 3)]

    def overtaken(*arguments):
        if later:
            replay.extend(later.pop())
        return gather(*arguments)

    monkeypatch.setattr(batch_reader, "gather", overtaken)
    batch = replay.sample(200)
    assert (batch[STATE][..., 0].reshape(200, -1) == batch["episode"].reshape(200, -1)[:, -1:]).all()
    if not {"offsets", "hindsight"} & options.keys():
        real = batch[batch["collector", "mask"]]
        assert torch.equal(real[STATE], -real["action"])


@pytest.mark.parametrize(
    "options",
    [
        {"offsets": {"observation": [-3, 0, 2], "action": [-2, 3], "reward": [0, 4]}, "returns_to_go": True},
        {"n_step": 3, "frame_stack": 3, "action_chunk": 4},
        {"sampler": lr.EpochSampler(shuffle=False, length=3, pad=True, burn_in=2)},
        *({"hindsight": any_goal(strategy), "n_step": 2} for strategy in ("future", "final", "episode")),
    ],
    ids=["offsets", "stacks", "burn-in", "future", "final", "episode"],
)
def test_edited_episodes_are_sampled_as_if_they_had_been_recorded_so(replay, tmp_path_factory, options):
    for tag in range(1, 5):
        replay.extend(make_episode(tag, 9, terminal=True))
    replay.empty()  # so that the next ones lie across the seam
    for tag in range(3):
        replay.extend(make_episode(tag, 10, terminal=True))
    edited = replay.view(seed=0, **options)
    if "hindsight" not in options:  # whose random numbers must stay in step
        edited.sample()
    replay.edit(-3, keep=range(2, 7))
    replay.edit(-2, keep=range(4, 10), reward=-5)
    replay.edit(-1, keep=range(8), success=True, reward=3)
    recorded = lr.ExperienceReplay(tmp_path_factory.mktemp("recorded"), 30, sampler=replay.sampler, batch_size=30)
    for episode in replay.episodes():
        recorded.extend(episode)
    expected = recorded.view(seed=0, **options).sample()
    assert_same(edited.sample(), expected.exclude("index", "episode", "frame_id", ("collector", "traj_ids")))
