import json
import shutil

import pytest

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same, make_episode
from tests.paths import FIXTURES


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "buffer_v1", tmp_path / "buffer")


def version(folder):
    return json.loads((folder / "buffer.json").read_text())["version"]


def test_reading_leaves_version_1_as_it_is(folder):
    assert len(lr.load_dataset(folder).sample(4)) == 4
    assert version(folder) == 1


@pytest.mark.parametrize("change", [lambda r: r.extend(make_episode(3, 1)), lambda r: r.edit(-1, task="Lift")])
def test_the_first_change_upgrades_version_1(folder, change):
    before = lr.load_dataset(folder).episodes()[-1]
    with lr.ExperienceReplay(folder) as replay:
        change(replay)
    upgraded = lr.load_dataset(folder)
    assert version(folder) == 2
    assert upgraded.verify() == []
    assert_same(upgraded.episodes()[upgraded.episode_numbers().index(2)].select(*before.keys(True, True)), before)


@pytest.mark.parametrize("how", ["reopen", "repair"])
def test_an_old_journal_is_kept_though_a_commit_had_renamed_its_frames(tmp_path, how):
    expected = lr.ExperienceReplay(shutil.copytree(FIXTURES / "buffer_v2", tmp_path / "expected"))
    number = expected.episodes_written
    expected.writer.committer()
    folder = shutil.copytree(FIXTURES / "buffer_v2", tmp_path / "cut short")
    next(folder.glob("unfinished/*.frames")).rename(folder / f"frames/{number}.bin")
    if how == "repair":
        lr.repair(folder, tmp_path / "repaired")
        folder = tmp_path / "repaired"
    replay = lr.ExperienceReplay(folder, expected.capacity)
    assert expected.episodes_written == number + 1
    assert_same(replay.episodes()[-1], expected.episodes()[-1].exclude("episode"))
    assert replay.verify() == []
    assert not list(folder.glob("unfinished/*"))
