"""What is asked of a camera device, for which a script stands in, and how old a frame is taken to be."""

import errno
import fcntl
import os
import sys
import time

import numpy as np
import pytest

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, RobotError
from lerobot_rl.media.video import VideoWriter
from lerobot_rl.robots.cameras import CameraGroup
from lerobot_rl.robots.capture import Capture, Mode
from lerobot_rl.robots.servos.ports import _settable

RAW = "[video4linux2,v4l2 @ 0x55d0] Raw       :     yuyv422 :           YUYV 4:2:2 : 640x480 1280x720"
MJPEG = "[video4linux2,v4l2 @ 0x55d0] Compressed:       mjpeg :          Motion-JPEG : 640x480 1280x720"


@pytest.fixture
def device(tmp_path, monkeypatch):
    """Opens a camera whose ffmpeg lists these formats and gives one 2×4 frame. Returns what ffmpeg was asked."""

    def open_it(listing, capture):
        (script := tmp_path / "ffmpeg").write_text(f"""#!/bin/bash
            if [[ "$*" == *list_formats* ]]; then echo "{listing}" >&2; exit 1; fi
            echo "$*" > "{tmp_path}/asked"
            [[ "$*" =~ pipe:([0-9]+) ]] && echo 0 >&"${{BASH_REMATCH[1]}}"
            printf 'P6\\n4 2\\n255\\n%024d' 0
            exec sleep 60""")
        script.chmod(0o700)
        monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(script))
        cameras = CameraGroup({"front": "/dev/null"}, None, None, 60, capture)
        try:
            cameras.start({})
            cameras.read()
        finally:
            cameras.stop()
        return (tmp_path / "asked").read_text()

    return open_it


@pytest.mark.parametrize(
    ("listing", "capture", "asked"),
    [
        (f"{RAW}\n{MJPEG}", None, "-framerate 30 -video_size 640x480 -input_format mjpeg -i"),
        (RAW, None, "-framerate 30 -video_size 640x480 -i"),
        (MJPEG, {"front": {"size": [2, 4], "FPS": 15}}, "-framerate 15 -video_size 4x2 -i"),
        (MJPEG, {"front.format": "YUYV"}, "-input_format yuyv422 -i"),
    ],
    ids=["mjpeg", "only-raw", "no-mjpeg-at-that-size", "chosen"],
)
def test_mjpeg_is_preferred_where_the_camera_has_it(device, listing, capture, asked):
    assert asked in device(listing, capture)


def test_a_camera_that_gives_another_size_than_was_chosen_is_refused(device):
    with pytest.raises(RobotError, match=r"'front' failed: It gives frames of \[2, 4\]"):
        device(MJPEG, {"front.size": [720, 1280]})


@pytest.mark.parametrize(
    ("capture", "cause"),
    [
        ({"frnt.fps": 5}, "Did you mean 'front'"),
        ({"front": {"rate": 5}}, "capture.front has no setting 'rate'"),
        ({"front.size": "640x480"}, "capture.front.size"),
        ({"front": 30}, "takes size, fps and format"),
    ],
)
def test_a_bad_capture_is_refused(capture, cause):
    with pytest.raises(ConfigError, match=cause):
        CameraGroup({"front": 0}, 64, None, 0.5, capture)


def test_a_frame_that_waited_in_a_queue_is_as_old_as_its_wait(tmp_path, closing):
    with VideoWriter(tmp_path / "clip.mp4", 100) as video:
        for _ in range(5):
            video.write(np.zeros((16, 16, 3), np.uint8))
    capture = closing(Capture(video.path, Mode()))
    capture.grab()
    began = time.monotonic()
    time.sleep(0.2)
    assert capture.grab()[1] < began + 0.011  # it arrives only now


def test_on_macos_only_a_pseudo_terminal_is_opened_at_a_lower_rate(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert [_settable(port, 10**6) for port in ("/dev/ttys004", "/dev/tty.usbmodem1")] == [38_400, 10**6]


def test_on_macos_a_file_system_without_a_full_sync_gets_a_plain_one(monkeypatch):
    def refuse(descriptor, command):
        raise OSError(errno.ENOTSUP if descriptor == 7 else errno.EIO, "refused")

    synced = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", refuse)
        patch.setattr(os, "fsync", synced.append)
        durable.sync(7)
        with pytest.raises(OSError, match="refused"):
            durable.sync(8)
    assert synced == [7]
