import contextlib
import itertools
import json
import os
import resource
import shutil
import threading

import numpy as np
import pytest
import torch
from torchrl.data import SliceSampler

import lerobot_rl as lr
from lerobot_rl import durable
from lerobot_rl.testing.crashes import CAPACITY, assert_recovered, kill_repeatedly, length_of, processes, start_writer
from lerobot_rl.testing.episodes import WIDE, assert_same, assert_untorn, make_episode
from tests.paths import FIXTURES
from tests.store.disks import Faults, PowerLoss
from tests.store.interrupts import interrupted


def filled(folder, episodes=8, frames=None):
    replay = lr.ExperienceReplay(folder, capacity=CAPACITY, frames=frames)
    for tag in range(episodes):
        replay.extend(make_episode(tag, length_of(tag), width=WIDE if frames else 7))
    return replay


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_kills_at_random_instants_lose_and_tear_nothing(tmp_path, frames):
    kill_repeatedly(tmp_path, kills=8, frames=frames)
    assert lr.ExperienceReplay(tmp_path).write_count > CAPACITY


@pytest.mark.parametrize(
    ("before", "frames"),
    [(0, None), (2, None), (8, None), (7, "jpeg")],
    ids=["first episode", "growing", "overwriting", "overwriting JPEG"],
)
def test_a_failure_at_each_write_and_sync_leaves_the_buffer_usable(tmp_path, no_syncs, before, frames):
    episode = make_episode(before, length_of(before), width=WIDE if frames else 7)
    for nth in itertools.count():
        replay = filled(tmp_path / str(nth), before, frames)
        with pytest.MonkeyPatch.context() as monkeypatch:
            Faults(monkeypatch, nth)
            try:
                replay.extend(episode, origin=("arm", 0))
                break
            except lr.LeRobotRLError as error:
                assert "No space left" in str(error) or "Input/output" in str(error)
        if before:
            assert_recovered(replay.root, before - 1)
        replay.extend(episode, origin=("arm", 0))
        assert not assert_recovered(replay.root, before)
        assert replay.episodes()[-1]["episode"][0] == before
    assert nth >= 10


def test_staged_steps_outlive_a_failed_commit(tmp_path, monkeypatch):
    replay, episode = filled(tmp_path, 1), make_episode(1, 5)
    replay.extend(episode[:4])
    Faults(monkeypatch, 1)
    with pytest.raises(lr.LeRobotRLError):
        replay.add(episode[4])
    replay.add(episode[4])
    assert_same(replay.episodes()[1], episode)


def test_a_failure_between_the_commits_of_one_call_stores_no_staged_step_twice(tmp_path):
    episode = make_episode(0, 5)
    for nth in itertools.count():
        replay = lr.ExperienceReplay(tmp_path / str(nth), capacity=10)
        replay.extend(episode[:4])
        with pytest.MonkeyPatch.context() as monkeypatch, contextlib.suppress(lr.LeRobotRLError):
            Faults(monkeypatch, nth)
            replay.extend(torch.cat([episode[4:], make_episode(1, 8)]))
            break
        replay.close()
        assert replay.write_count in (4, 5, 13)
    assert nth > 20


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_power_loss_at_each_write_and_sync_loses_and_tears_nothing(tmp_path, frames):
    replay = filled(tmp_path / "live", 6, frames)
    with PowerLoss(replay.root, promised=5, cuts=2 if frames else 3) as disk:
        for tag in range(6, 11):
            replay.extend(make_episode(tag, length_of(tag), width=WIDE if frames else 7))
            disk.promise(tag)
    assert len(disk.outcomes) > 100
    for folder, acknowledged in disk.folders(tmp_path):
        assert_recovered(folder, acknowledged)


def fill_until_the_disk_refuses(folder, report):
    replay = lr.ExperienceReplay(folder, capacity=10**6)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, hard))
    try:
        for tag in range(1000):
            replay.extend(make_episode(tag, 10))
    except lr.LeRobotRLError as error:
        stored = len(replay)
        assert_untorn(replay.sample(100))
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        replay.extend(make_episode(tag, 10))
        report.put((str(error), stored, tag, len(replay)))


def test_a_disk_that_refuses_to_grow_is_an_error_and_not_a_signal(tmp_path):
    report = processes.SimpleQueue()
    child = processes.Process(target=fill_until_the_disk_refuses, args=(tmp_path, report))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert not report.empty()
    message, stored, tag, afterwards = report.get()
    assert str(tmp_path) in message
    assert (stored, afterwards) == (10 * tag, 10 * tag + 10)


@pytest.fixture
def busy_folder(tmp_path):
    writer, reports = start_writer(tmp_path)

    def drain():
        with pytest.raises(EOFError):
            while True:
                reports.recv()

    drainer = threading.Thread(target=drain)
    drainer.start()
    yield tmp_path, writer
    writer.kill()
    drainer.join()


def test_a_second_writer_is_refused_by_name(busy_folder):
    folder, writer = busy_folder
    with pytest.raises(lr.LeRobotRLError, match=f"already has a writer: process {writer.pid}"):
        lr.ExperienceReplay(folder, capacity=CAPACITY)
    with pytest.raises(lr.LeRobotRLError, match=f"already has a writer: process {writer.pid}"):
        lr.ExperienceReplay(folder).extend(make_episode(0, 1))


@pytest.mark.parametrize("sampler", [lr.UniformSampler(), lr.WindowSampler(2, pad=True), lr.PrioritizedSampler()])
def test_another_process_reads_whole_steps_while_the_ring_turns(busy_folder, sampler):
    replay = lr.ExperienceReplay(busy_folder[0], sampler=sampler)
    start = replay.write_count
    while replay.write_count < start + 20 * CAPACITY:
        batch = replay.sample(500)
        assert len(batch) == 500
        assert_untorn(batch[batch["collector", "mask"]] if sampler.pad else batch)
        for episode in replay.episodes():
            assert_untorn(episode)
        assert replay.verify() == []


@pytest.mark.parametrize("options", [{}, {"prefetch": 3}, {"sampler": SliceSampler(slice_len=2, truncated_key=None)}])
def test_sampling_while_a_thread_writes_never_sees_half_a_row(tmp_path, options):
    replay = lr.ExperienceReplay(tmp_path, capacity=CAPACITY, batch_size=128, **options)
    replay.extend(make_episode(0, 9))
    writer = threading.Thread(target=lambda: [replay.extend(make_episode(tag, 9)) for tag in range(1, 100)])
    writer.start()
    while writer.is_alive():
        assert_untorn(replay.sample())
    assert replay.write_count == 900


@pytest.mark.parametrize("options", [{}, {"frame_stack": 2, "n_step": 2}], ids=str)
def test_a_commit_at_any_point_of_a_read_tears_nothing(tmp_path, monkeypatch, options):
    """As when the ring starts a new lap under the prefetch thread."""
    monkeypatch.setattr(durable, "sync", lambda _: None)  # for speed
    for nth in itertools.count(0, 3):
        replay = lr.ExperienceReplay(tmp_path / str(nth), capacity=10, seed=0, **options)
        replay.extend(torch.cat([make_episode(tag, 6) for tag in range(3)]))
        with interrupted(nth, lambda: replay.extend(make_episode(3, 4))) as calls:  # noqa: B023
            batch = replay.sample(40)
        if not calls:
            break
        expected = torch.cat([make_episode(tag, 6) for tag in range(4)])[batch["index"]]
        assert torch.equal(batch["action"], expected["action"])
        for key in (("observation", "state"), ("observation", "image")):
            assert torch.equal(batch[key][:, -1] if options else batch[key], expected[key])
        assert (batch["next", "observation", "state"][..., 0].reshape(40, -1) == batch["episode"][:, None]).all()


def test_reading_everything_keeps_up_with_a_writer(tmp_path):
    replay, tags = filled(tmp_path), itertools.count(8)
    for nth in range(0, 120, 4):
        with interrupted(nth, lambda: replay.extend(make_episode(next(tags), 3))):
            steps = replay[:]
        assert_untorn(steps)
        assert len(steps["index"].unique()) == CAPACITY


@pytest.mark.parametrize("name", ["rows.bin", "f9.bin", "finals.bin", "episodes.bin", "head", "schema.json"])
@pytest.mark.parametrize("harm", ["cut", "missing"])
def test_a_cut_or_missing_file_is_named(tmp_path, name, harm):
    filled(tmp_path).close()
    path = tmp_path / name
    os.truncate(path, path.stat().st_size // 2) if harm == "cut" else path.unlink()
    with pytest.raises(lr.LeRobotRLError, match=name):
        lr.ExperienceReplay(tmp_path)


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["episodes.bin", "head"])
def test_a_damaged_index_is_refused(tmp_path, name):
    filled(tmp_path).close()
    flip_bit(tmp_path / name, 9)
    with pytest.raises(lr.LeRobotRLError, match=f"{name}.* checksum"):
        lr.ExperienceReplay(tmp_path)


@pytest.mark.parametrize("name", ["rows.bin", "f9.bin", "finals.bin"])
def test_verify_finds_the_episode_of_any_flipped_bit(tmp_path, name):
    replay = lr.ExperienceReplay(tmp_path / "sound", capacity=12)
    replay.extend(torch.cat([make_episode(tag, 4) for tag in range(3)]))
    size = (replay.root / name).stat().st_size
    for offset in np.random.default_rng(0).choice(size, 12, replace=False):
        copy = shutil.copytree(replay.root, tmp_path / str(offset))
        flip_bit(copy / name, offset)
        assert lr.ExperienceReplay(copy).verify() == [offset * 3 // size]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"needs": ["labels", "holograms"]}, "holograms.*Upgrade"),
        ({"capacity": 50}, "checksum"),
    ],
)
def test_a_newer_or_edited_manifest_is_refused(tmp_path, edit, message):
    filled(tmp_path).close()
    manifest = tmp_path / "buffer.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | edit))
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.ExperienceReplay(tmp_path)


def test_a_buffer_that_lost_its_manifest_is_not_overwritten(tmp_path):
    filled(tmp_path).close()
    (tmp_path / "buffer.json").unlink()
    with pytest.raises(lr.LeRobotRLError, match="no buffer.json"):
        lr.ExperienceReplay(tmp_path, capacity=CAPACITY)


def test_format_version_1_opens_whole(tmp_path):
    folder = shutil.copytree(FIXTURES / "buffer_v1", tmp_path / "buffer")
    replay = lr.ExperienceReplay(folder, sampler=lr.PrioritizedSampler())
    assert_same(torch.cat(list(replay.episodes())), torch.cat([make_episode(tag, 4) for tag in range(3)])[-10:])
    assert replay.verify() == []
    replay.derive(("observation", "twice"), producer="twice")
    replay.loads(folder.parent / "buffer/state")
    batch = replay.sample(50)
    assert set(batch["index"].tolist()) == {5}
    assert torch.equal(batch["next", "observation", "twice"], 2 * batch["next", "observation", "state"])
    assert len(replay.extend(make_episode(0, 4), origin=("arm", 0))) == 0
    assert len(replay.extend(make_episode(3, 4))) == 4
