"""The table of episodes: its facts, its flags on planted faults, and what is kept of it."""

import os
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.replay.quality import kept, stored
from lerobot_rl.spec.episode import ACTION, STATE
from lerobot_rl.testing import spoiling
from lerobot_rl.testing.episodes import make_episode
from lerobot_rl.testing.spoiling import FAULTS, buffer_of, episode_of, reaches, spoiled

CAMERA = ("observation", "top")
CHOSEN = [5, 13, 22, 29]


def flagged(replay, **options):
    return {number: flags for number, flags in replay.table(**options)["flags"].items() if flags}


def test_the_facts_follow_edits_and_views():
    replay = lr.ExperienceReplay(None, 100)
    assert replay.table().empty and "flags" in replay.table()
    for tag, length in enumerate([4, 6, 5]):
        replay.extend(make_episode(tag, length, success=tag == 1, takeover=[0, 3]), task="lift" if tag else None)
    replay.edit(2, keep=range(1, 3))
    replay.edit(0, drop=True)
    facts = ["steps", "return", "outcome", "task", "interventions", "dropped", "edited"]
    assert replay.table(dropped=True)[facts].values.tolist() == [
        [4, 0.75, "failure", None, 2, True, True],
        [6, 7.875, "success", "lift", 2, False, False],
        [2, 4.375, "failure", "lift", 0, False, True],
    ]
    assert replay.table().index.tolist() == [1, 2] and replay.view("success").table().index.tolist() == [1]
    replay.derive(("next", "reward"), lambda steps: torch.ones(len(steps), 1), producer="ones")
    assert replay.table()["return"].tolist() == [6, 2]


def test_flags_are_lists_that_can_be_saved_but_not_changed_for_other_rows(tmp_path):
    table = buffer_of(2 * reaches(3)).table()
    table.to_parquet(tmp_path / "table.parquet")
    for copy in pickle.loads(pickle.dumps(table)), pd.read_parquet(tmp_path / "table.parquet"):
        assert list(map(list, copy["flags"])) == [[]] * 3 + [["duplicate"]] * 3
    with pytest.raises(TypeError, match="cannot be changed"):
        table["flags"][0].append("mine")


def test_without_rewards_there_is_no_return_and_no_failure():
    table = buffer_of(reaches(3)).table()
    assert table["return"].isna().all() and set(table["outcome"]) == {"unjudged"}


@pytest.mark.parametrize("is_velocity", [False, True])
@pytest.mark.parametrize("flag", FAULTS)
def test_each_way_to_plant_a_fault_is_flagged_and_little_else(flag, is_velocity):
    named = []
    for way, fault in FAULTS[flag].items():
        episodes = reaches(40, is_velocity=is_velocity, camera="camera" in way)
        replay = buffer_of(spoiled(episodes, CHOSEN, fault, is_velocity=is_velocity))
        found = flagged(replay)
        assert set(CHOSEN) <= found.keys() and len(found) <= len(CHOSEN) + 1, way
        named += [f"{flag}: " in replay.table()["why"][number] for number in CHOSEN]
    assert np.mean(named) > 0.7  # a wild action, say, is jerky before it is an outlier


def test_a_third_of_faulty_episodes_does_not_become_the_norm():
    chosen = list(range(1, 60, 3))
    for flag, fault in ("jerky", spoiling.noisy(0.1)), ("idle", spoiling.idle(0.5, 0.3)), ("long", spoiling.slowed(3)):
        found = flagged(buffer_of(spoiled(reaches(60), chosen, fault, is_velocity=False)))
        assert [number for number, flags in found.items() if flag in flags] == chosen


def test_units_and_constant_entries_change_nothing():
    episodes = list(spoiled(reaches(40), CHOSEN, spoiling.noisy(0.2), is_velocity=False))
    units = np.float32([1000, 0.001, 57.3, 100])
    converted = [
        {ACTION: rows[ACTION] * units + units, STATE: np.pad(rows[STATE] * units, [(0, 0), (0, 2)], constant_values=7)}
        for rows in episodes
    ]
    ours, theirs = buffer_of(episodes).table(), buffer_of(converted).table()
    assert ours["flags"].tolist() == theirs["flags"].tolist() and np.allclose(ours["jerk"], theirs["jerk"], rtol=0.02)


def test_a_gripper_that_grasps_again_is_not_jerky():
    episodes = reaches(30)
    for key in ACTION, STATE:
        episodes[7][key][:, -1] = np.arange(len(episodes[7][key])) // 8 % 2
    assert "jerky" not in buffer_of(episodes).table()["flags"][7]


def test_a_joint_that_few_episodes_use_is_no_fault():
    episodes = reaches(30)
    for number, rows in enumerate(episodes):
        for key in ACTION, STATE:
            rows[key][:, 2] *= number % 10 == 3
    assert not flagged(buffer_of(episodes)).keys() & {3, 13, 23}


def test_episodes_are_compared_within_their_task():
    short, long = reaches(20), reaches(13, length=240, seed=1)
    replay = lr.ExperienceReplay(None, 10_000)
    for task, episodes in ("near", [*short, long[0]]), ("far", long[1:10]), ("rare", long[10:]):
        for rows in episodes:
            replay.extend(episode_of(rows), task=task)
    assert flagged(replay).keys() == {20} and "long" in flagged(replay)[20]
    replay.edit(20, task="far")
    assert flagged(replay) == {}


@pytest.mark.parametrize("count", [1, 2, 3, 4, 6])
def test_a_few_sound_episodes_have_no_flags(count):
    assert all(flagged(buffer_of(reaches(count, seed=seed, camera=True))) == {} for seed in range(4))


@pytest.mark.parametrize("length", [1, 2, 3, 7])
def test_very_short_episodes_of_one_length_with_discrete_actions(length):
    random = np.random.default_rng(0)
    episodes = [{ACTION: random.integers(3, size=length), STATE: random.random((length, 5), "f4")} for _ in range(30)]
    table = buffer_of([*episodes, episodes[4]]).table()
    assert table["flags"][30] == ["duplicate"] and table["flags"].map(bool).sum() <= 3
    assert np.isfinite(table[["idle", "jerk", "frozen", "black", "reach", "mismatch"]]).all(axis=None)


def test_with_cameras_alone_a_steady_velocity_is_no_pause():
    episodes = [{key: rows[key] for key in (ACTION, CAMERA)} for rows in reaches(20, is_velocity=True, camera=True)]
    episodes[3][ACTION][10:40] = episodes[3][ACTION][10]
    episodes[6] = spoiling.idle(0.5, 0.4)(
        episodes[6], spoiling.Setting(np.random.default_rng(0), {ACTION: 0}, True, {})
    )
    assert [number for number, flags in flagged(buffer_of(episodes)).items() if "idle" in flags] == [6]


@pytest.mark.parametrize("storage", ["jpeg", "video"])
def test_encoded_cameras_that_freeze_or_go_black(tmp_path, storage):
    episodes = reaches(8, length=30, camera=True)
    for rows in episodes:
        rows[CAMERA] = rows[CAMERA].repeat(4, 2).repeat(9, 3)
    episodes[2][CAMERA][8:24] = episodes[2][CAMERA][8]
    episodes[5][CAMERA][20:] = 0
    with lr.ExperienceReplay(tmp_path / "demos", 1000, frames="jpeg" if storage == "jpeg" else None) as replay:
        for rows in episodes:
            replay.extend(episode_of(rows))
    if storage == "video":
        lr.convert(replay.root, tmp_path / "video", format="lerobot", fps=10)
        replay = lr.load_dataset(tmp_path / "video")
    assert replay.store.encoded_keys == [CAMERA] and flagged(replay, frames=False) == {}
    assert flagged(replay) == flagged(replay, frames=False) == {2: ["frozen"], 5: ["black"]}
    replay.edit(5, keep=slice(0, 20))
    assert "black" not in replay.table()["flags"][5]


def test_a_camera_that_is_always_black_flags_nothing():
    episodes = [rows | {("observation", "spare"): 0 * rows[CAMERA]} for rows in reaches(8, camera=True)]
    assert flagged(buffer_of(episodes)) == {}


def test_of_equal_episodes_one_is_always_left():
    first, second, *others = reaches(12, camera=True)
    replay = buffer_of([first, second, first, *others, first, second | {CAMERA: 255 - second[CAMERA]}])
    assert flagged(replay) == {2: ["duplicate"], 13: ["duplicate"]}
    replay.edit(0, drop=True)
    assert flagged(replay) == {13: ["duplicate"]} and replay.table()["why"][13].endswith("repeats episode 2")


def test_duplicates_are_found_among_too_many_episodes_to_pair(monkeypatch):
    monkeypatch.setattr("lerobot_rl.replay.quality.duplicates._ALL_PAIRS", 10)
    monkeypatch.setattr("lerobot_rl.replay.quality.duplicates._NEIGHBOURS", 4)
    found = flagged(buffer_of(spoiled(reaches(60), CHOSEN, spoiling.copied(0.005), is_velocity=False)))
    assert [number for number, flags in found.items() if "duplicate" in flags] == CHOSEN


def test_a_wild_value_is_an_outlier_and_hides_no_other_fault():
    episodes = list(spoiled(reaches(30), [5], spoiling.noisy(0.2), is_velocity=False))
    episodes[9][STATE][11, 0] = 3e38
    found = flagged(buffer_of(episodes))
    assert found.keys() == {5, 9} and "outlier" in found[9]


def test_dropping_the_flagged_flags_no_others():
    replay = buffer_of(spoiled(reaches(30), range(1, 30, 3), spoiling.noisy(0.3), is_velocity=False))
    before = flagged(replay)
    assert replay.edit("flagged", drop=True) == list(before)
    assert flagged(replay) == {} and flagged(replay, dropped=True) == before


@pytest.fixture
def measured(monkeypatch):
    """Counts the episodes that are measured, and those whose frames are looked at."""
    counts = {"measure": 0, "look_at": 0}
    measure, look_at = stored.measure, stored.look_at

    def count(name, by):
        counts[name] += by

    monkeypatch.setattr(stored, "measure", lambda *given: count("measure", len(given[2].lengths)) or measure(*given))
    monkeypatch.setattr(stored, "look_at", lambda *given: count("look_at", 1) or look_at(*given))
    return counts


def test_it_is_kept_and_only_new_or_trimmed_episodes_are_measured(tmp_path, measured):
    *episodes, last = reaches(65, length=20, camera=True)
    replay = buffer_of(episodes, tmp_path)
    table = replay.table()
    pd.testing.assert_frame_equal(lr.ExperienceReplay(tmp_path, read_only=True).table(), table)
    assert measured == {"measure": 64, "look_at": 64}
    replay.extend(episode_of(last))
    replay.edit(3, keep=slice(2, None))
    replay.edit(4, drop=True)
    assert lr.ExperienceReplay(tmp_path, read_only=True).table()["steps"][3] == table["steps"][3] - 2
    assert measured == {"measure": 66, "look_at": 65}


def test_a_table_that_grew_with_a_ring_equals_one_made_at_once(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    replay = lr.ExperienceReplay(tmp_path, 900)
    episodes = spoiled(
        reaches(90, length=20, camera=True), range(3, 90, 7), spoiling.held(None, 0.6), is_velocity=False
    )
    for rows in episodes:
        replay.extend(episode_of(rows))
        if random.random() < 0.2:
            replay.edit(-1, **[{"keep": slice(3, -2)}, {"drop": True}, {"success": True}][random.integers(3)])
        if random.random() < 0.25:
            grown = replay.table(dropped=True)
            with monkeypatch.context() as patch:
                patch.setattr(kept, "load", lambda *given: {})
                patch.setattr(kept, "save", lambda *given: None)
                pd.testing.assert_frame_equal(grown, lr.ExperienceReplay(tmp_path).table(dropped=True), atol=1e-4)
    assert grown.index[0] > 30 and ["frozen"] in grown["flags"].tolist()


def test_damaged_outdated_or_foreign_files_are_computed_anew(tmp_path, monkeypatch, measured):
    table = buffer_of(reaches(5), tmp_path / "ours").table()
    buffer_of(reaches(5, seed=1), tmp_path / "theirs").table()
    files = list((tmp_path / "ours" / "derived").iterdir())
    changes = [
        lambda file: file.write_bytes(file.read_bytes()[:-40]),
        lambda file: file.write_bytes(file.read_bytes().replace(b"\0\0\0\0\0\0\0\0", b"\0\0\0\1\0\0\0\0")),
        lambda file: file.write_bytes((tmp_path / "theirs" / "derived" / file.name).read_bytes()),
        lambda file: monkeypatch.setattr(kept, "VERSION", 0),
    ]
    for done, change in enumerate(changes):
        list(map(change, files))
        pd.testing.assert_frame_equal(lr.ExperienceReplay(tmp_path / "ours", read_only=True).table(), table)
        assert measured["measure"] == 15 + 5 * done


def test_a_read_only_folder_keeps_its_table_in_the_cache(tmp_path, monkeypatch, measured):
    buffer_of(reaches(5), tmp_path).close()
    access = os.access
    monkeypatch.setattr(os, "access", lambda *asked, **how: asked != (tmp_path, os.W_OK) and access(*asked, **how))
    tables = [lr.ExperienceReplay(tmp_path, read_only=True).table() for _ in range(2)]
    assert tables[0].equals(tables[1]) and measured["measure"] == 5 and not (tmp_path / "derived").exists()


def test_threads_get_tables_while_a_ring_is_written():
    episodes = list(map(episode_of, reaches(60, length=20, camera=True)))
    replay = lr.ExperienceReplay(None, 200)
    writing = threading.Thread(target=lambda: list(map(replay.extend, episodes * 3)))
    failures = []

    def read():
        try:
            while writing.is_alive():
                assert replay.table()["steps"].sum() <= 200
        except Exception as error:
            failures.append(error)

    threads = [writing, threading.Thread(target=read), threading.Thread(target=read)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures and replay.table()["steps"].sum() == 200


def test_a_joint_that_glides_to_rest_is_not_frozen_but_one_that_stops_dead_is():
    episodes = spoiling.reaches(20)
    for number, fading in (3, 0.3), (7, 0.0):
        joint = episodes[number][STATE][:, 1]
        joint[15:] = joint[15] + 0.02 * (1 - fading ** np.arange(len(joint) - 15)) * bool(fading)
    flags = spoiling.buffer_of(episodes).table()["flags"]
    assert [number for number, own in flags.items() if "frozen" in own] == [7]


def test_among_few_episodes_of_many_entries_one_skewed_entry_is_no_outlier():
    random = np.random.default_rng(0)
    episodes = reaches(20)
    for rows in episodes:
        swings = np.sin(np.linspace(0, 2 * np.pi, len(rows[STATE])))[:, None] * random.lognormal(0, 0.5, 100)
        rows[STATE] = np.hstack([rows[STATE], swings], dtype=np.float32)
    episodes[4][STATE] *= 57.3
    episodes[9][STATE][:, -1] *= 8 / episodes[9][STATE][:, -1].max()
    assert [number for number, flags in flagged(buffer_of(episodes)).items() if "outlier" in flags] == [4]
