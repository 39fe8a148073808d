"""Collecting in the learner's own process."""

import itertools

from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.rollout import episode_seeds, operator_stopped, rollout
from lerobot_rl.collect.source import WARM_UP, Source, Write, stamp
from lerobot_rl.signals import StopRequest


class LocalSource(Source):
    """Takes turns with the learner, an episode at a time. Episode i has the i-th seed that follows from `seed`."""

    def __init__(self, env: EnvBase, seed: int, episodes_so_far: int, stop: StopRequest) -> None:
        self._env = env
        self._seeds = itertools.islice(episode_seeds(seed), episodes_so_far, None)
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
        with set_exploration_type(ExplorationType.RANDOM):
            for episode in rollout(self._env, self._policy, seed=next(self._seeds), stop=lambda: bool(self._stop)):
                write(stamp(episode, self._version), None)
                if operator_stopped(episode):
                    self._stop.set()

    def close(self) -> None:
        self._env.close()
