"""Clips give the pixels that the ffmpeg program does, whichever way they are cut and read."""

import struct

import numpy as np
import pytest

from lerobot_rl.errors import VideoError
from lerobot_rl.media.clips import Clip
from lerobot_rl.media.mp4 import Mp4
from lerobot_rl.testing import videos
from lerobot_rl.testing.videos import H264
from tests.paths import FIXTURES

AV1 = "-c:v libaom-av1 -cpu-used 8 -pix_fmt yuv420p"
B_FRAMES = "keyint=10:bframes=3:b-adapt=0:scenecut=0"
ENCODINGS = {
    "AV1 as LeRobot writes it": (f"{AV1} -g 2", 32, 48),
    "AV1 with odd sides": (f"{AV1} -g 8", 31, 45),
    "H.264 with B-frames": (f"{H264} -x264-params {B_FRAMES}", 34, 50),
    "H.264 with open groups": (f"{H264} -x264-params {B_FRAMES}:open-gop=1", 32, 48),
    "H.264 with odd sides": ("-c:v libx264 -pix_fmt yuv444p", 45, 31),
    "H.264 in BT.709": (f"{H264} -colorspace bt709", 32, 48),
    "H.264 in full range": (f"{H264} -color_range pc", 32, 48),
    "a fragmented file": (f"{H264} -g 8 -movflags frag_keyframe+empty_moov", 32, 48),
    "HEVC": (f"-c:v libx265 -pix_fmt yuv420p -x265-params {B_FRAMES}:log-level=none", 32, 48),
    "VP9": ("-c:v libvpx-vp9 -pix_fmt yuv420p -g 8", 32, 48),
    "MPEG-4 as OpenCV writes it": ("-c:v mpeg4 -bf 2", 32, 48),
    "Motion JPEG": ("-c:v mjpeg", 32, 48),
}


def whole(path):
    video = Mp4(path)
    return video.cut(np.arange(len(video.times)))


@pytest.fixture
def path(tmp_path):
    return videos.encode(
        tmp_path / "vidéo: 1.mp4", videos.moving(30), f"{H264} -x264-params {B_FRAMES} -movflags +faststart"
    )


@pytest.mark.parametrize(("options", "height", "width"), ENCODINGS.values(), ids=ENCODINGS)
def test_any_span_has_the_files_pixels_in_any_order(tmp_path, options, height, width):
    path = videos.encode(tmp_path / "video.mp4", videos.moving(30, height, width), options)
    expected, video, random = videos.decode(path, height, width), Mp4(path), np.random.default_rng(0)
    assert video.times == pytest.approx(np.arange(30) / 10)
    for start in range(30):
        frames = np.sort(random.integers(start, min(start + 14, 30), 12))
        clip, rows = Clip(bytes(video.cut(frames).data)), random.integers(12, size=5)
        assert (len(clip), clip.size) == (12, (height, width))
        assert np.array_equal(list(clip.frames()), expected[frames])
        for read in (clip.decode(rows), list(clip.frames(rows)), clip.select(rows).decode(slice(None))):
            assert np.array_equal(read, expected[frames[rows]])


def test_frames_that_an_edit_list_hides_are_not_counted(path, tmp_path):
    videos.ffmpeg("-ss", 0.5, "-i", path, "-c", "copy", trimmed := tmp_path / "trimmed.mp4")
    assert Mp4(trimmed).times[0] == 0
    assert np.array_equal(list(whole(trimmed).frames()), videos.decode(path)[5:])


def test_tags_that_are_not_utf_8_are_no_obstacle(path, tmp_path):
    videos.ffmpeg("-i", path, "-c", "copy", "-metadata", "title=cafe", tagged := tmp_path / "tagged.mp4")
    content = tagged.read_bytes()
    assert content.count(b"cafe") == 1
    tagged.write_bytes(content.replace(b"cafe", "café".encode("latin-1")))
    assert np.array_equal(list(whole(tagged).frames()), videos.decode(path))


def test_only_needed_packets_are_kept_and_decoded(path, monkeypatch):
    clip, fed, feed = whole(path), [], Clip._feed
    assert len(clip.data) < path.stat().st_size
    assert len(clip.select(slice(10, 20)).data) < 0.4 * len(clip.data)
    monkeypatch.setattr(Clip, "_feed", lambda *given: (fed.append(p) or p for p in feed(*given)))
    for rows, packets in (([20, 0, 20], 2), (np.arange(30)[::-1], 30), ([], 0)):
        fed.clear()
        assert len(clip.decode(rows)) == len(rows)
        assert sum(packet is not None for packet in fed) == packets


def test_a_clip_of_version_1_is_read():
    clip = Clip((FIXTURES / "clip_v1.bin").read_bytes())
    assert clip.size == (16, 24)
    assert (clip.decode(slice(None)).mean((1, 2, 3)) / 20).round().tolist() == [3, 4, 4, 6, 7]


def test_damaged_clips_are_refused(path):
    content = bytes(whole(path).data)
    for harmed, message in (
        (content[:-1], "cut off"),
        (content[:20], "Cannot read"),
        (bytes(len(content)), "header is damaged"),
        (content[:4] + struct.pack("<I", 2) + content[8:], "needs a newer"),
        (content.replace(b"h264", b"tiff", 1), "codec is 'tiff'"),
        (content[:-3000] + bytes(3000), "Cannot decode.*inspect"),
    ):
        with pytest.raises(VideoError, match=message):
            Clip(harmed).decode(slice(None))


def test_only_whole_mp4_files_of_plain_codecs_are_opened(path, tmp_path):
    other = tmp_path / "other.mp4"
    for content in (path.read_bytes()[:-20], f"ffconcat version 1.0\nfile '{path}'\n".encode(), b""):
        other.write_bytes(content)
        with pytest.raises(VideoError, match="Cannot read .*other.mp4"):
            whole(other)
    with pytest.raises(VideoError, match="codec is 'png'"):
        Mp4(videos.encode(other, videos.moving(2), "-c:v png"))


@pytest.mark.parametrize("part", ["file", "clip"])
def test_mutated_bytes_decode_or_give_a_clean_error(path, part):
    random, refused = np.random.default_rng(0), 0
    content = path.read_bytes() if part == "file" else whole(path).data
    for _ in range(150):
        mutated = np.frombuffer(content, "u1").copy()
        mutated[random.integers(1300 if part == "file" else 600, size=3)] = random.integers(256, size=3)
        path.write_bytes(mutated)
        try:
            clip = whole(path) if part == "file" else Clip(mutated)
            assert clip.decode(slice(None, None, 7)).shape[1:] == (3, *clip.size)
        except VideoError:
            refused += 1
    assert 0 < refused < 150
