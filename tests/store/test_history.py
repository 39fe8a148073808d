"""Undo and redo, a success at a step, what an edit reports, and each episode's outcome."""

import datetime

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.testing.episodes import make_episode
from tests.store.naive_labels import PAID, sparse_episode

pytestmark = pytest.mark.usefixtures("no_syncs")


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "replay", 100)
    for tag in range(3):
        replay.extend(sparse_episode(tag, 5, success=tag == 0))
    return replay


def listed(replay):
    return [(entry.episodes, entry.description, entry.in_force) for entry in replay.history()]


def test_edits_are_undone_and_redone_in_order_by_any_process(replay):
    replay.edit([0, 1], drop=True)
    replay.edit(2, task="lift", keep=range(2))
    assert abs(replay.history()[0].time - datetime.datetime.now(datetime.UTC)).total_seconds() < 600
    assert (replay.undo(), replay.undo(), len(replay)) == ([2], [0, 1], 15)
    other = lr.load_dataset(replay.root)
    assert (other.redo(), len(replay)) == ([0, 1], 5)
    assert listed(replay) == [((0, 1), "dropped", True), ((2,), 'trimmed, task "lift"', False)]
    other.edit(1, drop=False)
    assert listed(replay) == [((0, 1), "dropped", True), ((1,), "restored", True)]
    with pytest.raises(lr.LeRobotRLError, match="no edit to redo"):
        replay.redo()


def test_a_success_at_a_step_ends_the_episode_there(replay):
    replay.edit(1, keep=range(1, 3))
    replay.edit(1, success_at=3)
    episode = replay.episodes()[1]
    assert episode["frame_id"].tolist() == [1, 2, 3]
    assert episode["next", "reward"][:, 0].tolist() == [0, 0, PAID]
    for flag in ("success", "terminated", "done"):
        assert episode["next", flag][:, 0].tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"success_at": 5}, "steps 0 to 4, so it cannot succeed at step 5"),
        ({"success_at": 1, "keep": range(2, 4)}, "steps 2 to 4"),
        ({"success_at": -1}, "whole number from 0"),
        ({"success_at": 2, "success": False}, "cannot go with success=False"),
    ],
)
def test_a_success_at_an_impossible_step_is_refused(replay, changes, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        replay.edit(1, **changes)


def test_a_one_step_episode_is_paid_on_the_scale_of_the_others(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 100)
    for tag, (length, success) in enumerate([(4, True), (4, False), (1, False), (1, True)]):
        episode = sparse_episode(tag, length, success=success)
        episode["next", "reward"] = episode["next", "success"].float() - 1
        replay.extend(episode)
    replay.edit(2, success=True)
    replay.edit(3, success=False)
    assert replay["next", "reward"][-2:, 0].tolist() == [0, -1]


def test_a_trim_that_removes_a_success_says_so_and_leaves_it_unjudged(replay, tmp_path):
    changed = replay.edit([0, 1], keep=range(3))
    assert (changed, changed.lost_success) == ([0, 1], [0])
    assert changed.notices({0: 7})[0].startswith("Episodes 7 no longer have their successful steps")
    assert replay.table()["outcome"].tolist() == ["unjudged", "failure", "failure"]
    lr.convert(replay.root, tmp_path / "built_in", ends="truncated")
    assert lr.load_dataset(tmp_path / "built_in").labels(0).per_episode["judgement"] == "unjudged"


@pytest.mark.parametrize("has_rewards", [False, True])
def test_to_mark_one_episode_leaves_the_others_unjudged(tmp_path, has_rewards):
    with lr.ExperienceReplay(tmp_path, 100) as replay:
        for tag in range(3):
            episode = make_episode(tag, 4).set(("next", "reward"), torch.zeros(4, 1))
            replay.extend(episode if has_rewards else episode.exclude(("next", "reward")))
        replay.edit(0, success=True)
        replay.edit(1, success=False)
    assert lr.load_dataset(tmp_path).table()["outcome"].tolist() == ["success", "failure", "unjudged"]
