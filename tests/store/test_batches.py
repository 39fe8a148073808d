"""Steps of many envs at once, beside a naive model that keeps a list for each env."""

import collections
import contextlib
import itertools
import os
import resource
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack

import lerobot_rl as lr
from lerobot_rl import durable
from lerobot_rl.store import autosave
from lerobot_rl.testing.crashes import kill_batches
from lerobot_rl.testing.episodes import WIDE, FakeEnvs, assert_same, assert_untorn, make_episode, steps_in
from tests.paths import FIXTURES
from tests.store.disks import Faults, PowerLoss, sync_as_the_thread_would
from tests.store.interrupts import interrupted

pytestmark = pytest.mark.usefixtures("no_syncs")
STATE = ("observation", "state")


def length_of(tag):
    return [2, 19, 1, 5, 34, 3][tag % 6]


def stored_lengths(replay):
    """By tag. Each episode must be sound, and be stored once."""
    assert replay.verify() == []
    lengths = {}
    for episode in replay.episodes():
        assert_untorn(episode)
        tag = steps_in(episode)[0][0]
        assert tag not in lengths
        assert episode["next", "done"][:, 0].tolist() == [False] * (len(episode) - 1) + [True]
        lengths[tag] = len(episode)
    return lengths


def reopened(folder):
    return lr.ExperienceReplay(folder, lr.ExperienceReplay(folder).capacity)


@pytest.mark.parametrize(("seed", "frames"), [(0, None), (1, None), (2, None), (3, "jpeg")])
def test_any_mix_of_writes_stores_what_each_env_did(tmp_path, saving_every_step, seed, frames):
    random = np.random.default_rng(seed)
    replay = lr.ExperienceReplay(tmp_path / "live", 10_000, frames=frames)
    streams = {
        name: FakeEnvs(count, length_of, 1000 * name, WIDE if frames else 7) for name, count in enumerate([5, 2])
    }
    taken = collections.Counter()
    for _ in range(60):
        name = int(random.integers(2))
        envs = streams[name]
        action = random.choice(["add", "extend", "discard", "cut", "jump"], p=[0.6, 0.25, 0.05, 0.05, 0.05])
        if action in ("add", "extend"):
            batches = []
            for _ in range(1 if action == "add" else random.integers(1, 7)):
                active = random.random(len(envs.times)) < random.choice([0.6, 1])
                taken.update(itertools.compress(envs.tags, active))
                batches.append(envs.step(active))
            before = replay.writer.steps_written() - len(replay.writer.stage or ())
            steps = torch.stack(batches, 1)
            steps["task"] = NonTensorStack(
                *(NonTensorStack(*row) for row in (-steps["action"][..., 0]).long().tolist())
            )
            written = replay.add(steps[:, 0], stream=name) if action == "add" else replay.extend(steps, stream=name)
            assert written.tolist() == list(range(before, len(replay)))
            assert replay.write_count == taken.total()
            continue
        if action == "discard":
            replay.discard(name)
            for tag in envs.tags:
                del taken[tag]
        if action == "cut":
            replay.cut(name)
        for env in range(1 if action == "jump" else len(envs.times)):
            envs.reset(env)
        if action == "jump":  # the next step of that env shows it
            taken.update(envs.tags)
            replay.add(envs.step().set_non_tensor("task", None), stream=name)

    replay.extend(make_episode(9999, 1, width=WIDE if frames else 7), task=9999)  # which saves all before it
    taken[9999] = 1
    killed = reopened(shutil.copytree(replay.root, tmp_path / "killed"))
    replay.close()
    for buffer in (replay, killed):
        assert stored_lengths(buffer) == taken
        assert not list(buffer.root.glob("unfinished/*"))
        for episode in buffer.episodes():
            tag = steps_in(episode)[0][0]
            assert episode["task"] == tag or (episode["task"] is None and len(episode) == 1)
            assert episode["next", "terminated"][-1] == (tag % 2 == 0 and len(episode) == length_of(tag))


def test_the_episodes_that_end_in_a_call_share_one_commit(tmp_path, monkeypatch, no_timed_saves):
    syncs = {}
    for count in (2, 200):
        replay = lr.ExperienceReplay(tmp_path / str(count), 10_000)
        envs = FakeEnvs(count, lambda _: 2)
        for _ in range(3):
            replay.add(envs.step())
        syncs[count] = []
        monkeypatch.setattr(durable, "sync", syncs[count].append)
        assert len(replay.add(envs.step())) == 2 * count
        monkeypatch.setattr(durable, "sync", lambda _: None)
    assert len(syncs[2]) == len(syncs[200]) > 0


def test_one_bad_row_refuses_the_batch_and_changes_nothing():
    replay = lr.ExperienceReplay(None, 100)
    envs = FakeEnvs(3, length_of)
    replay.add(envs.step())
    batch = envs.step()
    for key, value in (("action", torch.nan), (("next", *STATE), torch.nan), (STATE, torch.inf)):
        bad = batch.clone()
        bad[key][1] = value
        with pytest.raises(lr.LeRobotRLError, match="not finite at step 1"):
            replay.add(bad)
    for mask in (torch.ones(3), torch.ones(3, 2, dtype=torch.bool)):
        with pytest.raises(lr.LeRobotRLError, match="'collector.mask' is"):
            replay.add(batch.clone().set(("collector", "mask"), mask))
    assert (len(replay), replay.write_count) == (1, 3)
    replay.add(batch)
    replay.flush()
    assert stored_lengths(replay) == {0: 2, 1: 2, 2: 1, 3: 1}


def test_the_rows_of_idle_envs_are_not_looked_at():
    replay = lr.ExperienceReplay(None, 100)
    envs = FakeEnvs(2, lambda _: 2)
    for active in ([True, False], [False, False], [False, True], [True, True]):
        batch = envs.step(active)
        batch["action"][~batch["collector", "mask"]] = torch.nan
        replay.add(batch)
    assert stored_lengths(replay) == {0: 2, 1: 2}


@pytest.mark.parametrize("frames", [None, "jpeg"])
@pytest.mark.parametrize("at_once", [False, True])
def test_nothing_bootstraps_from_the_nan_that_an_env_gives_after_an_end(frames, at_once):
    replay = lr.ExperienceReplay(None, 100, frames=frames)
    envs = FakeEnvs(4, lambda tag: [3, 3, 1, 1][tag % 4], width=WIDE if frames else 7)  # even tags are terminal
    steps = torch.stack([envs.step() for _ in range(4)], 1)
    steps["next", *STATE][steps["next", "done"][..., 0]] = torch.nan
    for batch in [steps] if at_once else steps.split(1, 1):
        replay.extend(batch)
    assert steps["next", *STATE].isnan().any()  # the caller's are left alone
    replay.flush()
    stored = replay[:]
    is_terminal = stored["next", "terminated"][:, 0]
    assert_untorn(stored[~is_terminal])
    assert_same(stored[is_terminal]["next", "observation"], stored[is_terminal]["observation"])
    lacks_its_next = (steps["next", "truncated"][..., 0]).reshape(-1).tolist()
    assert sorted(steps_in(stored)) == sorted(
        itertools.compress(steps_in(steps), [not lost for lost in lacks_its_next])
    )
    assert is_terminal.sum() == steps["next", "terminated"].sum()
    assert stored["next", "done"].sum() == replay.num_episodes


def test_a_task_goes_on_after_a_cut_and_passes_to_no_other_stream():
    replay = lr.ExperienceReplay(None, 6)
    envs = FakeEnvs(2, lambda tag: 9 if tag == 0 else 3)
    replay.add(envs.step(), task="lift")
    for active in [[True, False]] * 4 + [[False, True]] * 2:  # the first is cut, and then the second ends
        replay.add(envs.step(active))
    replay.extend(make_episode(7, 9)[:1], stream="other")
    replay.add(envs.step([True, False]))
    replay.flush()
    assert {steps_in(each)[-1]: each["task"] for each in replay.episodes()[-2:]} == {(7, 0): None, (0, 5): "lift"}


def test_trajectories_that_a_collector_drops_do_not_grow_the_journal_for_ever():
    replay = lr.ExperienceReplay(None, 10)
    sizes = []
    for tag in range(30):
        replay.extend(make_episode(tag, 9)[:4].set(("collector", "traj_ids"), torch.full([4], tag)))
        sizes.append(next(replay.root.glob("unfinished/*.rows")).stat().st_size)
    assert sizes[-1] == sizes[9]
    replay.flush()
    assert replay.write_count == 120
    assert_untorn(replay[:])


@contextlib.contextmanager
def few_descriptors(spare):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + spare, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_encoded_streams_than_descriptors_are_kept_and_recovered(tmp_path, saving_every_step):
    envs = FakeEnvs(100, lambda _: 4, width=WIDE)
    with few_descriptors(60):
        replay = lr.ExperienceReplay(tmp_path / "live", 1000, frames="jpeg")
        for _ in range(3):
            replay.add(envs.step())
        killed = reopened(shutil.copytree(replay.root, tmp_path / "killed"))
        replay.close()
    assert stored_lengths(replay) == dict.fromkeys(range(100), 3)
    assert stored_lengths(killed) == dict.fromkeys(range(100), 2)


@pytest.mark.parametrize("join", [lambda parts, out: lr.convert(parts, out), lambda parts, _: lr.load_dataset(parts)])
def test_more_buffers_than_descriptors_are_merged(tmp_path, join):
    parts = [tmp_path / f"part{tag:02}" for tag in range(50)]
    for tag, part in enumerate(parts):
        with lr.ExperienceReplay(part, 10) as replay:
            episodes = [make_episode(2 * tag + each, 2, image=False) for each in range(2)]
            replay.extend(torch.cat(episodes), task="lift", per_episode={"part": tag})
    with few_descriptors(40):
        merged = join(parts, tmp_path / "merged")
    merged = merged if isinstance(merged, lr.ExperienceReplay) else lr.ExperienceReplay(tmp_path / "merged")
    assert steps_in(merged[:]) == list(itertools.product(range(100), range(2)))


def test_a_slow_disk_does_not_hold_up_the_saving_of_a_paused_writer(tmp_path, monkeypatch):
    replay = lr.ExperienceReplay(tmp_path / "live", 1000, frames="jpeg")
    envs = FakeEnvs(20, lambda _: 4, width=WIDE)
    syncing = threading.Semaphore(0)
    may_sync = threading.Semaphore(0)
    monkeypatch.setattr(autosave, "PERIOD", 0)
    monkeypatch.setattr(autosave, "_POLL", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(durable, "sync", lambda _: (syncing.release(), may_sync.acquire(timeout=30)))
        replay.add(envs.step())
        assert syncing.acquire(timeout=30)
        replay.add(envs.step())
        may_sync.release()
        assert syncing.acquire(timeout=30)  # of the second of twenty files
        folder = shutil.copytree(replay.root, tmp_path / "killed")
    may_sync.release()
    assert stored_lengths(reopened(folder)) == dict.fromkeys(range(20), 2)


def test_frames_are_copied_where_they_cannot_be_linked(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    replay = lr.ExperienceReplay(tmp_path, 100, frames="jpeg")
    envs = FakeEnvs(2, lambda _: 2, width=WIDE)
    for _ in range(2):
        replay.add(envs.step())
    assert stored_lengths(replay) == {0: 2, 1: 2}


def test_kills_of_a_batch_lose_at_most_the_last_step_of_each_env(tmp_path):
    kill_batches(tmp_path, kills=5)
    assert lr.ExperienceReplay(tmp_path).episodes_written > 0


@pytest.mark.parametrize("trouble", ["disk", "interrupt"])
def test_trouble_at_any_point_of_a_write_applies_all_of_it_or_none(tmp_path, saving_every_step, trouble):
    """The write ends two episodes, holds a whole one, continues one and begins two."""

    def interrupt():
        raise KeyboardInterrupt

    envs = FakeEnvs(3, lambda tag: [2, 19, 3, 1, 9, 9][tag])
    first, *rest = (envs.step() for _ in range(4))
    steps = torch.stack(rest, 1)
    for nth in itertools.count(0, 1 if trouble == "disk" else 7):
        replay = lr.ExperienceReplay(tmp_path / str(nth), 100, unfinished=True, seed=0)
        replay.add(first)
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(lr.LeRobotRLError, KeyboardInterrupt):
            if trouble == "disk":
                Faults(patch, nth)
            with interrupted(nth if trouble == "interrupt" else -1, interrupt):
                replay.extend(steps)
            break
        assert len(set(steps_in(replay.sample(200)))) == len(replay) == replay.write_count in (3, 12)
        if replay.write_count == 3:
            replay.extend(steps)
        replay.close()
        assert stored_lengths(replay) == {0: 2, 1: 4, 2: 3, 3: 1, 4: 1, 5: 1}
    assert nth > 10


@pytest.mark.parametrize("frames", [None, "jpeg"])
def test_power_loss_keeps_what_was_synced_of_each_env_though_slots_are_reused(tmp_path, saving_every_step, frames):
    replay = lr.ExperienceReplay(tmp_path / "live", 100, frames=frames, unfinished=True)
    lengths = [2, 5, 3, 4, 2, 3, 9, 9, 9, 9]
    envs = FakeEnvs(3, lengths.__getitem__, width=WIDE if frames else 7)
    replay.extend(make_episode(99, 1, width=WIDE if frames else 7))
    least = {99: 1}
    discarded = set()
    with PowerLoss(replay.root, promised=(dict(least), set()), cuts=1 if frames else 3) as disk:
        for call in range(6):
            saved = dict(zip(envs.tags, envs.times, strict=True))
            replay.add(envs.step())
            sync_as_the_thread_would(replay)
            assert_untorn(replay.sample(10))
            least |= {tag: count if tag in envs.tags else lengths[tag] for tag, count in saved.items()}
            disk.promise((dict(least), set(discarded)))
            if call == 3:
                least |= dict.fromkeys(envs.tags, 0)
                disk.promise((dict(least), set()))
                replay.discard()
                discarded |= set(envs.tags)
                for env in range(3):
                    envs.reset(env)
                disk.promise((dict(least), set(discarded)))
    assert len(disk.outcomes) > 60
    for folder, (promised, gone) in disk.folders(tmp_path):
        kept = stored_lengths(reopened(folder))
        assert all(kept.get(tag, 0) >= count for tag, count in promised.items())
        assert gone.isdisjoint(kept)


def test_a_journal_of_version_3_opens_whole(tmp_path):
    """It has three envs' episodes, in slots that a stored and a discarded one had before."""
    replay = reopened(shutil.copytree(FIXTURES / "journal_v3", tmp_path / "buffer"))
    assert stored_lengths(replay) == {2: 2, 3: 3, 4: 3, 5: 1, 99: 1}
    assert [episode["task"] for episode in replay.episodes()] == ["lift", None, "lift", "lift", "lift"]
    assert not list(replay.root.glob("unfinished/*"))
