"""The edits that the first release kept in the user's folder, and the logs that datasets have today."""

import os
import shutil
from pathlib import Path

import pytest

import lerobot_rl as lr
from lerobot_rl.migrations import edits
from tests.data.labelled import logs_in, save, save_each, set_writable, tags
from tests.paths import FIXTURES

pytestmark = pytest.mark.usefixtures("no_syncs")


@pytest.fixture
def shared(tmp_path, monkeypatch):
    """The release's log, for the datasets below as if they were where it saw them."""
    real = edits.path_hash
    monkeypatch.setattr(edits, "path_hash", lambda path: real(path.replace(str(tmp_path), "/tmp/demos_v1")))
    save(tmp_path / "a.pkl", [0, 1, 2, 2])
    save_each(tmp_path / "folder", [10, 11, 12])
    return shutil.copytree(FIXTURES / "import_edits_merged_v1", Path(os.environ["XDG_DATA_HOME"], "lerobot_rl/edits"))


def test_edits_move_to_their_datasets_with_their_history(shared, tmp_path):
    before = (shared / "labels.log").read_bytes()
    assert tags(tmp_path / "a.pkl", episodes=[0]) == [0] and tags(tmp_path / "folder") == [10, 12]
    assert logs_in(tmp_path) == ["a.pkl.lerobot_rl.labels", "folder/lerobot_rl.labels"]
    assert (shared / "labels.log").read_bytes() == before
    shutil.rmtree(shared)
    dataset = lr.load_dataset(tmp_path / "a.pkl")
    assert list(dataset.episode_numbers()) == [0, 1, 2]
    assert dataset.labels(1)[:5] == ("stack", True, None, False, range(1, 4))
    assert [(entry.episodes, entry.time) for entry in dataset.history()] == [((3,), None), ((1,), None), ((0,), None)]
    assert (dataset.undo(), dataset.undo()) == ([0], [1])
    assert lr.load_dataset(tmp_path / "folder").labels(2).task == "both"


def test_an_old_edit_never_overrides_a_new_one(shared, tmp_path):
    lr.load_dataset(tmp_path / "a.pkl").edit(3, drop=False)
    shutil.rmtree(shared / "migrated")
    assert tags([tmp_path / "a.pkl", tmp_path / "folder"], ends="terminated") == [0, 1, 2, 2, 10, 12]


def test_an_export_or_a_read_only_dataset_has_the_old_edits(shared, tmp_path):
    lr.convert(tmp_path / "a.pkl", tmp_path / "exported")
    set_writable(tmp_path / "folder", False)
    assert (tags(tmp_path / "exported"), tags(tmp_path / "folder")) == ([0, 1, 2], [10, 12])


def test_the_old_log_is_recovered_without_its_head_and_refused_if_damaged(shared, tmp_path):
    (shared / "labels.head").unlink()
    assert tags(tmp_path / "folder") == [10, 12]
    (shared / "labels.log").write_bytes((shared / "labels.log").read_bytes().replace(b"stack", b"stock"))
    with pytest.raises(lr.LeRobotRLError, match="earlier release .* are damaged"):
        lr.load_dataset(tmp_path / "a.pkl")


def test_old_edits_that_match_nothing_are_announced(shared, tmp_path, caplog):
    assert tags(save(tmp_path / "a.pkl", [0, 2, 2])) == [0, 2]
    assert "1 edits that match no episode" in caplog.text


def test_a_cache_of_the_release_is_made_again(tmp_path):
    root = lr.load_dataset(path := save(tmp_path / "demos.pkl", range(3))).root
    (root / "source.link").unlink()
    shutil.copy(FIXTURES / "import_link_v1/import.link", root)
    assert tags(root) == [0, 1, 2]
    lr.load_dataset(path).edit(0, drop=True)
    assert logs_in(tmp_path) == ["demos.pkl.lerobot_rl.labels"]


@pytest.mark.parametrize("options", [{}, {"keys": {"observations.force": None}}])
@pytest.mark.parametrize("order", [None, [5, 2, 2, 1, 0]])
def test_a_log_of_version_1_finds_its_episodes(tmp_path, order, options):
    path = shutil.copytree(FIXTURES / "dataset_labels_v1", tmp_path / "data") / "demos.pkl"
    dataset = lr.load_dataset(save(path, order) if order else path, **options)
    assert dataset.labels(3 if order else 1)[:5] == ("stack", True, None, False, range(3))
    assert dataset.redo() == [4 if order else 0]
    if order and options:  # nothing is left that would tell the two equal episodes apart
        assert "1 edits that match no episode" in dataset.store.notices()[0]
    else:
        assert tags(dataset) == ([5, 2, 1] if order else [1, 2])
