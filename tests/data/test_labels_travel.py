"""Where a dataset's labels are kept, and that they stay with the right episodes whatever happens to its files."""

import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.data.locate import BUNDLED
from lerobot_rl.testing.crashes import processes
from tests.data.labelled import episode, logs_in, save, save_each, set_writable, tags
from tests.lerobot_datasets import write_v3
from tests.store.disks import Faults

pytestmark = pytest.mark.usefixtures("no_syncs")

LOG = "demos.pkl.lerobot_rl.labels"


@pytest.fixture
def source(tmp_path):
    path = save(tmp_path / "data/demos.pkl", range(4))
    lr.load_dataset(path).edit(1, drop=True)
    return path


@pytest.fixture
def another_machine(tmp_path, monkeypatch):
    def go():
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "other_data"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other_cache"))

    return go


def as_buffer(path, episodes):
    lr.convert(save(path.with_suffix(".pkl"), episodes), path)
    return path


def a_tick_later():
    """A file's times are coarser than the clock."""
    time.sleep(0.03)


@pytest.mark.parametrize("kind", ["file", "files", "episode folders", "lerobot"])
def test_one_file_of_ours_carries_the_edits_to_another_machine(tmp_path, another_machine, kind):
    folder = tmp_path / "data"
    if kind == "lerobot":
        write_v3(folder, [4, 5, 6])
    elif kind == "episode folders":
        for tag in range(3):
            save(folder / f"episode_{tag}/steps.pkl", [tag])
    elif kind == "file":
        save(folder / "demos.pkl", range(3))
    else:
        save_each(folder, range(3))
    before = {path: (path.read_bytes(), path.stat().st_ctime_ns) for path in folder.rglob("*") if path.is_file()}
    dataset = lr.load_dataset(folder)
    dataset.edit([0, 2], drop=True)

    expected = {"file": LOG, "lerobot": "meta/lerobot_rl.labels"}.get(kind, "lerobot_rl.labels")
    assert {path for path in folder.rglob("*") if path.is_file()} - before.keys() == {folder / expected}
    assert before == {path: (path.read_bytes(), path.stat().st_ctime_ns) for path in before}
    lr.load_dataset(folder)
    assert dataset.store.is_in_place()  # the cache was not made again
    another_machine()
    copy = lr.load_dataset(shutil.copytree(folder, tmp_path / "copy"))
    assert list(copy.episode_numbers()) == [1]
    assert "lerobot_rl.labels" not in str(copy.metadata["import"])
    assert copy.undo() == [0, 2] and dataset.num_episodes == 1


def test_a_folder_a_glob_a_list_and_one_file_agree(tmp_path):
    folder = save_each(tmp_path / "demos", range(4))
    files = sorted(folder.glob("*.pkl"))
    lr.load_dataset(folder).edit(0, drop=True)
    lr.load_dataset(files[1]).edit(0, drop=True)
    lr.load_dataset(files[::-1]).edit(0, task="stack")
    for source in (folder, f"{folder}/*", files, sorted(folder.iterdir())):
        dataset = lr.load_dataset(source)
        assert (tags(dataset), dataset.labels(3).task, dataset.store.notices()) == ([2, 3], "stack", [])
    assert lr.load_dataset(files[2]).store.notices() == []
    assert lr.load_dataset(files[0]).undo() == [0]
    assert tags(folder) == [0, 2, 3]


@pytest.mark.parametrize("way", ["renamed", "moved", "copied and deleted", "renamed elsewhere", "renamed and grown"])
def test_a_file_that_leaves_its_log_behind_gets_it_back(source, tmp_path, another_machine, way):
    target = source.with_name("best.pkl") if "renamed" in way else tmp_path / "best.pkl"
    if way == "copied and deleted":
        shutil.copy(source, target)
        source.unlink()
    else:
        source.rename(target)
    if way == "renamed elsewhere":
        another_machine()
    if way == "renamed and grown":
        save(target, [0, 1, 2, 3, 4])
    assert tags(target)[:3] == [0, 2, 3]
    assert Path(f"{target}.lerobot_rl.labels").exists()


def test_a_file_that_is_renamed_and_back_has_its_latest_edits(source):
    lr.load_dataset(other := source.rename(source.with_name("other.pkl"))).edit(2, drop=True)
    assert tags(other.rename(source)) == [0, 3]
    assert logs_in(source.parent) == [LOG]


def test_a_new_file_under_the_old_name_does_not_take_the_edits(source, caplog):
    old = source.rename(source.with_name("old.pkl"))
    assert tags(save(source, range(10, 14))) == [10, 11, 12, 13]
    assert "1 edits that match no episode" in caplog.text
    assert "match no episode" in lr.load_dataset(source).store.notices()[0]
    assert tags(old) == [0, 2, 3]


def test_files_that_leave_their_folders_log_behind_get_their_edits(tmp_path):
    folder = save_each(tmp_path / "demos", range(4))
    lr.load_dataset(folder).edit([1, 3], drop=True)
    (tmp_path / "new").mkdir()
    for number in range(3):
        (folder / f"episode_{number}.pkl").rename(tmp_path / f"new/episode_{number}.pkl")
    moved = lr.load_dataset(tmp_path / "new")
    assert (tags(moved), moved.store.notices()) == ([0, 2], [])


def test_labels_that_cannot_follow_a_file_are_announced(source, tmp_path, caplog):
    a_tick_later()
    assert tags(shutil.copy(source, tmp_path / "copy.pkl")) == [0, 1, 2, 3]
    assert f"copy {source.with_name(LOG)} to" in caplog.text
    moved = source.rename(tmp_path / "moved.pkl")
    shutil.rmtree(source.parent)
    assert tags(moved) == [0, 1, 2, 3]
    assert f"had some in {source.with_name(LOG)}" in caplog.text


def test_a_copy_from_before_an_edit_stays_without_it_when_the_original_is_deleted(tmp_path):
    original = save_each(tmp_path / "demos", range(3))
    copy = shutil.copytree(original, tmp_path / "copy")
    a_tick_later()
    lr.load_dataset(original).edit(1, drop=True)
    (original / "episode_1.pkl").unlink()
    assert tags(copy) == [0, 1, 2]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_the_same_dataset(source, tmp_path, link):
    link(source, tmp_path / "link.pkl")
    lr.load_dataset(tmp_path / "link.pkl").edit(2, drop=True)
    assert tags(source) == tags(tmp_path / "link.pkl") == [0, 3]


def test_a_link_to_a_folder_may_follow_it(source, tmp_path):
    (link := tmp_path / "current").symlink_to(source.parent)
    assert tags(link) == [0, 2, 3]
    link.unlink()
    link.symlink_to(source.parent.rename(tmp_path / "archive"))
    assert tags(link) == [0, 2, 3]


@pytest.mark.parametrize("write", [save, save_each])
def test_equal_episodes_are_two(tmp_path, write):
    path = write(tmp_path / "demos.pkl" if write is save else tmp_path / "demos", [7, 5, 5, 5])
    lr.load_dataset(path, episodes=[2, 3]).edit(0, task="second")
    lr.load_dataset(path).edit(3, task="third")

    def tasks(**options):
        return [each["task"] for each in lr.load_dataset(path, **options).episodes()]

    assert tasks() == ["lift", "lift", "second", "third"]
    assert (tasks(episodes=[1]), tasks(drop=[2])) == (["lift"], ["lift", "lift", "third"])
    write(path, [7, 5, 5, 5, 8])
    assert tasks() == ["lift", "lift", "second", "third", "lift"]


@pytest.mark.parametrize("difference", ["task", "rewards", "image"])
def test_an_edit_does_not_pass_to_an_episode_with_the_same_states(tmp_path, difference):
    def variant(level):
        values = {
            "task": f"task {level}",
            "rewards": np.eye(6)[-1] * level,
            "image": np.full((6, 8, 8, 3), level, "u1"),
        }
        steps = episode(1)
        (steps["observations"] if difference == "image" else steps)[difference] = values[difference]
        return steps

    path = tmp_path / "demos.pkl"
    lr.load_dataset(save(path, [variant(1), variant(2)])).edit(0, drop=True)
    assert list(lr.load_dataset(save(path, [variant(2), variant(1)]), ends="terminated").episode_numbers()) == [0]
    assert list(lr.load_dataset(save(path, [variant(2)])).episode_numbers()) == [0]


def test_an_edit_holds_when_the_files_tasks_are_corrected(source):
    assert tags(save(source, [episode(tag, "Lift it") for tag in range(4)])) == [0, 2, 3]


def test_an_edit_holds_under_keys_that_give_other_states_and_actions(source):
    keys = {"actions": None, "observations.force": "action"}
    assert tags(source, keys=keys) == [0, 2, 3]


def test_a_read_only_source_has_its_labels_in_the_users_folder(source, tmp_path):
    set_writable(source.parent, False)
    before = source.with_name(LOG).read_bytes()
    lr.load_dataset(source).edit(2, drop=True)
    assert source.with_name(LOG).read_bytes() == before
    assert len(logs_in(Path(os.environ["XDG_DATA_HOME"]))) == 1
    mounted = shutil.copytree(source.parent, tmp_path / "mounted")
    assert tags(source) == tags(mounted) == [0, 3]
    set_writable(mounted, True)
    assert lr.load_dataset(mounted).undo() == [2]
    assert (tags(mounted), tags(source)) == ([0, 2, 3], [0, 3])
    set_writable(source.parent, True)
    save(source, [5, 3, 2, 1])
    set_writable(source.parent, False)
    assert tags(source) == [5, 3]


def test_a_read_only_buffer_has_its_edits_in_the_users_folder(tmp_path, another_machine):
    buffer = as_buffer(tmp_path / "buffer", range(4))
    lr.load_dataset(buffer).edit(0, drop=True)
    set_writable(buffer, False)
    before = (buffer / "labels.log").read_bytes()
    learner, editor = lr.load_dataset(buffer), lr.load_dataset(buffer)
    assert (editor.undo(), editor.edit([1, 2], drop=True), editor.undo(), editor.redo()) == ([0], *[[1, 2]] * 3)
    assert (buffer / "labels.log").read_bytes() == before
    assert tags(learner) == tags(buffer) == tags(buffer, ends="terminated") == [0, 3]
    for name in ("backup", "out.pkl"):
        lr.convert(buffer, tmp_path / name)
        assert tags(tmp_path / name) == [0, 3]
    set_writable(buffer, True)
    assert tags(buffer) == [0, 3]
    another_machine()
    assert lr.load_dataset(buffer).undo() == [1, 2]


def test_the_hubs_cache_is_not_written_and_a_new_revision_keeps_the_edits(tmp_path):
    snapshots = tmp_path / "hub/datasets--me--demos/snapshots"
    lr.load_dataset(save_each(snapshots / ("a" * 40), range(3))).edit(1, drop=True)
    assert tags(save_each(snapshots / ("b" * 40), [4, 0, 1, 2])) == [4, 0, 2]
    assert logs_in(snapshots) == []


def test_bundled_data_and_objects_are_labelled_by_content(tmp_path, monkeypatch):
    monkeypatch.setitem(BUNDLED, "so101_lift", save(tmp_path / "package/so101_lift.pkl", range(3)))
    lr.load_dataset("so101_lift").edit(0, drop=True)
    lr.load_dataset([episode(tag) for tag in range(3)]).edit(1, drop=True)
    assert logs_in(tmp_path / "package") == logs_in(Path(os.environ["XDG_CACHE_HOME"])) == []
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    assert (tags("so101_lift"), tags([episode(tag) for tag in range(3)])) == ([1, 2], [0, 2])


def test_an_object_that_gains_and_loses_episodes_keeps_its_edits():
    lr.load_dataset([episode(tag) for tag in range(4)]).edit([0, 1, 2], drop=True)
    assert tags([episode(tag) for tag in (5, 2, 3)]) == [5, 3]
    assert lr.load_dataset([episode(tag) for tag in (7, 8)]).store.notices() == []


def test_a_folder_that_is_rewritten_gets_the_edits_of_the_one_that_was_set_aside(tmp_path, caplog):
    folder = tmp_path / "demos"
    write_v3(folder, [4, 5, 6])
    lr.load_dataset(folder).edit(1, drop=True)
    folder.rename(tmp_path / "demos_old")
    write_v3(folder, [4, 5])
    assert list(lr.load_dataset(folder).episode_numbers()) == [0]
    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "demos_old")
    write_v3(folder, [4, 5])
    assert lr.load_dataset(folder).num_episodes == 2 and "had some in" in caplog.text


def test_an_edit_through_a_merge_goes_to_each_source_which_undoes_only_its_own(source, tmp_path):
    buffer = as_buffer(tmp_path / "buffer", [10, 11])
    lr.load_dataset(buffer).edit(0, drop=True)
    merged = lr.load_dataset([source, buffer])
    assert tags(merged) == [0, 2, 3, 11]
    merged.edit([0, 5], keep=range(1, 3), success=True)
    lr.load_dataset([source, buffer])
    assert merged.store.is_in_place()
    assert [entry.episodes for entry in merged.history()] == [(1,), (4,), (0, 5)]
    assert lr.ExperienceReplay(buffer).labels(1)[1:5] == lr.load_dataset(source).labels(0)[1:5]
    assert lr.load_dataset(source).undo() == [0]
    assert merged.labels(0).keep is None and merged.labels(5).keep == range(1, 3)
    assert (merged.undo(), merged.undo(), tags(buffer), tags(source)) == ([5], [4], [10, 11], [0, 2, 3])


def test_an_edit_reaches_the_same_steps_of_a_partly_evicted_episode(tmp_path):
    ring = lr.ExperienceReplay(tmp_path / "ring", 8)
    for each in lr.load_dataset(save(tmp_path / "demos.pkl", range(3))).episodes():
        ring.extend(each)
    imported = lr.load_dataset(ring.root, ends="truncated")
    imported.edit(0, keep=range(1, 2))
    assert ring.labels(1).keep == range(3, 4)
    assert [each.episodes()[0]["observation", "state"].tolist() for each in (ring, imported)] == [[[1, 3]]] * 2


def drop_each(path, numbers, root):
    dataset = lr.load_dataset(path, root)
    for number in numbers:
        dataset.edit(number, drop=True)


def test_processes_with_their_own_caches_edit_at_once(tmp_path):
    path = save(tmp_path / "demos.pkl", range(41))
    learner = lr.load_dataset(path)
    editors = [processes.Process(target=drop_each, args=(path, range(n, 40, 2), tmp_path / str(n))) for n in (0, 1)]
    for editor in editors:
        editor.start()
    for editor in editors:
        editor.join()
    assert set(learner.sample(20)["episode"].tolist()) == {40}
    assert len(learner.history()) == 40
    assert tags(pickle.loads(pickle.dumps(learner))) == [40]


def test_an_open_dataset_keeps_its_edits_when_its_folder_is_moved_away(source, tmp_path):
    dataset = lr.load_dataset(source)
    source.parent.rename(tmp_path / "moved")
    assert tags(dataset) == [0, 2, 3]
    with pytest.raises(lr.LeRobotRLError, match="deleted or moved"):
        dataset.edit(0, drop=True)


def test_an_open_dataset_follows_a_log_that_is_restored_from_a_copy(source):
    dataset, earlier = lr.load_dataset(source), source.with_name(LOG).read_bytes()
    dataset.edit(2, drop=True)
    source.with_name(LOG).write_bytes(earlier)
    lr.load_dataset(source).edit(3, drop=True)
    assert tags(dataset) == [0, 2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda log: b"",
        lambda log: log[:-9],
        lambda log: b"".join(log.splitlines(keepends=True)[:-1]),
        lambda log: b"".join(log.splitlines(keepends=True)[1:]),
        lambda log: log.replace(b'"dropped":true', b'"dropped":null'),
        lambda log: bytes(len(log)),
    ],
)
def test_a_damaged_log_is_refused_and_left_as_it_is(source, tmp_path, damage):
    log = source.with_name(LOG)
    log.write_bytes(damaged := damage(log.read_bytes()))
    for use in (lr.load_dataset, lambda path: lr.convert(path, tmp_path / "out")):
        with pytest.raises(lr.LeRobotRLError, match=f"labels in {log} are damaged"):
            use(source)
    assert log.read_bytes() == damaged


def test_a_damaged_log_of_a_deleted_file_does_not_keep_out_its_neighbours(source, caplog):
    source.unlink()
    source.with_name(LOG).write_bytes(b"")
    assert tags(save(source.with_name("other.pkl"), [8])) == [8]
    assert "may be another dataset's" in caplog.text


def test_what_a_killed_edit_left_is_not_taken(source):
    with source.with_name(LOG).open("ab") as log:
        log.write(b"0123456789abcdef edits {")
    lr.load_dataset(source).edit(2, drop=True)
    assert tags(source) == [0, 3]


@pytest.mark.parametrize("nth", range(8))
def test_an_edit_that_meets_a_full_disk_applies_to_no_source_ever(source, tmp_path, monkeypatch, nth):
    other = save(tmp_path / "other.pkl", [8, 9])
    merged = lr.load_dataset([source, other])
    merged.edit(5, task="stack")
    with monkeypatch.context() as patch:
        Faults(patch, nth)
        with pytest.raises(lr.LeRobotRLError, match="Cannot write"):
            merged.edit([0, 4], drop=True)
    merged.edit([2, 5], task="later")
    assert tags(merged) == tags(source) + tags(other) == [0, 2, 3, 8, 9]
