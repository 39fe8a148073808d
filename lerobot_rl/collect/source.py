"""Where a learner's new episodes come from."""

import abc
import itertools
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from lerobot_rl.agents.base import Policy
from lerobot_rl.collect.rollout import episode_seeds, operator_stopped, rollout
from lerobot_rl.replay.disk.commit import Origin
from lerobot_rl.signals import StopRequest

POLICY_VERSION = "policy_version"  # the number of updates behind the weights that a step was taken with
WARM_UP = -1  # the version of steps that no trained policy took

Write = Callable[[TensorDictBase, Origin | None], None]
"""Returns once the episode is durable. It raises `SchemaError`, and stores nothing, if the episode is unfit."""


class Source(abc.ABC):
    """The learner calls it from one thread, between updates. It is `idle` if it has no update left to make.

    A source collects nothing until something has been published to it.
    """

    @abc.abstractmethod
    def wants_policy(self, idle: bool) -> bool: ...

    @abc.abstractmethod
    def publish(self, policy: Policy | None, version: int) -> None:
        """The policy as it is during this call, or None for the warm-up."""

    @abc.abstractmethod
    def poll(self, write: Write, idle: bool) -> None:
        """Write the episodes that have ended. It may wait a moment for one only if the learner is idle."""

    def finish(self) -> bool:
        """Begin no more episodes. Returns whether all that were begun have been written; until then it is polled."""
        return True

    def metrics(self) -> dict[str, float]:
        """For the run's metrics."""
        return {}

    @abc.abstractmethod
    def close(self) -> None: ...


def stamp(episode: TensorDictBase, version: int) -> TensorDictBase:
    return episode.set(POLICY_VERSION, torch.full((len(episode), 1), version))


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
        if idle:
            for episode in rollout(self._env, self._policy, seed=next(self._seeds), stop=lambda: bool(self._stop)):
                write(stamp(episode, self._version), None)
                if operator_stopped(episode):
                    self._stop.set()

    def close(self) -> None:
        self._env.close()
