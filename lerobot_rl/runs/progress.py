"""Reading a learner's progress from other threads, at no cost to its loop."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator

from lerobot_rl.collect.progress import Activity, Progress
from lerobot_rl.collect.source import EpisodeSource
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.training.learner import Learner
from lerobot_rl.training.options import Schedule

_WINDOW = 5.0  # seconds over which the rate of updates is measured


class ProgressMeter:
    """It says that the learner is getting ready until it is given one to `follow`."""

    def __init__(self) -> None:
        self._followed: tuple[Learner, Schedule, ExperienceReplay | None] | None = None
        self._turns_with: EpisodeSource | None = None
        self._last = Progress()
        self._is_scoring = False
        self._readings: collections.deque[tuple[float, int]] = collections.deque()  # when, and the updates by then
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def follow(
        self,
        learner: Learner,
        schedule: Schedule,
        replay: ExperienceReplay | None,
        turns_with: EpisodeSource | None = None,
    ) -> Iterator[None]:
        """No update is made during an episode of `turns_with`. The last reading outlasts the buffer."""
        self._turns_with = turns_with
        self._followed = learner, schedule, replay
        try:
            yield
        finally:
            self.read()
            with self._lock:
                self._followed = None

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        self._is_scoring = True
        try:
            yield
        finally:
            self._is_scoring = False

    def read(self) -> Progress:
        with self._lock:
            if self._followed:
                self._last = self._measure(*self._followed)
            return self._last

    def _measure(self, learner: Learner, schedule: Schedule, replay: ExperienceReplay | None) -> Progress:
        updates = learner.step
        env_steps = learner.env_steps
        due = schedule.updates_allowed(env_steps)
        if self._is_scoring:
            activity = Activity.SCORING
        elif updates < schedule.offline_steps:
            activity = Activity.OFFLINE
            due = schedule.offline_steps
        elif self._turns_with and self._turns_with.is_mid_episode():
            activity = Activity.WAITING
        elif updates < due:
            activity = Activity.UPDATING
        elif env_steps < schedule.online_steps:
            activity = Activity.WAITING
        else:
            activity = Activity.SAVING
        if activity not in (Activity.OFFLINE, Activity.UPDATING):
            self._readings.clear()
        episodes = 0 if replay is None else replay.episodes_written
        return Progress(activity, updates, due, self._rate(updates), env_steps, schedule.online_steps, episodes)

    def _rate(self, updates: int) -> float:
        now = time.monotonic()
        readings = self._readings
        readings.append((now, updates))
        while len(readings) > 2 and now - readings[1][0] > _WINDOW:
            readings.popleft()
        then, before = readings[0]
        return (updates - before) / (now - then) if now > then else 0.0
