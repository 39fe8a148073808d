import shutil
import tracemalloc

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.store import frame_files, integrity, verify
from lerobot_rl.testing.episodes import WIDE, make_episode
from tests.layouts import flat, save
from tests.store.damage import KINDS, damage


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "_had_settled", lambda *_: True)
    replay = lr.ExperienceReplay(tmp_path / "demos", 100, frames="jpeg")
    for tag in range(3):
        replay.extend(make_episode(tag, 4, width=WIDE))
    return replay


@pytest.fixture
def read(monkeypatch):
    """The names of the files that verifying reads."""
    names, records, chunks = set(), verify.read_records, frame_files.chunks_are_intact
    monkeypatch.setattr(verify, "read_records", lambda file, *rest: names.add(file.path.name) or records(file, *rest))
    monkeypatch.setattr(
        frame_files, "chunks_are_intact", lambda path, *rest: names.add(path.name) or chunks(path, *rest)
    )
    return names


def test_only_what_has_changed_is_read_again_and_the_folder_is_left_alone(replay, read):
    before = set(replay.root.rglob("*"))
    replay.store.check_integrity()
    assert {"rows.bin", "0.bin", "2.bin"} <= read
    assert set(replay.root.rglob("*")) == before
    read.clear()
    lr.load_dataset(replay.root).view(resize=2).store.check_integrity()
    assert not read
    replay.extend(make_episode(3, 4, width=WIDE))
    replay.store.check_integrity()
    assert {"rows.bin", "3.bin"} <= read and "2.bin" not in read


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["rows.bin", "finals.bin", "episodes.bin", "frames/1.bin"])
def test_damage_since_the_last_check_is_refused(replay, tmp_path, name, kind):
    replay.store.check_integrity()
    spoiled = shutil.copy2(replay.root / name, tmp_path / "spoiled")
    damage(spoiled, np.random.default_rng(1), kind)
    (replay.root / name).unlink()
    if spoiled.exists():
        spoiled.rename(replay.root / name)
    for _ in range(2):
        with pytest.raises(lr.LeRobotRLError, match=f"lerobot-rl repair {replay.root} DESTINATION"):
            replay.store.check_integrity()


def test_a_file_that_changed_a_moment_ago_is_not_taken_as_known(tmp_path, monkeypatch, read):
    monkeypatch.setattr(integrity, "_TICK", 10**15)
    (replay := lr.ExperienceReplay(tmp_path / "demos", 10)).extend(make_episode(0, 4))
    for _ in range(2):
        read.clear()
        replay.store.check_integrity()
        assert "rows.bin" in read


def test_a_cache_that_cannot_be_written_only_costs_time(replay, tmp_path, monkeypatch, read):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    replay.store.check_integrity()
    assert "rows.bin" in read


def test_a_damaged_import_is_to_be_deleted(tmp_path):
    dataset = lr.load_dataset(source := save(tmp_path / "data.pkl", flat()))
    damage(dataset.root / "rows.bin", np.random.default_rng(0), "noise")
    with pytest.raises(lr.LeRobotRLError, match="Delete it to have it imported again"):
        dataset.store.check_integrity()
    shutil.rmtree(dataset.root)
    lr.load_dataset(source).store.check_integrity()


def test_verifying_holds_far_less_than_an_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "_BLOCK_BYTES", 100_000)
    (replay := lr.ExperienceReplay(tmp_path, 2000)).extend(episode := make_episode(0, 2000, width=128))
    tracemalloc.start()
    damaged, (_, peak) = replay.verify(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not damaged and peak < episode["observation", "image"].numel() / 8
