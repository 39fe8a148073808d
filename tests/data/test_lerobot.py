"""A LeRobotDataset's tasks and depth, and what is left of one whose download or recording was interrupted."""

import json

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.testing import videos
from tests.layouts import report
from tests.lerobot_datasets import TASKS, write_v3


def lengths(dataset):
    return [len(episode) for episode in dataset.episodes()]


def without_footer(path, lost=0):
    content = path.read_bytes()
    path.write_bytes(content[: -8 - int.from_bytes(content[-8:-4], "little") - lost])


def test_each_episode_has_its_sentence(tmp_path):
    write_v3(tmp_path, [2, 3, 4])
    assert lr.load_dataset(tmp_path)[:]["task_index"].tolist() == [0, 0, 1, 1, 1, 0, 0, 0, 0]
    assert lr.load_dataset(tmp_path).tasks == TASKS
    assert lr.load_dataset(tmp_path, keys={"task": None, "task_index": None}).tasks == []
    (tmp_path / "meta/tasks.parquet").unlink()
    assert lr.load_dataset(tmp_path, episodes=[1]).tasks == TASKS[1:]


@pytest.mark.parametrize(("lost", "saved"), [(0, [3, 4, 5, 6]), (5, [3, 4, 5])])
def test_a_killed_recording_keeps_every_episode_that_was_saved(tmp_path, lost, saved):
    frames = write_v3(tmp_path, [3, 4, 5, 6], [0, 1, 1, 1], ["top"])["top"]
    without_footer(tmp_path / "data/chunk-000/file-001.parquet", lost)
    (tmp_path / "meta/episodes/chunk-000/file-001.parquet").unlink()
    with pytest.raises(lr.LeRobotRLError, match="episodes 1–3 are missing.*partial=True"):
        lr.load_dataset(tmp_path)
    dataset = lr.load_dataset(tmp_path, partial=True, ends="terminated")
    assert dataset[:]["observation", "state"].tolist() == [
        [n, t] for n, count in enumerate(saved) for t in range(count)
    ]
    assert np.array_equal(dataset[:]["observation", "top"], frames[: sum(saved)])
    assert dataset.tasks == TASKS
    assert f"recovered from an interrupted recording: {len(saved) - 1}" in report(dataset)


def test_a_recording_that_was_killed_in_its_first_file_says_what_saves_it(tmp_path):
    write_v3(tmp_path, [3, 4])
    for path in tmp_path.rglob("file-000.parquet"):
        without_footer(path)
    with pytest.raises(lr.LeRobotRLError, match="recording was interrupted; partial=True"):
        lr.load_dataset(tmp_path)
    assert lengths(lr.load_dataset(tmp_path, partial=True, ends="terminated")) == [3, 4]


def test_any_cut_of_a_data_file_gives_whole_episodes_only(tmp_path):
    write_v3(tmp_path, [2, 3, 4], [0, 1, 1])
    content, found = (path := tmp_path / "data/chunk-000/file-001.parquet").read_bytes(), set()
    for size in range(0, len(content), len(content) // 12):
        path.write_bytes(content[:size])
        found.add(tuple(lengths(lr.load_dataset(tmp_path, partial=True, ends="terminated"))))
    assert found == {(2,), (2, 3), (2, 3, 4)}


def test_missing_or_unfinished_video_names_the_cameras_that_are_there(tmp_path):
    write_v3(tmp_path, [3, 4], [0, 1], ["top", "wrist"])
    video = tmp_path / "videos/observation.images.wrist/chunk-000/file-001.mp4"
    video.write_bytes(video.read_bytes()[:500])
    assert lengths(lr.load_dataset(tmp_path, partial=True)) == [3]
    video.unlink()
    with pytest.raises(lr.LeRobotRLError, match=r"Only video is missing: cameras=\[top\]"):
        lr.load_dataset(tmp_path)
    for path in tmp_path.rglob("*.mp4"):
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(lr.LeRobotRLError, match=r"Git LFS pointer.*cameras=\[\]"):
        lr.load_dataset(tmp_path)
    assert lengths(lr.load_dataset(tmp_path, cameras=[])) == [3, 4]


@pytest.mark.parametrize("flag", ["is_depth_map", "video.is_depth_map"])
def test_depth_video_comes_as_metres(tmp_path, flag):
    write_v3(tmp_path, [3], cameras=["depth"])
    codes = np.random.default_rng(0).integers(4096, size=(3, 32, 48), dtype="<u2")
    source = "-f rawvideo -pix_fmt gray12le -s 48x32 -r 10 -i - -c:v libx265 -x265-params lossless=1:log-level=none"
    videos.ffmpeg(*source.split(), next(tmp_path.rglob("*.mp4")), content=codes.tobytes())
    info = json.loads((tmp_path / "meta/info.json").read_text())
    is_log = flag == "is_depth_map"
    about = {flag: True, "video.depth_min": 1, "video.depth_max": 7, "video.shift": 1, "video.use_log": is_log}
    info["features"]["observation.images.depth"]["info"] = about
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    metres = 2 * 4 ** (codes / 4095) - 1 if is_log else 1 + 6 * codes.astype(float) / 4095
    assert np.allclose(lr.load_dataset(tmp_path, cameras=["depth"])[:]["observation", "depth"], metres)
    assert "depth" not in lr.load_dataset(tmp_path, cameras=[])[0]["observation"]
    small = lr.load_dataset(tmp_path, crop=[2, 0, 30, 48], resize=[10, 16])
    assert np.allclose(small[:]["observation", "depth"], metres[:, 3::3, 1::3])
