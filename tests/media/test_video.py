import os
import subprocess
import sys

import imageio.v3 as imageio
import imageio_ffmpeg
import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.media.video import VideoWriter


def write(path, count, fps=30, size=(16, 16)):
    with VideoWriter(path, fps) as video:
        for shade in range(count):
            video.write(np.full((*size, 3), shade * 10, np.uint8))


@pytest.mark.parametrize(("count", "fps"), [(1, 30), (1, 500), (20, 29.97), (3, 0.5), (20, 1000 / 33)])
@pytest.mark.parametrize("size", [(16, 16), (7, 10)])
def test_every_frame_is_kept_at_its_size_and_rate(tmp_path, count, fps, size):
    write(tmp_path / "a.mp4", count, fps, size)
    frames = imageio.imread(tmp_path / "a.mp4", plugin="pyav")
    assert frames.shape == (count, *size, 3)
    assert frames.mean((1, 2, 3)) == pytest.approx(np.arange(count) * 10, abs=3)
    assert imageio.immeta(tmp_path / "a.mp4", plugin="pyav")["fps"] == pytest.approx(fps, rel=1e-5)


@pytest.mark.parametrize("name", ["runs.zip/a.mp4", "-a.mp4", "http:/a.mp4", "100%d/é.mp4", "Duration: x/a.mp4"])
def test_a_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write((tmp_path / name).relative_to(tmp_path), 2)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]


def test_a_playable_file_that_lacks_frames_is_refused(tmp_path, monkeypatch):
    lossy = tmp_path / "ffmpeg"
    lossy.write_text(f"""#!/bin/bash
if [[ "$*" == *libx264* ]]; then head -c {16 * 16 * 3 * 9} | "{imageio_ffmpeg.get_ffmpeg_exe()}" "$@"; cat >/dev/null
else exec "{imageio_ffmpeg.get_ffmpeg_exe()}" "$@"; fi
""")
    lossy.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(lossy))
    with pytest.raises(lr.LeRobotRLError, match="stopped early"):
        write(tmp_path / "a.mp4", 10)
    assert os.listdir(tmp_path) == ["ffmpeg"]


def test_ctrl_c_does_not_reach_the_encoder(tmp_path):
    program = """
import os, signal, time, pathlib, numpy
from lerobot_rl.media.video import VideoWriter
signal.signal(signal.SIGINT, lambda *_: None)
with VideoWriter(pathlib.Path("a.mp4"), 30) as video:
    for number in range(60):
        video.write(numpy.zeros((256, 256, 3), "u1"))
        if number == 40:
            os.killpg(0, signal.SIGINT)
            time.sleep(0.3)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, start_new_session=True, check=True)
    assert len(imageio.imread(tmp_path / "a.mp4", plugin="pyav")) == 60
