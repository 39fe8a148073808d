"""What makes a cached import out of date, and what listing and pruning the cache do."""

import gc
import shutil

import numpy as np
import pytest
from PIL import Image

import lerobot_rl as lr
from lerobot_rl.data import cache_entries
from lerobot_rl.testing.crashes import processes
from lerobot_rl.testing.episodes import make_episode
from tests.layouts import flat, save


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "imports"


def states(cache):
    return {entry.sources[0].name: entry.state for entry in lr.list_cache(cache) if entry.sources}


def imported(folder, cache, *names):
    """Their cached folders, which nothing has open."""
    roots = [lr.load_dataset(save(folder / name, flat()), cache).root for name in names]
    gc.collect()
    return roots


def draw(folder, level):
    folder.mkdir(parents=True, exist_ok=True)
    for step in range(4):
        Image.fromarray(np.full((8, 8, 3), level, "u1")).save(folder / f"{step}.png")


def test_frames_behind_a_link_are_followed_when_they_change_and_when_it_does(tmp_path, cache):
    draw(tmp_path / "dark", 1), draw(tmp_path / "light", 2)
    for number in range(2):
        (episode := tmp_path / f"demos/episode_{number}").mkdir(parents=True)
        np.savez(episode / "data.npz", observations=np.eye(4) + number, actions=np.eye(4))
        (episode / "front").symlink_to(tmp_path / "dark")
        (episode / "up").symlink_to(tmp_path)

    def brightest():
        return int(lr.load_dataset(tmp_path / "demos", cache)["observation", "front"].max())

    assert brightest() == 1
    (episode / "front").unlink(), (episode / "front").symlink_to(tmp_path / "light")
    assert brightest() == 2
    draw(tmp_path / "dark", 3)
    assert brightest() == 3


def test_what_a_users_reader_opens_beside_its_file_counts(tmp_path, cache):
    def read(path):
        reads.append(path)
        for table in sorted((path.parent / "tables").iterdir()):
            yield {"observations": np.eye(3), "actions": np.loadtxt(table)}

    reads = []
    lr.register_reader("index", ".index", read)
    (tmp_path / "tables").mkdir(), (tmp_path / "run.index").write_text("all")

    def actions():
        return lr.load_dataset(tmp_path / "run.index", cache)["action"].flatten().tolist()

    (tmp_path / "tables/a").write_text("1.5 2.5")
    assert actions() == [1.5, 2.5]
    reads.clear()
    assert actions() == [1.5, 2.5] and not reads
    (tmp_path / "tables/a").write_text("3.5 4.25")
    assert actions() == [3.5, 4.25]
    (tmp_path / "tables/b").write_text("0.5 0.5")
    assert actions() == [3.5, 4.25, 0.5, 0.5]


def test_a_prune_removes_what_is_not_current_and_leaves_labels(tmp_path, cache):
    kept, changed, gone = imported(tmp_path, cache, "kept.pkl", "changed.pkl", "gone.pkl")
    lr.load_dataset(tmp_path / "kept.pkl", cache).edit(0, task="Stay")
    save(tmp_path / "changed.pkl", flat(9)), (tmp_path / "gone.pkl").unlink()
    assert states(cache) == {"kept.pkl": "current", "changed.pkl": "outdated", "gone.pkl": "source gone"}
    assert {entry.path for entry in lr.prune_cache(cache)} == {changed, gone}
    assert [entry.path for entry in lr.prune_cache(cache, all=True)] == [kept]
    assert not list(cache.iterdir())
    assert lr.load_dataset(tmp_path / "kept.pkl", cache).tasks == ["Stay"]


def test_the_next_import_removes_copies_of_sources_that_are_gone(tmp_path, cache):
    imported(tmp_path, cache, "moved.pkl", "kept.pkl")
    (tmp_path / "moved.pkl").rename(tmp_path / "here.pkl")
    lr.load_dataset(tmp_path / "here.pkl", cache)
    assert states(cache).keys() == {"here.pkl", "kept.pkl"}


def hold(folder, pipe):
    view = lr.ExperienceReplay(folder, read_only=True).view()
    pipe.send("open"), pipe.recv()
    pipe.send(len(view[:]))


def test_an_import_that_any_process_has_open_stays(tmp_path, cache):
    theirs, ours = imported(tmp_path, cache, "theirs.pkl", "ours.pkl")
    view = lr.load_dataset(tmp_path / "ours.pkl", cache).view()
    here, there = processes.Pipe()
    (child := processes.Process(target=hold, args=(theirs, there), daemon=True)).start()
    here.recv()
    (tmp_path / "theirs.pkl").unlink(), (tmp_path / "ours.pkl").unlink()
    (other,) = imported(tmp_path, cache, "other.pkl")
    assert [entry.path for entry in lr.prune_cache(cache, all=True)] == [other]
    here.send("read")
    assert here.recv() == len(view[:]) == 6
    child.join()
    del view
    assert {entry.path for entry in lr.prune_cache(cache)} == {theirs, ours}


def test_nothing_that_we_did_not_make_is_removed(tmp_path):
    (root,) = imported(tmp_path, tmp_path, "data.pkl")
    shutil.copytree(root, tmp_path / "backup-0123456789ab")
    with lr.ExperienceReplay(tmp_path / "run-0123456789ab", 9) as replay:
        replay.extend(make_episode(0, 3))
    for name in (".run-0123456789ab.lock", "downloads/film/a.mp4", "objects/cube/a.obj", "uploads/notes/a.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True), (tmp_path / name).touch()
    before = {path for path in tmp_path.rglob("*") if root.name not in str(path)}
    assert [entry.path for entry in lr.prune_cache(tmp_path, all=True)] == [root]
    assert set(tmp_path.rglob("*")) == before


def test_the_copies_of_an_object_go_once_it_is_closed(tmp_path, cache, monkeypatch):
    dataset = lr.load_dataset(flat(), cache)
    assert not lr.prune_cache(cache)
    del dataset
    gc.collect()
    monkeypatch.setattr(cache_entries, "_OBJECT_SECONDS", -1)
    dataset = lr.load_dataset(flat(9), cache)
    assert [entry.kind for entry in lr.list_cache(cache)] == ["import", "object"]
    del dataset
    assert len(lr.prune_cache(cache)) == 2


def test_the_command_lists_and_prunes(tmp_path, cache, cli):
    (root,) = imported(tmp_path, cache, "data.pkl")
    root.rename(root.with_name(f".{root.name}.01234567.draft"))
    imported(tmp_path, cache, "kept.pkl")
    listed = cli("cache", f"root={cache}")
    assert "left over" in listed and f"{tmp_path}/kept.pkl" in listed
    assert "Removed 1 " in cli("cache", f"root={cache}", "prune=true")
    assert states(cache) == {"kept.pkl": "current"}
