"""A LeRobotDataset's video: which frame each step gets, and that none is decoded before it is wanted."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lerobot_rl as lr
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.inspection.page import write_page
from lerobot_rl.inspection.summary import summarise
from lerobot_rl.media.resize import resize_frames
from lerobot_rl.testing import videos
from tests.layouts import report

KEY, TOP = "observation.images.top", ("observation", "top")
LONG_GROUPS = f"{videos.H264} -x264-params keyint=7:bframes=2:b-adapt=0:scenecut=0 -movflags +faststart"
LENGTH = 8


def dataset(root, spans, frames, options=LONG_GROUPS, *, fps=10, timestamps=None, info=None):
    """Episodes of 8 rows at 10 fps, which share one video file. Returns that file's frames."""
    episode, step = np.divmod(np.arange(LENGTH * len(spans)), LENGTH)
    values = np.stack([episode, step], 1).astype("f4").tolist()
    rows = {"observation.state": values, "action": values, "episode_index": episode}
    rows["timestamp"] = np.float32(step / 10 if timestamps is None else np.tile(timestamps, len(spans)))
    listing = {"episode_index": range(len(spans)), "length": [LENGTH] * len(spans)}
    for part in ("data", f"videos/{KEY}"):
        listing |= {f"{part}/{name}_index": [0] * len(spans) for name in ("chunk", "file")}
    listing[f"videos/{KEY}/from_timestamp"], listing[f"videos/{KEY}/to_timestamp"] = np.array(spans, float).T
    (root / "meta/episodes/0").mkdir(parents=True)
    pq.write_table(pa.table(rows), root / "rows.parquet")
    pq.write_table(pa.table(listing), root / "meta/episodes/0/0.parquet")
    about = {"codebase_version": "v3.0", "fps": 10, "data_path": "rows.parquet", "video_path": "top.mp4"}
    (root / "meta/info.json").write_text(json.dumps(about | {"features": {KEY: {"dtype": "video", "info": info}}}))
    return videos.decode(videos.encode(root / "top.mp4", videos.moving(frames), options, fps))


def frames_of(episode):
    return np.concatenate([episode[TOP], episode["next", *TOP][-1:]])


def shown(replay, pixels):
    """For each episode, which of the file's frames its observations are."""
    number = {frame.tobytes(): number for number, frame in enumerate(pixels)}
    return [[number[frame.tobytes()] for frame in frames_of(episode)] for episode in replay.episodes()]


def count(start, stop, step=1):
    return list(range(start, stop, step))


def spoil_the_end(path):
    path.write_bytes(path.read_bytes()[:-600] + bytes(600))


GAP = f"-vf select='not(between(n,2,4))' -fps_mode passthrough {LONG_GROUPS}"
JITTER = np.arange(LENGTH) / 10 + [0.02, -0.03, 0.04, 0, -0.04, 0, 0.01, 0.03]
TWO = [(0, 0.8), (0.8, 1.6)]
TIMINGS = {
    "spans between key frames": ([(0.3, 1.1), (1.2, 2.0)], {"frames": 22}, [count(3, 11), count(12, 20)], 0),
    "a faster camera": (TWO, {"frames": 32, "fps": 20}, [count(0, 16, 2), count(16, 32, 2)], 0),
    "a slower camera": ([(0, 0.8)], {"frames": 2, "fps": 2.5}, [[0, 0, 0, 0, 1, 1, 1, 1]], 6),
    "dropped frames": (TWO, {"frames": 16, "options": GAP}, [[0, 1, 1, 1, 1, 2, 3, 4], count(5, 13)], 3),
    "jitter": (TWO, {"frames": 16, "timestamps": JITTER}, [count(0, 8), count(8, 16)], 0),
    "skipped rows": ([(0, 1.6)], {"frames": 16, "timestamps": np.arange(8) / 5}, [count(0, 16, 2)], 0),
    "spans listed a frame short": ([(0, 0.7), (0.8, 1.5)], {"frames": 16}, [count(0, 8), count(8, 16)], 0),
    "clips a frame short": ([(0, 0.7), (0.7, 1.4)], {"frames": 14}, [[*range(7), 6], [*range(7, 14), 13]], 2),
}


@pytest.mark.parametrize(("spans", "video", "expected", "missing"), TIMINGS.values(), ids=TIMINGS)
def test_a_step_shows_the_frame_of_its_time_and_episode(tmp_path, spans, video, expected, missing):
    pixels = dataset(tmp_path, spans, **video)
    replay = lr.load_dataset(tmp_path, fps=5 if spans == [(0, 1.6)] else None)  # skipped rows halve the rate
    assert shown(replay, pixels) == expected
    assert re.findall(r"video frames missing[^:]*: (\d+)", report(replay)) == ([str(missing)] if missing else [])


@pytest.mark.parametrize(("spans", "frames", "short"), [([(0, 0.6), (0.6, 1.4)], 14, 0), (TWO, 14, 1), (TWO, 8, 1)])
def test_a_short_clip_is_refused_and_can_be_dropped(tmp_path, spans, frames, short):
    dataset(tmp_path, spans, frames)
    with pytest.raises(
        lr.LeRobotRLError, match=f"episode {short}: .*top.mp4 has .* steps run from 0.00 to 0.70 s. drop="
    ):
        lr.load_dataset(tmp_path)
    assert lr.load_dataset(tmp_path, drop=[short]).num_episodes == 1


@pytest.mark.parametrize("timestamps", [np.zeros(8), np.full(8, np.nan), 1000 + np.arange(8) / 10])
def test_timestamps_that_find_no_frames_are_refused_with_advice_that_works(tmp_path, timestamps):
    pixels = dataset(tmp_path, TWO, 16, timestamps=timestamps)
    with pytest.raises(lr.LeRobotRLError, match=r"episode 0: .*keys=\{'timestamp': None\}"):
        lr.load_dataset(tmp_path)
    assert shown(lr.load_dataset(tmp_path, keys={"timestamp": None}), pixels) == [count(0, 8), count(8, 16)]


@pytest.mark.parametrize("ends", ["truncated", "terminated"])
def test_importing_and_merging_decode_nothing(tmp_path, monkeypatch, ends):
    pixels = dataset(source := tmp_path / "source", TWO, 16)
    with monkeypatch.context() as patch:
        patch.delattr("lerobot_rl.media.clips._open_decoder")
        cached = lr.load_dataset(source, ends=ends)
        lr.convert(source, tmp_path / "copy", ends=ends)
        lr.convert([cached.root, tmp_path / "copy"], tmp_path / "merged", drop=[0], final_reward=1)
    first, second = ([*range(s, s + 8), s + 7] if ends == "terminated" else count(s, s + 8) for s in (0, 8))
    assert shown(lr.ExperienceReplay(tmp_path / "merged"), pixels) == [second, first, second]


@pytest.mark.parametrize("sampler", [None, lr.WindowSampler(3), lr.PrioritizedSampler(), lr.EpochSampler()])
def test_samples_have_the_files_pixels(tmp_path, sampler):
    pixels = dataset(tmp_path, TWO, 16)
    batch = lr.load_dataset(tmp_path, sampler=sampler, seed=0).sample(12)
    frames = (batch["observation", "state"].numpy() @ [LENGTH, 1]).astype(int)
    assert np.array_equal(batch[TOP], pixels[frames])
    assert np.array_equal(batch["next", *TOP], pixels[frames + 1])


def test_real_video_takes_about_its_own_size(real_data, tmp_path):
    source = real_data / "lerobot_v21_partial"
    replay = lr.load_dataset(source, tmp_path, partial=True)
    stored, given = (
        sum(path.stat().st_size for path in files if path.is_file())
        for files in (tmp_path.rglob("*"), [*source.rglob("*.mp4"), *source.rglob("*.parquet")])
    )
    assert stored < 1.1 * given
    first = videos.ffmpeg(
        "-i", min(source.rglob("*.mp4")), *["-frames:v", "4", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    )
    assert replay[:4]["observation", "cam_high"].permute(0, 2, 3, 1).numpy().tobytes() == first


def test_a_crop_and_a_size_apply_to_video(tmp_path):
    pixels = dataset(tmp_path, TWO, 16)
    episode = lr.load_dataset(tmp_path, crop=[1, 2, 29, 41], resize=[7, 11]).episodes()[1]
    assert np.array_equal(frames_of(episode), resize_frames(pixels[8:], (7, 11), (1, 2, 29, 41)))


def test_damaged_packets_are_found_by_inspect_and_never_served(tmp_path):
    dataset(tmp_path, TWO, 16, f"{videos.H264} -g 2 -movflags +faststart")
    spoil_the_end(tmp_path / "top.mp4")
    with pytest.raises(lr.LeRobotRLError, match="Cannot decode.*inspect"):
        lr.load_dataset(tmp_path).episodes()[1]
    with pytest.raises(lr.LeRobotRLError, match="episode 1: Cannot decode"):
        lr.load_dataset(tmp_path, resize=8)
    summary = summarise("data", [tmp_path], ImportOptions(), 9)
    write_page(tmp_path / "page.html", lr.load_dataset(tmp_path), "data", summary.sections, 2)
    assert "camera 'top' is damaged, and cannot be decoded, in episodes 1" in summary.sections["Warnings"]
    assert (tmp_path / "page.html").read_text().count("video/mp4") == 1
