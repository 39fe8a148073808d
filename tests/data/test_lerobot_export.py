"""What an export gives LeRobot. benchmarks/lerobot_check.py opens such exports with LeRobot itself."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import lerobot_rl as lr
from lerobot_rl.data.exporters import lerobot_stats
from lerobot_rl.testing import lerobot_arm as arm
from lerobot_rl.testing import videos

CAMERA = "observation.images.Top"
CODECS = {
    "b_frames": f"{videos.H264} -g 10 -sc_threshold 0",
    "av1": "-c:v libaom-av1 -usage realtime -g 2 -pix_fmt yuv420p",
}


def frames_of(root):
    """Each episode's, found by time as LeRobot finds them."""
    for row in pq.read_table(root / "meta/episodes/chunk-000/file-000.parquet").to_pylist():
        video = videos.decode(root / f"videos/{CAMERA}/chunk-000/file-{row[f'videos/{CAMERA}/file_index']:03d}.mp4")
        start = round(30 * row[f"videos/{CAMERA}/from_timestamp"])
        yield video[start : start + row["length"]]


@pytest.mark.parametrize("codec", CODECS)
def test_lerobot_to_buffer_to_lerobot_keeps_every_value_name_task_and_pixel(tmp_path, codec):
    more = {"next.reward": np.linspace(-1, 0.5, 60, dtype="f4")}
    episodes = arm.demonstrations("percent", 3)
    source = arm.write(tmp_path / "source", episodes, camera=CAMERA, codec=CODECS[codec], more=more)
    lr.convert(source, tmp_path / "buffer")
    copy = tmp_path / "copy"
    assert lr.convert(tmp_path / "buffer", copy, format="lerobot") == []
    (info, rows, tasks), (new_info, new_rows, new_tasks) = arm.read(source), arm.read(copy)
    for name, values in rows.items():
        assert np.array_equal(new_rows[name], values), name
    assert (new_tasks, new_info["robot_type"], new_info["fps"]) == (tasks, "so101_follower", 30)
    for name, feature in info["features"].items():
        assert new_info["features"][name].items() >= feature.items()
    for before, after in zip(frames_of(source), frames_of(copy), strict=True):
        assert np.array_equal(before, after)
    assert lr.load_dataset(copy).metadata["env"] == lr.load_dataset(source).metadata["env"]


def test_edits_reach_the_export_and_trimmed_video_stays_with_its_rows(tmp_path):
    source = arm.write(tmp_path / "source", arm.demonstrations("degrees", 3), camera=CAMERA, codec=CODECS["b_frames"])
    lr.convert(source, tmp_path / "buffer")
    replay = lr.ExperienceReplay(tmp_path / "buffer")
    replay.edit(0, drop=True), replay.edit(1, keep=range(5, 14)), replay.edit(2, task="Stack")
    lr.convert(replay.root, copy := tmp_path / "copy", format="lerobot")
    (_, rows, _), (_, new_rows, tasks) = arm.read(source), arm.read(copy)
    assert np.array_equal(new_rows["action"], np.r_[rows["action"][25:34], rows["action"][40:]])
    assert tasks == [arm.TASKS[1]] * 9 + ["Stack"] * 20
    _, trimmed, whole = frames_of(source)
    assert [frames.tobytes() for frames in frames_of(copy)] == [trimmed[5:14].tobytes(), whole.tobytes()]


@pytest.mark.parametrize("options", [{"fps": 15}, {"resize": [32, 48], "crop": [0, 0, 32, 46]}])
def test_video_that_cannot_be_copied_is_encoded_and_said_to_be(tmp_path, options, monkeypatch):
    monkeypatch.setattr("lerobot_rl.data.rules.cameras.EAGER_BYTES", 0)
    source = arm.write(tmp_path / "source", arm.demonstrations("degrees"), camera=CAMERA)
    assert "lossy" in lr.convert(source, tmp_path / "copy", format="lerobot", **options)[-1]
    ours, theirs = lr.load_dataset(source, **options).episodes()[1], lr.load_dataset(tmp_path / "copy").episodes()[1]
    ours, theirs = (each["observation", "top"][:9].float() for each in (ours, theirs))
    assert (ours - theirs).abs().mean() < (ours[1:] - theirs[:-1]).abs().mean() / 2


@pytest.mark.parametrize(("kept_bytes", "tolerance"), [(1 << 24, 1e-6), (20_000, 0.25)])
def test_quantiles_are_exact_and_then_of_an_even_sample(tmp_path, monkeypatch, kept_bytes, tolerance):
    monkeypatch.setattr(lerobot_stats, "_KEPT_BYTES", kept_bytes)
    random = np.random.default_rng(0)
    values = [random.uniform(n, n + 1, (length, 2)).astype("f4") for n, length in enumerate([9000, 300, 3000, 5000])]
    source = arm.write(tmp_path / "source", list(zip(values, values, strict=True)), names=None)
    lr.convert(source, tmp_path / "copy", format="lerobot")
    stats = json.loads((tmp_path / "copy/meta/stats.json").read_text())["action"]
    for name, share in {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}.items():
        assert stats[name] == pytest.approx(np.quantile(np.concatenate(values), share, axis=0), abs=tolerance)


def test_what_the_xarm_layout_cannot_say_is_listed(tmp_path):
    losses = lr.convert(arm.write(tmp_path / "source", arm.demonstrations("degrees")), tmp_path / "buffer.pkl")
    assert all(word in " ".join(losses) for word in ("30 fps", "names", "units", "task"))


@pytest.mark.parametrize("format", ["buffer", "lerobot"])
def test_a_task_given_to_convert_replaces_the_episodes_own_and_stays_text(tmp_path, cli, format):
    task = """=1+1 it's "a" ${b}, [c]: <d>"""
    cli(
        "convert",
        arm.write(tmp_path / "source", arm.demonstrations("degrees")),
        "copy",
        f"format={format}",
        f"task={task}",
    )
    assert [episode["task"] for episode in lr.load_dataset(tmp_path / "copy").episodes()] == [task, task]
