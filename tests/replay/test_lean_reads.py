import gc
import mmap
import os
import resource
import shutil

import pytest
import torch
from torchrl.envs import Compose, RewardScaling, ToTensorImage

import lerobot_rl as lr
from lerobot_rl.testing.episodes import IMAGE, WIDE, assert_same, make_episode

TRANSFORMS = {
    "none": lambda: None,
    "shift": lambda: lr.RandomShift(1),
    "stock": lambda: Compose(ToTensorImage(in_keys=[IMAGE], shape_tolerant=True), RewardScaling(1.0, 2.0)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_one_key_reads_no_frames(tmp_path, transform):
    replay = lr.ExperienceReplay(tmp_path, capacity=10, frames="jpeg", transform=TRANSFORMS[transform]())
    replay.writer.extend(torch.cat([make_episode(tag, 4, width=WIDE) for tag in range(3)]))
    everything = replay[:]
    assert replay["next", *IMAGE].dtype == everything["next", *IMAGE].dtype
    shutil.rmtree(tmp_path / "frames")
    for key in ("action", "index", ("next", "reward"), ("observation", "state"), ("next", "observation", "state")):
        assert torch.equal(replay[key], everything[key])
    with pytest.raises(KeyError):
        replay["actions"]


def test_branches_and_keys_that_a_function_makes_from_frames_are_whole(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=10)
    replay.extend(episode := make_episode(0, 4))
    assert_same(replay["observation"], episode["observation"])
    assert_same(replay["next"], episode["next"])
    view = replay.view(transform=lambda steps: steps.set("action", steps[IMAGE][:, 0, 0]))
    assert torch.equal(view["action"], episode[IMAGE][:, 0, 0])


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="only Linux has a way to empty the page cache")
def test_a_cold_buffer_reads_little_for_a_batch_and_reads_ahead_for_a_pass(tmp_path):
    def cost(read):
        """Bytes read from the disk, and the times that the reader had to wait for a page."""
        for path in tmp_path.glob("*.bin"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        replay, before = lr.ExperienceReplay(tmp_path, seed=0), resource.getrusage(resource.RUSAGE_SELF)
        read(replay)
        after = resource.getrusage(resource.RUSAGE_SELF)
        del replay
        gc.collect()  # mapped pages stay cached
        return 512 * (after.ru_inblock - before.ru_inblock), after.ru_majflt - before.ru_majflt

    frame = 3 * 5 * 2000
    with lr.ExperienceReplay(tmp_path, capacity=1000) as writer:
        writer.extend(make_episode(0, 1000, width=2000))
    del writer
    gc.collect()
    read, waits = cost(lambda replay: replay.episodes()[0])
    if read < 1000 * frame:
        pytest.skip("the temporary folder is not on a disk")
    assert waits < read / mmap.PAGESIZE / 10
    read, waits = cost(lambda replay: replay.sample(16))
    assert read < 2 * (16 * 2 * frame)
    assert waits < read / mmap.PAGESIZE / 5


def test_one_key_of_many_steps_is_whole_across_the_rings_seam_and_under_edits(tmp_path, monkeypatch):
    monkeypatch.setattr("lerobot_rl.replay.sampling.one_key._BLOCK", 4)
    replay = lr.ExperienceReplay(tmp_path, capacity=23)
    for tag in range(6):
        replay.extend(make_episode(tag, 5))
    replay.edit(3, drop=True)
    replay.edit(4, reward=7.0)
    everything = replay[:]
    for key in ("action", "index", ("next", "reward"), ("observation", "state"), ("next", "observation", "state")):
        assert torch.equal(replay[key], everything[key])
