"""LeRobotDatasets that were written by hand, and those of LeRobot 1.x."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.testing import videos
from lerobot_rl.testing.episodes import assert_same
from tests.layouts import outline
from tests.lerobot_datasets import episode_table, write_v3

LENGTHS = [6, 7, 5]


def change_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def wrong_file(root):
    for path in root.glob("meta/episodes/*/*.parquet"):
        table = pq.read_table(path)
        place = table.column_names.index("data/file_index")
        pq.write_table(table.set_column(place, "data/file_index", pa.array([0] * len(table))), path)


def across_files(root):
    paths = sorted(root.glob("data/*/*.parquet"))
    rows = pa.concat_tables(map(pq.read_table, paths))
    pq.write_table(rows[:9], paths[0])
    pq.write_table(rows[9:], paths[1])


def file_per_episode(root):
    shutil.rmtree(root / "data/chunk-000")
    for number, length in enumerate(LENGTHS):
        pq.write_table(episode_table(number, length), root / f"data/run_{number}.parquet")


def other_placeholder(root):
    file_per_episode(root)
    change_info(root, data_path="data/run_{episode_id}.parquet")


def unknown_placeholder(root):
    change_info(root, data_path="data/{shard}/{part}.parquet")


def no_list(root):
    shutil.rmtree(root / "meta/episodes")


@pytest.mark.parametrize(
    "change", [wrong_file, across_files, file_per_episode, other_placeholder, unknown_placeholder, no_list]
)
def test_rows_are_found_where_they_are(tmp_path, change):
    for name in ("right", "by hand"):
        write_v3(tmp_path / name, LENGTHS, files=[0, 0, 1])
    change(tmp_path / "by hand")
    assert_same(lr.load_dataset(tmp_path / "by hand")[:], lr.load_dataset(tmp_path / "right")[:])


def test_an_episode_with_rows_missing_is_still_refused(tmp_path):
    write_v3(tmp_path, LENGTHS)
    path = next(tmp_path.glob("data/*/*.parquet"))
    pq.write_table(pq.read_table(path)[:-1], path)
    with pytest.raises(lr.LeRobotRLError, match="episode 2.*has 4 rows for it, but its length is 5"):
        lr.load_dataset(tmp_path)


def test_a_declared_dtype_wins_over_the_values_and_the_name(tmp_path):
    write_v3(tmp_path, [4])
    shades = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3))
    columns = {"observation.image": shades / 255, "observation.field": shades / 255, "observation.bytes": shades}
    table = episode_table(0, 4).drop_columns("action").append_column("action", pa.array([3, 1, 4, 1]))
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values.tolist()))
    pq.write_table(table, next(tmp_path.glob("data/*/*.parquet")))
    features = json.loads((tmp_path / "meta/info.json").read_text())["features"]
    features |= {name: {"dtype": "uint8" if "bytes" in name else "float32", "shape": [8, 8, 3]} for name in columns}
    change_info(tmp_path, features=features)
    step = lr.load_dataset(tmp_path)[0]
    assert step["action"].tolist() == [3.0]
    assert step["observation", "field"].dtype == step["observation", "image_map"].dtype == torch.float32
    assert np.array_equal(step["observation", "bytes"], shades[0].transpose(2, 0, 1))


def write_v1(root, path="videos/top_{}.mp4"):
    frames, tables = [], []
    for number, length in enumerate(LENGTHS):
        frames.append(
            videos.decode(videos.encode(root / f"videos/top_{number}.mp4", videos.moving(9)[number:][:length]))
        )
        video = [{"path": path.format(number), "timestamp": step / 10} for step in range(length)]
        tables.append(episode_table(number, length).append_column("observation.images.top", pa.array(video)))
    for folder in ("train", "meta_data"):
        (root / folder).mkdir()
    (root / "meta_data/info.json").write_text('{"fps": 10, "video": true}')
    with pa.ipc.new_stream(root / "train/data-00000-of-00001.arrow", tables[0].schema) as writer:
        writer.write_table(pa.concat_tables(tables))
    return frames


@pytest.mark.parametrize("within", ["", "train"])
def test_a_video_column_is_a_camera(tmp_path, within):
    frames = write_v1(tmp_path)
    dataset = lr.load_dataset(tmp_path / within)
    assert outline(dataset) == [(length - 1, "truncated") for length in LENGTHS]
    assert set(dataset[0]["observation"].keys()) == {"state", "top"}
    assert dataset.metadata["fps"] == 10
    for episode, own in zip(dataset.episodes(), frames, strict=True):
        assert np.array_equal(episode["next", "observation", "top"], own[1:])


@pytest.mark.parametrize(("path", "message"), [("videos/lost_{}.mp4", "is missing"), ("../top_{}.mp4", "outside")])
def test_a_video_that_cannot_be_read_is_named_and_can_be_left_out(tmp_path, path, message):
    write_v1(tmp_path, path)
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.load_dataset(tmp_path)
    assert list(lr.load_dataset(tmp_path, cameras=[])[0]["observation"].keys()) == ["state"]
