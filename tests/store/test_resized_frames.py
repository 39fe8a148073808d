import collections
import shutil

import pytest
import torch
from tqdm.auto import tqdm

import lerobot_rl as lr
from lerobot_rl.media.resize import resize_frames
from lerobot_rl.replay.sampling.gather import SEQUENCE_KEYS
from lerobot_rl.store.derived import inputs, resized_frames
from lerobot_rl.testing.episodes import WIDE, assert_same, make_episode, random_history

IMAGE, WRIST = ("observation", "image"), ("observation", "wrist")
BOX = [1, 2, 4, 5]


def resized(steps, size, box=None, key=IMAGE):
    steps = steps.clone()
    for side in (steps, steps["next"]):
        side[key] = torch.tensor(resize_frames(side[key].numpy(), size, box))
    return steps


def two_cameras(tag, length=4):
    episode = make_episode(tag, length, success=tag % 2 == 1)
    for side in (episode, episode["next"]):
        side[WRIST] = (255 - side[IMAGE]).transpose(-1, -2)
    return episode


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "buffer", capacity=20)
    replay.extend(torch.cat([two_cameras(tag) for tag in range(3)]))
    return replay


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stored", ["raw", "jpeg", "clip"])
def test_the_small_copy_follows_its_buffer_round_the_ring(tmp_path, monkeypatch, clip, stored, seed):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 300 if stored == "raw" else 4000)  # two or three frames
    small, storing = None, {"raw": {}, "jpeg": {"frames": "jpeg"}, "clip": {"clip": clip}}[stored]
    for replay, model in random_history(tmp_path, seed, **storing):
        if small is None or len(replay) % 4 == 0:
            small = replay.view(resize=[3, 2], crop=BOX)
        if len(replay) % 3:
            assert_same(torch.cat(list(small.episodes())), resized(model.steps[model.stored.start :], (3, 2), BOX))


def test_everything_that_reads_sees_the_small_frames_and_never_the_large_ones(replay):
    small = replay.view(resize=[3, 4], crop={"observation.images.image": BOX})
    expected = resized(resized(replay[:], (3, 4), BOX), (3, 4), key=WRIST)
    for file in replay.storage.folder.files.large.values():
        with file.path.open("r+b") as large:
            large.write(bytes(file.path.stat().st_size))
    assert not replay[:][IMAGE].any()

    assert_same(small[:], expected)
    assert_same(torch.cat(list(small.episodes())), expected.exclude("index", "collector", *SEQUENCE_KEYS))
    assert small.schema[IMAGE].shape == small.view().schema[WRIST].shape == (3, 3, 4)
    assert replay.schema[IMAGE].shape == (3, 5, 7)
    assert torch.allclose(small.statistics()[IMAGE]["mean"].flatten(), expected[IMAGE].float().mean((0, 2, 3)))
    mix = lr.Mix([small, small.view("success"), small.split(0.4)[0]])
    for source in (mix, small.view(sampler=lr.WindowSampler(3)), small.view(batch_size=12, prefetch=2)):
        batch = source.sample(12).reshape(-1)
        assert_same(batch, expected.exclude("collector")[batch["index"]])
    assert small.view(frame_stack=2).sample(5)[IMAGE].shape == (5, 2, 3, 3, 4)
    assert_same(
        small.view(crop=[0, 1, 2, 2])[:], resized(resized(expected, None, [0, 1, 2, 2]), None, [0, 1, 2, 2], WRIST)
    )


def test_encoded_frames_are_copied_raw_even_at_their_own_size(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=20, frames="jpeg")
    replay.extend(make_episode(0, 4, width=WIDE))
    expected, small = replay[:], replay.view(resize=[5, WIDE])
    shutil.rmtree(tmp_path / "frames")
    assert_same(small[:], expected)


def test_the_copy_is_built_once_with_a_progress_bar(replay, capsys):
    replay.view(resize=3)
    assert "Resizing wrist" in capsys.readouterr().err
    built = {path: path.stat().st_mtime_ns for path in replay.root.glob("derived/*/*.bin")}
    lr.load_dataset(replay.root).view(resize=[3, 3]).sample(4)
    assert built == {path: path.stat().st_mtime_ns for path in replay.root.glob("derived/*/*.bin")}
    assert "Resizing" not in capsys.readouterr().err


def test_episodes_that_arrive_later_draw_no_bar_into_a_log(replay, capsys, monkeypatch):
    small = replay.view(resize=3)
    capsys.readouterr()
    monkeypatch.setattr(
        resized_frames, "tqdm", lambda **options: tqdm(**options | {"delay": 0})
    )  # as if they took long
    replay.extend(two_cameras(9))
    assert small[-1]["observation", "wrist"].shape == (3, 3, 3)
    assert not capsys.readouterr().err


def test_a_view_may_be_made_before_the_first_episode_or_after_the_last_is_gone(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=20)
    views = [replay.view(resize=2)]
    assert (views[0].schema, len(views[0])) == ({}, 0)
    replay.extend(make_episode(0, 4))
    replay.empty()
    views.append(replay.view(resize=2))
    assert [view.schema[IMAGE].shape for view in views] == [(3, 2, 2)] * 2
    replay.extend(make_episode(1, 4))
    for view in views:
        assert_same(view[:], resized(make_episode(1, 4), (2, 2)))


def test_features_are_computed_from_the_frames_that_their_view_serves(replay):
    views = [replay.view(), replay.view(resize=2), replay.view(resize=2, crop={"image": BOX})]
    for view in views:
        view.derive(("observation", "corner"), lambda seen: seen[IMAGE][:, :, -1, -1], producer="a", per_step=True)
    replay.extend(two_cameras(3))
    for steps in (view[:] for view in views):
        assert torch.equal(steps["observation", "corner"], steps[IMAGE][:, :, -1, -1])


def test_a_copy_that_does_not_fit_is_refused_before_it_starts(replay, monkeypatch):
    one_camera = (12 + 3) * 3 * 100 * 100
    usage = collections.namedtuple("Usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(1.5 * one_camera))
    with pytest.raises(lr.LeRobotRLError, match=r"needs about 0.9 MB of disk.* has 0.675 MB free.* smaller resize="):
        replay.view(resize=100)
    assert not list(replay.root.glob("derived/*/*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": [0, 0, 6, 5]}, "does not fit in 'observation.image', 5 high and 7 wide"),
        ({"crop": {"wirst": BOX}}, "Did you mean 'wrist'"),
        ({"resize": [3]}, r"resize must be \[height, width\]"),
    ],
)
def test_an_impossible_size_or_crop_is_refused(replay, options, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        replay.view(**options)


def test_a_buffer_without_cameras_cannot_be_resized(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=20)
    replay.extend(make_episode(0, 4, image=False))
    with pytest.raises(lr.LeRobotRLError, match="has no camera"):
        replay.view(resize=2)
