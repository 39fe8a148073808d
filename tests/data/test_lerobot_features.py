"""An export has the features of its source, and depth stays depth. benchmarks/lerobot_check.py merges such exports."""

import json
import shutil

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.media.av_writer import DEPTH, AvWriter
from lerobot_rl.testing import lerobot_arm as arm
from tests.paths import FIXTURES

KEY = "observation.images.Range"
COUNTERS = {"timestamp": "float32"} | dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")


def declare(root, **features):
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= {name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in COUNTERS.items()}
    info["features"] |= features
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def recorded(root, more=None, units="degrees"):
    """Three episodes of 20 rows, with each further column declared as it is."""
    arm.write(root, arm.demonstrations(units, 3), robot="so_follower", more=more)
    return declare(root, **{name: {"dtype": c.dtype.name, "shape": [1]} for name, c in (more or {}).items()})


def features_of(root):
    info = arm.read(root)[0]
    return info["features"], info["robot_type"], info["fps"]


ROWS = np.arange(60)
COLUMNS = {
    "nothing further": {},
    "rewards and ends": {"next.reward": ROWS / 8, "next.done": ROWS % 20 == 19},
    "columns without a role": {"complementary_info.Penalty": -ROWS, "subtask_index": (ROWS // 7).astype("i4")},
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_an_export_has_its_sources_columns_and_no_others(tmp_path, kind):
    source = recorded(tmp_path / "source", COLUMNS[kind])
    assert lr.convert(source, tmp_path / "export", format="lerobot", drop=[0]) == []
    assert features_of(tmp_path / "export") == features_of(source)
    rows, exported = arm.read(source)[1], arm.read(tmp_path / "export")[1]
    assert exported.keys() == rows.keys()
    for name in ("action", *COLUMNS[kind]):
        assert np.array_equal(exported[name], rows[name][20:]), name


def test_what_the_sources_columns_cannot_say_is_noted_beside_them(tmp_path):
    source = recorded(tmp_path / "source", {"next.reward": np.zeros(60, "f4"), "next.done": ROWS % 20 == 19})
    dataset = lr.load_dataset(source)
    dataset.edit(0, success=True), dataset.edit(1, success=False)
    lr.convert(dataset, export := tmp_path / "export", format="lerobot")
    assert features_of(export) == features_of(source)
    again = lr.load_dataset(export)
    assert again.table()["outcome"].tolist() == ["success", "failure", "unjudged"]
    for key in ("reward", "terminated", "success"):
        assert torch.equal(again["next", key], dataset["next", key])


def test_notes_of_version_1_apply_to_the_episodes_that_still_have_their_length(tmp_path):
    source = recorded(tmp_path / "source")
    notes = shutil.copy(FIXTURES / "export_ends_v1.json", source / "meta/lerobot_rl_episodes.json")
    assert lr.load_dataset(source).table()["outcome"].tolist() == ["success", "failure", "unjudged"]
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"success": [True]}))
    with pytest.raises(lr.LeRobotRLError, match="damaged: 'success'"):
        lr.load_dataset(source)


def test_like_keeps_to_another_datasets_features_or_refuses(tmp_path):
    source = recorded(tmp_path / "source")
    lr.load_dataset(source).edit(0, success=True)
    assert "next.reward" in lr.convert(source, tmp_path / "export", like=source)[-1]
    assert features_of(tmp_path / "export") == features_of(source)
    assert lr.load_dataset(tmp_path / "export").table()["outcome"].tolist() == ["success", "unjudged", "unjudged"]
    for other, message in [
        (recorded(tmp_path / "percent", units="percent"), "units"),
        (recorded(tmp_path / "further", {"force": ROWS}), "differ .* in force"),
        (lr.load_dataset(source).root, "is none"),
    ]:
        with pytest.raises(lr.LeRobotRLError, match=message):
            lr.convert(source, tmp_path / "refused", like=other)
    assert not (tmp_path / "refused").exists()


@pytest.fixture
def with_depth(tmp_path):
    root = arm.write(tmp_path / "source", arm.demonstrations("degrees", 2, 6), camera=KEY)
    writer = AvWriter(root / f"videos/{KEY}/chunk-000/file-000.mp4", 30, DEPTH, (32, 48))
    for codes in np.random.default_rng(0).integers(0, 4096, (12, 32, 48), "u2"):
        writer.write(codes)
    writer.close()
    info = {"is_depth_map": True, "depth_unit": "mm", "video.depth_max": 4.0, "video.codec": "hevc"}
    return declare(root, **{KEY: {"dtype": "video", "shape": [32, 48, 1], "names": None, "info": info}})


@pytest.mark.parametrize(
    ("options", "dtype", "unit"),
    [({}, "video", "mm"), ({"resize": 16}, "video", "mm"), ({"video": False}, "image", "m")],
)
def test_depth_video_stays_depth_with_every_value_and_statistics_in_its_unit(
    with_depth, tmp_path, options, dtype, unit
):
    export = tmp_path / "export"
    assert lr.convert(with_depth if options else lr.load_dataset(with_depth), export, format="lerobot", **options) == []
    feature = json.loads((export / "meta/info.json").read_text())["features"][KEY]
    assert (feature["dtype"], feature["info"]["is_depth_map"], feature["info"]["depth_unit"]) == (dtype, True, unit)
    metres = lr.load_dataset(with_depth, resize=options.get("resize"))["observation", "range"]
    assert torch.equal(lr.load_dataset(export)["observation", "range"], metres)
    mean = np.array(json.loads((export / "meta/stats.json").read_text())[KEY]["mean"])
    assert mean.shape == (1, 1, 1) and mean.item() == pytest.approx(
        metres.mean().item() * {"m": 1, "mm": 1000}[unit], rel=0.02
    )


@pytest.mark.parametrize(("dtype", "scale", "unit"), [("u2", 3000, "mm"), ("f4", 3, "m"), ("f4", 3000, None)])
def test_depth_from_other_files_becomes_lossless_depth_images(tmp_path, dtype, scale, unit):
    depth = (scale * np.random.default_rng(0).random((5, 8, 9))).astype(dtype)
    data = {"observations": {"state": np.eye(5), "depth": depth}, "actions": np.eye(5), "terminated": np.arange(5) == 4}
    lr.convert(data, tmp_path / "export", format="lerobot", fps=10)
    feature = json.loads((tmp_path / "export/meta/info.json").read_text())["features"]["observation.images.depth"]
    assert (feature["shape"], feature["info"]) == ([8, 9, 1], {"is_depth_map": True, "depth_unit": unit})
    assert np.array_equal(lr.load_dataset(tmp_path / "export")["observation", "depth"], depth)
