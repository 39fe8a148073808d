"""Real writer processes to kill. The tests kill a few, and benchmarks/kills.py many."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import lerobot_rl as lr
from lerobot_rl.store import autosave
from lerobot_rl.testing.episodes import WIDE, FakeEnvs, assert_untorn, make_episode, steps_in

CAPACITY = 60

# Children fork from a server that has already imported torch, so each starts in milliseconds.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["lerobot_rl.testing.crashes", "lerobot_rl.replay.buffer"])
# Starting a process polls the others, and an exit status can be read only once, so threads take turns.
reaping = threading.Lock()


def length_of(tag: int) -> int:
    return 1 + tag * 7 % 23


def write_for_ever(folder: Path, report: Connection, pause: float = 0.0, frames: str | None = None) -> None:
    """Write episode after episode, tagged with their numbers, and report each once `extend` has returned."""
    replay = lr.ExperienceReplay(folder, capacity=CAPACITY, frames=frames)
    tag = int(replay.episodes()[-1]["episode"][0]) + 1 if len(replay) else 0
    episodes = (make_episode(number, length_of(number), width=WIDE if frames else 7) for number in range(tag, 10**6))
    for number, episode in enumerate(episodes, tag):
        replay.extend(episode)
        report.send(number)
        time.sleep(pause)


def start_writer(folder: Path, *arguments: Any, target: Any = write_for_ever) -> tuple[Any, Connection]:
    """A process that has written at least once, and the pipe on which it reports."""
    reports, report = processes.Pipe(duplex=False)
    writer = processes.Process(target=target, args=(folder, report, *arguments), daemon=True)
    with reaping:
        writer.start()
    report.close()
    assert reports.poll(120)
    return writer, reports


def kill_after(seconds: float, writer: Any, reports: Any) -> list[Any]:
    """Returns all that the writer reported."""
    time.sleep(seconds)
    with reaping:
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
    assert writer.exitcode == -signal.SIGKILL
    received = []
    with contextlib.suppress(EOFError), reports:
        while True:
            received.append(reports.recv())
    return received


def assert_recovered(folder: Path, acknowledged: int) -> bool:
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


def kill_repeatedly(folder: Path, kills: int, seed: int = 0, frames: str | None = None) -> int:
    """Returns how many kills fell between an eviction and its commit."""
    random = np.random.default_rng(seed)
    while_overwriting = 0
    for _ in range(kills):
        acknowledged = kill_after(random.uniform(0, 0.05), *start_writer(folder, 0.0, frames))[-1]
        while_overwriting += assert_recovered(folder, acknowledged)
    return while_overwriting


class Take(NamedTuple):
    """An episode that is streamed. Every fourth is discarded in place of its last step."""

    tag: int
    fps: int | None  # None: as fast as can be, and each step is saved by the next

    @property
    def length(self) -> int:
        return 1 + length_of(self.tag) * (3 if self.fps else 1)

    @property
    def is_discarded(self) -> bool:
        return self.tag % 4 == 3


def stream_for_ever(folder: Path, report: Connection, first_tag: int, fps: int | None) -> None:
    """Reports the tag and the time whenever an `add` or a `discard` has returned."""
    if not fps:
        autosave.PERIOD = 0
    replay = lr.ExperienceReplay(folder)
    for take in (Take(tag, fps) for tag in itertools.count(first_tag)):
        for number, step in enumerate(make_episode(take.tag, take.length, terminal=True, width=WIDE), 1):
            if take.is_discarded and number == take.length:
                replay.discard()
            else:
                replay.add(step)
            report.send((take.tag, time.monotonic()))
            time.sleep(1 / fps if fps else 0)


def kill_streams(folder: Path, kills: int, seed: int = 0, fps: int | None = None) -> list[float]:
    """Kill writers that stream JPEG frames. Returns the seconds of its unfinished episode that each kill cost."""
    random, losses = np.random.default_rng(seed), []
    lr.ExperienceReplay(folder, capacity=3 * CAPACITY, frames="jpeg").close()
    for first_tag in range(0, 1000 * kills, 1000):
        before = lr.ExperienceReplay(folder).episodes_written
        started = start_writer(folder, first_tag + int(random.integers(100)), fps, target=stream_for_ever)
        reports = kill_after(random.uniform(0, 2.5 if fps else 0.08), *started)
        with lr.ExperienceReplay(folder, capacity=3 * CAPACITY) as replay:
            losses.append(assert_streams_kept(replay, before, reports, fps))
    return losses


def assert_streams_kept(replay: Any, before: int, reports: Any, fps: int | None) -> float:
    """From episode `before` on, the buffer has each finished take once, and then the start of the one under way."""
    counts = collections.Counter(tag for tag, _ in reports)
    ended = [take for tag, count in counts.items() if count == (take := Take(tag, fps)).length]
    under_way = Take(ended[-1].tag + 1 if ended else reports[0][0], fps)
    finished = [take for take in ended if not take.is_discarded]
    records = replay.storage.folder.latest().table[before:]
    lengths = (records["stop"] - records["start"]).tolist()
    assert lengths[: len(finished)] == [take.length for take in finished]
    assert len(lengths) <= len(finished) + 1

    takes = dict(enumerate([*finished, under_way], before))
    for episode in replay.episodes():
        assert_untorn(episode)
        if int(episode["episode"][0]) in takes:
            take = takes[int(episode["episode"][0])]
            assert episode["observation", "state"][0, 0] == take.tag
            is_whole = episode["frame_id"][-1] == take.length - 1
            assert episode["next", "terminated" if is_whole else "truncated"][-1]
    assert replay.verify() == []
    assert not list(replay.root.glob("unfinished/*"))
    assert len(list(replay.root.glob("frames/*"))) == replay.num_episodes

    kept = sum(lengths[len(finished) :])
    lost = [moment for tag, moment in reports if tag == under_way.tag][kept:]
    if not lost or (under_way.is_discarded and counts[under_way.tag] == under_way.length - 1):
        return 0.0
    assert fps or len(lost) == 1
    return lost[-1] - lost[0] + (1 / fps if fps else 0)


def step_envs_for_ever(folder: Path, report: Connection, first_tag: int, count: int) -> None:
    """Add steps of a batch of envs, and sample them. Reports each step once its `add` has returned."""
    autosave.PERIOD = 0  # each add saves the one before
    replay = lr.ExperienceReplay(folder, unfinished=True)
    envs = FakeEnvs(count, length_of, first_tag)
    while True:
        batch = envs.step()
        replay.add(batch)
        report.send(steps_in(batch))
        assert_untorn(replay.sample(4))


def kill_batches(folder: Path, kills: int, seed: int = 0, count: int = 8) -> None:
    """Kill writers of a batch of envs. Each loses at most its last step of each env, and none of a finished episode."""
    random = np.random.default_rng(seed)
    lr.ExperienceReplay(folder, capacity=10**9).close()
    for first_tag in range(0, 1000 * kills, 1000):
        before = lr.ExperienceReplay(folder).write_count
        started = start_writer(folder, first_tag, count, target=step_envs_for_ever)
        *earlier, last = kill_after(random.uniform(0, 0.15), *started)
        with lr.ExperienceReplay(folder, capacity=10**9) as replay:
            new = replay[before:]
            assert replay.verify() == []
        assert not list(folder.glob("unfinished/*"))
        kept = steps_in(new) if len(new) else []
        assert len(set(kept)) == len(kept) <= (len(earlier) + 2) * count
        assert set(kept) >= {*itertools.chain(*earlier), *(step for step in last if step[1] + 1 == length_of(step[0]))}
        if kept:
            assert_untorn(new)
