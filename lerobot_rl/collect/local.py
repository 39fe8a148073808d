"""Collecting in the learner's own process."""

import itertools
from typing import Any

from torchrl.envs import EnvBase

from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.rollout import episode_seeds, rollout
from lerobot_rl.collect.source import POLICY_VERSION, WARM_UP, EpisodeSource, Exploring, Write
from lerobot_rl.collect.wire import EpisodePayload
from lerobot_rl.envs.wrappers.intervention import operator_has_left
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.metadata import Task


class LocalSource(EpisodeSource):
    """Takes turns with the learner, an episode at a time. Episode i has the i-th seed that follows from `seed`."""

    def __init__(
        self, env: EnvBase, seed: int, replay: ExperienceReplay, stop: StopRequest, task: Task | None = None
    ) -> None:
        self._env, self._replay, self._task = env, replay, task
        self._seeds = itertools.islice(episode_seeds(seed), replay.episodes_written, None)
        self._stop = stop
        self._policy: Policy | None = None
        self._version = WARM_UP

    def wants_policy(self, idle: bool) -> bool:
        return idle

    def publish(self, policy: Policy | None, version: int) -> None:
        self._policy, self._version = policy, version  # no copy is needed, since no update runs during an episode

    def poll(self, write: Write, idle: bool) -> None:
        if not idle:
            return
        policy = Exploring(self._env.rand_action if self._policy is None else self._policy, self._version)
        options: dict[str, Any] = {
            "keep": [POLICY_VERSION],
            "replay": self._replay,
            "frames": False,
            "task": self._task,
        }
        for episode in rollout(self._env, policy, seed=next(self._seeds), stop=lambda: bool(self._stop), **options):
            write(EpisodePayload(episode), None)
        if operator_has_left(self._env):
            self._stop.set()

    def close(self) -> None:
        self._env.close()
