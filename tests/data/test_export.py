import json
import pickle

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same, make_episode
from tests import layouts


@pytest.fixture
def source(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "source, é", capacity=100)
    for tag, length in enumerate([4, 1, 6, 6]):
        episode = make_episode(tag, length, terminal=tag != 2, success=tag == 0, takeover=[2, 3])
        replay.extend(episode.set("timestamp", torch.arange(length, dtype=torch.float64)))
    return replay


def test_a_buffer_is_copied_whole(source, tmp_path):
    assert lr.convert(source.root, tmp_path / "copy") == []
    assert_same(lr.ExperienceReplay(tmp_path / "copy")[:], source[:])


def test_buffers_are_merged_and_episodes_dropped_without_harm(source, tmp_path):
    before = {path: path.read_bytes() for path in source.root.iterdir()}
    lr.convert([source.root, source.root], tmp_path / "merged", drop=[0, 5, 6])
    merged = lr.ExperienceReplay(tmp_path / "merged")
    assert [int(episode["observation", "state"][0, 0]) for episode in merged.episodes()] == [1, 2, 3, 0, 3]
    assert {path: path.read_bytes() for path in source.root.iterdir()} == before
    with pytest.raises(lr.LeRobotRLError, match="already exists"):
        lr.convert(merged.root, source.root)


def test_buffers_that_differ_are_not_merged(source, tmp_path):
    lr.ExperienceReplay(tmp_path / "other", capacity=9).extend(make_episode(0, 3))
    with pytest.raises(lr.LeRobotRLError, match="other, episode 0: 'timestamp' is missing"):
        lr.convert([source.root, tmp_path / "other"], tmp_path / "merged")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "source, é"]
    lr.convert([source.root, tmp_path / "other"], tmp_path / "merged", keys={"timestamp": None})
    assert lr.ExperienceReplay(tmp_path / "merged").num_episodes == 5


def test_damage_is_not_copied_under_fresh_checksums(source, tmp_path):
    with (source.root / "rows.bin").open("r+b") as file:
        file.seek(20)
        file.write(b"\x55")
    with pytest.raises(lr.LeRobotRLError, match=r"episodes \[0\] are damaged.*drop=\[0\]"):
        lr.convert(source.root, tmp_path / "copy")
    lr.convert(source.root, tmp_path / "copy", drop=[0])
    assert lr.ExperienceReplay(tmp_path / "copy").num_episodes == 3


def test_the_xarm_layout_round_trips_and_says_what_it_lacks(source, tmp_path):
    (loss,) = lr.convert(source.root, tmp_path / "buffer.pkl")
    assert "'timestamp'" in loss
    assert_same(lr.load_dataset(tmp_path / "buffer.pkl")[:], source[:].exclude("timestamp"))
    content = (tmp_path / "buffer.pkl").read_bytes()
    assert all(pickle.dumps(key, 5)[11:-2] in content for key in ("next_observations", "rgb", "masks", "dones"))


@pytest.mark.parametrize("seed", range(3))
def test_a_lossless_lerobot_dataset_round_trips_but_for_final_observations(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("lerobot_rl.data.exporters.lerobot_video.SECONDS_PER_FILE", 1)
    random = np.random.default_rng(seed)
    data = layouts.random_dataset(random)
    path = layouts.xarm(tmp_path / "data.pkl", data, layouts.Habits(random))
    with pytest.raises(lr.LeRobotRLError, match="Pass fps="):
        lr.convert(path, tmp_path / "out", format="lerobot")
    (loss,) = lr.convert(path, tmp_path / "out", format="lerobot", fps=10, video=False)
    assert "each of the 5 episodes' last steps" in loss
    assert "2 truncated" in loss
    assert_same(lr.load_dataset(tmp_path / "out")[:], layouts.expected_steps(data, finals=False))


@pytest.fixture
def filmed(tmp_path, monkeypatch):
    """Five episodes in two video files, with frames whose brightness counts the steps."""
    monkeypatch.setattr("lerobot_rl.data.exporters.lerobot_video.SECONDS_PER_FILE", 0.8)
    frames = np.arange(50, dtype="u1")[:, None, None, None] * np.full((1, 16, 24, 3), 5, "u1")
    seen = {"state": np.arange(50.0), "front": frames, "wrist": frames[:, :15, :15]}
    table = layouts.flat(50, observations=seen, next_observations=None, dones=None, terminated=np.arange(50) % 10 == 9)
    losses = lr.convert(layouts.save(tmp_path / "data.pkl", table), tmp_path / "vidéo, 1", format="lerobot", fps=30)
    assert "lossy" in losses[1]
    return tmp_path / "vidéo, 1"


@pytest.mark.parametrize("episodes", [None, [1], [2, 4]])
def test_video_frames_stay_with_their_steps(filmed, episodes):
    dataset = lr.load_dataset(filmed, episodes=episodes)
    seen = dataset[:]["observation"]
    assert (len(dataset), dataset.metadata["fps"]) == (10 * len(episodes or range(5)), 30)
    for camera in ("front", "wrist"):
        assert torch.equal((seen[camera].float().mean((1, 2, 3)) / 5).round(), seen["state"][:, 0])


def test_missing_and_damaged_videos_are_named(filmed):
    video = filmed / "videos/observation.images.wrist/chunk-000/file-001.mp4"
    content = video.read_bytes()
    for harmed, message in (
        (content[: len(content) - 300], "wrist.*file-001.mp4"),
        (b"version https://git-lfs", "LFS"),
    ):
        video.write_bytes(harmed)
        with pytest.raises(lr.LeRobotRLError, match=message):
            lr.load_dataset(filmed)
    video.unlink()
    with pytest.raises(lr.LeRobotRLError, match="episodes 3–4 are missing.*wrist/chunk-000/file-001.mp4"):
        lr.load_dataset(filmed)
    assert len(lr.load_dataset(filmed, partial=True)) == 30
    assert len(lr.load_dataset(filmed, cameras=["observation.images.front"])) == 50


def test_metadata_cannot_point_outside_the_dataset(filmed):
    info = json.loads((filmed / "meta/info.json").read_text())
    (filmed / "meta/info.json").write_text(json.dumps(info | {"data_path": "../data.pkl"}))
    with pytest.raises(lr.LeRobotRLError, match="points outside"):
        lr.load_dataset(filmed)


@pytest.mark.parametrize("name", ["out.hdf5", "out.npz", "out.pkl.gz", "out.parquet"])
def test_a_destination_named_for_a_format_that_is_not_written_is_refused(source, tmp_path, name):
    with pytest.raises(lr.LeRobotRLError, match=f"{name}.*format="):
        lr.convert(source.root, tmp_path / name)
    assert not (tmp_path / name).exists()
    lr.convert(source.root, tmp_path / name, format="buffer")
    lr.convert(source.root, tmp_path / "demos_v1.2")


@pytest.mark.parametrize("value", [float("inf"), float("nan"), None, "n/a"])
@pytest.mark.parametrize("key", ["fps", "total_episodes"])
def test_a_bad_number_in_the_metadata_is_named(filmed, key, value):
    info = json.loads((filmed / "meta/info.json").read_text())
    (filmed / "meta/info.json").write_text(json.dumps(info | {key: value}))
    with pytest.raises(lr.LeRobotRLError, match=f"'{key}' in meta/info.json is {value}, but must be a number"):
        lr.load_dataset(filmed)


def test_a_listed_camera_is_not_lost_to_a_mistyped_dtype(filmed):
    info = json.loads((filmed / "meta/info.json").read_text())
    info["features"]["observation.images.wrist"]["dtype"] = "Video"
    (filmed / "meta/info.json").write_text(json.dumps(info))
    with pytest.raises(lr.LeRobotRLError, match="no 'observation.images.wrist'.*'Video' rather than 'video'"):
        lr.load_dataset(filmed)
    assert len(lr.load_dataset(filmed, keys={"observation.images.wrist": None}, episodes=[0])) == 10
