"""JPEG and video in a buffer. test_against_naive_model.py samples them in every way."""

import itertools
import os
import shutil

import numpy as np
import pytest
import torch
from torchrl.data import SliceSampler

import lerobot_rl as lr
from lerobot_rl.media import jpeg
from lerobot_rl.media.clips import Clip
from lerobot_rl.media.encoded import EncodedFrames
from lerobot_rl.testing.episodes import (
    IMAGE,
    WIDE,
    assert_same,
    assert_untorn,
    make_episode,
    stored_images,
    with_clip,
    with_images,
)
from lerobot_rl.upstream import to_columns
from tests.paths import FIXTURES
from tests.store.interrupts import interrupted

pytestmark = pytest.mark.usefixtures("no_syncs")


def wide(tag, length=4):
    return make_episode(tag, length, width=WIDE)


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "jpeg", capacity=10, frames="jpeg")
    replay.extend(torch.cat([wide(tag) for tag in range(4)]))
    return replay


@pytest.fixture
def video(tmp_path, clip):
    replay = lr.ExperienceReplay(tmp_path / "video", capacity=10)
    for tag in range(4):
        replay.writer.write(with_clip(make_episode(tag, 4), clip))
    return replay


@pytest.mark.parametrize(("frames", "width", "exact"), [("jpeg", 128, True), ("jpeg", 129, False), (None, 129, True)])
def test_only_large_frames_become_jpeg_and_a_buffer_keeps_its_setting(tmp_path, frames, width, exact):
    lr.ExperienceReplay(tmp_path, capacity=10, frames=frames).close()
    reopened = lr.ExperienceReplay(tmp_path, frames=None if frames else "jpeg")
    reopened.extend(episode := make_episode(0, 3, width=width))
    assert reopened.frames == frames
    assert_same(reopened.episodes()[0], episode if exact else with_images(episode, stored_images(width)))
    assert (tmp_path / "frames").exists() != exact


def test_an_unknown_setting_creates_nothing(tmp_path):
    with pytest.raises(lr.LeRobotRLError, match="frames must be 'jpeg'"):
        lr.ExperienceReplay(tmp_path / "buffer", capacity=10, frames="png")
    assert not (tmp_path / "buffer").exists()


def test_cameras_of_several_sizes_and_an_image_that_is_no_observation(tmp_path):
    episode, small = wide(0), make_episode(0, 4)
    episode["observation", "wrist"], episode["next", "observation", "wrist"] = small[IMAGE], small["next"][IMAGE]
    episode["goal"] = episode["next", "goal"] = wide(5)[IMAGE]
    replay = lr.ExperienceReplay(tmp_path, capacity=10, frames="jpeg", sampler=lr.WindowSampler(4))
    for step in episode:
        replay.add(step)
    expected = with_images(episode, stored_images(WIDE))
    expected["goal"] = expected["next", "goal"] = with_images(wide(5), stored_images(WIDE))[IMAGE]
    assert_same(replay.sample(1)[0], expected)


def test_eviction_deletes_an_episodes_frames_with_its_last_step(replay):
    assert sorted(os.listdir(replay.root / "frames")) == ["1.bin", "2.bin", "3.bin"]
    kept = replay.store.read_episode(3)
    replay.empty()
    assert os.listdir(replay.root / "frames") == []
    assert replay.store.read_episode(3) is None
    assert np.array_equal(kept[IMAGE], with_images(wide(3), stored_images(WIDE))[IMAGE])


@pytest.mark.parametrize("kind", ["replay", "video"])
def test_an_episode_moves_between_buffers_without_being_decoded(request, tmp_path, monkeypatch, kind):
    source, copy = request.getfixturevalue(kind), lr.ExperienceReplay(tmp_path / "copy", capacity=10)
    with monkeypatch.context() as patch:
        for owner, name in ((jpeg, "encode"), (jpeg, "decode"), (Clip, "decode"), (Clip, "frames")):
            patch.delattr(owner, name)
        columns = source.store.read_episode(3)
        both = EncodedFrames.concatenate([columns[IMAGE], columns["next", *IMAGE][-1:]])
        sent = EncodedFrames.from_arrays(both.to_arrays())
        columns |= {IMAGE: sent[:-1], ("next", *IMAGE): sent[1:]}
        assert [len(copy.writer.write(columns, ("arm", 3))) for _ in range(2)] == [4, 0]
    assert_same(copy.episodes()[0], source.episodes()[-1].exclude("episode"))
    assert (copy.root / "frames/0.bin").stat().st_size == 16 + len(both.to_arrays()["data"])


def test_part_of_an_episode_can_be_read(replay):
    part = replay.store.read_episode(2, [IMAGE], steps=slice(1, 3))
    expected = to_columns(replay.episodes()[1][1:3].select(IMAGE, ("next", *IMAGE)))
    assert part.keys() == expected.keys()
    assert all(np.array_equal(part[key], expected[key]) for key in part)


def test_pixels_stay_exact_in_a_video_column_and_video_is_decoded_for_a_raw_one(video, tmp_path, clip):
    noise = torch.randint(256, (256, 3, *clip.size), dtype=torch.uint8)
    video.extend(episode := with_images(make_episode(4, 4), noise))
    assert_same(video.episodes()[-1], episode)
    raw = lr.ExperienceReplay(tmp_path / "raw", capacity=10)
    raw.extend(episode)
    raw.writer.write(video.store.read_episode(3))
    assert_same(raw.episodes()[1], video.episodes()[-2].exclude("episode"))
    assert not (raw.root / "frames").exists()


@pytest.mark.parametrize("kind", ["replay", "video"])
def test_statistics_are_those_of_the_decoded_frames(request, kind):
    replay = request.getfixturevalue(kind)
    pixels, found = replay[IMAGE].double(), replay.statistics()[IMAGE]
    torch.testing.assert_close(found["mean"].flatten(), pixels.mean((0, 2, 3)).float())
    torch.testing.assert_close(found["std"].flatten(), pixels.std((0, 2, 3), correction=0).float())


@pytest.mark.parametrize("options", [{"prefetch": 2}, {"sampler": SliceSampler(slice_len=2, truncated_key=None)}])
def test_prefetching_and_stock_samplers_decode(replay, options):
    assert_untorn(replay.view(batch_size=8, **options).sample())


@pytest.mark.parametrize("kind", ["replay", "video"])
def test_a_state_loads_into_a_new_buffer_with_its_frames(request, tmp_path, kind):
    source, copy = request.getfixturevalue(kind), lr.ExperienceReplay(tmp_path / "copy", capacity=10)
    copy.load_state_dict(source.state_dict())
    expected = source.sample(20)
    shutil.rmtree(source.root)
    assert_same(copy.sample(20), expected)
    assert copy.verify() == []


@pytest.mark.parametrize("harm", ["flipped", "cut", "emptied", "missing"])
def test_damaged_frames_cost_only_their_episode_and_are_never_served(replay, harm):
    path = replay.root / "frames/2.bin"
    content = path.read_bytes()
    harmed = {"flipped": content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "cut": content[:-1], "emptied": b""}
    path.unlink() if harm == "missing" else path.write_bytes(harmed[harm])
    assert replay.verify() == [2]
    with pytest.raises(lr.LeRobotRLError, match="2.bin.*lerobot-rl repair"):
        replay.episodes()[1]
    assert_untorn(replay.view(lambda episode: episode["episode"] != 2).sample(50))


def test_verify_finds_a_flipped_bit_in_a_clip(video):
    content = bytearray((path := video.root / "frames/3.bin").read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)
    assert video.verify() == [3]


@pytest.mark.parametrize("read", ["sample", "stacks", "episodes", "statistics"])
def test_an_eviction_at_any_point_of_a_read_is_not_taken_for_damage(replay, read):
    view, tags = replay.view(frame_stack=2 if read == "stacks" else None), itertools.count(4)
    for nth in itertools.count(0, 7):
        with interrupted(nth, lambda: replay.extend(wide(next(tags), 6))) as calls:
            if read == "statistics":
                assert view.statistics([IMAGE])[IMAGE]["max"].min() > 200
                steps = view[:]
            else:
                steps = torch.cat(list(view.episodes())) if read == "episodes" else view.sample(6)
        if read == "stacks":
            for side in (steps, steps["next"]):
                side["observation"] = side["observation"].apply(lambda stack: stack[:, -1])
        assert_untorn(steps)
        if not calls:
            break
    assert nth > 50


def test_format_version_2_opens_whole(tmp_path):
    """Two JPEG episodes, of which the first is partly evicted; one of video; and one that was killed under way."""
    replay = lr.ExperienceReplay(shutil.copytree(FIXTURES / "buffer_v2", tmp_path / "buffer"), capacity=10)
    assert (replay.frames, replay.verify(), replay.write_count) == ("jpeg", [], 11)
    expected = torch.cat([wide(tag, length) for tag, length in enumerate([3, 3, 3, 2])])[1:]
    found = torch.cat(list(replay.episodes()))
    assert_same(found, expected.exclude(IMAGE, ("next", *IMAGE)))
    for side in (found, found["next"]):  # each frame is of one grey, which any decoder gives back closely
        tag, time = side["observation", "state"].unbind(1)
        assert (side[IMAGE] - (30 + 50 * tag + 10 * time)[:, None, None, None]).abs().max() < 4
    assert len(replay.extend(wide(0, 3), origin=("arm", 0))) == 0
    assert len(replay.extend(wide(4, 3))) == 3
