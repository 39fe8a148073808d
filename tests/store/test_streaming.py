"""Unfinished episodes on disk. A copy of a live folder is what a kill at that moment would leave."""

import contextlib
import gc
import itertools
import os
import shutil
import threading
import time
import tracemalloc

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl import durable
from lerobot_rl.media import jpeg
from lerobot_rl.store import autosave
from lerobot_rl.testing.crashes import kill_streams
from lerobot_rl.testing.episodes import WIDE, assert_same, assert_untorn, make_episode, stored_images, with_images
from tests.paths import FIXTURES
from tests.store.disks import Faults, PowerLoss, sync_as_the_thread_would
from tests.store.interrupts import interrupted

pytestmark = pytest.mark.usefixtures("no_syncs")
names = itertools.count()


def wide(tag, length):
    return make_episode(tag, length, terminal=True, width=WIDE)


def add(replay, steps, **options):
    for step in steps:
        replay.add(step, **options)


def next_writer(folder):
    return lr.ExperienceReplay(folder, capacity=lr.ExperienceReplay(folder).capacity)


def after_a_kill(replay):
    return next_writer(shutil.copytree(replay.root, replay.root.with_name(f"killed-{next(names)}")))


def contents(replay):
    """The tag and last step's number of each episode, all of which must be sound."""
    assert replay.verify() == []
    episodes = list(replay.episodes())
    for episode in episodes:
        assert_untorn(episode)
    return [tuple(episode["next", "observation", "state"][-1].long().tolist()) for episode in episodes]


def leftovers(replay):
    return sorted(path.name for path in replay.root.glob("unfinished/*"))


@pytest.fixture
def replay(tmp_path, saving_every_step):
    return lr.ExperienceReplay(tmp_path / "live", capacity=12, frames="jpeg")


def test_kills_keep_finished_episodes_and_the_start_of_the_unfinished_one(tmp_path):
    assert len(kill_streams(tmp_path, kills=8)) == 8
    assert lr.ExperienceReplay(tmp_path).episodes_written >= 1


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_the_next_writer_keeps_each_stream_as_truncated_and_only_once(tmp_path, saving_every_step, frames):
    replay = lr.ExperienceReplay(tmp_path / "live", capacity=20, frames=frames)
    add(replay, wide(1, 9)[:4], stream="left")
    add(replay, wide(2, 9)[:3], stream="right")
    assert len(lr.ExperienceReplay(replay.root, capacity=20)) == 0  # their writer is alive
    recovered = after_a_kill(replay)
    for kept, (tag, length) in zip(recovered.episodes(), [(1, 4), (2, 2)], strict=True):
        expected = make_episode(tag, length, width=WIDE)
        assert_same(kept, with_images(expected, stored_images(WIDE)) if frames else expected)
    assert leftovers(recovered) == []
    shutil.copytree(replay.root / "unfinished", recovered.root / "unfinished", dirs_exist_ok=True)
    assert after_a_kill(recovered).write_count == 6


def test_a_version_1_buffer_streams_too(tmp_path, saving_every_step):
    folder = shutil.copytree(FIXTURES / "buffer_v1", tmp_path / "live")
    add(replay := lr.ExperienceReplay(folder), make_episode(3, 9)[:4])
    assert contents(after_a_kill(replay))[-2:] == [(2, 4), (3, 3)]


def test_a_writer_that_pauses_is_saved_and_synced_by_another_thread(tmp_path, monkeypatch):
    replay, syncers = lr.ExperienceReplay(tmp_path / "live", capacity=12, frames="jpeg"), []
    monkeypatch.setattr(durable, "sync", lambda _: syncers.append(threading.current_thread()))
    add(replay, wide(1, 9)[:3])
    monkeypatch.setattr(autosave, "PERIOD", 0)
    for _ in range(3000):
        if syncers:
            break
        time.sleep(0.01)
    assert syncers[0] is not threading.current_thread()
    assert contents(after_a_kill(replay)) == [(1, 3)]


def test_a_step_syncs_nothing_and_encodes_its_one_new_frame(replay, monkeypatch):
    encoded, encode = [], jpeg.encode
    monkeypatch.setattr(jpeg, "encode", lambda frame: encoded.append(frame) or encode(frame))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(durable, "sync", lambda _: pytest.fail("a step waited for a sync"))
        add(replay, wide(1, 9)[:8])
    inode = next(replay.root.glob("unfinished/*.frames")).stat().st_ino
    replay.add(wide(1, 9)[8])
    assert len(encoded) == 10
    status = (replay.root / "frames/0.bin").stat()
    assert (status.st_ino, status.st_size) == (inode, 16 + sum(len(encode(frame)) for frame in encoded))


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_memory_does_not_grow_with_the_episode(tmp_path, saving_every_step, frames):
    replay = lr.ExperienceReplay(tmp_path, capacity=100, frames=frames)
    steps = make_episode(1, 61, width=2000).unbind(0)
    add(replay, steps[:10])
    tracemalloc.start()
    add(replay, steps[10:60])
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 4 * steps[0]["observation", "image"].nbytes


def test_a_discarded_episode_leaves_nothing(tmp_path, saving_every_step):
    replay = lr.ExperienceReplay(tmp_path / "live", capacity=16, frames="jpeg")
    add(replay, wide(1, 9)[:4], stream="kept")
    add(replay, wide(2, 9)[:4])
    add(replay, torch.stack([wide(3, 9), wide(4, 9)], 1)[:4])
    replay.discard()
    assert len(list(replay.root.glob("unfinished/*.frames"))) == 1
    assert contents(after_a_kill(replay)) == [(1, 4)]
    add(replay, wide(2, 3))
    replay.discard("kept")
    replay.close()
    assert (contents(replay), leftovers(replay)) == ([(2, 3)], [])


def test_discarding_the_first_episode_leaves_the_schema_open(replay):
    add(replay, wide(1, 9)[:4])
    replay.discard()
    assert len(replay.extend(make_episode(1, 3, image=False))) == 3


def test_steps_that_are_emptied_do_not_come_back(replay):
    add(replay, wide(1, 20)[:12])
    replay.empty()
    assert len(after_a_kill(replay)) == 0


@pytest.mark.parametrize("suffix", ["rows", "f9", "frames"])
@pytest.mark.parametrize("harm", ["cut", "zeroed"])
def test_damage_to_a_journal_costs_only_the_steps_from_there_on(replay, tmp_path, suffix, harm):
    add(replay, wide(1, 12)[:11])
    folder = shutil.copytree(replay.root, tmp_path / "copy")
    path = next(folder.glob(f"unfinished/*.{suffix}"))
    content = path.read_bytes()
    place = len(content) * 3 // 4 if suffix == "frames" else len(content) // 2  # the others have room for 16 steps
    path.write_bytes(content[:place] + (b"" if harm == "cut" else bytes(60) + content[place + 60 :]))
    ((tag, length),) = contents(next_writer(folder))
    assert tag == 1
    assert 5 <= length < 10


def test_a_journal_that_cannot_be_kept_now_waits_for_the_next_writer(replay, tmp_path):
    replay.extend(wide(0, 10))
    add(replay, wide(1, 9)[:5])
    for nth in itertools.count():
        folder = shutil.copytree(replay.root, tmp_path / str(nth))
        with pytest.MonkeyPatch.context() as monkeypatch:
            faults = Faults(monkeypatch, nth)
            with (
                contextlib.suppress(lr.LeRobotRLError) if nth < 2 else contextlib.nullcontext()
            ):  # as it takes the lock
                next_writer(folder).close()
        assert contents(recovered := next_writer(folder)) == [(0, 10), (1, 4)]
        assert leftovers(recovered) == []
        if faults.countdown >= 0:
            break
    assert nth > 10


def test_a_failure_at_each_write_and_sync_refuses_one_step_that_can_be_written_again(tmp_path, saving_every_step):
    for nth in itertools.count():
        replay = lr.ExperienceReplay(tmp_path / str(nth), capacity=12, frames="jpeg")
        replay.extend(wide(0, 10))
        with pytest.MonkeyPatch.context() as monkeypatch:
            faults = Faults(monkeypatch, nth)
            for number, step in enumerate(wide(1, 3)):
                try:
                    replay.add(step)
                except lr.LeRobotRLError:
                    kept = contents(after_a_kill(replay))
                    assert sum(length for _, length in kept[1:]) in (number - 1, number, number + 1)
                    if replay.episodes_written == 1:
                        replay.extend(wide(2, 2), stream="takes the episode's number")
                        replay.add(step)
        assert contents(replay)[-1] == (1, 3)
        assert contents(after_a_kill(replay)) == contents(replay)
        if faults.countdown >= 0:
            break
    assert nth > 20


def test_a_keyboard_interrupt_at_any_point_of_a_streamed_commit_stores_it_once(tmp_path, saving_every_step):
    def interrupt():
        raise KeyboardInterrupt

    first, steps = wide(0, 2), wide(1, 3).unbind(0)
    for nth in itertools.count(0, 11):
        replay = lr.ExperienceReplay(tmp_path / str(nth), capacity=3, frames="jpeg")
        replay.extend(first)
        add(replay, steps[:2])
        with contextlib.suppress(KeyboardInterrupt), interrupted(nth, interrupt) as calls:
            replay.add(steps[2])
        replay.close()
        recovered = next_writer(replay.root)
        assert (recovered.episodes_written, contents(recovered)[-1]) in ((2, (1, 2)), (2, (1, 3)))
        if not calls:
            break
    assert nth > 300


def test_power_loss_keeps_what_was_synced_once_and_nothing_that_was_discarded(replay, tmp_path):
    replay.extend(wide(0, 9))
    lengths = {0: (9, 9), 1: (0, 4), 2: (0, 2), 3: (0, 4)}  # the least and the most that may be kept of each tag
    with PowerLoss(replay.root, promised=dict(lengths)) as disk:
        for tag, length in ((1, 4), (2, 2), (3, 4)):
            for saved, step in enumerate(wide(tag, 4)[:length]):
                replay.add(step)
                sync_as_the_thread_would(replay)
                if tag != 2:
                    lengths[tag] = (4 if saved == 3 else saved, 4)
                    disk.promise(dict(lengths))
            if tag == 2:
                replay.discard()
                lengths[tag] = (0, 0)
                disk.promise(dict(lengths))
    assert len(disk.outcomes) > 80
    for folder, promised in disk.folders(tmp_path):
        recovered = next_writer(folder)
        kept = contents(recovered)
        assert len(dict(kept)) == len(kept) == recovered.episodes_written == len(os.listdir(folder / "frames"))
        assert all(least <= dict(kept).get(tag, 0) <= most for tag, (least, most) in promised.items())
        assert leftovers(recovered) == []
