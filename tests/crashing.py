"""Real writer processes to kill. The tests kill a few, and benchmarks/kills.py many."""

import multiprocessing
import os
import signal
import time

import numpy as np

import lerobot_rl as lr
from tests.fakes import assert_untorn, make_episode

CAPACITY = 60

# Children fork from a server that has already imported torch, so each starts in milliseconds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.crashing", "lerobot_rl.replay.buffer"])


def length_of(tag):
    return 1 + tag * 7 % 23


def write_for_ever(folder, report, pause=0.0):
    """Write episode after episode, tagged with their numbers, and report each once `extend` has returned."""
    replay = lr.ExperienceReplay(folder, capacity=CAPACITY)
    tag = int(replay.episodes()[-1]["episode"][0]) + 1 if len(replay) else 0
    episodes = (make_episode(number, length_of(number)) for number in range(tag, 10**6))
    for number, episode in enumerate(episodes, tag):
        replay.extend(episode)
        report.send(number)
        time.sleep(pause)


def start_writer(folder, pause=0.0):
    """A process that has committed at least one episode, and the pipe on which it reports."""
    reports, report = processes.Pipe(duplex=False)
    writer = processes.Process(target=write_for_ever, args=(folder, report, pause), daemon=True)
    writer.start()
    report.close()
    assert reports.poll(120)
    return writer, reports


def assert_recovered(folder, acknowledged):
    """The folder holds episode `acknowledged`, is exact, and lacks only what the write in flight had to evict."""
    replay = lr.ExperienceReplay(folder, read_only=True)
    episodes = list(replay.episodes())
    newest = int(episodes[-1]["episode"][0])
    assert newest in (acknowledged, acknowledged + 1)
    written = sum(map(length_of, range(newest + 1)))
    assert len(replay) in (min(written, CAPACITY), min(written, CAPACITY - length_of(newest + 1)))
    for number, episode in enumerate(episodes, newest + 1 - len(episodes)):
        assert_untorn(episode)
        assert episode["observation", "state"][-1].tolist() == [number, length_of(number) - 1]
        assert len(episode) == length_of(number) or episode is episodes[0]
    assert_untorn(replay.sample(200))
    assert replay.verify() == []
    return len(replay) < min(written, CAPACITY)


def kill_repeatedly(folder, kills, seed=0):
    """Returns how many kills fell between an eviction and its commit."""
    random = np.random.default_rng(seed)
    while_overwriting = 0
    for _ in range(kills):
        writer, reports = start_writer(folder)
        time.sleep(random.uniform(0, 0.05))
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        try:
            while True:
                acknowledged = reports.recv()
        except EOFError:
            while_overwriting += assert_recovered(folder, acknowledged)
    return while_overwriting
