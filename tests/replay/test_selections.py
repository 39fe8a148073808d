"""Acting on the table: edits and views by flag or by mask, trimming idle steps, and sampling by weight."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torchrl.data import replay_buffers as stock

import lerobot_rl as lr
from lerobot_rl.errors import ConfigError, EmptyBufferError
from lerobot_rl.spec.episode import ACTION, STATE
from lerobot_rl.testing import spoiling
from lerobot_rl.testing.episodes import make_episode
from lerobot_rl.testing.spoiling import buffer_of, episode_of, reaches, spoiled


@pytest.fixture
def demos():
    """Episodes 3 and 8 are jerky, 5 is short, and 0 is dropped."""
    episodes = list(spoiled(reaches(12), [3, 8], spoiling.noisy(0.2), is_velocity=False))
    replay = buffer_of(spoiled(episodes, [5], spoiling.cut(0.3), is_velocity=False))
    replay.edit(0, drop=True)
    return replay


SELECTIONS = {
    "a flag": (lambda table: "jerky", [3, 8]),
    "flags": (lambda table: ["short", "black"], [5]),
    "flagged": (lambda table: "flagged", [3, 5, 8]),
    "unflagged": (lambda table: "unflagged", [1, 2, 4, 6, 7, 9, 10, 11]),
    "none": (lambda table: "black", []),
    "a Series in another order": (lambda table: table.sort_values("jerk")["jerk"] > 3, [3, 8]),
    "part of a Series": (lambda table: table.loc[6:, "jerk"] > 3, [8]),
    "a Series with gaps": (lambda table: (table["jerk"] > 3).astype("boolean").mask(table.index == 3), [8]),
    "rows": (lambda table: table[table["steps"] < 30], [5]),
    "an index": (lambda table: table.nlargest(2, "jerk").index, [3, 8]),
    "an array": (lambda table: table["jerk"].to_numpy() > 3, [3, 8]),
    "a list": (lambda table: (table["jerk"] > 3).tolist(), [3, 8]),
    "a tensor": (lambda table: torch.tensor(table["jerk"].tolist()) > 3, [3, 8]),
    "an array with the dropped": (lambda table: np.arange(12) == 4, [4]),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_is_one_view_and_one_edit(demos, name):
    choose, meant = SELECTIONS[name]
    selection = choose(demos.table())
    assert list(demos.view(selection).episode_numbers()) == meant
    assert sorted(demos.edit(selection, drop=True)) == meant
    assert set(demos.episode_numbers()) == set(range(1, 12)) - set(meant)
    assert len(demos.history()) == 1 + bool(meant)
    if meant:
        assert sorted(demos.undo()) == meant and demos.num_episodes == 11 and not demos.history()[-1].in_force
        assert sorted(demos.redo()) == meant and demos.num_episodes == 11 - len(meant)


def test_a_flag_selects_within_a_view_and_can_bring_episodes_back(demos):
    assert demos.view(np.arange(12) > 4).edit("jerky", drop=True) == [8]
    assert demos.edit("jerky", drop=False) == [8]


def test_a_selected_view_is_fixed_and_can_be_pickled(demos):
    view = pickle.loads(pickle.dumps(demos.view("jerky")))
    demos.extend(episode_of(next(spoiled(reaches(2, seed=3)[::-1], [], None, is_velocity=False))))
    assert set(view.sample(200)["episode"].tolist()) == {3, 8}


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ("jerkey", "Did you mean 'jerky'"),
        (np.ones(5, bool), "5 entries, but the table has 11 rows"),
        (np.ones((11, 2), bool), "one bool for each episode"),
        (pd.Series([0.5, 1.0]), "one bool for each episode"),
        (pd.Series([True], [40]), "no episode 40"),
    ],
)
def test_a_selection_that_does_not_fit_is_refused(demos, selection, message):
    for act in demos.view, lambda chosen: demos.edit(chosen, drop=True):
        with pytest.raises(ConfigError, match=message):
            act(selection)
    assert len(demos.history()) == 1


def test_a_column_of_numbers_is_not_taken_for_episodes(demos):
    with pytest.raises(ConfigError, match="Compare it"):
        demos.edit(demos.table()["interventions"], drop=True)


def test_a_success_is_placed_at_its_step(demos):
    demos.edit(2, success_at=40)
    assert demos.table().loc[2, ["steps", "outcome", "terminated"]].tolist() == [41, "success", True]


def waiting(rows, before, after, is_velocity, noise=0.0):
    count = len(rows[ACTION])
    rows = {key: column[np.arange(-before, count + after).clip(0, count - 1)] for key, column in rows.items()}
    if is_velocity:
        rows[ACTION][:before, :-1] = rows[ACTION][before + count :, :-1] = 0
    rows[STATE] += noise * np.random.default_rng(0).standard_normal(rows[STATE].shape)
    return rows


@pytest.mark.parametrize("noise", [0, 0.002])
@pytest.mark.parametrize("is_velocity", [False, True])
def test_idle_ends_are_trimmed_in_one_edit_and_nothing_else(is_velocity, noise):
    episodes = reaches(12, is_velocity=is_velocity)
    waits = [(20, 0), (0, 25), (12, 15), *[(0, 0)] * 9]
    replay = buffer_of(waiting(rows, *wait, is_velocity, noise) for rows, wait in zip(episodes, waits, strict=True))
    assert replay.edit(range(12), trim_idle=True) == [0, 1, 2]
    for number, (before, _) in enumerate(waits[:3]):
        kept = replay.labels(number).keep
        assert abs(kept.start - before) <= 2 and abs(kept.stop - before - len(episodes[number][ACTION])) <= 2
    assert "idle" not in set(replay.table()["flags"].explode())
    assert replay.undo() == [0, 1, 2] and not replay.table()["edited"].any()


def test_a_slow_approach_and_an_episode_that_never_moves_are_not_trimmed():
    paths = [np.sin(pace * np.linspace(0, 1, 60, dtype="f4"))[:, None] * [1, 2] for pace in np.linspace(1, 1.4, 20)]
    episodes = [{ACTION: np.float32(path), STATE: np.float32(path)} for path in [*paths, np.ones((60, 2))]]
    assert buffer_of(episodes).edit(range(21), trim_idle=True) == []


def eased_reaches(length):
    """With the least jerk, so that they set out and arrive ever more slowly."""
    time = np.linspace(0, 1, length)[:, None]
    share = 10 * time**3 - 15 * time**4 + 6 * time**5
    ends = np.random.default_rng(0).uniform(-1, 1, (20, 2, 3))
    paths = [np.float32(start + (goal - start) * share) for start, goal in ends]
    return [{ACTION: path, STATE: path.copy()} for path in paths]


@pytest.mark.parametrize("length", [30, 100])
@pytest.mark.parametrize("wait", [0, 15])
def test_a_move_that_eases_in_and_out_is_kept_whole(length, wait):
    replay = buffer_of(waiting(rows, wait, wait, False) for rows in eased_reaches(length))
    assert len(replay.edit(range(20), trim_idle=True)) == (20 if wait else 0)
    for number in range(20 if wait else 0):
        kept = replay.labels(number).keep
        assert (kept.start, kept.stop) == pytest.approx((wait, wait + length), abs=1 + length // 100)
        assert kept.start <= wait + length // 100


@pytest.mark.parametrize("noise", [0, 0.001])
def test_a_small_push_after_a_pause_is_kept(noise):
    episodes = reaches(12)
    count = len(episodes[0][ACTION])
    episodes[0] = waiting(episodes[0], 0, 40, False, noise)
    for key in ACTION, STATE:
        episodes[0][key][-20:, 2] += 0.012 * np.minimum(np.arange(1, 21) / 5, 1, dtype="f4")
    replay = buffer_of(episodes)
    replay.edit(0, trim_idle=True)
    assert replay.labels(0).keep.stop - count in (23, 24, 25)


@pytest.mark.parametrize(
    ("key", "steps", "kept"), [("reward", slice(-9, None), 12), ("reward", -9, 13), ("success", 3, 0)]
)
def test_a_reward_or_a_success_that_comes_during_a_wait_is_kept(key, steps, kept):
    replay = lr.ExperienceReplay(None, 1000)
    for rows in reaches(5):
        episode = episode_of(waiting(rows, 10, 20, False))
        episode["next", "reward"] = torch.zeros(len(episode), 1)
        episode["next", "success"] = torch.zeros(len(episode), 1, dtype=torch.bool)
        episode["next", key][steps] = 1
        replay.extend(episode)
    replay.edit(range(5), trim_idle=True)
    assert all(episode["next", key].sum() == 1 for episode in replay.episodes())
    assert replay.labels(4).keep.stop == len(episode) - 20 + kept


def test_trimming_keeps_each_outcome_and_its_reward():
    replay = lr.ExperienceReplay(None, 1000)
    for rows, end in zip(reaches(5), ["key", "held", "failure", "reward", "unflagged"], strict=True):
        episode = episode_of(waiting(rows, 10, 20, False))
        steps = torch.arange(-len(episode), 0)[:, None]
        episode["next", "success"] = steps >= {"key": -1, "held": -10}.get(end, 0)
        episode["next", "reward"] = 5.0 * (steps == -1) * (end in ("key", "reward"))
        replay.extend(episode)
    replay.edit(2, success=False)
    before = replay.table()
    replay.edit(range(5), trim_idle=True)
    after = replay.table()
    assert after[["outcome", "return"]].equals(before[["outcome", "return"]])
    assert (before["steps"] - after["steps"]).tolist() == pytest.approx([30, 19, 30, 10, 30], abs=2)
    with pytest.raises(ConfigError, match="cannot go with keep="):
        replay.edit(0, trim_idle=True, keep=range(3))


@pytest.fixture
def three():
    """Episodes of 2, 4 and 6 steps, numbered from 1, in a ring that has wrapped."""
    replay = lr.ExperienceReplay(None, 12, seed=0)
    for tag, length in enumerate([5, 2, 4, 6]):
        replay.extend(make_episode(tag, length, image=False))
    return replay


def shares(view):
    """Of each of the 12 stored steps, oldest first, as the start of a sample."""
    starts = view.sample(20_000)["index"].reshape(20_000, -1)[:, 0]
    return np.bincount(starts - 5, minlength=12) / 20_000


def assert_in_proportion(view, weights):
    expected = np.divide(weights, sum(weights))
    found = shares(view)
    assert np.abs(found - expected).max() < 0.012 and not found[expected == 0].any()


@pytest.mark.parametrize("weights", [[3, 0, 1], torch.tensor([3.0, 0, 1]), pd.Series([1, 3, 0, 9], [3, 1, 2, 0])])
def test_each_step_is_drawn_in_proportion_to_its_episodes_weight(three, weights):
    assert_in_proportion(three.view(weights=weights), [3] * 2 + [0] * 4 + [1] * 6)


def test_weights_of_steps_are_in_the_order_of_the_buffers_columns(three):
    weights = three["frame_id"][:, None]
    assert_in_proportion(three.view(weights=weights), [0, 1, 0, 1, 2, 3, 0, 1, 2, 3, 4, 5])


def test_weights_go_with_windows_filters_edits_and_copies(three):
    view = three.view(weights=[4, 2, 1])
    assert_in_proportion(view.view(sampler=lr.WindowSampler(3)), [0, 0, 2, 2, 0, 0, 1, 1, 1, 1, 0, 0])
    assert_in_proportion(pickle.loads(pickle.dumps(view.view([1, 3], n_step=2))), [4] * 2 + [0] * 4 + [1] * 6)
    assert_in_proportion(three.view([1, 3], weights=[4, 1]), [4] * 2 + [0] * 4 + [1] * 6)
    assert_in_proportion(view.view(weights=None), [1] * 12)
    assert set(lr.Mix([view.view([1]), three.view([2])], [0.5, 0.5]).sample(50)["episode"].tolist()) == {1, 2}
    view.sample(1)
    three.edit(2, keep=range(1, 3))
    assert_in_proportion(view, [4, 4, 0, 2, 2, 0] + [1] * 6)


def test_weights_stay_with_their_steps_until_those_are_evicted(three):
    view = three.view(weights=[4, 2, 1])
    state = view.state_dict()
    first = view.sample(30)["index"]
    view.load_state_dict(state)
    assert view.sample(30)["index"].equal(first)
    three.extend(make_episode(4, 3, image=False))
    assert_in_proportion(view, [0, 0, 0, 2, 2, 2] + [1] * 6)
    three.extend(make_episode(5, 9, image=False))
    assert not view.can_sample(1)
    with pytest.raises(EmptyBufferError, match="has a weight"):
        view.sample(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "2 weights, for 3 episodes of 12 steps"),
        ({"weights": [1, -1, 1]}, "not negative"),
        ({"weights": [1, np.nan, 1]}, "finite"),
        ({"weights": [0, 0, 0]}, "Every weight is zero"),
        ({"weights": "return"}, "a number for each"),
        ({"weights": pd.Series([1, 1], [1, 2])}, "Episodes 3 have no weight"),
        ({"weights": [1, 1, 1], "unfinished": True}, "unfinished=False"),
        ({"weights": [1, 1, 1], "sampler": lr.PrioritizedSampler()}, "cannot go together"),
        ({"weights": [1, 1, 1], "sampler": lr.EpochSampler()}, "cannot go together"),
        ({"weights": [1, 1, 1], "sampler": stock.SliceSampler(slice_len=2)}, "cannot go together"),
    ],
)
def test_weights_that_cannot_be_honoured_are_refused(three, options, message):
    with pytest.raises(ConfigError, match=message):
        three.view(**options)


def test_training_draws_by_the_weights(tmp_path):
    state = np.random.default_rng(0).random((20, 2), "f4")
    demos = buffer_of({ACTION: np.full((20, 1), action, "f4"), STATE: state} for action in (-0.5, 0.5))
    run = lr.train("bc", None, demos.view(weights=[1, 9]), offline_steps=150, output_dir=tmp_path / "run")
    assert run.agent.policy(demos[:20].select("observation"))["action"].mean() > 0.25
