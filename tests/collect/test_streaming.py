"""Steps reach the disk as they happen, and encoded frames travel as they are."""

import multiprocessing
import os
import shutil
import signal
import time
import weakref

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.collect import wire
from lerobot_rl.collect.grpc.staging import EpisodeStaging
from lerobot_rl.collect.grpc.upload_queue import UploadQueue
from lerobot_rl.collect.ray.player import Player, play
from lerobot_rl.store import autosave
from lerobot_rl.testing.envs import Webcam, countdown, scripted
from lerobot_rl.testing.episodes import IMAGE, assert_same
from tests.collect.helped_env import Helped, still


@pytest.fixture(autouse=True)
def saving_at_each_step(monkeypatch):
    monkeypatch.setattr(autosave, "PERIOD", 0)


def stored_bytes(replay, number=0):
    return replay.store.read_episode(number)[IMAGE].to_arrays()["data"].tobytes()


def waiting(upload_queue):
    while oldest := upload_queue.oldest(0):
        yield (oldest[0].sender, oldest[0].sequence), wire.decode_episode(oldest[1])
        upload_queue.remove(oldest[0])


@pytest.mark.parametrize("options", [{}, {"num_envs": 2}], ids=str)
@pytest.mark.parametrize("max_steps", [None, 2])
@pytest.mark.parametrize("kind", [Helped, Webcam])
def test_a_buffer_gets_what_would_have_been_yielded_and_nothing_of_a_discarded_take(tmp_path, kind, options, max_steps):
    def episodes(**more):
        return list(lr.rollout(lr.make_env(kind, **options), still, 4, seed=0, max_steps=max_steps, **more))

    replay = lr.ExperienceReplay(tmp_path / "streamed", 100)
    yielded, whole = episodes(replay=replay, frames=False), lr.ExperienceReplay(tmp_path / "whole", 100)
    whole.extend(torch.cat(episodes()))
    replay.close()
    assert_same(replay[:], whole[:])
    assert all(IMAGE not in episode.keys(True) for episode in yielded) and not list(tmp_path.glob("*/unfinished/*"))


def test_without_frames_none_outlives_its_step():
    seen = []

    def policy(step):
        seen.append(weakref.ref(step[IMAGE]))
        assert sum(frame() is not None for frame in seen) <= 2
        return still(step)

    assert lr.eval_policy(lr.make_env(Webcam), policy, 1)["episodes"][0]["steps"] == len(seen) == 6


@pytest.mark.parametrize("num_envs", [None, 2])
def test_an_episode_holds_each_frame_once(num_envs):
    episode = next(lr.rollout(lr.make_env(Webcam, steps=70, num_envs=num_envs), still))
    assert torch.equal(episode[IMAGE][1:], episode["next", *IMAGE][:-1])
    assert episode["next", *IMAGE][:, 0, 0, 0].tolist() == list(range(1, 71))
    frames, later = episode[IMAGE], episode["next", *IMAGE]
    assert later.data_ptr() == frames[1].data_ptr() and frames.is_contiguous() and frames[0, 0, 0, 0] == 0


def test_an_error_cuts_only_its_own_episode(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 100)
    replay.add(next(lr.rollout(countdown(), scripted))[0])
    with pytest.raises(ZeroDivisionError):
        list(lr.rollout(countdown(), lambda step: 1 / 0 if step["step_count"] else scripted(step), replay=replay))
    assert (len(replay), replay.write_count, replay["next", "truncated"].item()) == (1, 2, True)


def _killed_after_four_steps(folder, where):
    torch.set_num_threads(1)  # OpenMP hangs in the child of a process that has used it

    def policy(step):
        if step["step_count"] == 4:
            time.sleep(1)  # of which no step may be lost
            os.kill(os.getpid(), signal.SIGKILL)
        return still(step)

    env = lr.make_env(Webcam)
    if where == "evaluation":
        lr.eval_policy(env, policy, 1, replay=lr.ExperienceReplay(folder, 100, frames="jpeg"))
    with EpisodeStaging(UploadQueue(folder), "jpeg").new() as (take, _):
        next(lr.rollout(env, policy, replay=take))


@pytest.mark.parametrize("where", ["evaluation", "actor"])
def test_a_kill_keeps_the_episode_under_way_as_truncated_and_once(tmp_path, where):
    child = multiprocessing.get_context("fork").Process(target=_killed_after_four_steps, args=[tmp_path / "a", where])
    child.start(), child.join(60)
    assert child.exitcode == -signal.SIGKILL
    replay = lr.ExperienceReplay(tmp_path / ("a" if where == "evaluation" else "learner"), 100)
    if where == "actor":
        shutil.copytree(tmp_path / "a", tmp_path / "as if killed again while packing")
        for upload_queue in map(UploadQueue, (tmp_path / "a", tmp_path / "as if killed again while packing")):
            EpisodeStaging(upload_queue, None).close()
            ((origin, payload),) = waiting(upload_queue)
            payload.write_to(replay, origin)
            assert os.listdir(upload_queue.folder) == ["spool.json"]
    assert replay["next", "truncated"][:, 0].tolist() == [False, False, False, True]
    np.testing.assert_allclose(replay[IMAGE][:, 0, 0, 0], range(4), atol=2)


def test_an_actors_jpeg_bytes_reach_the_learners_buffer_unchanged(tmp_path):
    takes = EpisodeStaging(upload_queue := UploadQueue(tmp_path / "spool"), "jpeg")
    with takes.new() as (take, _):
        next(lr.rollout(lr.make_env(Webcam), still, replay=take))
        played = stored_bytes(take)
    takes.close()
    ((origin, payload),) = waiting(upload_queue)
    assert payload.write_to(replay := lr.ExperienceReplay(tmp_path / "replay", 100), origin)
    assert stored_bytes(replay) == played and len(played) < replay[IMAGE].numel() / 10


def test_a_workers_jpeg_bytes_are_those_that_the_buffer_would_have_made(tmp_path):
    here, there = (lr.ExperienceReplay(tmp_path / name, 100, frames="jpeg") for name in ("here", "there"))
    here.extend(next(lr.rollout(lr.make_env(Webcam), still, seed=1)))
    payload = play(Player(lambda: (lambda: lr.make_env(Webcam), still), 1, 0), seed=1, frames="jpeg")
    wire.decode_episode(payload).write_to(there, None)
    assert stored_bytes(there) == stored_bytes(here) and len(payload) < here[IMAGE].numel() / 10


def test_a_damaged_take_is_set_aside(tmp_path, caplog):
    UploadQueue(tmp_path)
    with lr.ExperienceReplay(tmp_path / f"{1:020d}_{'a' * 32}.take", 2**62) as take:
        take.extend(next(lr.rollout(countdown(), scripted)))
    (take.root / "rows.bin").write_bytes(bytes((take.root / "rows.bin").stat().st_size))
    EpisodeStaging(upload_queue := UploadQueue(tmp_path), None).close()
    assert not upload_queue and list(tmp_path.glob("*.damaged/rows.bin")) and "set aside" in caplog.text


@pytest.mark.parametrize("steps", [64, 65, 130])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_long_episode_is_yielded_whole_and_in_order(steps, num_envs):
    env = lr.make_env("Pendulum-v1", num_envs=num_envs)
    count = lambda step: step.set("action", step["step_count"] / 1000)  # noqa: E731
    for episode in lr.rollout(env, count, 2, max_steps=steps):
        assert (episode["action"][:, 0] * 1000).round().tolist() == list(range(steps))
        assert episode["next", "done"][:, 0].nonzero().tolist() == [[steps - 1]]
