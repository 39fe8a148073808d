"""Signal handlers, finalizers and forks."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl import durable
from lerobot_rl.testing.episodes import assert_same, assert_untorn, make_episode
from tests.store.interrupts import interrupted

forked = multiprocessing.get_context("fork")
ENDING, WAITING = make_episode(1, 4), make_episode(2, 2)


@pytest.fixture
def at_every_point(tmp_path, monkeypatch):
    """Yields a buffer in which a commit was interrupted by `handler(replay)`, for each point in that commit."""
    monkeypatch.setattr(durable, "sync", lambda _: None)  # for speed
    first = make_episode(0, 7)

    def run(handler, stride=1):
        for nth in itertools.count(0, stride):
            replay = lr.ExperienceReplay(tmp_path / str(nth), capacity=10)
            replay.extend(first)
            replay.extend(ENDING[:3])
            replay.add(make_episode(2, 3)[0], stream="other")
            with (
                contextlib.suppress(KeyboardInterrupt),
                interrupted(nth, lambda: handler(replay)) as calls,  # noqa: B023
            ):
                try:
                    replay.add(ENDING[3])
                except lr.LeRobotRLError as error:  # the handler came before the write began
                    assert "closed" in str(error)
            if not calls:
                assert nth > 100
                return
            yield replay

    return run


def assert_sound(replay, steps):
    """Each step is stored once, in a folder that reopens."""
    reopened = lr.ExperienceReplay(replay.root)
    assert reopened.verify() == []
    assert reopened.write_count in steps
    assert len(reopened[:]["action"].unique(dim=0)) == len(reopened)
    steps = replay[:]
    assert_untorn(steps.set("frame_id", steps["observation", "state"][:, 1].long()))  # a flush restarts the count


@pytest.mark.parametrize("method", ["flush", "close"])
def test_a_handler_may_flush_or_close_at_any_point_of_a_write(at_every_point, method):
    for replay in at_every_point(lambda replay: getattr(replay, method)(), stride=2):
        assert_sound(replay, {11, 12})
        assert replay.write_count == lr.ExperienceReplay(replay.root).write_count  # nothing is left staged


def test_a_buffer_may_be_dropped_at_any_point_of_another_ones_write(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, capacity=10)
    for nth in range(0, 200, 3):
        holder = [lr.ExperienceReplay(tmp_path)]
        holder[0].extend(make_episode(2 * nth, 3)[:2])
        episode, before = make_episode(2 * nth + 1, 3), replay.write_count
        with interrupted(nth, holder.clear):
            replay.extend(episode)
        holder.clear()
        assert_sound(replay, {before + 5})


def test_a_keyboard_interrupt_at_any_point_of_a_write_leaves_the_buffer_usable(at_every_point):
    def interrupt(_):
        raise KeyboardInterrupt

    for replay in at_every_point(interrupt):
        (other := threading.Thread(target=replay.extend, args=(make_episode(3, 2),), daemon=True)).start()
        other.join(30)
        replay.close()
        assert_sound(replay, {13, 14})


def test_a_write_from_a_signal_handler_is_refused(tmp_path, monkeypatch):
    def handler(*_):
        with pytest.raises(lr.LeRobotRLError, match="in the middle of another write"):
            replay.extend(WAITING)

    replay, previous = lr.ExperienceReplay(tmp_path, capacity=10), signal.signal(signal.SIGUSR1, handler)
    monkeypatch.setattr(durable, "sync", lambda _: signal.raise_signal(signal.SIGUSR1))
    try:
        replay.extend(ENDING)
    finally:
        monkeypatch.undo()
        signal.signal(signal.SIGUSR1, previous)
    assert_same(replay[:], ENDING)


def fork_and_die(folder, ready, finished):
    replay = lr.ExperienceReplay(folder, capacity=10)
    replay.extend(ENDING)
    if not os.fork():
        ready.set()
        finished.wait(60)
    os._exit(0)


def test_a_forked_child_does_not_keep_a_dead_writers_lock(tmp_path):
    ready, finished = forked.Event(), forked.Event()
    (writer := forked.Process(target=fork_and_die, args=(tmp_path, ready, finished))).start()
    try:
        assert ready.wait(60)
        writer.join()
        assert len(lr.ExperienceReplay(tmp_path, capacity=10).extend(WAITING)) == 2
    finally:
        finished.set()


def test_a_forked_child_samples_but_leaves_writing_to_its_parent(tmp_path):
    def child():
        for _ in range(6):
            assert_untorn(replay.sample())
        with pytest.raises(lr.LeRobotRLError, match=f"already has a writer: process {os.getppid()}"):
            replay.extend(WAITING)
        replay.close()

    replay = lr.ExperienceReplay(tmp_path, capacity=10, batch_size=4, prefetch=2)
    replay.extend(ENDING)
    replay.add(WAITING[0])
    replay.sample()
    (process := forked.Process(target=child, daemon=True)).start()
    process.join(30)
    assert process.exitcode == 0
    replay.add(WAITING[1])
    assert_same(replay[:], torch.cat([ENDING, WAITING]))
